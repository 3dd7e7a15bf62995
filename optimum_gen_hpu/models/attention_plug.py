"""Puts a function of ours in place of a model's attention, through transformers' `AttentionInterface`."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PretrainedConfig

from .overrides import Overrides

_NAME = "optimum_gen_hpu"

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
    if "config" not in vars(module):
        return False
    forwards = (
        inspect.unwrap(vars(base)["forward"]) for base in type(module).__mro__ if "forward" in vars(base)
    )
    return any(
        "ALL_ATTENTION_FUNCTIONS" in getattr(getattr(f, "__code__", None), "co_names", ()) for f in forwards
    )
