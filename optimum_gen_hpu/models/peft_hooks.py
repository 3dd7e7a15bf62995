"""The hooks with which PEFT hands its layers an argument for each row, such as `adapter_names`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from .code import home_of


def has_row_hooks(model: nn.Module) -> bool:
    """Other than those for `adapter_names`."""
    hooks = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
    return any(home_of(hook).startswith("peft.") and not gives_adapter_names(hook) for hook in hooks)


def adapter_names(model: nn.Module) -> dict[str, Sequence[str]]:
    """What each hooked module would be given, by its path. Of several hooks, the last one counts."""
    return {path: hook.keywords["adapter_names"] for path, _, _, hook in _name_hooks(model)}


def remove_adapter_names(model: nn.Module) -> None:
    """PEFT removes these hooks only after a call that returns. Left on, they choose later calls' adapters."""
    for _, module, key, _ in _name_hooks(model):
        del module._forward_pre_hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)


@contextlib.contextmanager
def without_adapter_names(model: nn.Module) -> Iterator[None]:
    """For passes that look at the model, and have other rows than the call."""
    hooks = _name_hooks(model)
    remove_adapter_names(model)
    try:
        yield
    finally:
        for _, module, key, hook in hooks:
            module._forward_pre_hooks[key] = hook
            module._forward_pre_hooks_with_kwargs[key] = True


def _name_hooks(model: nn.Module) -> list[tuple[str, nn.Module, int, Any]]:
    return [
        (path, module, key, hook)
        for path, module in model.named_modules()
        for key, hook in list(module._forward_pre_hooks.items())
        if gives_adapter_names(hook)
    ]


def gives_adapter_names(hook: object) -> bool:
    return home_of(hook).startswith("peft.") and "adapter_names" in getattr(hook, "keywords", ())
