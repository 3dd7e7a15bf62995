"""Works out which side, host or device, a Python-level torch call asks for.

Both sides are CPU memory, so the spelling decides: the string "cpu" is the host, and a `torch.device`
object is the emulated card.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from optimum_gen_hpu.emulator.machine.storage_tags import on_host, tensors_in

# What `.device` gives for a host tensor, so that `device=ids.device` stays on the side of `ids`.
HOST = torch.device("cpu")
# Any other CPU device object is the card too.
CARD = torch.device("cpu")


class TorchCall(NamedTuple):
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # True for the host, False for the device, None where the call names neither.
    to_host: bool | None

    @classmethod
    def of(cls, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> "TorchCall":
        return cls(func, args, kwargs, _destination(func, args, kwargs))

    def creates_on_host(self) -> bool:
        """The side of a tensor that this call makes from nothing."""
        if self.to_host is not None:
            return self.to_host
        return all(map(on_host, tensors_in((self.args, self.kwargs))))

    def non_blocking(self) -> bool:
        flags = [arg for arg in self.args if isinstance(arg, bool)]
        return self.kwargs.get("non_blocking", flags[0] if flags else False)


class _RunningCall(threading.local):
    """The call that the op now being dispatched belongs to."""

    call: TorchCall | None = None


running = _RunningCall()


def _destination(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | None:
    if func is torch.Tensor.cpu:
        return True
    if func in (torch.Tensor.to, torch.Tensor.type_as) and len(args) > 1:
        side = names_host(args[1])
        if side is not None:
            return side
    return names_host(kwargs.get("device"))


def names_host(target: Any) -> bool | None:
    if isinstance(target, torch.Tensor):
        return on_host(target)
    if isinstance(target, torch.device) and target.type == "cpu":
        return target is HOST
    return True if target in ("cpu", "cpu:0") else None
