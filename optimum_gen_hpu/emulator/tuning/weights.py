"""Packed copies of weights, shared by the graphs that use them and freed with the last one."""

import threading
from collections.abc import Hashable
from weakref import WeakValueDictionary

import torch

from ..ir import Layout
from . import budget, half, onednn
from .kernel import Kernel
from .watch import Watch, can_watch

# Packing costs many products. A weight whose copies keep going stale before they pay off is left unpacked.
_USES_TO_PAY_OFF = 64
_MAX_WASTED_COPIES = 3

_lock = threading.RLock()
_weights: WeakValueDictionary[Hashable, "Weight"] = WeakValueDictionary()


class Weight:
    """An (outputs, inputs) matrix that outlives the graph."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.packed_bytes = 0
        self._tensor, self._watch = tensor, Watch.of(tensor)
        self._packed: Kernel | None = None
        self._packable, self._many_rows = True, False
        self._changes = self._uses = self._wasted = 0

    def __del__(self) -> None:
        if self._packed:
            self._watch.disarm(self._tensor)

    @staticmethod
    def shared(tensor: torch.Tensor, many_rows: bool) -> "Weight":
        with _lock:
            weight = _weights.setdefault((id(tensor.untyped_storage()), Layout.of(tensor)), Weight(tensor))
            # Each new graph gets another try, since memory may have been freed.
            weight._packable = True
            weight._many_rows |= many_rows
            return weight

    def multiply(
        self, in_place: Kernel, rows: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return (self._current() or in_place)(rows, bias)

    def _current(self) -> Kernel | None:
        with _lock:
            if self._packed and self._watch.changes(self._tensor) != self._changes:
                self._discard()
            if not self._packed and self._packable:
                self._pack()
            self._uses += 1
            return self._packed

    def _discard(self) -> None:
        self._packed, self.packed_bytes = None, 0
        self._wasted = self._wasted + 1 if self._uses < _USES_TO_PAY_OFF else 0
        self._packable = self._wasted < _MAX_WASTED_COPIES

    def _pack(self) -> None:
        self._packable = False
        tensor = self._tensor
        if not can_watch(tensor) or not budget.allows(tensor.nbytes, packed_bytes()):
            return
        self._changes = self._watch.changes(tensor)
        packed, size = half.pack(tensor), tensor.nbytes // 2
        # One row reads the original as fast as it would a copy of the same size.
        if not packed and self._many_rows:
            packed, size = onednn.pack(tensor), tensor.nbytes
        # Packing may ask for a writable pointer, so the watch starts after it.
        if packed and self._watch.arm(tensor):
            self._packed, self.packed_bytes, self._uses = packed, size, 0


def packed_bytes() -> int:
    with _lock:
        return sum(weight.packed_bytes for weight in _weights.values())
