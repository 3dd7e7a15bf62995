"""The states of recurrent layers: a fixed size for each sequence, whatever its length."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class StateKey(NamedTuple):
    kind: str  # "conv" for a convolution's latest inputs, or "scan"
    layer: int
    number: int = 0  # a layer may have several of a kind


class StateShape(NamedTuple):
    size: tuple[int, ...]  # of one sequence's
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return math.prod(self.size) * self.dtype.itemsize


class RecurrentStates:
    """Each state is [slots + 1, ...]. Rows without a real token write to the last line."""

    def __init__(self, shapes: Mapping[StateKey, StateShape], slots: int, device: torch.device) -> None:
        self.spare_slot = slots
        self.tensors = {
            key: torch.zeros(slots + 1, *shape.size, dtype=shape.dtype, device=device)
            for key, shape in shapes.items()
        }


class StateAccess:
    """The states as one forward pass sees them. `slots` is [B], and `real` [B, Q] marks each row's tokens.

    A `fresh` pass starts its sequences, so what earlier ones left in their slots is never read.
    """

    def __init__(self, states: RecurrentStates, slots: Tensor, real: Tensor, fresh: bool) -> None:
        self.real = real
        self._tensors = states.tensors
        self._slots = slots
        self._fresh = fresh
        self._written_slots = torch.where(real[:, 0], slots, states.spare_slot)
        self._counts = real.long().sum(1)

    def read(self, key: StateKey) -> Tensor | None:
        """[B, ...], or None at a sequence's start."""
        return None if self._fresh else self._tensors[key].index_select(0, self._slots)

    def write(self, key: StateKey, state: Tensor) -> None:
        stored = self._tensors[key]
        stored.index_copy_(0, self._written_slots, state.to(stored.dtype))

    def extend(self, key: StateKey, inputs: Tensor, kept: int) -> Tensor:
        """Put the `kept` earlier inputs of a convolution before these, [B, C, Q], and keep the latest."""
        earlier = self.read(key)
        if earlier is None:
            earlier = inputs.new_zeros(*inputs.shape[:2], kept)
        joined = torch.cat([earlier.to(inputs.dtype), inputs], dim=2)
        if inputs.shape[2] == 1:
            self.write(key, joined[:, :, 1:])
        else:
            latest = self._counts[:, None, None] + torch.arange(kept, device=inputs.device)
            self.write(key, joined.gather(2, latest.expand(-1, inputs.shape[1], -1)))
        return joined
