"""Facts about tensors' memory. They are kept on the storage, so that every view shares them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor

from .refusals import refusal
from .thread_state import thread, unobserved


@dataclass(eq=False)
class Download:
    """A non-blocking copy to the host."""

    landed: bool = False


@dataclass
class Tag:
    """`host_in` is the thread's `scope` in which the memory was seen to be the host's."""

    host_in: object = None
    download: Download | None = None
    freed_by: str | None = None
    pinned: bool = False


_UNTAGGED = Tag()
# Lets a graph skip looking through its weights when nothing was freed since it last looked.
free_count = 0


def _read_tag(tensor: torch.Tensor) -> Tag:
    # transformers builds masks with vmap, whose wrappers have no storage of their own.
    while is_functorch_wrapped_tensor(tensor):
        tensor = get_unwrapped(tensor)
    return getattr(tensor.untyped_storage(), "_emulator_tag", _UNTAGGED)


def _own_tag(storage: torch.UntypedStorage) -> Tag:
    return vars(storage).setdefault("_emulator_tag", Tag())


def on_host(tensor: torch.Tensor) -> bool:
    return _read_tag(tensor).host_in is thread.scope


def mark_host(tensor: torch.Tensor, download: Download | None = None) -> None:
    tag = _own_tag(tensor.untyped_storage())
    tag.host_in = thread.scope
    tag.download = download


def mark_host_memory(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    _own_tag(storage).host_in = thread.scope
    return storage


def mark_device(tensor: torch.Tensor) -> None:
    _own_tag(tensor.untyped_storage()).host_in = None


def mark_pinned(tensor: torch.Tensor) -> torch.Tensor:
    _own_tag(tensor.untyped_storage()).pinned = True
    return tensor


def is_pinned(tensor: torch.Tensor) -> bool:
    return _read_tag(tensor).pinned


def download_into(tensor: torch.Tensor) -> Download | None:
    return _read_tag(tensor).download


def poison(storage: torch.UntypedStorage) -> None:
    """Set every bit, which reads as NaN in each float type and as -1 in signed integers."""
    with unobserved():
        torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).fill_(0xFF)


def free(storage: torch.UntypedStorage, cause: str) -> None:
    global free_count
    poison(storage)
    _own_tag(storage).freed_by = cause
    free_count += 1


def check_readable(what: object, tensor: torch.Tensor) -> None:
    tag = _read_tag(tensor)
    if tag.freed_by:
        raise refusal(what, f"this tensor's data was freed by {tag.freed_by}")
    if tag.download and not tag.download.landed:
        raise refusal(
            what,
            "this tensor is the target of a non-blocking copy that may not have landed. Synchronize "
            "an event recorded after the copy, on the same stream, before using it",
        )


def is_partial(tensor: torch.Tensor) -> bool:
    """Whether the tensor leaves out some of its storage, as a slice does."""
    return tensor.numel() * tensor.element_size() < tensor.untyped_storage().nbytes()


def is_view(tensor: torch.Tensor) -> bool:
    # Inference mode does not track views, so the geometry has to tell as well.
    return tensor._is_view() or tensor.numel() * tensor.element_size() != tensor.untyped_storage().nbytes()


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among `values`, looking into lists, tuples and dicts."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
        elif isinstance(value, dict):
            found += tensors_in(value.values())
    return found
