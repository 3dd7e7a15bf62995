"""Sorts ops by what a compiler may do with them."""

import functools

import torch
from torch._ops import OpOverload

from optimum_gen_hpu.emulator.program.op_costs import GATHERS
from optimum_gen_hpu.emulator.program.op_info import describe

from .fusion import Role

# torch tags the other elementwise ops itself.
_ELEMENTWISE = """
    _to_copy arange copy fill floor_divide full full_like lift_fresh masked_fill new_full new_ones new_zeros
    ones ones_like scalar_tensor tril triu where zero zeros zeros_like
    hpu::cast_from_fp8 hpu::cast_to_fp8_v2 hpu::convert_from_int4 hpu::convert_from_uint4
"""
_REDUCTIONS = """
    _log_softmax _safe_softmax _softmax all amax amin any argmax argmin cumsum logsumexp max mean min
    native_layer_norm sum var_mean
"""
_COPIES = "cat clone constant_pad_nd repeat stack"
_BY_NAME = {
    **dict.fromkeys(_ELEMENTWISE.split(), Role.ELEMENTWISE),
    **dict.fromkeys(_REDUCTIONS.split(), Role.REDUCTION),
    **dict.fromkeys([*_COPIES.split(), *GATHERS], Role.COPY),
}


@functools.cache
def role_of(op: OpOverload) -> Role:
    """For an op without matrix FLOPs."""
    info = describe(op)
    if info.collective:
        return Role.COLLECTIVE
    return _BY_NAME.get(info.name, Role.ELEMENTWISE if torch.Tag.pointwise in op.tags else Role.OTHER)
