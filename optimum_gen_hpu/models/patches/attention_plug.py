"""Puts a function of ours in place of a model's attention, through transformers' `AttentionInterface`."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PretrainedConfig

from optimum_gen_hpu.models.code import is_library_code

from .overrides import Overrides

_NAME = "optimum_gen_hpu"
_REGISTRY = "ALL_ATTENTION_FUNCTIONS"

# (module, query, keys, values, mask, settings) to [B, heads, Q, size]
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, Tensor | None, dict[str, Any]], Tensor]


class _ConfigView:
    """An attention module's config. To the thread that made it, it names our attention function."""

    def __init__(self, config: PretrainedConfig, attend: Attend) -> None:
        self._config = config
        self._thread = threading.get_ident()
        self.attend = attend

    def __getattr__(self, name: str) -> Any:
        if name == "_attn_implementation" and threading.get_ident() == self._thread:
            return _NAME
        return getattr(self._config, name)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **settings: Any
) -> tuple[Tensor, None]:
    mixed = module.config.attend(module, query, key, value, attention_mask, settings)
    return mixed.transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, _attention)


def plug(module: nn.Module, attend: Attend, overrides: Overrides) -> None:
    overrides.attribute(module, "config", _ConfigView(module.config, attend))


def is_pluggable(module: nn.Module) -> bool:
    """Whether its forward pass, or a parent's, looks up an attention function."""
    return _lookup_scope(module) is not None


def attention_function(module: nn.Module) -> object | None:
    """The one that its forward pass would look up, if we can tell."""
    scope = _lookup_scope(module)
    if scope is None:
        return None
    name = vars(module)["config"]._attn_implementation
    if name in (None, "eager"):
        return scope.get("eager_attention_forward")
    return scope.get(_REGISTRY, {}).get(name)


def hides_nothing(module: nn.Module) -> bool:
    """A user's function may do more at long positions, so ours stands in only for the library's."""
    function = attention_function(module)
    if function is None:
        return (_lookup_scope(module) or {}).get("__name__", "").startswith("transformers.")
    return is_library_code(function)


def _lookup_scope(module: nn.Module) -> dict[str, Any] | None:
    """The globals of the forward pass that looks up an attention function."""
    if "config" not in vars(module):
        return None
    for base in type(module).__mro__:
        forward = inspect.unwrap(vars(base)["forward"]) if "forward" in vars(base) else None
        if inspect.isfunction(forward) and _REGISTRY in forward.__code__.co_names:
            return forward.__globals__
    return None
