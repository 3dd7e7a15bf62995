"""Picks a model's adapter, or says why there is none."""

from typing import Any

from transformers import GenerationMixin, PreTrainedModel

from . import families
from .adapter import Adapter
from .gaudi import GaudiAdapter
from .peft_hooks import has_row_hooks
from .seq2seq import BartAdapter, T5Adapter, WhisperAdapter
from .stock import StockAdapter
from .unpatched import stock_twin

_SEQ2SEQ: dict[str, Any] = {"bart": BartAdapter, "t5": T5Adapter, "whisper": WhisperAdapter}


def why_not_static(model: Any) -> str | None:
    """The reason that this model cannot run through the static step, or None if it can."""
    config = model.config
    gaudi = families.is_gaudi_class(model)
    known = families.ENCODER_DECODERS if config.is_encoder_decoder else families.STOCK_DECODERS
    if config.model_type not in known:
        return f"{type(model).__name__} is not among the classes known to be safe to capture"
    if not families.is_library_class(model):
        return f"{type(model).__name__} is custom code, which is not known to be safe to capture"
    if config._attn_implementation not in (None, "eager", "sdpa") and not (
        gaudi or config.is_encoder_decoder
    ):
        return f"the attention implementation {config._attn_implementation!r} takes no ready mask"
    if model.training and (gaudi or config.is_encoder_decoder or model.is_gradient_checkpointing):
        return "the model is in training mode (call model.eval())"
    if families.has_wrapped_inputs(model):
        return "a wrapper, such as PEFT's prompt tuning, prepares the model's inputs"
    if has_row_hooks(model):
        return "PEFT passes its layers an argument for each row, such as `adapter_names`"
    return None


def make_adapter(model: Any, stock_code: bool = False) -> Adapter:
    """With `stock_code`, an optimum-habana class's weights run in transformers' code.

    Drafts and chunks need that: those classes take any pass of several tokens for a whole prompt.
    """
    kind = model.config.model_type
    if model.config.is_encoder_decoder:
        return _SEQ2SEQ[kind](model)
    if not families.is_gaudi_class(model):
        return StockAdapter(model)
    if stock_code or not families.gaudi_forward_is_right(model):
        return StockAdapter(stock_twin(model))
    return GaudiAdapter(model)


def generating_model(model: Any) -> Any:
    """PEFT's and torch.compile's wrappers forward `generate()` to the model inside them."""
    inner = getattr(model, "_orig_mod", model)
    inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
    if not isinstance(inner, PreTrainedModel) or not isinstance(inner, GenerationMixin):
        raise TypeError(f"Expected a transformers model that can generate, but got a {type(model).__name__}.")
    return inner
