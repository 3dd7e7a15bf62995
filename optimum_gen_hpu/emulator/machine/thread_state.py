"""What the emulator knows about the calling thread, and how it hides its own work from torch's tracers."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from .counts import Meter

# Of a torch function or an ATen op.
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class EmulatorMode(TorchDispatchMode):
    """A dispatch mode of the emulator itself. Unlike a user's mode, it sees the ops that lazy mode hides."""


class OpenCapture(Protocol):
    """What the rest of the emulator needs from the recorder of a capture in progress."""

    # The refusal that ended the capture, if any.
    error: Exception | None

    def is_temporary(self, tensor: torch.Tensor) -> bool: ...

    def add_literal(self, tensor: torch.Tensor) -> None: ...

    def run(
        self,
        op: OpOverload,
        args: Args,
        kwargs: Kwargs,
        written: list[torch.Tensor],
        kernel: Callable[..., Any] | None,
    ) -> Any: ...


class WeightlessCard(Protocol):
    """What the rest of the emulator needs from a card whose tensors have no values."""

    memory: int
    allocated: int

    def end_recipe(self) -> None: ...


@dataclass
class OpenRecipe:
    """What the ops since the last flush have in them that some later ops cannot share a recipe with."""

    joined: WeakSet[torch.UntypedStorage] = field(default_factory=WeakSet)  # int64 from `cat` or `stack`
    workspace: int = 0  # bytes, of its masked attention
    has_experts: bool = False
    has_many_dimensions: bool = False


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.strict = False
        self.recorder: OpenCapture | None = None
        self.weightless: WeightlessCard | None = None
        self.observers = 0
        # Identifies one unbroken stretch of observation. A tensor's host tag is valid only within it.
        self.scope = object()
        self.pending_ops: list[int] = []
        self.recipe = OpenRecipe()
        # Ops launched one by one in eager mode, so far.
        self.eager_ops = 0
        # Whether a graph of `hpu_backend` is running.
        self.in_compiled_graph = False
        # One meter for each open `measure()` block.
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


def untraced(function: _Function) -> _Function:
    """Dynamo compiles any frame that starts between its graphs, even one that the dispatcher calls.

    `torch.compiler.disable` would prevent that too, but it imports dynamo, which takes seconds.
    """
    frames = torch._C._dynamo.eval_frame
    # The hook is private to torch. Without it the results are the same, with more compilations.
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
