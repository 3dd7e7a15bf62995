"""The two torch modes through which strict mode and graph capture see tensor work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, overrides
from torch._ops import OpOverload
from torch.utils import _python_dispatch

from optimum_gen_hpu.emulator.machine.counts import Meter, Work
from optimum_gen_hpu.emulator.machine.emulated_device import device
from optimum_gen_hpu.emulator.machine.storage_tags import (
    check_readable,
    mark_host,
    mark_host_memory,
    on_host,
    tensors_in,
)
from optimum_gen_hpu.emulator.machine.thread_state import Args, Kwargs, thread, unobserved
from optimum_gen_hpu.emulator.program.ir import decompose, describe

from . import placement
from .execution import Execution
from .op_checks import check_dtype
from .placement import CARD, GET_DEVICE, HOST, TorchCall, names_host, running
from .reported_forms import UNFOLD


class _OpObserver(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch imports dynamo and enters a guard around every op.
        return False

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        info = describe(op)
        with torch._C.DisableTorchFunction():
            if not thread.observed:
                return op(*args, **kwargs)
            if info.composite:
                return decompose(self, op, args, kwargs)
            if op is torch.ops.aten.set_.source_Storage and on_host(args[0]):
                # `torch.ByteTensor(storage)`, in which `torch.distributed` sends objects.
                mark_host_memory(args[1])
            if op is torch.ops.aten.unfold.default and device.lazy and not on_host(args[0]):
                UNFOLD.refuse(op)
            if op is torch.ops.aten.expand.default and not on_host(args[0]):  # on a card it is a kernel
                check_dtype(op, info, [args[0]], [])
            if info.free and op is not torch.ops.aten.lift_fresh.default:
                return op(*args, **kwargs)
            return Execution(op, info, args, kwargs).run()


class _CallObserver(overrides.TorchFunctionMode):
    """Sees what never reaches the dispatcher: some host reads, and how a device was spelled."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if not thread.observed:
            return func(*args, **(kwargs or {}))
        return _HANDLERS.get(func, _run)(func, args, kwargs or {})


