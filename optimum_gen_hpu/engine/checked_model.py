"""Which models an engine takes, and which backends it runs them with."""

import contextlib
import dataclasses
from collections.abc import Iterator

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

from optimum_gen_hpu import runtime as runtimes
from optimum_gen_hpu.checkpoint.prediction_head import load_head
from optimum_gen_hpu.compat.unpatched import is_gaudi_class
from optimum_gen_hpu.errors import Notices, Refusal
from optimum_gen_hpu.execution.buckets import DEFAULT_CHUNK_SIZE
from optimum_gen_hpu.execution.runner import Launch
from optimum_gen_hpu.execution.self_check import self_check
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.models.backends.select import check_model, generating_model
from optimum_gen_hpu.models.backends.with_head import with_head
from optimum_gen_hpu.models.families import has_dtensors, is_sharded, is_split_by_deepspeed
from optimum_gen_hpu.models.verified import VerifiedModel
from optimum_gen_hpu.runtime import ranks

_ENCODER = "it is an encoder, which gives embeddings or classes and generates no text"
_HEAD = "the prediction head of `use_mtp`"


def checked_model(given: nn.Module, role: str = "this model") -> PreTrainedModel:
    """The model inside any wrapper. Raises ValueError for what needs no pass to find."""
    if getattr(getattr(given, "active_peft_config", None), "is_prompt_learning", False):
        raise ValueError("Engine cannot run PEFT's prompt or prefix tuning. Use model.generate().")
    model = generating_model(given)
    if _is_encoder(model.config):
        raise ValueError(f"Engine cannot run {role}, because {_ENCODER}.")
    if has_dtensors(model) or is_split_by_deepspeed(model):
        cause = "transformers has sharded it" if has_dtensors(model) else "DeepSpeed has split it"
        raise ValueError(
            f"Engine cannot run {role}, because {cause} over several ranks. "
            "Load it with optimum_gen_hpu.load_model(..., parallel_strategy='tp')."
        )
    if is_gaudi_class(model) and is_sharded(model):
        raise ValueError(
            f"Engine cannot run optimum-habana's {type(model).__name__} on several ranks. "
            "Load the model without calling adapt_transformers_to_gaudi()."
        )
    with _refusing(role):
        if model.config.is_encoder_decoder:
            raise Refusal("it is an encoder-decoder model")
        check_model(model)
    return model


def check_generates_text(config: PretrainedConfig) -> None:
    """Raises Refusal for a checkpoint that transformers would load with a random LM head."""
    if _is_encoder(config):
        raise Refusal(_ENCODER)
    saved = (config.architectures or [""])[0]
    is_headless = saved == MODEL_MAPPING_NAMES.get(config.model_type) or saved.endswith("Classification")
    is_tied = any(getattr(own, "tie_word_embeddings", False) for own in (config, config.get_text_config()))
    if is_headless and not is_tied and not getattr(config, "auto_map", None):
        raise Refusal(f"it was saved as a {saved}, which gives embeddings or classes and has no LM head")


def _is_encoder(config: PretrainedConfig) -> bool:
    decodes = any(getattr(config, name, False) for name in ("is_decoder", "is_encoder_decoder", "causal"))
    is_masked = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not decodes
    return is_masked or getattr(config, "use_bidirectional_attention", None) is True


def checked_draft_model(given: nn.Module) -> PreTrainedModel:
    model = checked_model(given, "`draft_model`")
    if is_sharded(model):
        raise ValueError("`draft_model` runs on rank 0 alone, so load it without `parallel_strategy`.")
    return model


def engine_ranks(model: PreTrainedModel) -> ranks.Ranks | None:
    """The ranks that share the model, or None if it is not sharded."""
    if not is_sharded(model):
        return None
    if ranks.joined().is_leading:
        raise RuntimeError("The other ranks are following an earlier engine. Close that one first.")
    return ranks.joined()


def verified_backend(
    verified: VerifiedModel, launch: Launch, kv_cache_dtype: str, notices: Notices, use_mtp: bool
) -> ModelBackend:
    """The model's backend, once it has also passed the self-check with the steps' `launch`."""
    with _refusing(_HEAD):
        head = load_head(verified.model, runtimes.current()) if use_mtp else None
    with _refusing("this model"):
        backend = verified.backend(stock_code=True)  # chunks and paged caches need transformers' code
        if refused := backend.refused_options(launch.model_options):
            raise ValueError(f"`{refused[0]}` is not supported for {type(verified.model).__name__}.")
        with_prefills = dataclasses.replace(launch, prefill_tokens=DEFAULT_CHUNK_SIZE)
        self_check(runtimes.current(), backend, with_prefills, is_paged=True, notices=notices)
    backend = verified.with_fp8_cache(backend, notices) if kv_cache_dtype == "fp8" else backend
    with _refusing(_HEAD):
        return (
            backend if head is None or backend.why_no_drafts else with_head(backend, head, runtimes.current())
        )


def draft_backend(draft: VerifiedModel | None, target: ModelBackend) -> ModelBackend | None:
    """None if there is no draft model, or if the `target` takes no drafts."""
    if draft is None or target.why_no_drafts:
        return None
    with _refusing("`draft_model`"):
        backend = draft.backend(stock_code=True)
        if not backend.takes_back_drafts:
            raise ValueError("`draft_model` has recurrent layers that cannot take back a rejected draft.")
        if backend.needs.exact_passes:
            raise Refusal(backend.needs.exact_passes)
    return backend


@contextlib.contextmanager
def _refusing(role: str) -> Iterator[None]:
    """An engine has no slower loop to fall back on, so a refusal becomes the user's error."""
    try:
        yield
    except Refusal as refusal:
        raise ValueError(f"Engine cannot run {role}, because {refusal}. Use model.generate().") from refusal
