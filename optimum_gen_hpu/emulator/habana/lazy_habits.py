"""Changes torch as importing the bridge in lazy mode does.

The bridge names and hooks every submodule, keeps tied weights tied through `Module.to`, and hides a few ops
from dispatch modes.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn, overrides
from torch.nn.modules import module as every_module
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

from optimum_gen_hpu.emulator.machine.emulated_device import device
from optimum_gen_hpu.emulator.machine.storage_tags import on_host, tensors_in
from optimum_gen_hpu.emulator.machine.thread_state import Args, EmulatorMode, Kwargs, thread
from optimum_gen_hpu.emulator.observing.observer import set_function_modes


def adopt() -> None:
    """Each change checks the mode when it is about to act, since a script may not have chosen one yet."""
    every_module.register_module_module_registration_hook(_on_child)
    every_module.register_module_parameter_registration_hook(_on_parameter)
    _hide_from_other_modes()
    if device.has_mode and device.lazy:
        _start_weight_sharing()


def _on_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is not None and device.expects_lazy:
        _name_child(child, name)


def _on_parameter(owner: nn.Module, name: str, parameter: nn.Parameter) -> None:
    if device.expects_lazy:
        _start_weight_sharing()


_HOOKS_HOME = "habana_frameworks.torch.core.torch_overwrites"
# One for all threads, as in the bridge. A hook that runs without its partner unbalances it.
_running: list[str] = []


def _pre_fwd_hook(module: nn.Module, args: object) -> None:
    _running.append(str(module.custom_name))


def _post_fwd_hook(module: nn.Module, args: object, output: object) -> None:
    _running.pop()


# Code that asks whose a hook is looks at its globals as well as its `__module__`.
NAMING_HOOKS = {
    hook.__name__: FunctionType(hook.__code__, {"__name__": _HOOKS_HOME, "_running": _running})
    for hook in (_pre_fwd_hook, _post_fwd_hook)
}


def _name_child(child: nn.Module, name: str) -> None:
    """The bridge does this to each module that becomes a child, to label ops in its logs."""
    if getattr(child, "names_hook", False):
        return
    with contextlib.suppress(RuntimeError):  # a scripted module takes no hooks
        child.custom_name = name  # type: ignore[assignment]
        child.register_forward_pre_hook(NAMING_HOOKS["_pre_fwd_hook"])
        child.register_forward_hook(NAMING_HOOKS["_post_fwd_hook"], always_call=True)
        child.names_hook = True  # type: ignore[assignment]


_SHARING_SWITCHES = ("PT_HPU_WEIGHT_SHARING", "EXPERIMENTAL_WEIGHT_SHARING")


class HabanaParameterWrapper(nn.Parameter):
    __module__ = "habana_frameworks.torch.core.weight_sharing"
    db: ClassVar[dict[int, Tensor]] = {}


def _keep(parameter: Tensor) -> None:
    parameter.__class__ = HabanaParameterWrapper
    HabanaParameterWrapper.db[id(parameter)] = parameter


@functools.cache
def _start_weight_sharing() -> None:
    """Keep tied weights tied through `Module.to`, unless it is switched off. No weight is then ever freed."""
    if any(
        os.environ.get(name, "1").lower() not in ("1", "on", "true", "y", "yes") for name in _SHARING_SWITCHES
    ):
        return
    read, move, make = nn.Module.__getattr__, nn.Module.to, nn.Parameter.__new__

    def read_and_keep(module: nn.Module, name: str) -> Tensor | nn.Module:
        value = read(module, name)
        checked = vars(module).setdefault("checked_parameters", set())
        if name not in checked:
            checked.add(name)
            if type(value) is nn.Parameter:
                _keep(value)
        return value

    def move_with_ties(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        places = [
            (owner, name, parameter)
            for owner in module.modules()
            for name, parameter in owner._parameters.items()
            if parameter is not None
        ]
        for _, _, parameter in places:
            _keep(parameter)
        move(module, *args, **kwargs)
        successors: dict[int, nn.Parameter] = {}
        for owner, name, old in places:
            if id(old) not in successors:
                successors[id(old)] = _successor(old, getattr(owner, name))
            owner._parameters[name] = successors[id(old)]
            # Through the bridge's attribute of this name, a parameter keeps its module alive too.
            vars(successors[id(old)])["change_device_placement"] = owner
        return module

    def make_from_any(cls: type, data: Tensor | None = None, requires_grad: bool = True) -> Tensor:
        return make(cls, data.data if type(data) is HabanaParameterWrapper else data, requires_grad)

    nn.Module.__getattr__ = read_and_keep  # type: ignore[method-assign]
    nn.Module.to = move_with_ties  # type: ignore[method-assign, assignment]
    nn.Parameter.__new__ = staticmethod(make_from_any)  # type: ignore[method-assign, assignment]


def _successor(old: nn.Parameter, new: nn.Parameter) -> nn.Parameter:
    """The bridge forwards each use of the old object to the new one. Here the old one takes the new data."""
    if new is old or new.is_meta != old.is_meta:
        return new
    old.data, old.grad = new.data, new.grad
    return old


_HIDDEN_FUNCTIONS = {
    *(torch.matmul, torch.linalg.matmul, Tensor.matmul, Tensor.__matmul__, Tensor.__rmatmul__),
    # On a card this ends in a `matmul`. The CPU's kernel is one op, so all of it is hidden.
    torch.nn.functional.scaled_dot_product_attention,
}
_HIDDEN_OPS = {
    *("aten.matmul", "aten.matmul.default", "hpu.mixture_of_experts"),
    *("hpu.mixture_of_experts.default", "hpu.mixture_of_experts.fused_weights"),
}


class _AutogradLevel(overrides.TorchFunctionMode):
    """Lazy mode does a few ops at the autograd level, where no dispatch mode sees them or their results.

    This mode stands for that level. It is on torch's stack only while there is a mode to hide from.
    """

    def __init__(self, blinded: TorchDispatchMode) -> None:
        super().__init__()
        self.blinded = blinded

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Args = (), kwargs: Kwargs | None = None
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


def _is_hidden(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> bool:
    is_op = isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    if not (str(func) in _HIDDEN_OPS if is_op else func in _HIDDEN_FUNCTIONS):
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


def _hide_from_other_modes() -> None:
    """Hide those ops from every dispatch mode but the emulator's and torch's own tracing modes."""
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
