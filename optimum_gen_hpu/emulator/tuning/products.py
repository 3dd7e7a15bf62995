"""Faster kernels for products with a large float32 weight."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch

from optimum_gen_hpu.emulator.program.ir import Op, Program, Ref, layout_of

from . import kernels
from .kernels import ProductKernel
from .rewrites import FOREIGN, Versions, memory_of, written_by
from .weights import Weight, can_watch

aten = torch.ops.aten
# Below this, the fixed cost of these kernels is more than it saves.
MIN_ELEMENTS = 2**16


def choose_kernels(program: Program) -> Program:
    """Products of the same rows, such as queries, keys and values, become one op where the first stood."""
    # Foreign memory is always read in place, so writes to it need no care.
    written = written_by(program) - {FOREIGN}
    versions = Versions(program)

    def qualifies(op: Op) -> bool:
        return _is_linear(op) and memory_of(op.args[-1]) not in written

    groups: dict[Hashable, list[Op]] = {}
    for index, op in enumerate(program.ops):
        key: Hashable = index
        if qualifies(op) and _can_join(op):
            key = op.args[0], versions.of(op.args[0]), versions.of(op.args[1])
        groups.setdefault(key, []).append(op)
        versions.advance(op)

    def tune(first: Op, *others: Op) -> Op:
        if others:
            return _join([first, *others])
        return _choose(first) if qualifies(first) else first

    return replace(program, ops=[tune(*group) for group in groups.values()])


def _is_linear(op: Op) -> bool:
    if op.target not in (aten.mm.default, aten.addmm.default) or op.kwargs or not op.has_contiguous_result():
        return False
    *bias, rows, matrix = op.args
    return (
        isinstance(matrix, torch.Tensor)
        and matrix.dtype == torch.float32
        and matrix.numel() >= MIN_ELEMENTS
        and (matrix.is_contiguous() or matrix.t().is_contiguous())
        and _count_rows(rows) > 0
        and all((b := layout_of(x)) and (b.size, b.stride) == ((matrix.shape[1],), (1,)) for x in bias)
    )


def _count_rows(operand: object) -> int:
    layout = layout_of(operand)
    return layout.size[0] if layout else 0


def _can_join(op: Op) -> bool:
    """Joining pays only through a packed copy."""
    plain = op.target is aten.mm.default and isinstance(op.args[0], Ref)
    return plain and kernels.has_onednn() and can_watch(op.args[1])


def _choose(op: Op) -> Op:
    *bias, rows, matrix = op.args
    if not (in_place := _in_place(op)):
        return op
    if not kernels.has_onednn():
        return replace(op, args=[rows, *bias], kernel=in_place)
    weight = Weight.shared([matrix.t()], _count_rows(rows) > 1)
    return replace(op, args=[rows, *bias], kernel=lambda *operands: (weight.packed() or in_place)(*operands))


def _join(ops: list[Op]) -> Op:
    parts = [op.args[1].t() for op in ops]
    apart = [kernel for op in ops if (kernel := _in_place(op))]
    weight = Weight.shared(parts, _count_rows(ops[0].args[0]) > 1)
    sizes = [len(part) for part in parts]

    def multiply(rows: torch.Tensor) -> Sequence[torch.Tensor]:
        if packed := weight.packed():
            return torch.split_with_sizes_copy(packed(rows), sizes, 1)  # type: ignore[func-returns-value, return-value]
        return [kernel(rows) for kernel in apart]

    return replace(ops[0], args=ops[0].args[:1], results=[op.results[0] for op in ops], kernel=multiply)


def _in_place(op: Op) -> ProductKernel | None:
    *_, rows, matrix = op.args
    sliced = kernels.split_over_threads(matrix) if _count_rows(rows) == 1 else None
    return sliced or (kernels.onednn_in_place(matrix.t()) if kernels.has_onednn() else None)
