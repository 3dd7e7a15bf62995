"""Supplies `index_copy` for FP8 tensors, which a card has and torch's CPU build lacks."""

import functools
import warnings

import torch
from torch import Tensor

from .operand_checks import FP8
from .untraced import untraced


@untraced
def index_copy_(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """This goes through the `out=` overload, which keeps torch's own kernel."""
    if target.dtype in FP8 and source.dtype == target.dtype:
        codes = target.view(torch.uint8)
        torch.index_copy(codes, dim, index, source.view(torch.uint8), out=codes)
        return target
    return torch.index_copy(target, dim, index, source, out=target)


@untraced
def _index_copy(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return index_copy_(target.clone(memory_format=torch.contiguous_format), dim, index, source)


@functools.cache
def register_index_copy() -> torch.library.Library:
    """torch picks a kernel by device and not by dtype, so these replace the CPU's for every dtype."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        library.impl("index_copy_", index_copy_, "CPU")
        library.impl("index_copy", _index_copy, "CPU")
    return library
