"""The states of recurrent layers: a fixed size for each sequence, whatever its length."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optimum_gen_hpu.runtime.kernels import take_lines

from .groups import StateLines


class StateKey(NamedTuple):
    kind: str  # "scan", or what keeps its latest inputs: "conv", "window", "indexer" or "compressor"
    layer: int
    number: int = 0  # a layer may have several of a kind


class StateShape(NamedTuple):
    size: tuple[int, ...]  # of one sequence's
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return math.prod(self.size) * self.dtype.itemsize


class RecurrentStates:
    """Each state is [lines, ...]. See `StateLines` for what the lines hold."""

    def __init__(
        self, shapes: Mapping[StateKey, StateShape], lines: StateLines, device: torch.device
    ) -> None:
        self.lines = lines
        self.tensors = {
            key: torch.zeros(lines.total, *shape.size, dtype=shape.dtype, device=device)
            for key, shape in shapes.items()
        }

    @property
    def parts(self) -> list[tuple[torch.dtype, int]]:
        """The dtype and the size of each tensor that `read_lines` gives for one line."""
        return [(tensor.dtype, tensor.shape[1:].numel()) for tensor in self.tensors.values()]

    def read_lines(self, lines: Tensor) -> list[Tensor]:
        return [take_lines(tensor, lines) for tensor in self.tensors.values()]

    def write_lines(self, lines: Tensor, states: Sequence[Tensor]) -> None:
        for tensor, state in zip(self.tensors.values(), states, strict=True):
            tensor.index_copy_(0, lines, state.view(-1, *tensor.shape[1:]))

    def copy_line(self, numbers: Tensor) -> None:
        """`numbers` is [2]: the source and the target."""
        source, target = numbers.split(1)
        self.write_lines(target, self.read_lines(source))


class StateAccess:
    """The states as one forward pass sees them. `slots` is [B], and `positions` and `real` are [B, Q].

    A `fresh` pass starts its sequences, so what earlier ones left in their slots is never read. A step that
    checks drafts keeps the state after each token (`by_token`), since any of them may be the last to count.
    """

    def __init__(
        self,
        states: RecurrentStates,
        slots: Tensor,
        positions: Tensor,
        real: Tensor,
        fresh: bool,
        by_token: bool = False,
    ) -> None:
        self.real = real
        self.by_token = by_token and real.shape[1] > 1
        self._tensors = states.tensors
        self._fresh = fresh
        self._counts = real.long().sum(1)
        lines = states.lines
        self._read_lines = written = slots
        if lines.per_slot > 1:
            firsts = slots * lines.per_slot
            self._read_lines = firsts + positions[:, 0] % lines.per_slot
            ends = positions.T + 1 if self.by_token else positions[:, 0] + self._counts
            written = firsts + ends % lines.per_slot
        is_kept = real.T if self.by_token else real[:, 0]
        self._written_lines = torch.where(is_kept, written, lines.spare).flatten()

    def read(self, key: StateKey) -> Tensor | None:
        """[B, ...], or None at a sequence's start."""
        return None if self._fresh else take_lines(self._tensors[key], self._read_lines)

    def write(self, key: StateKey, state: Tensor | Sequence[Tensor]) -> None:
        """[B, ...], or with `by_token` one of those for each token."""
        stored = self._tensors[key]
        joined = state if isinstance(state, Tensor) else torch.cat(list(state))
        stored.index_copy_(0, self._written_lines, joined.to(stored.dtype))

    def extend(self, key: StateKey, inputs: Tensor, kept: int) -> Tensor:
        """Put the `kept` earlier inputs of a convolution before these, [B, C, Q], and keep the latest."""
        earlier = self.read(key)
        if earlier is None:
            earlier = inputs.new_zeros(*inputs.shape[:2], kept)
        joined = torch.cat([earlier.to(inputs.dtype), inputs], dim=2)
        if inputs.shape[2] == 1:
            self.write(key, joined[:, :, 1:])
        elif self.by_token:
            self.write(key, [joined[:, :, fed : fed + kept] for fed in range(1, inputs.shape[2] + 1)])
        else:
            latest = self._counts[:, None, None] + torch.arange(kept, device=inputs.device)
            self.write(key, joined.gather(2, latest.expand(-1, inputs.shape[1], -1)))
        return joined
