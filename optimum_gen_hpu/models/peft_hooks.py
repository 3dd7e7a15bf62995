"""The hooks with which PEFT hands its layers an argument for each row, such as `adapter_names`."""

from torch import nn

from .code import home_of


def has_row_hooks(model: nn.Module) -> bool:
    hooks = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
    return any(home_of(hook).startswith("peft.") for hook in hooks)


def remove_adapter_names(model: nn.Module) -> None:
    """PEFT removes these hooks only after a call that returns. Left on, they choose later calls' adapters."""
    for module in model.modules():
        for key, hook in list(module._forward_pre_hooks.items()):
            if home_of(hook).startswith("peft.") and "adapter_names" in getattr(hook, "keywords", ()):
                del module._forward_pre_hooks[key]
                module._forward_pre_hooks_with_kwargs.pop(key, None)
