"""Grouped-query attention without copying each key and value head once per query head.

Models expand (batch, heads, 1, rows, columns) along the third axis and clone it. Stacking the queries of
a group as extra rows gives the same products from the original. A plain copy of a slice of the cache is
the same case, with groups of one.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from optimum_gen_hpu.emulator.program.ir import Buffer, Layout, Op, Program, Ref, layout_of

from .effects import Versions, written_by

aten = torch.ops.aten
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default


class _Repeat(NamedTuple):
    source: Ref | torch.Tensor
    layout: Layout
    version: int


def share_heads(program: Program) -> Program:
    """Leaves the clones unused, for `drop_dead_ops`."""
    written = written_by(program)
    versions = Versions(program)
    ops = []
    repeats: dict[Buffer | None, _Repeat] = {}

    def find(operand: Any) -> _Repeat | None:
        repeat = repeats.get(operand.buffer) if isinstance(operand, Ref) else None
        return repeat if repeat and repeat.version == versions.of(repeat.source) else None

    for op in program.ops:
        if (layout := _repeated_layout(op)) and op.results[0] not in written:
            repeats[op.results[0]] = _Repeat(op.args[0], layout, versions.of(op.args[0]))
        elif op.target is aten.bmm.default and (right := find(op.args[1])):
            op = _share_in_product(op, right)
        elif op.target is _ATTENTION and (keys := find(op.args[1])) and (values := find(op.args[2])):
            op = _share_in_attention(op, keys, values)
        versions.advance(op)
        ops.append(op)
    return replace(program, ops=ops)


def _repeated_layout(op: Op) -> Layout | None:
    if op.target is not aten.clone.default or not op.has_contiguous_result():
        return None
    layout = layout_of(op.args[0])
    if layout and len(layout.size) == 4:
        size, stride = layout.size, layout.stride
        layout = layout._replace(size=(*size[:2], 1, *size[2:]), stride=(*stride[:2], 0, *stride[2:]))
    return layout if layout and len(layout.size) == 5 and layout.stride[2] == 0 and all(layout.size) else None


def _original(repeat: _Repeat, transposed: bool = False) -> Ref | torch.Tensor:
    axes = (0, 1, 4, 3) if transposed else (0, 1, 3, 4)
    layout = repeat.layout.select_axes(axes)
    source = repeat.source
    return Ref(source.buffer, layout) if isinstance(source, Ref) else layout.over(source.untyped_storage())


def _share_in_product(op: Op, repeat: _Repeat) -> Op:
    batch, heads, group, rows, columns = repeat.layout.size
    left, right = op.args
    for transposed, axes in ((False, (0, 1, 2)), (True, (0, 2, 1))):
        whole = right.layout.select_axes(axes).is_whole((batch * heads * group, rows, columns))
        if whole and op.has_contiguous_result():
            return replace(op, args=[left, _original(repeat, transposed)], kernel=_grouped_product)
    return op


def _grouped_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    batch, heads, inner, columns = right.shape
    product = torch.bmm(left.reshape(batch * heads, -1, inner), right.flatten(0, 1))
    return product.view(left.shape[0], -1, columns)


def _share_in_attention(op: Op, keys: _Repeat, values: _Repeat) -> Op:
    batch, heads, group, length, width = keys.layout.size
    mask = layout_of(op.kwargs.get("attn_mask"))
    fits = (
        (mask is None or len(mask.size) == 2 or mask.size[1] == 1)  # one mask for all heads
        and not any(op.args[3:])  # dropout and is_causal
        and keys.layout.size == values.layout.size
        and keys.layout.stride[-1] == values.layout.stride[-1] == 1
        and all(ref.layout.is_whole((batch, heads * group, length, width)) for ref in op.args[1:3])
    )
    if not fits:
        return op
    kernel = partial(_grouped_attention, [buffer.layout for buffer in op.results if buffer])
    return replace(op, args=[op.args[0], _original(keys), _original(values)], kernel=kernel)


def _grouped_attention(
    layouts: list[Layout],
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> list[torch.Tensor]:
    batch, heads, _, width = keys.shape
    if attn_mask is not None and attn_mask.shape[-2] > 1:
        attn_mask = torch.cat([attn_mask] * (query.shape[1] // heads), dim=-2)
    stacked = query.reshape(batch, heads, -1, width)
    results = _ATTENTION(stacked, keys, values, attn_mask=attn_mask, scale=scale)
    return [_laid_out(result, layout) for result, layout in zip(results, layouts, strict=True)]


def _laid_out(values: torch.Tensor, layout: Layout) -> torch.Tensor:
    values = values.contiguous().view(layout.size)
    if values.stride() == layout.stride:
        return values
    return values.new_empty_strided(layout.size, layout.stride).copy_(values)
