"""Checks of dtype and shape that the quantized kernels share. They need no values."""

from collections.abc import Sequence

import torch

from optimum_gen_hpu.emulator.machine.refusals import refusal

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
WIDE_FLOATS = (torch.float32, torch.bfloat16)


def require_dtype(op: str, name: str, dtype: torch.dtype | None, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise refusal(op, f"{name} must be {' or '.join(map(str, allowed))}, not {dtype}")


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size == full or size == 1 for size, full in pairs)


def require_broadcast(op: str, name: str, shape: Sequence[int], target: Sequence[int]) -> None:
    if not broadcasts_to(shape, target):
        raise refusal(op, f"{name} has shape {list(shape)}, which does not broadcast to {list(target)}")
