"""Forward hooks that turn a rank's part of a result into the whole. They act on any kind of projection."""

import torch
from torch import Tensor, nn

from optimum_gen_hpu.runtime.collectives import all_gather, all_reduce

from .shares import SHARE


def sum_outputs(module: nn.Module, args: object, output: Tensor | tuple[Tensor, ...]) -> object:
    """A block of experts may also return its router's logits, which every rank has whole."""
    return (all_reduce(output[0]), *output[1:]) if isinstance(output, tuple) else all_reduce(output)


def gather_outputs(module: nn.Module, args: object, output: Tensor) -> Tensor:
    """Without the padding that makes the ranks' parts equal."""
    share = vars(module)[SHARE]
    return all_gather(output[..., : len(share.outputs)])[..., : share.all_outputs]


def take_own_inputs(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (args[0][..., vars(module)[SHARE].slices[1]], *args[1:])


def take_own_tokens(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Another rank's token looks up the line of zeros that follows this rank's."""
    own = vars(module)[SHARE].outputs
    lines = args[0] - own.start
    return (torch.where((lines >= 0) & (lines < len(own)), lines, len(own)), *args[1:])
