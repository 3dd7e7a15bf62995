"""Recognises a full card, and leaves the card fit for another try after a pass has raised.

The bridge reports a full card as a plain RuntimeError, often about something else.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from optimum_gen_hpu.errors import first_line

from .bridge import flush, hpu

# The messages for a tensor and for a recipe's workspace. Both may follow a line about the launch thread.
_FAILED_ALLOCATION = re.compile(r"Allocation failed for size|workspace Allocation of size")
# A launch that could not allocate leaves its outputs unmade, and their next use finds that.
_MISSING_OUTPUT = "tensor_data is empty"
# The lazy bridge puts two lines with this ending before the cause of a failed launch.
_PREAMBLE_END = "$HABANA_LOGS/ for details"
_MOST_WAITS = 8  # eager mode has three queues, and each keeps one error at a time
_ADVICE = (
    "Lower `kv_cache_bytes`, the batch size or the length of prompts; "
    "if the weights do not fit, quantize them or use more cards."
)


class DeviceOutOfMemoryError(torch.OutOfMemoryError):
    """The card is full. The bridge's own error is this one's `__cause__`."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether it is certain that memory has run out. A faulty graph can leave a missing output too."""
    if isinstance(error, DeviceOutOfMemoryError) and error.__cause__ is not None:
        return is_out_of_memory(error.__cause__)
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_FAILED_ALLOCATION.search(str(error)))


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Turn the bridge's errors for a full card into `DeviceOutOfMemoryError`. It is also a decorator."""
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


def recover(error: Exception) -> str:
    """Drain the card's queues after a failed pass, and return the error's cause in one line.

    The bridge compiles and runs in other threads, and raises their errors at some later op. A kernel that
    fails in each layer would otherwise fail the next try too. A lack of memory is no fault of the pass, and
    is raised again.
    """
    if is_out_of_memory(error):
        raise error
    for _ in range(_MOST_WAITS):
        try:
            flush()
            hpu.synchronize()
            break
        except RuntimeError as later:
            if is_out_of_memory(later):
                raise
    return f"{type(error).__name__}: {first_line(str(error).rpartition(_PREAMBLE_END)[2])}"
