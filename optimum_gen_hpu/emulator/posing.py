"""Poses as a card, so that code which says "hpu" runs unchanged. Its tensors stay CPU tensors."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, overrides
from torch.utils import _device as default_device
from torch.utils._pytree import tree_map_only

from .habana.modules import install
from .machine.counts import Ledger
from .machine.emulated_device import device
from .machine.refusals import EmulationError
from .machine.storage_tags import is_pinned, mark_host, mark_host_memory, mark_pinned, on_host
from .machine.streams import record_stream
from .machine.thread_state import Args, Kwargs, thread
from .observing.observer import strict, with_mode
from .observing.placement import CARD, GET_DEVICE, HOST

Function = Callable[..., Any]
HPU = torch.device("hpu", 0)
_GET_IS_CPU = vars(torch._C.TensorBase)["is_cpu"].__get__
_TAKE_A_POSITIONAL_DEVICE = (Tensor.to, torch._C._nn._parse_to)
_OUR_PACKAGE = f"{__name__.partition('.')[0]}."


@contextmanager
def emulated_card(tolerant: bool = True) -> Iterator[Ledger]:
    """Accept "hpu" devices, observe all tensor work, and note where each counted event happens.

    `tolerant` lets through, and notes, what strict mode refuses but a card would run.
    """
    if device.ledger is not None:
        raise EmulationError("the emulator already poses as a card")
    install(defer_mode=True)
    ledger = Ledger(tolerant)
    with replaced(device, "ledger", ledger), patched_torch(), _posing(), _posing_in_new_threads():
        yield ledger


@contextmanager
def _posing() -> Iterator[None]:
    with strict(), with_mode(_HpuSpelling()):
        yield


@contextmanager
def _posing_in_new_threads() -> Iterator[None]:
    """torch's modes belong to one thread, so each new thread has to enter them too."""
    scope = thread.scope
    start = threading.Thread.start

    def start_posing(new: threading.Thread) -> None:
        run = new.run

        def run_posing() -> None:
            with _posing():
                # With one scope, the threads agree on which tensors are on the host.
                thread.scope = scope
                run()

        vars(new)["run"] = run_posing
        start(new)

    with replaced(threading.Thread, "start", start_posing):
        yield


def names_hpu(target: object) -> bool:
    if isinstance(target, torch.device):
        return target.type == "hpu"
    return isinstance(target, str) and target in ("hpu", "hpu:0")


def _translate(target: object) -> Any:
    # A bare index means the accelerator. A `device_map` names it so.
    is_first_accelerator = type(target) is int and target == 0
    return CARD if is_first_accelerator or names_hpu(target) else target


class _HpuSpelling(overrides.TorchFunctionMode):
    """Turns "hpu" into the spelling of the card that the observers below it know."""

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is not torch.device:
            if "device" in kwargs:
                kwargs["device"] = _translate(kwargs["device"])
            if func in _TAKE_A_POSITIONAL_DEVICE:
                args = tuple(_translate(arg) for arg in args)
        # Dynamo traces this method too, and its tensors have no side.
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if func is torch.device:
            if len(args) == 1 and isinstance(args[0], int):
                return func("hpu", *args)
            return _make_device(func(*args, **kwargs), sys._getframe(1).f_globals.get("__name__", ""))
        return _HANDLERS.get(func, _run)(func, args, kwargs)


def _run(func: Function, args: Args, kwargs: Kwargs) -> Any:
    # torch applies a default device in a mode that lies below the observers.
    by_default = names_hpu(default_device.CURRENT_DEVICE) and func in default_device._device_constructors()
    if by_default and kwargs.get("device") is None:
        kwargs["device"] = CARD
    if kwargs.pop("pin_memory", False):
        return _pin(func, (func(*args, **kwargs),), {})
    return func(*args, **kwargs)


