"""Lazy mode's way of keeping tied weights tied through `Module.to`. Its price is that none is ever freed."""

import functools
import os
from typing import Any, ClassVar

from torch import Tensor, nn

_SWITCHES = ("PT_HPU_WEIGHT_SHARING", "EXPERIMENTAL_WEIGHT_SHARING")


class HabanaParameterWrapper(nn.Parameter):
    __module__ = "habana_frameworks.torch.core.weight_sharing"
    db: ClassVar[dict[int, Tensor]] = {}


def _keep(parameter: Tensor) -> None:
    parameter.__class__ = HabanaParameterWrapper
    HabanaParameterWrapper.db[id(parameter)] = parameter


@functools.cache
def start_weight_sharing() -> None:
    if any(os.environ.get(name, "1").lower() not in ("1", "on", "true", "y", "yes") for name in _SWITCHES):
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
