"""The parts of torch that take a device but that no torch mode can see."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from optimum_gen_hpu.emulator.machine.storage_tags import mark_host, mark_host_memory
from optimum_gen_hpu.emulator.machine.streams import record_stream

from .spelling import names_hpu

Function = Callable[..., Any]


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _on_cpu(function: Function, names_card: Callable[[Any], bool] = names_hpu) -> Function:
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
def autocast_on_cpu(names_card: Callable[[Any], bool]) -> Iterator[None]:
    functions = "is_autocast_enabled set_autocast_enabled get_autocast_dtype set_autocast_dtype"
    with ExitStack() as stack:
        for owner, name in [(torch.autocast, "__init__"), *((torch, name) for name in functions.split())]:
            stack.enter_context(replaced(owner, name, _on_cpu(getattr(owner, name), names_card)))
        yield


@contextmanager
def patched_torch() -> Iterator[None]:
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
