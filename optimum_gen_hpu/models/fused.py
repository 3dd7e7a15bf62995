"""Intel's fused norm and rotary kernels in stock classes, wherever they compute what the model does."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..runtime import kernels
from .adapter import ModelOptions
from .overrides import Overrides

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


class FusedKernels:
    def __init__(self, model: PreTrainedModel, attentions: Sequence[nn.Module]) -> None:
        self._norms = [module for module in model.modules() if type(module).__name__ in _PLAIN_NORMS]
        self._rotary_home = None
        if model.config.model_type in _PLAIN_ROTARY and attentions:
            self._rotary_home = sys.modules[type(attentions[0]).__module__]

    def apply(self, overrides: Overrides, options: ModelOptions) -> None:
        if options.use_fused_rms_norm:
            for norm in self._norms:
                overrides.function(norm, "forward", functools.partial(_normalize, norm))
        if options.use_fused_rope and self._rotary_home is not None:
            overrides.function(self._rotary_home, "apply_rotary_pos_emb", _rotate)


def _normalize(norm: Any, hidden_states: Tensor) -> Tensor:
    if hidden_states.dtype != norm.weight.dtype:
        return type(norm).forward(norm, hidden_states)
    return kernels.rms_norm(hidden_states, norm.weight, norm.variance_epsilon)


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return kernels.rotate(query, cos, sin), kernels.rotate(key, cos, sin)
