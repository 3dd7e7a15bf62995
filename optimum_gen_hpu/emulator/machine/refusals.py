"""The emulator's one error, and the line of the caller's code that it blames."""

import functools
import sys
from types import FrameType

from .thread_state import thread

_PLUMBING = ("optimum_gen_hpu.emulator.", "torch.", "numpy.", "contextlib.")


class EmulationError(RuntimeError):
    """The code would fail on a Gaudi, or be silently wrong or slow there."""


def user_frame() -> FrameType:
    """The innermost frame that belongs neither to the emulator nor to torch."""
    frame = sys._getframe(1)
    while frame.f_back and _is_plumbing(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame


@functools.cache
def _is_plumbing(module: str | None) -> bool:
    return f"{module}.".startswith(_PLUMBING)


def called_by_optimum_habana() -> bool:
    return user_frame().f_globals.get("__name__", "").startswith("optimum.habana.")


def user_line() -> str:
    frame = user_frame()
    return thread.traced_line or f"{frame.f_code.co_filename}:{frame.f_lineno}"


def refusal(what: object, why: str) -> EmulationError:
    """Build the error for `what`, and end the capture in progress, if any.

    The capture keeps the error, so a body that swallows it cannot leave half a graph behind.
    """
    error = EmulationError(f"{what} at {user_line()}: {why}")
    if thread.recorder is not None:
        thread.recorder.error = error
        thread.recorder = None
    return error
