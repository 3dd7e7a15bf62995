"""A module's hooks and attributes without those that the lazy bridge gives it, which change no result."""

import functools
from collections.abc import Callable, Mapping

from torch import nn

Hooks = dict[int, Callable[..., object]]  # by the ids of their handles, in the order in which they run

_HOME = "habana_frameworks.torch.core.torch_overwrites"
_ATTRIBUTES = ("custom_name", "names_hook", "checked_parameters")


def pre_hooks(module: nn.Module) -> Hooks:
    return _without_the_bridges(module._forward_pre_hooks)


def post_hooks(module: nn.Module) -> Hooks:
    return _without_the_bridges(module._forward_hooks)


def hooks(module: nn.Module) -> Hooks:
    return pre_hooks(module) | post_hooks(module)


def attributes(module: nn.Module) -> dict[str, object]:
    found = vars(module).copy()
    for name in _ATTRIBUTES:
        found.pop(name, None)
    return found


def copy_hooks(source: nn.Module, target: nn.Module, may_remove_itself: Callable[[object], bool]) -> None:
    """Each keeps the bridge's own, which fail on a module that has no name."""

    def copies(found: Hooks, registered: Mapping[int, object]) -> Hooks:
        """A hook removes itself from the module that it was put on, and its copy must then stop too."""
        return {
            key: functools.partial(_call_while_in, registered, key, hook) if may_remove_itself(hook) else hook
            for key, hook in found.items()
        }

    for key in hooks(target):
        target._forward_pre_hooks.pop(key, None)
        target._forward_hooks.pop(key, None)
    target._forward_pre_hooks.update(copies(pre_hooks(source), source._forward_pre_hooks))
    target._forward_hooks.update(copies(post_hooks(source), source._forward_hooks))
    for flags in ("pre_hooks_with_kwargs", "hooks_with_kwargs", "hooks_always_called"):
        getattr(target, f"_forward_{flags}").update(getattr(source, f"_forward_{flags}"))


def _call_while_in(
    registered: Mapping[int, object], key: int, hook: Callable[..., object], *args: object
) -> object:
    return hook(*args) if key in registered else None


def let_the_bridge_go_first(module: nn.Module) -> None:
    """Its second hook runs even after an error, and fails if an earlier hook kept its first from running."""
    for key in module._forward_pre_hooks.keys() - pre_hooks(module).keys():
        module._forward_pre_hooks.move_to_end(key, last=False)  # type: ignore[attr-defined]


def _without_the_bridges(found: Mapping[int, Callable[..., object]]) -> Hooks:
    return {key: hook for key, hook in found.items() if getattr(hook, "__module__", None) != _HOME}
