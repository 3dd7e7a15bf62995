"""Intel's fused kernels in stock classes, wherever they compute what the model does."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from ..runtime import kernels
from .adapter import ModelOptions
from .families import decoder_layers, layer_windows, uses_alibi
from .overrides import Overrides

_NAME = "optimum_gen_hpu"
# Gemma's and OLMo's norms scale differently.
_PLAIN_NORMS = {
    f"{name}RMSNorm"
    for name in ["Glm", "Glm4", "Granite", "Llama", "Mistral", "Mixtral", "Phi3", "Qwen2", "Qwen3", "SmolLM3"]
}
# The others rotate pairs, or only part of a head.
_PLAIN_ROTARY = frozenset(
    [
        "gemma",
        "gemma2",
        "gemma3_text",
        "granite",
        "llama",
        "mistral",
        "mixtral",
        "qwen2",
        "qwen3",
        "smollm3",
        "starcoder2",
    ]
)
_OWN_ATTENTION_MATHS = (
    "attn_logit_softcapping",
    "reorder_and_upcast_attn",
    "scale_attn_by_inverse_layer_idx",
)


class _ConfigView:
    """An attention module's config. To the thread that made it, it names our attention function."""

    def __init__(self, config: Any, attend: Callable[..., Tensor]) -> None:
        self._config, self._thread, self.attend = config, threading.get_ident(), attend

    def __getattr__(self, name: str) -> Any:
        ours = name == "_attn_implementation" and threading.get_ident() == self._thread
        return _NAME if ours else getattr(self._config, name)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **kw: Any
) -> Any:
    scale = kw.get("scaling") or query.shape[3] ** -0.5
    return module.config.attend(query, key, value, attention_mask, scale).transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, _attention)


class FusedKernels:
    def __init__(self, model: Any) -> None:
        config = model.config
        self._norms = [module for module in model.modules() if type(module).__name__ in _PLAIN_NORMS]
        pairs = zip(decoder_layers(model), layer_windows(config), strict=False)
        self._attentions = [
            (m, window) for layer, window in pairs for m in layer.modules() if _is_pluggable(m)
        ]
        self._rotary_home = None
        if config.model_type in _PLAIN_ROTARY and self._attentions:
            self._rotary_home = sys.modules[type(self._attentions[0][0]).__module__]
        own_maths = uses_alibi(config) or any(getattr(config, name, None) for name in _OWN_ATTENTION_MATHS)
        self.replaces_attention = (
            bool(self._attentions) and not own_maths and getattr(config, "scale_attn_weights", True)
        )

    def apply(self, overrides: Overrides, options: ModelOptions, fresh: bool) -> None:
        for norm in self._norms if options.use_fused_rms_norm else ():
            overrides.function(norm, "forward", functools.partial(_normalize, norm))
        if options.use_fused_rope and self._rotary_home is not None:
            overrides.function(self._rotary_home, "apply_rotary_pos_emb", _rotate)
        for module, window in (
            self._attentions if options.use_flash_attention or options.attn_softmax_bf16 else ()
        ):
            # Prompts are padded on the right, where a causal kernel never looks.
            causal = options.flash_attention_causal_mask and fresh and window is None
            attend = functools.partial(_flash, options, causal) if options.use_flash_attention else _unfused
            overrides.attribute(module, "config", _ConfigView(module.config, attend))


def _is_pluggable(module: Any) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names and "config" in vars(module)


def _flash(
    options: ModelOptions, causal: bool, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
) -> Tensor:
    prefill = query.shape[2] > 1  # both settings are for long queries, as in optimum-habana
    fast, recompute = options.flash_attention_fast_softmax, options.flash_attention_recompute
    return kernels.attention(
        query, key, value, None if causal else mask, scale, fast and prefill, recompute and prefill
    )


def _unfused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """The softmax stays in the model's dtype. Grouped heads broadcast over their keys and values."""
    grouped = query.unflatten(1, (key.shape[1], -1))  # [B, KV heads, group, Q, size]
    weights = torch.softmax(grouped @ key[:, :, None].transpose(3, 4) * scale + mask[:, :, None], dim=-1)
    return (weights @ value[:, :, None]).flatten(1, 2)


def _normalize(norm: Any, hidden_states: Tensor) -> Tensor:
    if hidden_states.dtype != norm.weight.dtype:
        return type(norm).forward(norm, hidden_states)
    return kernels.rms_norm(hidden_states, norm.weight, norm.variance_epsilon)


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return kernels.rotate(query, cos, sin), kernels.rotate(key, cos, sin)
