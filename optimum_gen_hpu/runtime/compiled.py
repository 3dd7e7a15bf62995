"""Eager mode's counterpart of a captured graph."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

Checkpoint = Callable[[], Callable[[], None]]  # saves what a body changes, and returns how to restore it


def compile_body(
    body: Callable[..., Any], args: tuple[Any, ...], checkpoint: Checkpoint
) -> Callable[..., Any]:
    """Trace the body's ops once, as a capture does, and compile that list.

    Dynamo then never sees the model's Python, so there is no graph break and no guard that could fail.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    restore = checkpoint()
    # The user may have compiled part of the model.
    with torch.compiler.set_stance("force_eager"), _functional_collectives():
        ops = make_fx(lambda *inputs: body(*inputs))(*args)
    restore()
    options: dict[str, Any] = {"force_static_compile": True}
    return torch.compile(ops.forward, backend="hpu_backend", dynamic=False, fullgraph=True, options=options)


@contextlib.contextmanager
def _functional_collectives() -> Iterator[None]:
    """torch.distributed's own calls record a process group object, which cannot be compiled."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        yield
        return
    functional = importlib.import_module("torch.distributed._functional_collectives")

    def all_reduce(tensor: torch.Tensor, op: Any = None, group: Any = None, async_op: bool = False) -> None:
        name = functional.REDUCE_OP_TO_STR[op or torch.distributed.ReduceOp.SUM]
        tensor.copy_(functional.all_reduce(tensor, name, group or torch.distributed.group.WORLD))

    def all_gather(parts: Any, tensor: torch.Tensor, group: Any = None, async_op: bool = False) -> None:
        functional.all_gather_inplace(parts, tensor, group or torch.distributed.group.WORLD)

    with mock.patch.multiple(torch.distributed, all_reduce=all_reduce, all_gather=all_gather):
        yield
