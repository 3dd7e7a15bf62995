"""Keeps each gradient on the side of the tensor that it belongs to.

Autograd does that by device, and to it both sides are the CPU.
"""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from optimum_gen_hpu.emulator.machine.storage_tags import mark_device, on_host
from optimum_gen_hpu.emulator.machine.thread_state import thread

# What backward formulas have made from nothing. They name the side by a device, which does not tell.
_unplaced: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def leave_unplaced(tensor: Tensor) -> None:
    """The tensor counts as the host's until it meets one of the device's."""
    _unplaced.add(tensor.untyped_storage())


def all_unplaced(operands: Sequence[Tensor]) -> bool:
    return all(tensor.untyped_storage() in _unplaced for tensor in operands)


def place_gradients(operands: Sequence[Tensor]) -> None:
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
