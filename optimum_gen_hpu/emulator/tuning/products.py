"""Faster kernels for products with a large float32 weight."""

from collections.abc import Callable
from dataclasses import replace

import torch

from ..ir import Op, Program, layout_of
from . import onednn
from .effects import FOREIGN, memory_of, written_by
from .weights import Weight

aten = torch.ops.aten
# Below this, the fixed cost of either kernel is more than it saves.
MIN_ELEMENTS = 2**16
Kernel = Callable[..., torch.Tensor]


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
    kernel = _split_kernel(matrix) if _count_rows(rows) == 1 else None
    if kernel is None and onednn.available():
        kernel = Weight.shared(matrix.t()).multiply
    return replace(op, args=[rows, *bias], kernel=kernel) if kernel else op


def _split_kernel(matrix: torch.Tensor) -> Kernel | None:
    """One row is bound by memory bandwidth, and MKL may give it one thread. A batch of slices gets all."""
    parts = torch.get_num_threads()
    by_inputs = matrix.is_contiguous()
    if parts == 1 or matrix.shape[0 if by_inputs else 1] % parts:
        return None
    return _split_inputs(matrix, parts) if by_inputs else _split_outputs(matrix, parts)


def _split_inputs(matrix: torch.Tensor, parts: int) -> Kernel:
    slices = matrix.view(parts, -1, matrix.shape[1])

    def multiply(row: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        product = torch.bmm(row.view(parts, 1, -1), slices).sum(0)
        return product if bias is None else product.add_(bias)

    return multiply


def _split_outputs(matrix: torch.Tensor, parts: int) -> Kernel:
    slices = matrix.t().view(parts, -1, matrix.shape[0]).mT

    def multiply(row: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        product = torch.bmm(row.expand(parts, 1, -1), slices).view(1, -1)
        return product if bias is None else product.add_(bias)

    return multiply
