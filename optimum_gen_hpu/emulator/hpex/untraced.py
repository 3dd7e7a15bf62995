"""Keeps dynamo out of a kernel that is written in Python."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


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
