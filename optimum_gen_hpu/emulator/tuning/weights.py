"""Packed copies of weights, shared by the graphs that use them and freed with the last one."""

import threading
from collections.abc import Hashable, Sequence
from weakref import WeakValueDictionary

import torch

from optimum_gen_hpu.emulator.program.ir import Layout

from . import budget, half, onednn
from .product_kernel import ProductKernel
from .watch import Watch, can_watch

# Packing costs many products. A weight whose copies keep going stale before they pay off is left unpacked.
_USES_TO_PAY_OFF = 64
_MAX_WASTED_COPIES = 3

_lock = threading.RLock()
_weights: WeakValueDictionary[Hashable, "Weight"] = WeakValueDictionary()


class Weight:
    """(outputs, inputs) matrices that outlive the graph, packed one below the other."""

    def __init__(self, parts: Sequence[torch.Tensor]) -> None:
        self.packed_bytes = 0
        self._parts = [(tensor, Watch.of(tensor)) for tensor in parts]
        self._packed: ProductKernel | None = None
        self._packable = True
        self._many_rows = False
        self._changes = self._uses = self._wasted = 0

    def __del__(self) -> None:
        for tensor, watch in self._parts if self._packed else ():
            watch.disarm(tensor)

    @staticmethod
    def shared(parts: Sequence[torch.Tensor], many_rows: bool) -> "Weight":
        key = tuple((id(tensor.untyped_storage()), Layout.of(tensor)) for tensor in parts)
        with _lock:
            weight = _weights.setdefault(key, Weight(parts))
            # Each new graph gets another try, since memory may have been freed.
            weight._packable = True
            weight._many_rows |= many_rows
            return weight

    def packed(self) -> ProductKernel | None:
        """A kernel on a copy that is up to date, or None if the weight has to be read in place."""
        with _lock:
            if self._packed and self._count_changes() != self._changes:
                self._discard()
            if not self._packed and self._packable:
                self._pack()
            self._uses += 1
            return self._packed

    def _count_changes(self) -> int:
        return sum(watch.changes(tensor) for tensor, watch in self._parts)

    def _discard(self) -> None:
        self._packed = None
        self.packed_bytes = 0
        self._wasted = self._wasted + 1 if self._uses < _USES_TO_PAY_OFF else 0
        self._packable = self._wasted < _MAX_WASTED_COPIES

    def _pack(self) -> None:
        self._packable = False
        tensors = [tensor for tensor, _ in self._parts]
        size = sum(tensor.nbytes for tensor in tensors)
        if not all(map(can_watch, tensors)) or not budget._has_room(size, packed_bytes()):
            return
        self._changes = self._count_changes()
        whole = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
        if packed := half.pack_in_16_bits(whole):
            size //= 2
        elif self._many_rows:  # one row reads the original as fast as it would a copy of the same size
            packed = onednn.pack_for_onednn(whole)
        # Packing may ask for a writable pointer, so the watch starts after it.
        if packed and all(watch.arm(tensor) for tensor, watch in self._parts):
            self._packed = packed
            self.packed_bytes = size
            self._uses = 0


def packed_bytes() -> int:
    with _lock:
        return sum(weight.packed_bytes for weight in _weights.values())
