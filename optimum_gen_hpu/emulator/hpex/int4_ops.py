"""Unpacks 4-bit weights: (value - zero point) x scale. An int32 holds eight values, lowest nibble first."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from optimum_gen_hpu.emulator.machine.refusals import refusal

from .fp8_codes import narrow
from .operand_checks import FP8, WIDE_FLOATS, require_dtype

_PER_WORD = 8
_MOST_DIMENSIONS = 4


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
