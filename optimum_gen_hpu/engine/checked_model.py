"""Which models an engine takes."""

from typing import Any

from transformers import PretrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

from optimum_gen_hpu import runtime as runtimes
from optimum_gen_hpu.errors import Notices, Refusal
from optimum_gen_hpu.execution.runner import Launch
from optimum_gen_hpu.execution.self_check import self_check
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.models.backends.fp8_cache import with_fp8_cache
from optimum_gen_hpu.models.backends.select import generating_model, make_backend, why_not_static
from optimum_gen_hpu.models.families import has_dtensors, is_gaudi_class, is_sharded
from optimum_gen_hpu.runtime import ranks

_ENCODER = "it is an encoder, which gives embeddings or classes and generates no text"


def checked_model(model: Any, role: str = "this model") -> PreTrainedModel:
    """The model inside any wrapper. Raises ValueError for what needs no pass to find."""
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise ValueError("Engine cannot run PEFT's prompt or prefix tuning. Use model.generate().")
    model = generating_model(model)
    if _is_encoder(model.config):
        raise ValueError(f"Engine cannot run {role}, because {_ENCODER}.")
    if is_gaudi_class(model):
        raise ValueError(
            f"Engine needs transformers' own model classes, but {type(model).__name__} is optimum-habana's. "
            "Load the model without calling adapt_transformers_to_gaudi() (--model_classes transformers)."
        )
    reason = "it is an encoder-decoder model" if model.config.is_encoder_decoder else why_not_static(model)
    if has_dtensors(model):
        raise ValueError(
            f"Engine cannot run {role}, because transformers has sharded it over several ranks. "
            "Load it with optimum_gen_hpu.load_model(..., parallel_strategy='tp')."
        )
    if reason is not None:
        raise _refusal(role, reason)
    return model


def why_no_text(config: PretrainedConfig) -> str | None:
    """Of a checkpoint. transformers would load these with a random LM head."""
    if _is_encoder(config):
        return _ENCODER
    saved = (config.architectures or [""])[0]
    is_headless = saved == MODEL_MAPPING_NAMES.get(config.model_type) or saved.endswith("Classification")
    is_tied = any(getattr(own, "tie_word_embeddings", False) for own in (config, config.get_text_config()))
    if is_headless and not is_tied and not getattr(config, "auto_map", None):
        return f"it was saved as a {saved}, which gives embeddings or classes and has no LM head"
    return None


def _is_encoder(config: PretrainedConfig) -> bool:
    decodes = any(getattr(config, name, False) for name in ("is_decoder", "is_encoder_decoder", "causal"))
    is_masked = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not decodes
    return is_masked or getattr(config, "use_bidirectional_attention", None) is True


def checked_draft_model(model: Any) -> PreTrainedModel:
    model = checked_model(model, "`draft_model`")
    if is_sharded(model):
        raise ValueError("`draft_model` runs on rank 0 alone, so load it without `parallel_strategy`.")
    return model


def engine_ranks(model: PreTrainedModel) -> ranks.Ranks | None:
    """Those that share the model, if several do."""
    if not is_sharded(model):
        return None
    if ranks.joined().is_leading:
        raise RuntimeError("The other ranks are following an earlier engine. Close that one first.")
    return ranks.joined()


def verified_backend(
    model: PreTrainedModel, launch: Launch, kv_cache_dtype: str, notices: Notices
) -> ModelBackend:
    """It has also passed the self-check with the steps' `launch`."""
    runtime = runtimes.current()
    backend = _verified(model, "this model")
    backend.check_options(launch.model_options)
    try:
        self_check(runtime, backend, launch, is_paged=True, notices=notices)
    except Refusal as refusal:
        raise _refusal("this model", str(refusal)) from refusal
    return with_fp8_cache(backend, runtime, notices) if kv_cache_dtype == "fp8" else backend


def _verified(model: PreTrainedModel, role: str) -> ModelBackend:
    try:
        return make_backend(model)
    except Refusal as refusal:
        raise _refusal(role, str(refusal)) from refusal


def draft_backend(draft_model: PreTrainedModel | None, backend: ModelBackend) -> ModelBackend | None:
    """None if there is no draft model, or if the model of `adapter` has no use for one."""
    if draft_model is None or backend.why_no_drafts:
        return None
    draft = _verified(draft_model, "`draft_model`")
    if draft.state_shapes:
        raise ValueError("`draft_model` has recurrent layers, which cannot take back a rejected draft.")
    if draft.needs.exact_passes:
        raise _refusal("`draft_model`", draft.needs.exact_passes)
    return draft


def _refusal(role: str, reason: str) -> ValueError:
    return ValueError(f"Engine cannot run {role}, because {reason}. Use model.generate().")
