"""Sums and joins over the ranks, on the device. They are captured and replayed like any other op."""

import torch
import torch.distributed as dist
from torch import Tensor

from .bridge import core, internal

# torch 2.13 has renamed it.
GATHER_NAME = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"


def all_reduce(tensor: Tensor) -> Tensor:
    """The sum, in place. In lazy mode an integer goes through float32, so it must stay below 2**24."""
    tensor = tensor.contiguous()
    _flush()
    dist.all_reduce(tensor)
    return tensor


def all_gather(tensor: Tensor) -> Tensor:
    """The ranks' [..., N] tensors side by side, as [..., ranks x N]."""
    lines = tensor.reshape(-1, tensor.shape[-1]).contiguous()
    ranks = dist.get_world_size()
    gathered = torch.empty(ranks * len(lines), lines.shape[1], dtype=lines.dtype, device=lines.device)
    _flush()
    getattr(dist, GATHER_NAME)(gathered, lines)
    return gathered.view(ranks, *lines.shape).transpose(0, 1).reshape(*tensor.shape[:-1], -1)


def _flush() -> None:
    """vllm-gaudi ends the recipe before each collective, to avoid a fault of the bridge."""
    if internal.is_lazy():
        core.mark_step()
