"""What one op asks of a card beyond its bytes and its matrix FLOPs, going by the layouts of its operands."""

import functools
import math

import torch
from torch._ops import OpOverload

from optimum_gen_hpu.emulator.program import pricing
from optimum_gen_hpu.emulator.program.ir import Layout, OpInfo, describe, flatten
from optimum_gen_hpu.emulator.program.pricing import GATHERS, Operands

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

# A Gaudi 2 is reported to do 5.5e12 additions a second in bfloat16, and 3.6e11 exponentials.
ADDS_PER_EXP = 15
_LIKE_EXP = """
    _log_softmax _safe_softmax _softmax cos erf exp exp2 gelu log log1p log2 logsumexp sigmoid silu sin
    softplus tanh
"""
# It is also reported to rank 2 to 3 billion numbers a second, in rows of 8,192 or more.
ADDS_PER_RANKED = 2200
_LONG_ROW = 2048
_ADDS_PER_KERNEL = 4  # for each number of a norm or a rotation


@functools.cache
def role_of(op: OpOverload) -> Role:
    """What a compiler may do with an op that has no matrix FLOPs."""
    info = describe(op)
    if info.collective:
        return Role.COLLECTIVE
    return _BY_NAME.get(info.name, Role.ELEMENTWISE if torch.Tag.pointwise in op.tags else Role.OTHER)


def vector_adds(info: OpInfo, role: Role, operands: Operands, results: list[Layout]) -> int:
    """The vector engines' work, in bfloat16 additions. A vector holds half as many numbers of 32 bits."""
    if info.name in pricing.ATTENTIONS:
        return pricing.attention_pairs(operands) * ADDS_PER_EXP
    if info.name == "topk" and operands["self"].size[-1] >= _LONG_ROW:
        return operands["self"].numel * ADDS_PER_RANKED
    is_kernel = info.name in ("hpu::fused_rms_norm", "hpu::fused_rotary")
    if role not in (Role.ELEMENTWISE, Role.REDUCTION) and not is_kernel:
        return 0
    layouts = [each for each in flatten([*operands.values(), results]) if isinstance(each, Layout)]
    if info.like or is_kernel:  # the other operands only lend a shape, or are tables
        layouts = results
    numbers = max(each.numel for each in layouts)
    if info.name in _LIKE_EXP.split():
        return numbers * ADDS_PER_EXP
    width = 2 if any(each.dtype.itemsize > 2 and each.numel == numbers for each in layouts) else 1
    return numbers * width * (_ADDS_PER_KERNEL if is_kernel else 1)


def piece_bytes(info: OpInfo, operands: Operands) -> int:
    """Of what a gather or a scatter moves for each index, or else 0, as for a scatter into a copy."""
    if info.name not in GATHERS and not (info.name in pricing.SCATTERED_ELEMENTS and info.written):
        return 0
    indexed = operands[info.parameters[0]]
    if info.name == "embedding":
        axes = 1
    elif "indices" in operands:
        axes = len(operands["indices"])
    elif info.name.startswith("index_"):
        axes = operands["dim"] % max(len(indexed.size), 1) + 1
    else:  # it has an index for every element
        axes = len(indexed.size)
    return math.prod(indexed.size[axes:]) * indexed.dtype.itemsize


def expert_matrices(info: OpInfo, operands: Operands) -> tuple[int, int]:
    """The weights that the op for experts is given, and the most of those that its routes can reach."""
    if info.name != "hpu::mixture_of_experts":
        return 0, 0
    lists = [operands[name] for name in pricing.EXPERT_WEIGHTS & set(operands)]
    routes = pricing.expert_routes(operands)
    return sum(map(len, lists)), sum(len(weights[:routes]) for weights in lists)
