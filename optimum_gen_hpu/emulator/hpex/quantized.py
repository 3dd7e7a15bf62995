"""What Intel's FP8 and 4-bit ops compute, and the operands that they refuse.

Every scale multiplies, whatever its name. One function serves all overloads of its op. On meta tensors it
makes the same checks, and stops there.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from optimum_gen_hpu.emulator.machine.chip import check_fp8_codes, largest_fp8
from optimum_gen_hpu.emulator.machine.refusals import refusal
from optimum_gen_hpu.emulator.machine.thread_state import untraced

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
WIDE_FLOATS = (torch.float32, torch.bfloat16)
Scale = Tensor | float | Sequence[float] | None
_PER_WORD = 8
_MOST_DIMENSIONS = 4


def require_dtype(op: str, name: str, dtype: torch.dtype | None, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise refusal(op, f"{name} must be {' or '.join(map(str, allowed))}, not {dtype}")


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size == full or size == 1 for size, full in pairs)


def require_broadcast(op: str, name: str, shape: Sequence[int], target: Sequence[int]) -> None:
    if not broadcasts_to(shape, target):
        raise refusal(op, f"{name} has shape {list(shape)}, which does not broadcast to {list(target)}")


def widen(what: str, codes: Tensor) -> Tensor:
    """FP8 codes as float32, by table. torch's own cast is not vectorized, and takes several times as long."""
    if codes.dim() > 1 and codes.stride(-1) != 1 and codes.stride(-2) == 1:
        # A transposed weight is read in the order of its memory.
        return widen(what, codes.mT).mT
    flat = codes.contiguous().view(-1)
    check_fp8_codes(what, flat)
    if len(flat) < 2 or len(flat) % 2 or flat.storage_offset() % 2:
        return codes.float()
    pairs = _pair_table(codes.dtype).index_select(0, flat.view(torch.uint16).int())
    return pairs.view(torch.float32).view(codes.shape)


@functools.cache
def _pair_table(dtype: torch.dtype) -> Tensor:
    """For each two codes, their two float32 values as one int64. That halves the look-ups."""
    pairs = torch.arange(2**16, device="cpu").to(torch.uint16)
    return pairs.view(dtype).float().view(torch.int64)


def narrow(values: Tensor, dtype: torch.dtype, stochastic: bool = False) -> Tensor:
    """Saturates at the chip's largest value, and by default rounds to nearest even. NaN stays NaN."""
    limit = largest_fp8(dtype)
    values = values.clamp(-limit, limit)
    if stochastic:
        values = _round_at_random(values.float(), torch.finfo(dtype)).clamp(-limit, limit)
    return values.to(dtype).contiguous()


def _round_at_random(values: Tensor, limits: torch.finfo) -> Tensor:
    exponents = torch.frexp(values.abs().clamp(min=limits.smallest_normal)).exponent - 1
    spacing = torch.exp2(exponents.float()) * limits.eps
    steps = values / spacing
    below = steps.floor()
    return (below + (torch.rand_like(steps) < steps - below)) * spacing


