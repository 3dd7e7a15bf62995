"""Recognises a full card, and leaves the card fit for another try after a pass has raised.

The bridge reports a full card as a plain RuntimeError, often about something else.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from optimum_gen_hpu.errors import first_line

from .bridge import core, hpu, internal

# For a tensor, and for a recipe's workspace. Both may follow a line about the launch thread.
_FAILED_ALLOCATION = re.compile(r"Allocation failed for size|workspace Allocation of size")
# A launch that could not allocate leaves its outputs unmade, and their next use finds that.
_MISSING_OUTPUT = "tensor_data is empty"
_ADVICE = (
    "Lower `kv_cache_bytes`, the batch size or the length of prompts; "
    "if the weights do not fit, quantize them or use more cards."
)


class DeviceOutOfMemoryError(torch.OutOfMemoryError):
    """Its cause is the bridge's own error."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether it is certain that memory has run out. A faulty graph can leave a missing output too."""
    if isinstance(error, DeviceOutOfMemoryError) and error.__cause__ is not None:
        return is_out_of_memory(error.__cause__)
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_FAILED_ALLOCATION.search(str(error)))


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Around device work, or as a decorator."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, DeviceOutOfMemoryError) or not (diagnosis := _diagnosis(error)):
            raise
        raise DeviceOutOfMemoryError(f"{diagnosis} {_ADVICE}") from error


def _diagnosis(error: BaseException) -> str | None:
    text = str(error) if isinstance(error, RuntimeError) else ""
    if _FAILED_ALLOCATION.search(text):
        return "The card is out of memory."
    if _MISSING_OUTPUT in text:
        return (
            "The card is probably out of memory. An earlier launch left no result. "
            'If so, the logs in $HABANA_LOGS say "Allocation failed".'
        )
    return None


# The lazy bridge puts two lines that end so before the cause of a failed launch.
_PREAMBLE_END = "$HABANA_LOGS/ for details"
_MOST_WAITS = 8  # eager mode has three queues, and each keeps one error at a time


def recover(error: Exception) -> str:
    """Returns its cause in one line. A lack of memory is no fault of the pass, and is raised again.

    The bridge compiles and runs in other threads, and raises their errors at some later op. A kernel that
    fails in each layer would otherwise fail the next try too.
    """
    if is_out_of_memory(error):
        raise error
    for _ in range(_MOST_WAITS):
        try:
            if internal.is_lazy():
                core.mark_step()
            hpu.synchronize()
            break
        except RuntimeError as later:
            if is_out_of_memory(later):
                raise
    return f"{type(error).__name__}: {first_line(str(error).rpartition(_PREAMBLE_END)[2])}"
