"""Runs an op that eager mode gives its real kernel only inside `torch.compile`, by compiling it alone."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor, overrides
from torch._ops import OpOverload
from torch.utils import _python_dispatch as dispatch
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from .bridge import internal
from .compiled import compile_statically
from .kernels import without_autocast

_Mode = TypeVar("_Mode")
_STRICT_MODE = "optimum_gen_hpu.emulator.observing.observer"


def run_compiled(op: OpOverload, *args: object, **kwargs: object) -> Tensor:
    """Run the op, without autocast. A dispatch mode, such as our tracer, sees just the op itself."""
    if torch.compiler.is_dynamo_compiling():
        return op(*args, **kwargs)
    with without_autocast():
        return op(*args, **kwargs) if internal.is_lazy() else _run_alone(op, args, kwargs)


def _run_alone(op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> Tensor:
    leaves, structure = tree_flatten((args, kwargs))
    watchers = dispatch._get_current_dispatch_mode_stack()
    call_watchers = overrides._get_current_function_mode_stack()
    # Dynamo would trace a function mode, and skips a frame under a dispatch mode or under a trace's stance.
    with (
        _stacked(_of_the_device(watchers), len(watchers), _enter, _leave),
        _stacked(
            _of_the_device(call_watchers), len(call_watchers), overrides._push_mode, overrides._pop_mode
        ),
        torch.compiler.set_stance("default"),
    ):
        function = _compiled(op, structure, tuple(map(_describe, leaves)), torch.is_grad_enabled())
        result = function(*[leaf for leaf in leaves if isinstance(leaf, Tensor)])
    others = [mode for mode in watchers if mode not in _of_the_device(watchers)]
    if not others:
        return result
    # The bridge puts its stand-in for the op at autograd's level, so the modes are told from below that.
    with (
        _stacked([_Answer(result), *others], len(watchers), _enter, _leave),
        torch._C._AutoDispatchBelowAutograd(),
    ):
        return op(*args, **kwargs)


class _Answer(dispatch.TorchDispatchMode):
    """Lies beneath the other modes, and gives the op that they pass down the result that it already has."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self._result = result

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: object = (), kwargs: object = None
    ) -> Tensor:
        return self._result


def _describe(leaf: object) -> Hashable:
    """A constant stays as it is. A tensor becomes a tuple of what dynamo guards on."""
    if not isinstance(leaf, Tensor):
        return leaf
    return (
        type(leaf),
        leaf.dtype,
        leaf.shape,
        leaf.stride(),
        leaf.requires_grad,
        leaf.is_inference(),
        leaf.is_meta,
    )


@functools.cache
def _compiled(
    op: OpOverload, structure: TreeSpec, leaves: tuple[Hashable, ...], with_gradients: bool
) -> Callable[..., Tensor]:
    """Each function gets code of its own, since dynamo compiles one piece of code only a few times."""
    graph = torch.fx.Graph()
    operands = [
        graph.placeholder(f"input_{number}") if isinstance(leaf, tuple) else leaf
        for number, leaf in enumerate(leaves)
    ]
    graph.output(graph.call_function(op, *tree_unflatten(operands, structure)))
    return compile_statically(torch.fx.GraphModule(torch.nn.Module(), graph).forward)


def _of_the_device(modes: Sequence[_Mode]) -> list[_Mode]:
    """The emulator's strict modes. They must see the work that really runs, and keep out of dynamo's way."""
    return [mode for mode in modes if type(mode).__module__ == _STRICT_MODE]


def _enter(mode: dispatch.TorchDispatchMode) -> None:
    """Dynamo goes by flags that entering a mode sets. The emulator's is pushed without them."""
    if _of_the_device([mode]):
        dispatch._push_mode(mode)
    else:
        dispatch.TorchDispatchMode.__enter__(mode)


def _leave() -> dispatch.TorchDispatchMode:
    mode = dispatch._get_current_dispatch_mode_stack()[-1]
    if _of_the_device([mode]):
        dispatch._pop_mode()
    else:
        dispatch.TorchDispatchMode.__exit__(mode, None, None, None)
    return mode


@contextlib.contextmanager
def _stacked(
    modes: Sequence[_Mode], depth: int, push: Callable[[_Mode], None], pop: Callable[[], _Mode]
) -> Iterator[None]:
    """Put `modes` in the place of the `depth` modes that are on one of torch's stacks."""
    displaced = [pop() for _ in range(depth)]
    for mode in modes:
        push(mode)
    try:
        yield
    finally:
        for _ in modes:
            pop()
        for mode in reversed(displaced):
            push(mode)