def _run(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    outer = running.call
    call = TorchCall.of(func, args, kwargs)
    running.call = call
    try:
        result = func(*args, **kwargs)
        if call.to_host is not None and isinstance(result, Tensor) and on_host(result) != call.to_host:
            # torch skipped the copy, since to it both sides are the CPU.
            result = result.to(result.dtype, copy=True)
        computed = args[0] if func is Tensor.__setitem__ else result
        if isinstance(computed, Tensor) and torch.is_grad_enabled() and computed.requires_grad:
            _route_gradients((*args, *kwargs.values()), computed)
        return result
    finally:
        running.call = outer


def _route_gradients(args: Args, result: Tensor) -> None:
    for source in args:
        if isinstance(source, Tensor) and source.requires_grad and on_host(source) != on_host(result):
            placement.send_gradient_back(source, result, _move)


def _move(tensor: Tensor, to_host: bool) -> Tensor:
    return _run(Tensor.to, (tensor, HOST if to_host else CARD), {})


def _note_read(what: str, tensors: list[Tensor]) -> None:
    for tensor in tensors:
        check_readable(what, tensor)
        if tensor.is_cpu and not on_host(tensor):
            device.wait(what)


def _read(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    _note_read(f"Tensor.{func.__name__}", [args[0]])
    with unobserved():
        return func(*args, **kwargs)


def _build(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """`torch.tensor([a, b])` reads each tensor in the list."""
    _note_read(f"torch.{func.__name__}", tensors_in(arg for arg in args if isinstance(arg, (list, tuple))))
    result = _run(func, args, kwargs)
    if result.is_meta and args and not isinstance(args[-1], Tensor):
        # torch announces a literal on every device but this one.
        return torch.ops.aten.lift_fresh.default(result)
    return result


def _device_of(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> torch.device:
    return HOST if on_host(args[0]) else func(*args)


def _parse_to(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """`Module.to` turns "cpu" into a device object, which must still mean the host."""
    target, *rest = func(*args, **kwargs)
    return (HOST if names_host(args[0] if args else kwargs.get("device")) else target, *rest)


def _deepcopy(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Tensor:
    if not on_host(args[0]):
        return _run(func, args, kwargs)
    copy = _read(func, args, kwargs)
    mark_host(copy)
    return copy


def _one_hot(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Tensor:
    """The CPU's version reads the labels to validate them. A Gaudi's kernel does not."""
    classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
    if classes < 0 or not args or on_host(args[0]):
        return _run(func, args, kwargs)
    return _run(lambda labels: (labels[..., None] == torch.arange(classes)).long(), args[:1], {})


def _can_take_data(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> bool:
    """A lazy tensor is of another type than the host's, so `Module.to` makes new parameters, untied."""
    return func(*args) and (on_host(args[0]) == on_host(args[1]) or not device.lazy)


_READERS = (
    Tensor.tolist,
    Tensor.numpy,
    Tensor.__array__,
    Tensor.__repr__,
    Tensor.__format__,
    Tensor.__dlpack__,
    Tensor.__reduce_ex__,
)
_HANDLERS: dict[Any, Callable[[Any, Args, Kwargs], Any]] = {
    **dict.fromkeys(_READERS, _read),
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor), _build),
    GET_DEVICE: _device_of,
    torch._C._nn._parse_to: _parse_to,
    torch._has_compatible_shallow_copy_type: _can_take_data,
    Tensor.__deepcopy__: _deepcopy,
    torch.nn.functional.one_hot: _one_hot,
}


def _push_modes() -> None:
    # Pushed directly: entering a dispatch mode also sets flags that all threads share.
    overrides._push_mode(_CallObserver())
    _python_dispatch._push_mode(_OpObserver())


def _pop_modes() -> None:
    _remove(_OpObserver, _python_dispatch._pop_mode, _python_dispatch._push_mode)
    _remove(_CallObserver, overrides._pop_mode, overrides._push_mode)


def _remove(kind: type, pop: Callable[[], Any], push: Callable[[Any], None]) -> None:
    """Take our mode off a stack, on which the caller may since have put modes of its own."""
    above = []
    while not isinstance(mode := pop(), kind):
        above.append(mode)
    for mode in reversed(above):
        push(mode)


def start_observing() -> None:
    if not thread.observed:
        # Uploads that happened unobserved went unseen, so older host tags cannot be trusted.
        thread.scope = object()
    if not thread.observers:
        _push_modes()
    thread.observers += 1


def stop_observing() -> None:
    thread.observers -= 1
    if not thread.observers:
        _pop_modes()


@contextmanager
def hidden() -> Iterator[None]:
    """Take the modes off torch's stacks, without ending strict mode."""
    observers = thread.observers
    thread.observers = 0
    stack = overrides._get_current_function_mode_stack()
    if observers:
        _pop_modes()
    try:
        yield
    finally:
        if observers:
            _python_dispatch._push_mode(_OpObserver())
            set_function_modes(stack)
        thread.observers = observers


def set_function_modes(stack: list[overrides.TorchFunctionMode]) -> None:
    """Replace torch's whole stack of function modes. Their order matters, so a push would not do."""
    for _ in overrides._get_current_function_mode_stack():
        overrides._pop_mode()
    for mode in stack:
        overrides._push_mode(mode)


@contextmanager
def with_mode(mode: overrides.TorchFunctionMode) -> Iterator[None]:
    overrides._push_mode(mode)
    try:
        yield
    finally:
        _remove(type(mode), overrides._pop_mode, overrides._push_mode)


@contextmanager
def strict() -> Iterator[None]:
    """Check and count all of this thread's tensor work, and not only what graphs capture."""
    start_observing()
    previous = thread.strict
    thread.strict = True
    try:
        yield
    finally:
        thread.strict = previous
        if not thread.observed:
            device.flush()
        stop_observing()


@contextmanager
def measure() -> Iterator[Work]:
    """Count this thread's device work in the block, under strict mode. Blocks may nest.

    The block begins and ends as `mark_step` does, so that the recipes it compiles hold its own ops.
    """
    meter = Meter()
    with strict():
        device.flush()
        thread.meters.append(meter)
        try:
            yield meter.work
        finally:
            device.flush()
            thread.meters.remove(meter)
