"""What a model object is: whose class it has, what is wrapped around it, and how many positions it has."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.errors import Refusal

from .code import home_of

RANK_COUNT = "_optimum_gen_hpu_ranks"

# The frequencies of these stay the same, but for the last two, which change them at a known length.
_ROPE_TYPES = {"default", "linear", "yarn", "llama3", "proportional", "mrope", "dynamic", "longrope"}
# These families take positions from the cache's length, or let padding into a state or past their mask.
_COUNT_PADDING = {
    *("bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "dory", "git", "marian", "mbart", "mvp"),
    *("pegasus", "plbart", "prophetnet", "recurrent_gemma", "reformer", "roformer", "rwkv", "trocr"),
    *("whisper", "xlnet", "xlstm"),
    *versions.ALSO_COUNT_PADDING,
}
# A setting with such a name may make a layer act on how many tokens there are, or on how far apart.
# SeamlessM4T's text model shares its config with a speech encoder that it lacks.
_LENGTH_SETTING = re.compile(r"^(?!speech_).*(window|chunk|block_size|radius|capacity)")


def is_library_class(model: nn.Module) -> bool:
    """False for Hub code and subclasses with a forward pass of their own, whatever their `model_type`."""
    owner = next(cls for cls in type(model).__mro__ if "forward" in vars(cls))
    return owner.__module__.startswith(("transformers.models.", "optimum.habana.transformers.models."))


def check_encoder_decoder(model: PreTrainedModel) -> None:
    """Raises Refusal for what a short comparison with the model's own forward pass cannot judge."""
    config = model.config
    if not is_library_class(model):
        raise Refusal(f"{type(model).__name__} is an encoder-decoder model with custom code")
    if any(isinstance(value, PretrainedConfig) for value in vars(config).values()):
        raise Refusal("its encoder or its decoder has a config of its own")
    # Whisper's input is a window of so many bins and frames, whatever the sound's length.
    has_fixed_input = hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions")
    if model.main_input_name != "input_ids" and not has_fixed_input:
        raise Refusal("its encoder takes neither text nor a sound of a fixed length")
    for name, value in vars(config).items():
        if value and _LENGTH_SETTING.search(name):
            raise Refusal(f"its layers may act on `{name}`, which a short check cannot show")


def has_wrapped_inputs(model: nn.Module) -> bool:
    """PEFT's prompt tuning puts its own input preparation on the model for the length of a call."""
    return getattr(vars(model).get("prepare_inputs_for_generation"), "__self__", model) is not model


@contextlib.contextmanager
def uncompiled(model: nn.Module) -> Iterator[None]:
    """Takes `torch.compile`'s wrappers off the model's parts meanwhile, because we compile whole steps."""
    with contextlib.ExitStack() as restore:
        for parent in list(model.modules()):
            for name, child in parent._modules.items():
                if child is not None and "_orig_mod" in child._modules:
                    restore.callback(parent._modules.__setitem__, name, child)
                    parent._modules[name] = child._modules["_orig_mod"]
        yield


def is_sharded(model: nn.Module) -> bool:
    """Whether this process holds only its share of the weights."""
    return rank_count(model) > 1 or has_dtensors(model)


def is_split_by_deepspeed(model: nn.Module) -> bool:
    return any(type(module).__module__.startswith("deepspeed.") for module in model.modules())


def rank_count(model: nn.Module) -> int:
    """The ranks over which `load_model` has sharded it."""
    return vars(model).get(RANK_COUNT, 1)


def has_dtensors(model: nn.Module) -> bool:
    """Whether transformers has loaded it with a `tp_plan` over several ranks."""
    return (getattr(model, "tp_size", None) or 1) > 1


def position_limit(config: PretrainedConfig) -> int | None:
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


def static_limit(config: PretrainedConfig) -> int | None:
    """The most tokens that a graph can serve."""
    return rope_switch(config) or position_limit(config)


def rope_switch(config: PretrainedConfig) -> int | None:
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


def why_padding_counts(config: PretrainedConfig, width: int) -> str | None:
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


def check_rope_type(config: PretrainedConfig) -> None:
    kind = versions.rope_parameters(versions.text_config(config))["rope_type"]
    if kind not in _ROPE_TYPES:
        raise Refusal(f"it has a rope type that we do not know ({kind})")


def has_row_hooks(model: nn.Module) -> bool:
    """Whether PEFT has hooks that give its layers an argument for each row, other than `adapter_names`."""
    hooks = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
    return any(home_of(hook).startswith("peft.") and not gives_adapter_names(hook) for hook in hooks)


def adapter_names(model: nn.Module) -> dict[str, Sequence[str]]:
    """The `adapter_names` that PEFT's hooks give each module, by its path. The last hook counts."""
    return {path: hook.keywords["adapter_names"] for path, _, _, hook in _name_hooks(model)}


def remove_adapter_names(model: nn.Module) -> None:
    """PEFT removes these hooks only after a call that returns. Left on, they choose later calls' adapters."""
    for _, module, key, _ in _name_hooks(model):
        del module._forward_pre_hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)


@contextlib.contextmanager
def without_adapter_names(model: nn.Module) -> Iterator[None]:
    """Takes PEFT's hooks off for passes that only inspect the model, whose rows are not the call's."""
    hooks = _name_hooks(model)
    remove_adapter_names(model)
    try:
        yield
    finally:
        for _, module, key, hook in hooks:
            module._forward_pre_hooks[key] = hook
            module._forward_pre_hooks_with_kwargs[key] = True


def _name_hooks(model: nn.Module) -> list[tuple[str, nn.Module, int, Any]]:
    return [
        (path, module, key, hook)
        for path, module in model.named_modules()
        for key, hook in list(module._forward_pre_hooks.items())
        if gives_adapter_names(hook)
    ]


def gives_adapter_names(hook: object) -> bool:
    return home_of(hook).startswith("peft.") and "adapter_names" in getattr(hook, "keywords", ())
