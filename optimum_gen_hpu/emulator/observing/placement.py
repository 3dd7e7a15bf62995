"""Works out which side, host or device, a torch call asks for, and which side a gradient belongs to.

Both sides are CPU memory, so the spelling decides: the string "cpu" is the host, and a `torch.device`
object is the emulated card.

Autograd puts each gradient on its tensor's device. It cannot tell the two sides apart, so this module does.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimum_gen_hpu.emulator.machine.storage_tags import mark_device, on_host, tensors_in
from optimum_gen_hpu.emulator.machine.thread_state import Args, Kwargs, thread

# What `.device` gives for a host tensor, so that `device=ids.device` stays on the side of `ids`.
HOST = torch.device("cpu")
# Any other CPU device object is the card too.
CARD = torch.device("cpu")
# What a function mode is given when code reads `tensor.device`.
GET_DEVICE = vars(torch._C.TensorBase)["device"].__get__


class TorchCall(NamedTuple):
    func: Callable[..., Any]
    args: Args
    kwargs: Kwargs
    # True for the host, False for the device, None where the call names neither.
    to_host: bool | None

    @classmethod
    def of(cls, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> "TorchCall":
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


def _destination(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> bool | None:
    if func is torch.Tensor.cpu:
        return True
    if func in (torch.Tensor.to, torch.Tensor.type_as) and len(args) > 1:
        side = names_host(args[1])
        if side is not None:
            return side
    return names_host(kwargs.get("device"))


def names_host(target: object) -> bool | None:
    if isinstance(target, torch.Tensor):
        return on_host(target)
    if isinstance(target, torch.device) and target.type == "cpu":
        return target is HOST
    return True if target in ("cpu", "cpu:0") else None


# Tensors that backward formulas have made from no operand. Their device does not tell which side is meant.
_unplaced: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def leave_unplaced(tensor: Tensor) -> None:
    """The tensor counts as the host's until it meets one of the device's."""
    _unplaced.add(tensor.untyped_storage())


def all_unplaced(operands: Sequence[Tensor]) -> bool:
    return all(tensor.untyped_storage() in _unplaced for tensor in operands)


def place_gradients(operands: Sequence[Tensor]) -> None:
    """Move the unplaced operands of an op to the device, if any other operand is there."""
    if all(map(on_host, operands)):
        return
    for tensor in operands:
        if tensor.untyped_storage() in _unplaced:
            _unplaced.discard(tensor.untyped_storage())
            mark_device(tensor)


def send_gradient_back(source: Tensor, result: Tensor, move: Callable[[Tensor, bool], Tensor]) -> None:
    """`result` was computed from `source`, on the other side. `move(gradient, to_host)` copies across."""
    node = result.grad_fn
    if node is None:
        return
    to_host = on_host(source)
    edge = torch.autograd.graph.get_gradient_edge(source)
    crossing = [following == (edge.node, edge.output_nr) for following in node.next_functions]

    def move_gradients(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...] | None:
        if not thread.observed:
            return None
        return tuple(
            move(gradient, to_host) if crosses and gradient is not None else gradient
            for gradient, crosses in zip(gradients, crossing, strict=True)
        )

    node.register_hook(move_gradients)
