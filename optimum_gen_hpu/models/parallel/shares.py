"""Which part of each weight one rank holds, and the hooks that join the ranks' parts of a result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from optimum_gen_hpu.models.moe.layers import Stacks
from optimum_gen_hpu.models.quant.matrices import WHOLE
from optimum_gen_hpu.models.quant.modules import Location, linear_sizes
from optimum_gen_hpu.runtime.collectives import all_gather, all_reduce

SHARE = "rank_share"


class Share(NamedTuple):
    """The part of a projection that this rank holds. An embedding's outputs are its tokens."""

    outputs: range
    inputs: range
    all_outputs: int
    all_inputs: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.outputs.start, self.outputs.stop), slice(self.inputs.start, self.inputs.stop)


def set_share(module: nn.Module, share: Share) -> None:
    vars(module)[SHARE] = share


def share_of(module: nn.Module) -> Share | None:
    return vars(module).get(SHARE)


class ExpertShare(NamedTuple):
    """A rank has either a slice of every expert, or some experts whole."""

    inner_outputs: Sequence[slice] = (WHOLE,)  # one after another
    down_inputs: slice = WHOLE
    experts: slice = WHOLE


@dataclass
class Shares:
    """What this rank holds. The share of a projection or an embedding is on its module: see `share_of`."""

    rank: int = 0
    count: int = 1
    vectors: dict[Location, range] = field(default_factory=dict)  # with an entry for each head
    experts: dict[Stacks, ExpertShare] = field(default_factory=dict)
    lines: dict[nn.Module, int] = field(default_factory=dict)  # of an embedding or a head, padding included

    def part(self, size: int) -> range:
        width = -(-size // self.count)
        return range(self.rank * width, (self.rank + 1) * width)

    def cut_outputs(self, module: nn.Module, outputs: range | None = None) -> None:
        all_inputs, all_outputs = _sizes(module)
        share = Share(outputs or self.part(all_outputs), range(all_inputs), all_outputs, all_inputs)
        set_share(module, share)

    def cut_inputs(self, module: nn.Module) -> None:
        all_inputs, all_outputs = _sizes(module)
        set_share(module, Share(range(all_outputs), self.part(all_inputs), all_outputs, all_inputs))


def _sizes(module: nn.Module) -> tuple[int, int]:
    sizes = linear_sizes(module)
    assert sizes is not None
    return sizes


def sum_outputs(module: nn.Module, args: object, output: Tensor | tuple[Tensor, ...]) -> object:
    """An MoE layer may also return its router's logits, which every rank has whole."""
    return (all_reduce(output[0]), *output[1:]) if isinstance(output, tuple) else all_reduce(output)


def gather_outputs(module: nn.Module, args: object, output: Tensor) -> Tensor:
    """Join the ranks' outputs, without the padding that makes their parts equal."""
    share = vars(module)[SHARE]
    return all_gather(output[..., : len(share.outputs)])[..., : share.all_outputs]


def take_own_inputs(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (args[0][..., vars(module)[SHARE].slices[1]], *args[1:])


def take_own_tokens(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Another rank's token looks up the line of zeros that follows this rank's."""
    own = vars(module)[SHARE].outputs
    lines = args[0] - own.start
    return (torch.where((lines >= 0) & (lines < len(own)), lines, len(own)), *args[1:])
