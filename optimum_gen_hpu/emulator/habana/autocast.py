"""Ops that the bridge's autocast narrows, and the CPU's leaves alone."""

import functools

import torch
from torch import Tensor
from torch._ops import OpOverload

from optimum_gen_hpu.emulator.hpex.untraced import untraced

_aten = torch.ops.aten
_NARROWED = (
    *(_aten.mul.Tensor, _aten.mul.Scalar, _aten.mean.default, _aten.mean.dim),
    *(_aten.softmax.int, _aten.log_softmax.int),
)


@functools.cache
def register_autocast() -> torch.library.Library:
    """The cache keeps the library alive. Its kernels would go with it."""
    library = torch.library.Library("aten", "IMPL")
    for op in _NARROWED:
        library.impl(op, functools.partial(_narrowed, op), "AutocastCPU")
    return library


@untraced
def _narrowed(op: OpOverload, *operands: object, **options: object) -> Tensor:
    def narrow(value: object) -> object:
        if isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64:
            return value.to(dtype)
        return value

    dtype = torch.get_autocast_dtype("cpu")
    with torch._C._DisableAutocast():
        return op(*map(narrow, operands), **options)
