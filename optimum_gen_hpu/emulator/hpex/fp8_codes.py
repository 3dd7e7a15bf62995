"""Converts between FP8 codes and float32, as the emulated chip does."""

import functools

import torch
from torch import Tensor

from optimum_gen_hpu.emulator.machine.chip import check_fp8_codes, largest_fp8


def widen(what: str, codes: Tensor) -> Tensor:
    """To float32, by table. torch's own cast is not vectorized, and takes several times as long."""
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
