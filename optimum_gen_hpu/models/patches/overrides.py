"""Changes to a model's modules that last for one forward pass and that only this thread sees."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

from torch import nn

from optimum_gen_hpu.models.code import let_the_bridge_go_first, positional_names
from optimum_gen_hpu.runtime.tracing import Args, Kwargs

Arguments = tuple[Args, Kwargs]


class Overrides(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()

    def arguments(self, module: nn.Module, change: Callable[..., Arguments]) -> None:
        """`change(args, kwargs)` runs before the module and before users' hooks on it."""

        def hook(_: nn.Module, args: Args, kwargs: Kwargs) -> Arguments | None:
            return change(args, kwargs) if threading.get_ident() == self._thread else None

        self.callback(module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True).remove)
        let_the_bridge_go_first(module)

    def before(self, module: nn.Module, action: Callable[[], object]) -> None:
        def act(args: Args, kwargs: Kwargs) -> Arguments:
            action()
            return args, kwargs

        self.arguments(module, act)

    def after(self, module: nn.Module, action: Callable[[Any], None]) -> None:
        """`action(output)` runs after the module and after users' hooks on it."""

        def hook(_: nn.Module, args: Args, output: object) -> None:
            if threading.get_ident() == self._thread:
                action(output)

        self.callback(module.register_forward_hook(hook).remove)

    def argument(self, module: nn.Module, name: str, change: Callable[[Any], Any]) -> None:
        """Replace one argument, whether it comes by position or by keyword."""

        def replace(args: Args, kwargs: Kwargs) -> Arguments:
            names = positional_names(module)[: len(args)]
            if name not in names:
                return args, {**kwargs, name: change(kwargs.get(name))}
            at = names.index(name)
            return (*args[:at], change(args[at]), *args[at + 1 :]), kwargs

        self.arguments(module, replace)

    def function(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        self.attribute(owner, name, self.in_this_thread(replacement, getattr(owner, name)))

    def in_this_thread(
        self, replacement: Callable[..., Any], original: Callable[..., Any]
    ) -> Callable[..., Any]:
        def choose(*args: Any, **kwargs: Any) -> Any:
            return (replacement if threading.get_ident() == self._thread else original)(*args, **kwargs)

        return choose

    def around(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls of a method become `wrapper(method, ...)`."""
        self.function(owner, name, functools.partial(wrapper, getattr(owner, name)))

    def attribute(self, module: object, name: str, value: object) -> None:
        """Every thread sees `value`, so it must behave as the original does for the others."""
        if name in vars(module):
            self.callback(vars(module).__setitem__, name, vars(module)[name])
        else:
            self.callback(vars(module).pop, name, None)
        vars(module)[name] = value
