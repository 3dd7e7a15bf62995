"""Lets code spell the emulated card "hpu", as it would on a Gaudi. Tensors stay CPU tensors."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, overrides
from torch.utils import _device as default_device

from optimum_gen_hpu.emulator.machine.storage_tags import is_pinned, mark_host_memory, mark_pinned, on_host
from optimum_gen_hpu.emulator.observing.placement import CARD, HOST

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_HPU = torch.device("hpu", 0)
_GET_DEVICE = vars(torch._C.TensorBase)["device"].__get__
_GET_IS_CPU = vars(torch._C.TensorBase)["is_cpu"].__get__
_TAKE_A_POSITIONAL_DEVICE = (Tensor.to, torch._C._nn._parse_to)
_OUR_PACKAGE = f"{__name__.partition('.')[0]}."


def names_hpu(target: Any) -> bool:
    if isinstance(target, torch.device):
        return target.type == "hpu"
    return isinstance(target, str) and target in ("hpu", "hpu:0")


def _translate(target: Any) -> Any:
    # A bare index means the accelerator. A `device_map` names it so.
    is_first_accelerator = type(target) is int and target == 0
    return CARD if is_first_accelerator or names_hpu(target) else target


class HpuSpelling(overrides.TorchFunctionMode):
    """Sits above the observers and hands them the spelling that they know."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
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


def _run(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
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
    return _HPU if caller.startswith(_OUR_PACKAGE) else HOST


def _device_of(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> torch.device:
    real = func(*args)
    if real.type != "cpu":
        return real
    return HOST if on_host(args[0]) else _HPU


def _adopt_storage(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Tensor:
    """safetensors wraps a mapped file in a tensor. No op has made that memory, so it has no side yet."""
    if args and isinstance(args[0], torch.UntypedStorage):
        mark_host_memory(args[0])
    return _run(func, args, kwargs)


def _pin(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Tensor:
    tensor = args[0]
    if not on_host(tensor):
        raise RuntimeError("only a tensor on the host can be pinned")
    return tensor if is_pinned(tensor) else mark_pinned(tensor.clone())


_HANDLERS: dict[Any, Callable[[Any, Args, Kwargs], Any]] = {
    _GET_DEVICE: _device_of,
    _GET_IS_CPU: lambda func, args, kwargs: func(*args) and on_host(args[0]),
    torch.asarray: _adopt_storage,
    Tensor.pin_memory: _pin,
    Tensor.is_pinned: lambda func, args, kwargs: is_pinned(args[0]),
}
