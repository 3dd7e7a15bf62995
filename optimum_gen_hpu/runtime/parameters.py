"""Lets parameters be freed in lazy mode, and keeps them tied.

There a host tensor cannot take a device tensor's data, so `Module.to` makes new parameters. The bridge's
"weight sharing" mends the ties that this breaks, but enters each parameter in a table that keeps it for good.
"""

import functools
import sys
import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn

from optimum_gen_hpu.errors import Notices

_notices = Notices()


def manage_parameters() -> None:
    """Call this once, after the bridge has loaded in lazy mode, with weight sharing or without."""
    _keep_parameters_through_moves()
    sharing = sys.modules.get("habana_frameworks.torch.core.weight_sharing")
    if sharing is None:
        return
    wrapper = getattr(sharing, "HabanaParameterWrapper", None)
    # The old table must outlive the assignment. Freeing it there runs finalisers that would still find it
    # in Python's cache of class attributes, and that crashes the interpreter.
    entries = getattr(wrapper, "db", None)
    if wrapper is not None and type(entries) is dict:
        wrapper.db = _SharingTable(entries)
    else:
        _notices.say(
            "the bridge's weight sharing may keep weights on the card after they are dropped or quantized. "
            "Call init() before importing torch, or set PT_HPU_WEIGHT_SHARING=0."
        )


def _keep_parameters_through_moves() -> None:
    """As on other devices, a moved parameter stays the same object, for its ties and for any optimizer."""
    apply = nn.Module._apply

    @functools.wraps(apply)
    def apply_and_keep(module: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        # With weight sharing on, parameters have the bridge's class, and it looks after them.
        places = [
            (owner._parameters, name, old)
            for owner in (module.modules() if recurse else [module])
            for name, old in owner._parameters.items()
            if type(old) is nn.Parameter and not old.is_meta
        ]
        result = apply(module, fn, recurse)
        successors: dict[int, nn.Parameter] = {}
        for parameters, name, old in places:
            new = parameters.get(name)
            if type(new) is nn.Parameter and not new.is_meta:
                if id(old) not in successors:
                    successors[id(old)] = old if new is old else _successor(old, new)
                parameters[name] = successors[id(old)]
        return result

    nn.Module._apply = apply_and_keep  # type: ignore[method-assign]


def _successor(old: nn.Parameter, new: nn.Parameter) -> nn.Parameter:
    vars(new).update(vars(old))
    try:
        torch.utils.swap_tensors(old, new)
    except RuntimeError:  # a view or a weak reference points at it
        _notices.say("a parameter in use was replaced as it moved. Make any optimizer after the move.")
        return new
    return old


class _SharingTable(dict[int, Tensor]):
    """The bridge's table, from a parameter's id to the one that stands for it: a moved copy, or itself.

    Only an entry of the second kind keeps its own parameter alive, so those are held weakly. The bridge
    iterates to shorten chains of copies, for which it needs only the first kind.
    """

    def __init__(self, entries: dict[int, Tensor]) -> None:
        self._own: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        for key, parameter in list(entries.items()):
            self[key] = parameter

    def __setitem__(self, key: int, parameter: Tensor) -> None:
        if key == id(parameter):
            self._own[key] = parameter
            self.pop(key, None)
        else:
            super().__setitem__(key, parameter)

    def __missing__(self, key: int) -> Tensor:
        return self._own[key]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self._own
