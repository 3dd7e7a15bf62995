"""Everything that differs between transformers 4.55 and 5."""

from typing import Any

import transformers
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput, StopStringCriteria

IS_V5 = int(transformers.__version__.split(".")[0]) >= 5

# The parameters of `generate` that it passes on when it merges generation configs.
MERGE_PARAMETERS = () if IS_V5 else ("use_model_defaults",)

# The positional parameters of `generate`, in order.
GENERATE_PARAMETERS = (
    "inputs",
    "generation_config",
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "synced_gpus",
    "assistant_model",
    "streamer",
    "negative_prompt_ids",
    "negative_prompt_attention_mask",
    *MERGE_PARAMETERS,
    "custom_generate",
)

# The cache's name among `generate`'s arguments and in its output. Version 5 also takes the old name.
CACHE_NAME = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"

# The parameter by which a position embedding is told how many tokens the cache holds.
PAST_NAME = "cache_length" if CACHE_NAME == "cache" else "past_key_values_length"

# Whether a `DynamicCache` that is given a model's config has sliding layers, as `generate` then returns it.
CACHE_SLIDES_BY_CONFIG = IS_V5

# The name of the weights' dtype in a config and among the arguments of `from_pretrained`.
DTYPE_NAME = "dtype" if IS_V5 else "torch_dtype"

# Version 4.55 applies a multi-token bias only once the history is longer than the bias's prefix.
BIAS_EXTRA_CONTEXT = 0 if IS_V5 else 1

# Whether the default length counts a prompt of embeddings.
DEFAULT_LENGTH_COUNTS_EMBEDS = not IS_V5

# Whether an encoder's padding is found from the pad id when no mask is given.
INFERS_ENCODER_MASK = not IS_V5

# Whether beam sampling ranks its candidates by score. If not, they stay in the order of their drawing.
SORTS_SAMPLED_BEAMS = IS_V5

# Whether a stop string can match a character that is split over tokens. If not, each part reads as U+FFFD.
STOP_STRINGS_MATCH_BYTES = hasattr(StopStringCriteria, "_get_stop_string_matching_mode")

NO_HEADS = "`use_mtp` needs transformers 5, which has the code for prediction heads."

# The families that count padding as tokens in version 4.55 only.
ALSO_COUNT_PADDING = () if IS_V5 else ("ctrl", "doge", "lfm2", "openai-gpt", "roc_bert", "xlm")


def text_config(config: PretrainedConfig) -> PretrainedConfig:
    """The decoder's part of a multimodal model's config, and any other config itself."""
    return config if config.is_encoder_decoder else config.get_text_config()


def cache_spans(config: PretrainedConfig) -> dict[str, int]:
    """The settings by which stock's default cache drops old keys, whatever the model's masks say."""
    kinds = getattr(config, "layer_types", None)
    settings = {"sliding_window": "sliding_attention", "attention_chunk_size": "chunked_attention"}
    used = [name for name, kind in settings.items() if IS_V5 and (kinds is None or kind in kinds)]
    return {name: vars(config)[name] for name in used if vars(config).get(name)}


def has_default_max_length(
    model: PreTrainedModel,
    given: GenerationConfig | None,
    merged: GenerationConfig,
    kwargs: dict[str, object],
) -> bool:
    """Whether `max_length` is the library's default, which counts new tokens and not the total."""
    if kwargs.get("max_length") is not None:
        return False
    if IS_V5:
        return getattr(given, "max_length", None) is None and model.generation_config.max_length is None
    return merged.max_length in (None, 20)


def no_eos(config: PretrainedConfig, has_drafts: bool) -> int | None:
    """An `eos_token_id` that ends no row. Prompt lookup in version 4.55 fails with None."""
    return config.get_text_config().vocab_size if has_drafts else None


def rope_parameters(config: PretrainedConfig) -> dict[str, Any]:
    """The rotary scaling settings, with `rope_type` always present."""
    found = getattr(config, "rope_parameters" if IS_V5 else "rope_scaling", None) or {}
    found = dict(found.get("full_attention") or found)
    found.setdefault("rope_type", found.get("type", "default"))
    if getattr(config, "original_max_position_embeddings", None):
        found["original_max_position_embeddings"] = config.original_max_position_embeddings
    return found


def repair_tied_head(model: PreTrainedModel) -> None:
    """Version 4.55 hooks a sharded model's LM head as a shard even when tying leaves it whole, and fails."""
    head = model.get_output_embeddings()
    embeddings = model.get_input_embeddings()
    if not IS_V5 and head.weight is embeddings.weight and not getattr(embeddings, "_hf_tp_plan", None):
        head._forward_pre_hooks.clear()
        head._forward_hooks.clear()
