"""Our stores behind the interface of transformers' `Cache`."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor
from transformers.cache_utils import Cache

from optimum_gen_hpu.cache.recurrent import StateKey

Update = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


class States(Protocol):
    """The recurrent states of one pass, such as a `StateAccess`."""

    real: Tensor
    by_token: bool  # `write` wants the state after each token

    def read(self, key: StateKey) -> Tensor | None: ...

    def write(self, key: StateKey, state: Tensor | Sequence[Tensor]) -> None: ...

    def extend(self, key: StateKey, inputs: Tensor, kept: int) -> Tensor: ...


class CacheView(Cache):
    """A cache which says that the `new` tokens fill the last of `length` columns.

    Without `update` it hands the new keys and values on to our attention, which stores them itself.
    """

    is_compileable = False
    offloading = False

    def __init__(self, new: int, length: int, update: Update | None, states: States | None) -> None:
        self.layers: list[object] = []
        self._new = new
        self._length = max(length, new)
        self._update = update
        self._states = states

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        return (keys, values) if self._update is None else self._update(layer_idx, keys, values)

    def get_seq_length(self, *_: object, **__: object) -> int:
        return self._length - self._new

    def get_mask_sizes(self, *_: object, **__: object) -> tuple[int, int]:
        return self._length, 0

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> None:
        """Always None, so that a layer calls `update_conv_state` for one token too, not writing in place."""

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int, **_: object
    ) -> Tensor:
        assert self._states is not None
        return self._states.extend(StateKey("conv", layer_idx, state_idx), inputs, conv_kernel_size)

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        assert self._states is not None
        return self._states.read(StateKey("scan", layer_idx, state_idx))

    def update_recurrent_state(
        self, state: Tensor | Sequence[Tensor], layer_idx: int, state_idx: int = 0, **_: object
    ) -> Tensor:
        assert self._states is not None
        self._states.write(StateKey("scan", layer_idx, state_idx), state)
        return state if isinstance(state, Tensor) else state[-1]

    def get_recurrent_states_to_keep(self, *_: object, **__: object) -> int:
        """A layer takes so many last tokens one at a time, and also returns the state before them."""
        return self._new - 1 if self._states is not None and self._states.by_token else 0

    def is_recording_past(self, *_: object, **__: object) -> bool:
        return False
