"""Rewrites of a program that save work: repeated and dead ops, Python scalars, and copies of key heads."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from optimum_gen_hpu.emulator.program.ir import Buffer, Layout, Op, Program, Ref, describe, flatten, layout_of

aten = torch.ops.aten

# Storages that torch does not own, or has shown to NumPy, may overlap. They count as one piece of memory.
FOREIGN = "foreign"


def memory_of(operand: Ref | torch.Tensor) -> Hashable:
    if isinstance(operand, Ref):
        return operand.buffer
    storage = operand.untyped_storage()
    return storage if storage.resizable() else FOREIGN


def writes(op: Op) -> list[Hashable]:
    info = describe(op.target)
    # Batch norm updates its running statistics, although its schema does not say so.
    names = ("running_mean", "running_var") if "batch_norm" in info.name else ()
    if not info.written and not names:
        return []
    written = flatten(map(info.bind(tuple(op.args), op.kwargs).get, info.written + names))
    return [memory_of(target) for target in written if isinstance(target, (Ref, torch.Tensor))]


def written_by(program: Program) -> set[Hashable]:
    return {memory for op in program.ops for memory in writes(op)}


class Versions:
    """Follows a program op by op. An operand holds the same values for as long as its version is equal."""

    def __init__(self, program: Program) -> None:
        self._inputs = set(program.inputs)
        self._writes: Counter[Hashable] = Counter()
        self._input_writes = self._lasting_writes = 0

    def advance(self, op: Op) -> None:
        for memory in writes(op):
            self._writes[memory] += 1
            self._input_writes += memory in self._inputs
            self._lasting_writes += memory in self._inputs or not isinstance(memory, Buffer)

    def of(self, operand: Ref | torch.Tensor) -> int:
        # A replay may bind any tensor as an input, even one that the graph also reaches another way.
        memory = memory_of(operand)
        if memory in self._inputs:
            return self._lasting_writes
        return self._writes[memory] + (0 if isinstance(memory, Buffer) else self._input_writes)


# With the pointwise ops, these are known to have no effect but their results. Unlisted ops always run.
_PURE = {
    *("_to_copy", "arange", "cat", "clone", "full", "ones", "scalar_tensor", "zeros"),
    *("embedding", "gather", "index", "index_select", "tril", "triu", "where"),
    *("_softmax", "addmm", "bmm", "cumsum", "mean", "mm", "sum"),
}


def merge_duplicates(program: Program) -> Program:
    """Models repeat work in every layer, such as looking up the rotary angles."""
    distinct = written_by(program) | set(program.outputs)
    versions = Versions(program)
    ops = []
    first: dict[Hashable, Op] = {}
    merged: dict[Any, Any] = {}
    for op in program.ops:
        if any(isinstance(operand, Ref) and operand.buffer in merged for operand in op.operands()):
            options = {name: _redirect(value, merged) for name, value in op.kwargs.items()}
            op = replace(op, args=_redirect(op.args, merged), kwargs=options)
        earlier = op
        if _is_pure(op) and distinct.isdisjoint(op.results):
            earlier = first.setdefault(_signature(op, versions), op)
        if earlier is op:
            ops.append(op)
            versions.advance(op)
        else:
            merged.update(zip(op.results, earlier.results, strict=True))
    return replace(program, ops=ops)


def drop_dead_ops(program: Program) -> Program:
    needed = set(program.outputs)
    ops = []
    for op in reversed(program.ops):
        if not needed.isdisjoint(op.results) or not _is_pure(op) or _may_raise(op):
            needed.update(ref.buffer for ref in op.operands() if isinstance(ref, Ref))
            ops.append(op)
    return replace(program, ops=ops[::-1])


def _is_pure(op: Op) -> bool:
    info = describe(op.target)
    tags = op.target.tags
    known = op.target.namespace == "aten" and (info.name in _PURE or torch.Tag.pointwise in tags)
    return known and all(op.results) and not info.written and torch.Tag.nondeterministic_seeded not in tags


def _may_raise(op: Op) -> bool:
    """Integers can be out of range as indices, zero as divisors, or too wide for strict mode."""
    values = [v.layout if isinstance(v, (Buffer, Ref)) else v for v in (*op.operands(), *op.results)]
    return any(getattr(value, "dtype", None) in (torch.int32, torch.int64) for value in values)


def _redirect(operand: Any, merged: dict[Buffer, Buffer]) -> Any:
    if isinstance(operand, list):
        return [_redirect(item, merged) for item in operand]
    if isinstance(operand, Ref) and operand.buffer in merged:
        return Ref(merged[operand.buffer], operand.layout)
    return operand


def _signature(op: Op, versions: Versions) -> Hashable:
    operands = _identity([*op.args, *op.kwargs.values()], versions)
    return op.target, tuple(op.kwargs), operands, tuple(buffer.layout for buffer in op.results if buffer)


def _identity(operand: object, versions: Versions) -> Hashable:
    if isinstance(operand, list):
        return tuple(_identity(item, versions) for item in operand)
    if isinstance(operand, Ref):
        return operand, versions.of(operand)
    if isinstance(operand, torch.Tensor):
        return operand.untyped_storage(), Layout.of(operand), versions.of(operand)
    # Equality would confuse 1 with 1.0 and True, and 0.0 with -0.0.
    return repr(operand)


_ARITHMETIC = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor}


def prebuild_scalars(program: Program) -> Program:
    """Turn Python numbers into tensors once, which torch would otherwise do, with a cast, on every call."""
    return replace(program, ops=[_prebuild(op) if op.target in _ARITHMETIC else op for op in program.ops])


def _prebuild(op: Op) -> Op:
    tensor, number = op.args
    layout = layout_of(tensor)
    # Narrower floats are computed with the scalar at full precision, so a cast would change the result.
    if type(number) is not float or layout is None or layout.dtype != torch.float32:
        return op
    return replace(op, args=[tensor, torch.tensor(number, dtype=torch.float32, device="cpu")])


_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default


class _Repeat(NamedTuple):
    source: Ref | torch.Tensor
    layout: Layout
    version: int


def share_heads(program: Program) -> Program:
    """Do grouped-query attention without copying each key and value head once per query head.

    Models expand (batch, heads, 1, rows, columns) along the third axis and clone it. Stacking the queries of
    a group as extra rows gives the same products from the original. A plain copy of a slice of the cache is
    the same case, with groups of one. The clones are left unused, for `drop_dead_ops`.
    """
    written = written_by(program)
    versions = Versions(program)
    ops = []
    repeats: dict[Buffer | None, _Repeat] = {}

    def find(operand: object) -> _Repeat | None:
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
