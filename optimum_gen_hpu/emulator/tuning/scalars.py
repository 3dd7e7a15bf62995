"""Turns Python numbers into tensors once, which torch would otherwise do, with a cast, on every call."""

from dataclasses import replace

import torch

from optimum_gen_hpu.emulator.program.ir import Op, Program, layout_of

aten = torch.ops.aten
_ARITHMETIC = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor}


def prebuild_scalars(program: Program) -> Program:
    return replace(program, ops=[_prebuild(op) if op.target in _ARITHMETIC else op for op in program.ops])


def _prebuild(op: Op) -> Op:
    tensor, number = op.args
    layout = layout_of(tensor)
    # Narrower floats are computed with the scalar at full precision, so a cast would change the result.
    if type(number) is not float or layout is None or layout.dtype != torch.float32:
        return op
    return replace(op, args=[tensor, torch.tensor(number, dtype=torch.float32, device="cpu")])
