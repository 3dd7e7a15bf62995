"""Notices writes to a tensor's memory, including those through `.data`, which no version counter sees.

It uses torch's copy-on-write mark. A lazy clone marks the storage, and torch clears the mark whenever
anything asks for a writable pointer. The clone is dropped at once, so clearing the mark copies nothing.
"""

from functools import cache

import torch


class Watch:
    """There is one mark per storage, so all who watch a storage share one count."""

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
    """Not memory that others can write behind torch's back: mapped files, shared memory, NumPy arrays."""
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