def cast_to_fp8(
    values: Tensor,
    scale: Scale = None,
    stochastic_rounding: bool = False,
    is_amax: bool = False,
    dtype: torch.dtype | None = None,
    scale_shape: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    op = "hpu.cast_to_fp8_v2"
    require_dtype(op, "dtype", dtype, FP8)
    assert dtype is not None
    require_dtype(op, "input", values.dtype, (*WIDE_FLOATS, dtype))
    if values.dtype == dtype and is_amax:
        raise refusal(op, "there is no amax of an FP8 input")
    factor = _as_factor(op, "scale", scale, scale_shape, values)
    require_broadcast(op, "scale", factor.shape, values.shape)
    amax = values.new_empty(() if is_amax else (0,), dtype=torch.float32)
    if values.is_meta:
        return values.new_empty(values.shape, dtype=dtype), amax
    if is_amax:
        amax.copy_(values.abs().max())
    if values.dtype == dtype:
        values = widen(op, values)
    # The product is in the input's dtype, so bfloat16 is rounded twice.
    return narrow(values * factor.to(values.dtype), dtype, stochastic_rounding), amax


def cast_from_fp8(
    codes: Tensor, scale: Scale, out_dtype: torch.dtype, scale_shape: Sequence[int] | None = None
) -> Tensor:
    op = "hpu.cast_from_fp8"
    require_dtype(op, "input", codes.dtype, FP8)
    require_dtype(op, "out_dtype", out_dtype, WIDE_FLOATS)
    factor = _as_factor(op, "scale", scale, scale_shape, codes)
    require_broadcast(op, "scale", factor.shape, codes.shape)
    if codes.is_meta:
        return codes.new_empty(codes.shape, dtype=out_dtype)
    return (widen(op, codes).to(out_dtype) * factor.to(out_dtype)).contiguous()


def fp8_gemm(
    a: Tensor,
    transpose_a: bool,
    b: Tensor,
    transpose_b: bool,
    accumulator: Tensor | None,
    out_dtype: torch.dtype,
    a_scale: Scale = None,
    b_scale: Scale = None,
    bias: Tensor | None = None,
    accumulate: bool = False,
    b_scale_shape: Sequence[int] | None = None,
) -> Tensor:
    op = "hpu.fp8_gemm_v2"
    require_dtype(op, "A", a.dtype, FP8)
    require_dtype(op, "B", b.dtype, FP8)
    require_dtype(op, "out_dtype", out_dtype, WIDE_FLOATS)
    a = a.mT if transpose_a and a.dim() > 1 else a  # [..., M, K]
    b = b.mT if transpose_b and b.dim() > 1 else b  # [..., K, N]
    shape = _product_shape(op, a.shape, b.shape)  # [..., M, N]
    a_factor = _as_factor(op, "A_scale_inv", a_scale, None, a)
    b_factor = _as_factor(op, "B_scale_inv", b_scale, b_scale_shape, b)
    _check_product_scale(op, "A_scale_inv", a_factor, shape, shared_axis=-1)
    _check_product_scale(op, "B_scale_inv", b_factor, shape, shared_axis=-2)
    if accumulate and accumulator is None:
        raise refusal(op, "accumulate=True needs D")
    given = {"bias": bias, "D": accumulator if accumulate else None}
    addends = {name: addend for name, addend in given.items() if addend is not None}
    for name, addend in addends.items():
        require_dtype(op, name, addend.dtype, (out_dtype,))
        require_broadcast(op, name, addend.shape, shape)
    if a.is_meta:
        return a.new_empty(shape, dtype=out_dtype)
    product = (widen(op, a) @ widen(op, b)).mul_(a_factor).mul_(b_factor)
    for addend in addends.values():
        product += addend
    return product.to(out_dtype).contiguous()


def _product_shape(op: str, a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    if not a or not b or a[-1] != b[-2 if len(b) > 1 else 0]:
        raise refusal(op, f"shapes {list(a)} and {list(b)}, after transposing, cannot be multiplied")
    columns = b[-1:] if len(b) > 1 else ()
    return (*torch.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *columns)


def _check_product_scale(op: str, name: str, factor: Tensor, shape: Sequence[int], shared_axis: int) -> None:
    """`shared_axis` is the one that stands for K in this scale's operand."""
    varies_along_k = factor.dim() >= -shared_axis and factor.shape[shared_axis] != 1
    if varies_along_k or not broadcasts_to(factor.shape, shape):
        raise refusal(
            op,
            f"{name} has shape {list(factor.shape)}, and the product {list(shape)}. No scale can vary "
            "along K: A's is one number or [M, 1], and B's is one number, [N] or [1, N]",
        )


def _as_factor(op: str, name: str, scale: Scale, shape: Sequence[int] | None, operand: Tensor) -> Tensor:
    """Any overload's scale as a tensor, which is 0-d if it holds one number."""
    if scale is None or isinstance(scale, float):
        return operand.new_full((), 1.0 if scale is None else scale, dtype=torch.float32)
    if not isinstance(scale, Tensor):
        scale = operand.new_tensor(scale, dtype=torch.float32)
    require_dtype(op, name, scale.dtype, WIDE_FLOATS)
    if shape is not None:
        if math.prod(shape) != scale.numel():
            raise refusal(op, f"{name} has {scale.numel()} elements, which do not fill {list(shape)}")
        scale = scale.reshape(shape)
    return scale.reshape(()) if scale.numel() == 1 else scale


@untraced
def index_copy_(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`index_copy_` that also takes FP8 tensors, as a card's does and torch's CPU kernel does not.

    It goes through the `out=` overload, which keeps torch's own kernel.
    """
    if target.dtype in FP8 and source.dtype == target.dtype:
        codes = target.view(torch.uint8)
        torch.index_copy(codes, dim, index, source.view(torch.uint8), out=codes)
        return target
    return torch.index_copy(target, dim, index, source, out=target)


@untraced
def index_copy(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return index_copy_(target.clone(memory_format=torch.contiguous_format), dim, index, source)


def convert_from_4_bits(
    signed: bool,
    packed: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    out_dtype: torch.dtype,
    group_index: Tensor | None = None,
    *,
    disable_fp8_clipping: bool = False,
) -> Tensor:
    """(value - zero point) x scale. An int32 holds eight values, lowest nibble first."""
    op = "hpu.convert_from_int4" if signed else "hpu.convert_from_uint4"
    _check_4_bit_operands(op, packed, scale, zero_point, out_dtype)
    if group_index is not None:
        _check_indexed_groups(op, packed, scale, zero_point, out_dtype, group_index)
    if disable_fp8_clipping and (group_index is not None or out_dtype in FP8):
        raise refusal(op, "disable_fp8_clipping is not emulated for FP8, and is not valid with group_index")
    if packed.is_meta:
        return packed.new_empty(_unpacked_shape(packed), dtype=out_dtype)
    dtype = torch.float32 if out_dtype in FP8 else out_dtype
    values = _unpack(packed, signed, dtype)  # [K, N]
    if zero_point is not None:
        is_packed = zero_point.dtype == torch.int32
        zeros = _unpack(zero_point, signed, dtype) if is_packed else zero_point.to(dtype)  # [G, N]
        groups, zeros = _line_up(values, zeros, group_index)
        groups.sub_(zeros)
    groups, scales = _line_up(values, scale.to(dtype), group_index)
    groups.mul_(scales)
    return narrow(values, out_dtype) if out_dtype in FP8 else values


def _unpack(packed: Tensor, signed: bool, dtype: torch.dtype) -> Tensor:
    octets = packed.flatten().contiguous().view(torch.uint8)
    pairs = _nibble_table(signed, dtype).index_select(0, octets.int())
    return pairs.view(dtype).view(_unpacked_shape(packed))


@functools.cache
def _nibble_table(signed: bool, dtype: torch.dtype) -> Tensor:
    """For each byte, the values of its two nibbles as one integer of twice their width."""
    octets = torch.arange(256, device="cpu")
    nibbles = torch.stack((octets % 16, octets // 16), dim=1).flatten()
    if signed:
        nibbles = (nibbles + 8) % 16 - 8
    return nibbles.to(dtype).view(torch.int64 if dtype == torch.float32 else torch.int32)


def _line_up(values: Tensor, per_group: Tensor, group_index: Tensor | None) -> tuple[Tensor, Tensor]:
    """A view of `values`, and `per_group` in a shape that broadcasts to it."""
    if group_index is not None:
        return values, per_group.index_select(0, group_index)
    for axis in _differing_axes(per_group.shape, values.shape):
        return values.unflatten(axis, (per_group.shape[axis], -1)), per_group.unsqueeze(axis + 1)
    return values, per_group


def _unpacked_shape(packed: Tensor) -> tuple[int, ...]:
    return (*packed.shape[:-1], packed.shape[-1] * _PER_WORD)


def _differing_axes(shape: Sequence[int], full: Sequence[int]) -> list[int]:
    return [axis for axis in range(len(full)) if shape[axis] != full[axis]]


def _check_4_bit_operands(
    op: str, packed: Tensor, scale: Tensor, zero_point: Tensor | None, out_dtype: torch.dtype
) -> None:
    require_dtype(op, "input", packed.dtype, (torch.int32,))
    require_dtype(op, "out_dtype", out_dtype, (*WIDE_FLOATS, *FP8))
    require_dtype(op, "scale", scale.dtype, (out_dtype, torch.bfloat16) if out_dtype in FP8 else (out_dtype,))
    if not 1 <= packed.dim() <= _MOST_DIMENSIONS:
        raise refusal(op, f"input must have 1 to {_MOST_DIMENSIONS} dimensions, not {packed.dim()}")
    _check_groups(op, "scale", scale.shape, _unpacked_shape(packed))
    if zero_point is None:
        return
    require_dtype(op, "zero_point", zero_point.dtype, (torch.int32, scale.dtype))
    is_packed = zero_point.dtype == torch.int32
    # The bridge goes by the width, and not by the dtype, to tell whether the zero points are packed.
    if is_packed != (zero_point.shape[-1:] == packed.shape[-1:]):
        raise refusal(op, "zero_point must be int32 if its last dimension is that of input, and only then")
    shape = _unpacked_shape(zero_point) if is_packed else zero_point.shape
    _check_groups(op, "zero_point", shape, _unpacked_shape(packed))


def _check_groups(op: str, name: str, shape: Sequence[int], full: Sequence[int]) -> None:
    if len(shape) == len(full):
        axes = _differing_axes(shape, full)
        if len(axes) <= 1 and all(shape[axis] and full[axis] % shape[axis] == 0 for axis in axes):
            return
    raise refusal(
        op,
        f"{name} has shape {list(shape)} and the result {list(full)}. They may differ in one dimension, "
        "where the number of groups must divide the result's size, even with a group_index",
    )


def _check_indexed_groups(
    op: str,
    packed: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    out_dtype: torch.dtype,
    group_index: Tensor,
) -> None:
    require_dtype(op, "with a group_index, out_dtype", out_dtype, (torch.bfloat16,))
    require_dtype(op, "group_index", group_index.dtype, (torch.int32,))
    if packed.dim() != 2 or scale.shape[1] != packed.shape[1] * _PER_WORD:
        raise refusal(op, "with a group_index, input must be [K, N / 8] and scale [G, N]")
    if group_index.shape != packed.shape[:1]:
        raise refusal(op, f"group_index must have shape [{packed.shape[0]}], not {list(group_index.shape)}")
    if zero_point is not None and _unpacked_shape(zero_point) != tuple(scale.shape):
        raise refusal(op, "with a group_index, zero_point must be packed, as [G, N / 8]")
