"""Where optimum-habana's classes for the families that we do not capture depart from transformers."""

import functools

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .adapter import is_graph_wrapped
from .overrides import Overrides

# Mamba sees only its prompt's last token, and the other two raise.
_BROKEN = frozenset({"codegen", "mamba", "xglm"})
# Given text alone, these raise or give other tokens.
_NEED_IMAGES = frozenset(
    {"llava", "llava_next", "llava_onevision", "mllama", "paligemma", "qwen2_5_vl", "qwen2_vl", "video_llava"}
)
_IGNORE_WINDOWS = frozenset({"qwen2_moe", "qwen3_moe"})
_WIDEN_WINDOWS = frozenset({"gemma3", "gpt_oss"})  # by one column


def model_fault(model: PreTrainedModel, length: int, has_images: bool) -> str | None:
    """What optimum-habana's loop gets wrong for this model with rows of `length` tokens, or None."""
    config = model.config
    kind = config.model_type
    if kind in _BROKEN:
        return "this family"
    if kind in _NEED_IMAGES and not has_images:
        return "this family without an image"
    if kind == "falcon_mamba" and is_graph_wrapped(model):
        return "a recurrent state in an HPU graph"
    if kind == "gpt_neo" and "local" in config.attention_layers and length > config.window_size:
        return "local attention past its window"
    if kind in _IGNORE_WINDOWS and config.use_sliding_window and length > (config.sliding_window or length):
        return "a sliding window"
    return None


def correct_windows(model: PreTrainedModel, length: int, overrides: Overrides) -> None:
    """Narrow the sliding layers' masks. These are tensor ops, so the user's graphs capture them too."""
    if model.config.model_type not in _WIDEN_WINDOWS:
        return
    window = model.config.get_text_config().sliding_window
    if length <= window:
        return
    for layer in model.modules():
        if getattr(layer, "attention_type", None) == "sliding_attention":
            overrides.argument(layer, "attention_mask", functools.partial(_narrowed, window))


def _narrowed(window: int, mask: Tensor | None) -> Tensor | None:
    """`mask` is [B, 1, Q, K], and 0 where a key is visible."""
    if mask is None or mask.dim() != 4:
        return mask
    columns = torch.arange(mask.shape[3], device=mask.device, dtype=torch.float32)
    newest = torch.where(mask == 0, columns, 0.0).amax(3, keepdim=True)
    return mask.masked_fill(columns <= newest - window, torch.finfo(mask.dtype).min)
