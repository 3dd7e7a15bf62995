"""Sums and joins over the ranks, on the device. They are captured and replayed like any other op."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from .bridge import core, internal


def all_reduce(tensor: Tensor) -> Tensor:
    """The sum, which may overwrite `tensor`. An integer goes through float32, so must stay below 2**24."""
    if not internal.is_lazy():
        tensor = tensor.contiguous()
        dist.all_reduce(tensor)
        return tensor
    whole = _unviewed(tensor)
    core.mark_step()  # vllm-gaudi ends the recipe before each collective, to avoid a fault of the bridge
    dist.all_reduce(whole)
    return whole.view(tensor.shape)


def all_gather(tensor: Tensor, dim: int = -1) -> Tensor:
    """The ranks' tensors side by side along `dim`.

    It is a sum of padded parts, since a captured all_gather is reported to replay stale values.
    """
    size = tensor.shape[dim]
    rank = dist.get_rank()
    later_dims = (0, 0) * (tensor.dim() - 1 - dim % tensor.dim())
    return all_reduce(pad(tensor, (*later_dims, rank * size, (dist.get_world_size() - 1 - rank) * size)))


def own_share(tensor: Tensor, dim: int) -> Tensor:
    """This rank's part of what `all_gather` would give."""
    size = tensor.shape[dim] // dist.get_world_size()
    return tensor.narrow(dim, dist.get_rank() * size, size)


def _unviewed(tensor: Tensor) -> Tensor:
    """The same numbers in a tensor that is no view. Lazy mode spends recipes on writing through a view."""
    base = tensor._base
    if base is None:
        return tensor.contiguous()
    if base.numel() == tensor.numel() and base.is_contiguous() and tensor.is_contiguous():
        return base
    return tensor.clone(memory_format=torch.contiguous_format)
