"""`load_model`: for a model that is quantized, or sharded, or too large to be held whole before it is."""

import copy
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PretrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from optimum_gen_hpu import runtime as runtimes
from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.errors import logger
from optimum_gen_hpu.generation.enable import enable
from optimum_gen_hpu.models.parallel.plan import check_heads, plan_of, prepare_shares, whole_weights
from optimum_gen_hpu.models.parallel.shares import Shares
from optimum_gen_hpu.models.quant.weights import is_quantized
from optimum_gen_hpu.params import PARALLEL_STRATEGIES, QUANTIZATIONS, check_choice
from optimum_gen_hpu.runtime import ranks
from optimum_gen_hpu.runtime.process import check_launched

from . import convert
from .formats import TensorFiles, read_entries
from .placing import Deferred, Placer
from .schemes import Scheme, UnknownScheme, scheme_of

_WORTH_MENTIONING = 0.1  # of a model's weights
_TEXT = "AutoModelForCausalLM"
_IMAGES = "AutoModelForImageTextToText"
_AUTO_CLASSES = {
    _TEXT: "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    _IMAGES: "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES",
    "AutoModelForVision2Seq": "MODEL_FOR_VISION_2_SEQ_MAPPING_NAMES",
}

_Loaded = tuple[PreTrainedModel, Mapping[str, Any]]


def load_model(
    name_or_path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str = torch.bfloat16,
    quantization: str | None = None,
    parallel_strategy: str | None = None,
    revision: str = "main",
    token: str | None = None,
    trust_remote_code: bool = False,
    attn_implementation: str | None = None,
) -> PreTrainedModel:
    """The model, enabled and on the device. FP8 and 4-bit checkpoints stay quantized.

    `quantization="fp8"` rounds a plain checkpoint as it loads. With `parallel_strategy="tp"`, each of
    torchrun's processes calls this and gets its share. `dtype` may be "auto", for the checkpoint's.
    """
    check_choice("quantization", quantization, (None, *QUANTIZATIONS))
    check_choice("parallel_strategy", parallel_strategy, (None, *PARALLEL_STRATEGIES))
    runtime = runtimes.current()
    name = os.fspath(name_or_path)
    hub_options = {"revision": revision, "token": token}
    config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, **hub_options)
    dtype = _chosen_dtype(dtype, config)
    scheme = take_scheme(config)
    if quantization and scheme and scheme.has_4_bits:
        raise ValueError(f"its weights have 4 bits already, so it cannot be quantized to {quantization}")
    group = _join(config) if parallel_strategy == "tp" else None

    entries = read_entries(TensorFiles(name, hub_options), scheme)
    deferred = {key: Deferred(entry.layout, entry) for key, entry in entries.items()}
    model = deferred_model(
        config, deferred, dtype, trust_remote_code, attn_implementation, scheme is not None
    )
    model.name_or_path = name
    model.config.name_or_path = name
    with suppress(OSError):  # it has no file for this, and keeps what its config says
        model.generation_config = type(model.generation_config).from_pretrained(name, **hub_options)
    if scheme is not None:
        model.generation_config.use_cache = True  # calibration turns it off, and AutoAWQ leaves it so

    shares = Shares() if group is None else prepare_shares(model, group.rank, group.count)
    if group is not None:
        _mention_whole_weights(model, shares)
        vars(model)["save_pretrained"] = convert.refuse_saving
    with runtime.launch():
        Placer(model, shares, quantization == "fp8", runtime).place_all()
    if quantization or is_quantized(model):
        convert.finish(model)
    return enable(model)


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
        raise ValueError(f"the checkpoint lacks {_some(sorted(report['missing_keys']))}")
    keep_complex_on_host(model)
    return model, report


def keep_complex_on_host(model: PreTrainedModel) -> None:
    """A card holds no complex numbers. Llama 4's tower has a buffer of them, which it moves as it runs."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_complex():
                vars(module)[name] = module._buffers.pop(name)


def _chosen_dtype(dtype: torch.dtype | str, config: PretrainedConfig) -> torch.dtype:
    wanted = (getattr(config, versions.DTYPE_NAME, None) or torch.float32) if dtype == "auto" else dtype
    found = getattr(torch, wanted, None) if isinstance(wanted, str) else wanted
    if found not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"`dtype` must be bfloat16, float16, float32 or 'auto', but is {wanted!r}.")
    return found


def take_scheme(config: PretrainedConfig) -> Scheme | None:
    """Take the quantization out of the config, where it would make transformers look for its own kernels."""
    settings = quantization_settings(config)
    for part in (config, versions.text_config(config)):
        vars(part).pop("quantization_config", None)
    return None if settings is None else scheme_of(settings)


def _join(config: PretrainedConfig) -> ranks.Ranks | None:
    """Join the other ranks, if there are any. What the config rules out is refused before any download."""
    check_launched("`parallel_strategy='tp'`")
    count = int(os.environ["WORLD_SIZE"])
    plan_of(config)
    check_heads(config, count)
    return ranks.join(runtimes.current()) if count > 1 else None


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
        raise UnknownScheme(f"its quantization uses {_some(unused)}, which is not supported")
    return model


def _mention_whole_weights(model: PreTrainedModel, shares: Shares) -> None:
    sizes: Counter[str] = Counter()
    for path, weight in whole_weights(model, shares):
        sizes[".".join("*" if name.isdigit() else name for name in path.split("."))] += weight.numel()
    share = sizes.total() / model.num_parameters()
    if share > _WORTH_MENTIONING and shares.rank == 0:
        largest = _some([path for path, _ in sizes.most_common()])
        logger.warning(
            "optimum-gen-hpu: every rank holds %.0f%% of the weights whole: %s.", 100 * share, largest
        )


def _some(keys: Sequence[str]) -> str:
    return f"`{keys[0]}`" + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")
