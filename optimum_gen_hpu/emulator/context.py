"""What the emulator knows about the calling thread."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from .meter import Meter

if TYPE_CHECKING:
    from .graphs import HPUGraph
    from .placement import Call
    from .recorder import Recorder
    from .streams import Stream


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.strict = False
        self.recorder: Recorder | None = None
        # Outlasts `recorder` when a capture fails, until that capture is cleaned up.
        self.open_graph: HPUGraph | None = None
        self.observers = 0
        # Identifies one unbroken stretch of observation. Host tags hold only within it.
        self.scope = object()
        self.call: Call | None = None
        self.stream: Stream | None = None
        self.pending_ops: list[int] = []
        # Ops launched one by one in eager mode, so far.
        self.eager_ops = 0
        # One for each open `measure()` block.
        self.meters: list[Meter] = []
        # The line that a compiled graph's current op was traced from. The stack no longer shows it.
        self.traced_line: str | None = None

    @property
    def observed(self) -> bool:
        return self.strict or self.recorder is not None


thread = ThreadState()


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide the emulator's own tensor work from strict mode and from capture."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield
