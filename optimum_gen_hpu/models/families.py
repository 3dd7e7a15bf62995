"""The model families that are known to run correctly from a captured graph.

On a card, a host read during capture raises nothing: the value is frozen and later steps are silently
wrong. So a family is captured only if it is listed here, and each one listed is tested.
"""

from typing import Any

import torch
from torch import nn

from .. import compat

STOCK_DECODERS = frozenset(
    [
        "bloom",
        "falcon",
        "gemma",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "gpt_bigcode",
        "gpt_neox",
        "llama",
        "mistral",
        "mixtral",
        "opt",
        "phi",
        "phi3",
        "qwen2",
        "qwen3",
        "starcoder2",
        "cohere",
        "cohere2",
        "glm",
        "glm4",
        "granite",
        "olmo",
        "olmo2",
        "smollm3",
        "stablelm",
    ]
)
# Of optimum-habana's other classes for those families, Gemma's misplaces a norm, StarCoder2's attention
# raises, and BLOOM's and GPTBigCode's copy the cache on every step. Their weights run in transformers' code.
GAUDI_DECODERS = frozenset(
    [
        "falcon",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "gpt_neox",
        "llama",
        "mistral",
        "mixtral",
        "opt",
        "phi",
        "qwen2",
        "qwen3",
    ]
)
ENCODER_DECODERS = frozenset({"bart", "t5", "whisper"})

# Without `layer_types`, these apply `sliding_window` to every layer. Other families ignore a stray one.
_ALL_LAYERS_SLIDE = frozenset({"mistral", "mixtral", "phi3", "starcoder2"})


def is_gaudi_class(model: nn.Module) -> bool:
    """Whether optimum-habana supplies the class or has replaced its forward pass."""
    homes = [cls.__module__ for cls in type(model).__mro__ if issubclass(cls, nn.Module)]
    return any(home.startswith("optimum.habana.") for home in (*homes, type(model).forward.__module__))


def gaudi_forward_is_right(model: Any) -> bool:
    """Whether optimum-habana's forward pass for this model computes what transformers' does."""
    config = model.config
    kind = config.model_type
    heads = config.num_attention_heads
    if kind == "gpt_neox" and model.device.type != "hpu" and model.dtype != torch.float32:
        return False  # without the card's fused rotary kernel it mixes dtypes
    if kind == "phi" and config.num_key_value_heads != heads:
        return False
    if kind == "falcon" and config.new_decoder_architecture and config.num_kv_heads != 8:
        return False
    # Its Llama applies a linear factor twice, and the dynamic kinds keep state from earlier calls.
    return kind in GAUDI_DECODERS and compat.rope_parameters(config)["rope_type"] in (
        "default",
        "llama3",
        "yarn",
    )


def is_library_class(model: nn.Module) -> bool:
    """False for Hub code and subclasses with a forward pass of their own, whatever their `model_type`."""
    owner = next(cls for cls in type(model).__mro__ if "forward" in vars(cls))
    return owner.__module__.startswith(("transformers.models.", "optimum.habana.transformers.models."))


def has_wrapped_inputs(model: nn.Module) -> bool:
    """PEFT's prompt tuning puts its own input preparation on the model for the length of a call."""
    return getattr(vars(model).get("prepare_inputs_for_generation"), "__self__", model) is not model


def is_sharded(model: Any) -> bool:
    """Whether it was loaded with a `tp_plan` over several ranks."""
    return (getattr(model, "tp_size", None) or 1) > 1


def uses_alibi(config: Any) -> bool:
    return config.model_type == "bloom" or bool(getattr(config, "alibi", False))


def has_own_attention_maths(model: Any) -> bool:
    """Whether its attention does more than scale, soft-cap and mask the scores."""
    config = model.config
    unusual = ["reorder_and_upcast_attn", "scale_attn_by_inverse_layer_idx"]
    if model.training:
        unusual += ["attention_dropout", "attn_pdrop"]
    if uses_alibi(config) or any(getattr(config, name, None) for name in unusual):
        return True
    return not getattr(config, "scale_attn_weights", True)


def needs_wide_scores(config: Any) -> bool:
    """Qwen2's scores are too large for 16 bits, and vllm-gaudi keeps them in float32 too."""
    return bool(config.model_type == "qwen2")


def layer_windows(config: Any) -> list[int | None]:
    """Each layer's sliding window, or None for full attention."""
    window = getattr(config, "sliding_window", None)
    if config.model_type in _ALL_LAYERS_SLIDE:
        return [window] * config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds[: config.num_hidden_layers]]


def decoder_layers(model: Any) -> nn.ModuleList:
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))
