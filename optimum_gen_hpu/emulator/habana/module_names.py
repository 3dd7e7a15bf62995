"""In lazy mode, the bridge names and hooks each module that becomes a child, to label ops in its logs."""

import contextlib
from types import FunctionType

from torch import nn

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


def name_child(child: nn.Module, name: str) -> None:
    if getattr(child, "names_hook", False):
        return
    with contextlib.suppress(RuntimeError):  # a scripted module takes no hooks
        child.custom_name = name  # type: ignore[assignment]
        child.register_forward_pre_hook(NAMING_HOOKS["_pre_fwd_hook"])
        child.register_forward_hook(NAMING_HOOKS["_post_fwd_hook"], always_call=True)
        child.names_hook = True  # type: ignore[assignment]
