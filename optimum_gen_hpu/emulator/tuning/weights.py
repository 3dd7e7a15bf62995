"""Packed copies of weights, shared by the graphs that use them and freed with the last one."""

import re
import threading
from collections.abc import Hashable, Sequence
from functools import cache
from pathlib import Path
from weakref import WeakValueDictionary

import torch

from optimum_gen_hpu.emulator.machine.process_memory import mem_get_info
from optimum_gen_hpu.emulator.program.ir import Layout

from . import kernels
from .kernels import ProductKernel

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
        if not all(map(can_watch, tensors)) or not _has_room(size, packed_bytes()):
            return
        self._changes = self._count_changes()
        whole = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
        if packed := kernels.pack_in_16_bits(whole):
            size //= 2
        elif self._many_rows:  # one row reads the original as fast as it would a copy of the same size
            packed = kernels.pack_for_onednn(whole)
        # Packing may ask for a writable pointer, so the watch starts after it.
        if packed and all(watch.arm(tensor) for tensor, watch in self._parts):
            self._packed = packed
            self.packed_bytes = size
            self._uses = 0


def packed_bytes() -> int:
    with _lock:
        return sum(weight.packed_bytes for weight in _weights.values())


class Watch:
    """Notices writes to a tensor's memory, including those through `.data`, which no version counter sees.

    It uses torch's copy-on-write mark. A lazy clone marks the storage, and torch clears the mark whenever
    anything asks for a writable pointer. The clone is dropped at once, so clearing the mark copies nothing.
    There is one mark per storage, so all who watch a storage share one count.
    """

    def __init__(self) -> None:
        self._changes = 0

    @staticmethod
    def of(tensor: torch.Tensor) -> "Watch":
        return vars(tensor.untyped_storage()).setdefault("_emulator_watch", Watch())

    def changes(self, tensor: torch.Tensor) -> int:
        """A number that rises if the memory may have been written since `arm`."""
        if not _is_marked(tensor):
            self._changes += 1
        return self._changes

    def arm(self, tensor: torch.Tensor) -> bool:
        """Start watching, if that is possible. Call `changes` first, or an earlier write is forgotten."""
        try:
            torch._lazy_clone(tensor)
        except RuntimeError:
            return False
        return True

    def disarm(self, tensor: torch.Tensor) -> None:
        """torch fails an internal assertion if a marked storage is resized and then written."""
        if _is_marked(tensor):
            tensor.untyped_storage().data_ptr()


def can_watch(tensor: torch.Tensor) -> bool:
    """False for memory that can be written without torch: mapped files, shared memory and NumPy arrays."""
    storage = tensor.untyped_storage()
    return _mark_works() and storage.resizable() and not storage.is_shared()


def _is_marked(tensor: torch.Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


@cache
def _mark_works() -> bool:
    """The mark is private to torch, so its behaviour is checked and not assumed."""
    probe = torch.zeros(2, device="cpu")
    address = probe.data_ptr()
    try:
        torch._lazy_clone(probe)
        marked = _is_marked(probe)
        probe.data[1] = 1
        return marked and not _is_marked(probe) and probe.data_ptr() == address
    except (AttributeError, RuntimeError):
        return False


def _has_room(extra: int, held: int) -> bool:
    """Packed weights take at most half of the memory that would be free without them."""
    return held + extra <= free_bytes() - extra


def free_bytes() -> int:
    within_limit = mem_get_info()[0]
    try:
        available = re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
    except OSError:
        return within_limit
    return min(within_limit, int(available[1]) * 1024) if available else within_limit
