"""Collectives on device tensors, as the bridge's process groups run them. Here gloo carries the data."""

import os
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from optimum_gen_hpu.emulator.machine.emulated_device import device
from optimum_gen_hpu.emulator.machine.refusals import refusal
from optimum_gen_hpu.emulator.machine.storage_tags import tensors_in
from optimum_gen_hpu.emulator.machine.thread_state import thread
from optimum_gen_hpu.emulator.program.op_info import OpInfo, describe

# It wraps the result of a functional collective in a tensor subclass that waits on first use.
ASYNC_WRAPPER = "_c10d_functional::_wrap_tensor_autograd"
_LAZY_COLLECTIVES = "PT_HPU_ENABLE_LAZY_COLLECTIVES"
_REDUCED_AS_THEY_ARE = (torch.float32, torch.bfloat16)
_ALL_REDUCES = {
    "c10d::allreduce",
    "c10d::allreduce_coalesced",
    "_c10d_functional::all_reduce",
    "_c10d_functional::all_reduce_coalesced",
}


def runs_between_recipes() -> bool:
    """Whether a collective ends the lazy graph, and is not one of its nodes."""
    return device.lazy and os.environ.get(_LAZY_COLLECTIVES, "").lower() not in ("true", "1")


def check_collective(op: OpOverload, info: OpInfo) -> None:
    if runs_between_recipes():
        if thread.recorder is not None:
            raise refusal(op, f"a collective cannot be captured without {_LAZY_COLLECTIVES}=true")
    elif device.lazy and info.name == "c10d::scatter":
        raise refusal(op, f"the bridge has no scatter with {_LAZY_COLLECTIVES}=true")


def communicate(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run the collective to its end. Later ops of a card's queue would wait for it too."""
    info = describe(op)
    tensors = tensors_in(args[:1])
    if any(tensor.is_meta for tensor in tensors):
        return op(*args, **kwargs)
    if info.name in _ALL_REDUCES and any(tensor.dtype not in _REDUCED_AS_THEY_ARE for tensor in tensors):
        return _reduce_through_float32(op, args, kwargs)
    return _wait_for(op, op(*args, **kwargs))


def _reduce_through_float32(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """All three of the bridge's process groups do this, so integers beyond 2**24 lose bits."""
    given = tensors_in(args[:1])
    operand = pytree.tree_map_only(Tensor, _widen, args[0])
    result = _wait_for(op, op(operand, *args[1:], **kwargs))
    in_place = bool(describe(op).written)
    narrowed = {}
    for tensor, total in zip(given, tensors_in([operand if in_place else result]), strict=True):
        narrowed[id(total)] = tensor.copy_(total) if in_place else total.to(tensor.dtype)
    return pytree.tree_map_only(Tensor, lambda total: narrowed[id(total)], result)


def _widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in _REDUCED_AS_THEY_ARE else tensor.float()


def _wait_for(op: OpOverload, result: Any) -> Any:
    if op.namespace == "c10d":
        work = result[-1] if isinstance(result, tuple) else result
        work.wait()
    else:
        for tensor in tensors_in([result]):
            torch.ops._c10d_functional.wait_tensor(tensor)
    return result
