"""Finds a checkpoint's class, and makes its model with tensors that only name their source."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers
from transformers import PretrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from optimum_gen_hpu.compat import versions

from .placing import Deferred
from .schemes import Scheme, UnknownScheme, scheme_of

# Where a model's files are. A prediction head is read from there later, with no Hub and no token.
FOLDER = "_optimum_gen_hpu_folder"
_TEXT = "AutoModelForCausalLM"
_IMAGES = "AutoModelForImageTextToText"
_AUTO_CLASSES = {
    _TEXT: "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    _IMAGES: "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES",
    "AutoModelForVision2Seq": "MODEL_FOR_VISION_2_SEQ_MAPPING_NAMES",
}

_Loaded = tuple[PreTrainedModel, Mapping[str, Any]]


def quantization_settings(config: PretrainedConfig) -> Mapping[str, Any] | None:
    stated = (getattr(part, "quantization_config", None) for part in (config, versions.text_config(config)))
    return next(filter(None, stated), None)


def auto_class(config: PretrainedConfig) -> Any:
    """The auto class for the model that the checkpoint names, or else for one with a vision tower, if any."""
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    hub_classes = getattr(config, "auto_map", None) or {}
    classes = {
        auto: hub_classes.get(auto, "").rpartition(".")[2]
        or getattr(modeling_auto, names, {}).get(config.model_type)
        for auto, names in _AUTO_CLASSES.items()
        if hasattr(transformers, auto)
    }
    named = [auto for auto, name in classes.items() if name in (config.architectures or ())]
    known = [auto for auto in (_IMAGES, _TEXT) if classes[auto]]
    return getattr(transformers, [*named, *known, _TEXT][0])


def load_named_class(config: PretrainedConfig, load: Callable[[Any], _Loaded]) -> _Loaded:
    """`load(auto class)` gives a model and transformers' report. No weight is left at a random value.

    Tuning on text often drops a checkpoint's vision tower, and keeps its config.
    """
    auto = auto_class(config)
    model, report = load(auto)
    text_name = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    if report["missing_keys"] and text_name and not type(model).__name__.endswith(text_name):
        decoder = {id(weight) for weight in model.get_decoder().parameters()}
        missing = (weight for key, weight in model.named_parameters() if key in report["missing_keys"])
        if auto is not transformers.AutoModelForCausalLM and decoder.isdisjoint(map(id, missing)):
            del model, missing
            model, report = load(transformers.AutoModelForCausalLM)
    if report["missing_keys"]:
        raise ValueError(f"the checkpoint lacks {name_some(sorted(report['missing_keys']))}")
    keep_complex_on_host(model)
    return model, report


def find_folder(name: str, revision: str, token: str | None) -> str:
    """Call it before the weights are fetched, which may take so long that the revision moves on."""
    config = transformers.utils.cached_file(name, transformers.CONFIG_NAME, revision=revision, token=token)
    return os.path.abspath(os.path.dirname(config))


def keep_complex_on_host(model: PreTrainedModel) -> None:
    """A card holds no complex numbers. Llama 4's tower has a buffer of them, which it moves as it runs."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_complex():
                vars(module)[name] = module._buffers.pop(name)


def take_scheme(config: PretrainedConfig) -> Scheme | None:
    """Take the quantization out of the config, where it would make transformers look for its own kernels."""
    settings = quantization_settings(config)
    for part in (config, versions.text_config(config)):
        vars(part).pop("quantization_config", None)
    return None if settings is None else scheme_of(settings)


def deferred_model(
    config: PretrainedConfig,
    tensors: dict[str, Deferred],
    dtype: torch.dtype,
    trust_remote_code: bool = False,
    attn_implementation: str | None = None,
    has_scheme: bool = False,
) -> PreTrainedModel:
    """The model as `from_pretrained` makes it, with a deferred tensor for each weight."""
    is_speech = config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
    options: dict[str, object] = {versions.DTYPE_NAME: dtype, "attn_implementation": attn_implementation}
    options["use_kernels"] = False  # version 5 would look on the Hub for kernels, and refuse a Gaudi

    def load(auto: Any) -> _Loaded:
        # Only a model's own class loads given tensors, and only the auto class knows which that is.
        auto = transformers.AutoModelForSpeechSeq2Seq if is_speech else auto
        with torch.device("meta"):
            empty = auto.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
        own_config = config if type(empty.config) is type(config) else config.get_text_config()
        return type(empty).from_pretrained(
            None, config=own_config, state_dict=dict(tensors), output_loading_info=True, **options
        )

    model, report = load_named_class(config, load)
    # AWQ, for one, scales the activations of some models. Without those scales the results would be wrong.
    unused = [key for key in sorted(report["unexpected_keys"]) if "scale" in key.rpartition(".")[2]]
    if has_scheme and unused:
        raise UnknownScheme(f"its quantization uses {name_some(unused)}, which is not supported")
    return model


def name_some(keys: Sequence[str]) -> str:
    return f"`{keys[0]}`" + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")
