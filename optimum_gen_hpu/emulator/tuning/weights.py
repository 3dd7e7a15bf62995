"""Packed copies of weights, shared by the graphs that use them and freed with the last one."""

import threading
from collections.abc import Hashable
from weakref import WeakValueDictionary

import torch

from ..ir import Layout
from . import budget, onednn
from .watch import Watch, can_watch

# Packing costs many products. A weight whose copies keep going stale before they pay off is left unpacked.
_USES_TO_PAY_OFF = 8
_MAX_WASTED_COPIES = 3

_lock = threading.RLock()
_weights: WeakValueDictionary[Hashable, "Weight"] = WeakValueDictionary()


class Weight:
    """An (outputs, inputs) matrix that outlives the graph."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._watch = tensor, Watch.of(tensor)
        self._packed: torch.Tensor | None = None
        self._packable = True
        self._changes = self._uses = self._wasted = 0

    @staticmethod
    def shared(tensor: torch.Tensor) -> "Weight":
        with _lock:
            weight = _weights.setdefault((id(tensor.untyped_storage()), Layout.of(tensor)), Weight(tensor))
            # Each new graph gets another try, since memory may have been freed.
            weight._packable = True
            return weight

    @property
    def packed_bytes(self) -> int:
        return 0 if self._packed is None else self._tensor.nbytes

    def multiply(self, rows: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return onednn.linear(rows, self._current(), bias)

    def _current(self) -> torch.Tensor:
        with _lock:
            if self._packed is not None and self._watch.changes(self._tensor) != self._changes:
                self._discard()
            if self._packed is None and self._packable:
                self._pack()
            self._uses += 1
            return self._tensor if self._packed is None else self._packed

    def _discard(self) -> None:
        self._packed = None
        self._wasted = self._wasted + 1 if self._uses < _USES_TO_PAY_OFF else 0
        self._packable = self._wasted < _MAX_WASTED_COPIES

    def _pack(self) -> None:
        self._packable = False
        if not can_watch(self._tensor) or not budget.allows(self._tensor.nbytes, packed_bytes()):
            return
        self._changes = self._watch.changes(self._tensor)
        # Packing asks for a writable pointer, so the watch starts after it.
        packed = onednn.pack(self._tensor)
        if self._watch.arm(self._tensor):
            self._packed, self._uses = packed, 0


def packed_bytes() -> int:
    with _lock:
        return sum(weight.packed_bytes for weight in _weights.values())
