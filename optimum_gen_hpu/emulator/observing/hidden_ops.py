"""Lazy mode does a few ops at the autograd level, so a dispatch mode sees neither them nor their results.

A function mode stands for that level. It is on torch's stack only while there is a mode to hide from.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, overrides
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

from optimum_gen_hpu.emulator.machine.emulated_device import device
from optimum_gen_hpu.emulator.machine.storage_tags import on_host, tensors_in
from optimum_gen_hpu.emulator.machine.thread_state import EmulatorMode, thread

from .observer import set_function_modes

_FUNCTIONS = {
    *(torch.matmul, torch.linalg.matmul, Tensor.matmul, Tensor.__matmul__, Tensor.__rmatmul__),
    # On a card this ends in a `matmul`. The CPU's kernel is one op, so all of it is hidden.
    torch.nn.functional.scaled_dot_product_attention,
}
_OPS = {
    *("aten.matmul", "aten.matmul.default", "hpu.mixture_of_experts"),
    *("hpu.mixture_of_experts.default", "hpu.mixture_of_experts.fused_weights"),
}


class _AutogradLevel(overrides.TorchFunctionMode):
    def __init__(self, blinded: TorchDispatchMode) -> None:
        super().__init__()
        self.blinded = blinded

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or not _is_hidden(func, args, kwargs):
            return func(*args, **kwargs)
        modes = _python_dispatch._get_current_dispatch_mode_stack()
        _set_dispatch_modes([mode for mode in modes if mode is not self.blinded])
        try:
            return func(*args, **kwargs)
        finally:
            _set_dispatch_modes(modes)


def _is_hidden(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    is_op = isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    if not (str(func) in _OPS if is_op else func in _FUNCTIONS):
        return False
    if torch.is_inference_mode_enabled() or kwargs.get("out") is not None:
        return False
    operands = (*args, *kwargs.values())
    # Called without an overload's name, the expert op has more lists if it has biases or scales.
    if sum(isinstance(operand, list | tuple) for operand in operands) > 3:
        return False
    return all(map(_is_on_card, tensors_in(operands)))


def _is_on_card(tensor: Tensor) -> bool:
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and tensor.is_cpu and not (thread.observed and on_host(tensor))


def _set_dispatch_modes(modes: list[TorchDispatchMode]) -> None:
    while torch._C._len_torch_dispatch_stack():
        _python_dispatch._pop_mode()
    for mode in modes:
        _python_dispatch._push_mode(mode)


def hide_from_other_modes() -> None:
    """torch's own tracing modes are spared, as are the emulator's."""
    enter, leave = TorchDispatchMode.__enter__, TorchDispatchMode.__exit__

    def enter_blind(mode: TorchDispatchMode) -> TorchDispatchMode:
        if device.expects_lazy and not isinstance(mode, EmulatorMode) and not mode.is_infra_mode():
            stack = overrides._get_current_function_mode_stack()
            # Below the others, but for a default device's mode, which insists on the lowest place.
            stack.insert(sum(isinstance(other, DeviceContext) for other in stack), _AutogradLevel(mode))
            set_function_modes(stack)
        return enter(mode)

    def leave_blind(mode: TorchDispatchMode, *details: Any) -> None:
        stack = overrides._get_current_function_mode_stack()
        for level in stack:
            if isinstance(level, _AutogradLevel) and level.blinded is mode:
                set_function_modes([other for other in stack if other is not level])
                break
        leave(mode, *details)

    TorchDispatchMode.__enter__ = enter_blind  # type: ignore[method-assign]
    TorchDispatchMode.__exit__ = leave_blind  # type: ignore[method-assign]
