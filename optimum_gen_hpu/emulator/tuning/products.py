"""Faster kernels for products with a large float32 weight."""

from dataclasses import replace
from functools import partial

import torch

from ..ir import Op, Program, layout_of
from . import onednn, split
from .effects import FOREIGN, memory_of, written_by
from .weights import Weight

aten = torch.ops.aten
# Below this, the fixed cost of these kernels is more than it saves.
MIN_ELEMENTS = 2**16


def choose_kernels(program: Program) -> Program:
    # Foreign memory is always read in place, so writes to it need no care.
    written = written_by(program) - {FOREIGN}
    ops = [
        _choose(op) if _is_linear(op) and memory_of(op.args[-1]) not in written else op for op in program.ops
    ]
    return replace(program, ops=ops)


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


def _choose(op: Op) -> Op:
    *bias, rows, matrix = op.args
    many_rows = _count_rows(rows) > 1
    in_place = None if many_rows else split.in_place(matrix)
    if not onednn.available():
        return replace(op, args=[rows, *bias], kernel=in_place) if in_place else op
    weight = Weight.shared(matrix.t(), many_rows)
    kernel = partial(weight.multiply, in_place or onednn.in_place(matrix.t()))
    return replace(op, args=[rows, *bias], kernel=kernel)
