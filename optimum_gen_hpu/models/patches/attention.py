"""Puts our attention, or our mask, in place of a model's own."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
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
    """The attention function that the module's forward pass would look up, if we can tell."""
    scope = _lookup_scope(module)
    if scope is None:
        return None
    name = vars(module)["config"]._attn_implementation
    if name in (None, "eager"):
        return scope.get("eager_attention_forward")
    return scope.get(_REGISTRY, {}).get(name)


def hides_nothing(module: nn.Module) -> bool:
    """Whether its attention function is the library's. A user's may do more at long positions."""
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


class CausalBuffers:
    """Opens the causal masks that older models keep as buffers, so that only our mask applies.

    Their code cuts such a mask as if the queries were the last columns. Ours are not, in a padded chunk that
    ends near the model's last position, and the cut would hide keys that they must see.
    """

    def __init__(self, model: nn.Module) -> None:
        self._names = {
            module: names
            for module in model.modules()
            if (names := [name for name, buffer in module._buffers.items() if _is_causal(buffer)])
        }

    def apply(self, overrides: Overrides) -> None:
        for module, names in self._names.items():
            own = module._buffers
            opened = own | {name: _first_value(module.get_buffer(name)) for name in names}
            look_up = overrides.in_this_thread(opened.__getitem__, own.__getitem__)
            overrides.attribute(module, "_buffers", _Buffers(own, look_up))


class _Buffers(dict[str, Tensor | None]):
    def __init__(self, own: dict[str, Tensor | None], look_up: Callable[[str], Tensor | None]) -> None:
        super().__init__(own)
        self._look_up = look_up

    def __getitem__(self, name: str) -> Tensor | None:
        return self._look_up(name)


def _first_value(mask: Tensor) -> Tensor:
    return mask[..., :1, :1].expand_as(mask)


def _is_causal(buffer: Tensor | None) -> bool:
    """Whether the buffer has one value on and below the diagonal, and another above it."""
    if buffer is None or buffer.dim() < 2 or buffer.is_meta:
        return False
    size = buffer.shape[-1]
    if size < 2 or buffer.shape[-2] != size or buffer.numel() != size * size:
        return False
    on_host = buffer.cpu().view(size, size)
    values = (on_host.float() if on_host.is_floating_point() else on_host).numpy()
    visible, hidden = values[0, 0], values[0, -1]
    return bool(visible != hidden and (values == np.where(np.tri(size, dtype=bool), visible, hidden)).all())
