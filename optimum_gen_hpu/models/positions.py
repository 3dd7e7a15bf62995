"""How many positions a model has."""

from typing import Any

from optimum_gen_hpu.compat import versions

# Those whose frequencies stay the same, and the two that change them at a known length.
_ROPE_TYPES = {"default", "linear", "yarn", "llama3", "proportional", "mrope", "dynamic", "longrope"}
# These take positions from the cache's length, or let padding into a recurrent state or past their mask.
_COUNT_PADDING = {
    *("bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "dory", "git", "marian", "mbart", "mvp"),
    *("pegasus", "plbart", "prophetnet", "recurrent_gemma", "roformer", "rwkv", "trocr", "whisper", "xlnet"),
    *(() if versions.IS_V5 else ("ctrl", "doge", "lfm2", "openai-gpt", "roc_bert", "xlm")),
}


def position_limit(config: Any) -> int | None:
    """The most tokens that a sequence may hold; None where nothing limits it."""
    config = versions.text_config(config)
    limit = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    if limit is None or getattr(config, "alibi", False):
        return None
    rope = versions.rope_parameters(config)
    if rope["rope_type"] in ("linear", "dynamic", "yarn"):
        # Checkpoints often leave `max_position_embeddings` at its value before scaling.
        unscaled = rope.get("original_max_position_embeddings") or limit
        return max(limit, int(unscaled * (rope.get("factor") or 1)))
    return int(limit)


def static_limit(config: Any) -> int | None:
    """The most tokens that a graph can serve."""
    return rope_switch(config) or position_limit(config)


def rope_switch(config: Any) -> int | None:
    """The length past which dynamic or long rope, in any kind of layer, follows a pass's longest position."""
    config = versions.text_config(config)
    by_layer = (getattr(config, "rope_parameters", None) or {}).values()
    limits = []
    for rope in (versions.rope_parameters(config), *(each for each in by_layer if isinstance(each, dict))):
        if rope.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings)
        elif rope.get("rope_type") == "longrope":
            limits.append(rope.get("original_max_position_embeddings") or config.max_position_embeddings)
    return int(min(limits)) if limits else None


def why_padding_counts(config: Any, width: int) -> str | None:
    """What makes the model's own code give a row other logits in a padded batch of this width, or None."""
    config = versions.text_config(config)
    if config.is_encoder_decoder:
        return None
    if (limit := rope_switch(config)) and width > limit:
        return f"the model's rotary frequencies follow the longest row past {limit} positions"
    if config.model_type == "llama4_text":
        limit = min(config.floor_scale, config.attention_chunk_size or width)
        return f"the model counts padding as positions past {limit}" if width >= limit else None
    return "the model counts padding as tokens" if config.model_type in _COUNT_PADDING else None


def unknown_rope_type(config: Any) -> str | None:
    kind = versions.rope_parameters(versions.text_config(config))["rope_type"]
    return None if kind in _ROPE_TYPES else str(kind)