def _make_device(made: torch.device, caller: str) -> torch.device:
    if made.type != "cpu":
        return made
    # This package's own code writes the emulated card as a CPU device object. A script means the host.
    return HPU if caller.startswith(_OUR_PACKAGE) else HOST


def _device_of(func: Function, args: Args, kwargs: Kwargs) -> torch.device:
    real = func(*args)
    if real.type != "cpu":
        return real
    return HOST if on_host(args[0]) else HPU


def _adopt_storage(func: Function, args: Args, kwargs: Kwargs) -> Tensor:
    """safetensors wraps a mapped file in a tensor. No op has made that memory, so it has no side yet."""
    if args and isinstance(args[0], torch.UntypedStorage):
        mark_host_memory(args[0])
    return _run(func, args, kwargs)


def _pin(func: Function, args: Args, kwargs: Kwargs) -> Tensor:
    tensor = args[0]
    if not on_host(tensor):
        raise RuntimeError("only a tensor on the host can be pinned")
    return tensor if is_pinned(tensor) else mark_pinned(tensor.clone())


_HANDLERS: dict[Any, Callable[[Any, Args, Kwargs], Any]] = {
    GET_DEVICE: _device_of,
    _GET_IS_CPU: lambda func, args, kwargs: func(*args) and on_host(args[0]),
    torch.asarray: _adopt_storage,
    Tensor.pin_memory: _pin,
    Tensor.is_pinned: lambda func, args, kwargs: is_pinned(args[0]),
}


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _on_cpu(function: Function, names_card: Callable[[object], bool] = names_hpu) -> Function:
    """Autocast and generators are the CPU's on both sides."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        positional = ["cpu" if names_card(arg) else arg for arg in args]
        return function(*positional, **{k: "cpu" if names_card(v) else v for k, v in kwargs.items()})

    return call


def _generator_class(real: type) -> type:
    class StandsForReal(type(real)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return _on_cpu(real)(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    return StandsForReal("Generator", (real,), {"__module__": real.__module__})


def _makes_host_tensor(function: Function) -> Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> torch.Tensor:
        result = function(*args, **kwargs)
        mark_host(result)
        return result

    return call


def _loads_to_either_side(load: Function) -> Function:
    @functools.wraps(load)
    def call(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not (map_location is None or str(map_location) == "cpu" or names_hpu(map_location)):
            return load(f, map_location, *args, **kwargs)
        loaded = load(f, lambda storage, saved_on: mark_host_memory(storage), *args, **kwargs)
        if names_hpu(map_location):
            return tree_map_only(torch.Tensor, lambda tensor: tensor.to("hpu"), loaded)
        return loaded

    return call


@contextmanager
def autocast_on_cpu(names_card: Callable[[object], bool]) -> Iterator[None]:
    functions = "is_autocast_enabled set_autocast_enabled get_autocast_dtype set_autocast_dtype"
    with ExitStack() as stack:
        for owner, name in [(torch.autocast, "__init__"), *((torch, name) for name in functions.split())]:
            stack.enter_context(replaced(owner, name, _on_cpu(getattr(owner, name), names_card)))
        yield


@contextmanager
def patched_torch() -> Iterator[None]:
    """Patch the parts of torch that take a device but that no torch mode can see."""
    wrappers: list[tuple[Any, str, Function]] = [
        (torch.hpu, "is_available", lambda original: lambda: True),  # type: ignore[attr-defined]
        (torch.hpu, "device_count", lambda original: lambda: 1),  # type: ignore[attr-defined]
        (torch, "Generator", _generator_class),
        (torch, "frombuffer", _makes_host_tensor),
        # torch's parser refuses any stream but its own before a mode sees the call.
        (torch.Tensor, "record_stream", lambda original: record_stream),
        (torch, "load", _loads_to_either_side),
    ]
    with autocast_on_cpu(names_hpu), ExitStack() as stack:
        for owner, name, wrap in wrappers:
            stack.enter_context(replaced(owner, name, wrap(getattr(owner, name))))
        yield
