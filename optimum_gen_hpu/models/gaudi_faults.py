"""Where optimum-habana's classes depart from transformers in its own loop."""

import functools
from collections.abc import Collection, Mapping

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .code import is_graph_wrapped
from .overrides import Overrides

# LLaVA skips its LM head, and the other two raise.
_BROKEN = frozenset({"codegen", "llava", "xglm"})
# Given text alone, these raise or give other tokens.
_NEED_IMAGES = frozenset(
    {"llava_next", "llava_onevision", "mllama", "paligemma", "qwen2_5_vl", "qwen2_vl", "video_llava"}
)
# The families whose faults in that loop are all listed here. It takes their calls that the step does not.
LOOP_IS_TESTED = frozenset(
    {
        *("deepseek_v2", "deepseek_v3", "falcon_mamba", "gemma3", "gpt_neo", "gpt_oss", "gptj", "idefics2"),
        *("mamba", "mpt", "persimmon", "qwen2_moe", "qwen3_moe", *_BROKEN, *_NEED_IMAGES),
    }
)
_IGNORE_WINDOWS = frozenset({"qwen2_moe", "qwen3_moe"})
_WIDEN_WINDOWS = frozenset({"gemma3", "gpt_oss"})  # by one column


def model_fault(
    model: PreTrainedModel, length: int, input_names: Collection[str], options: Mapping[str, object]
) -> str | None:
    """What optimum-habana's loop gets wrong for this model with rows of `length` tokens, or None."""
    config = model.config
    kind = config.model_type
    is_static = options.get("static_shapes", True)
    if kind in _BROKEN:
        return "this family"
    if kind == "mamba" and is_static:
        return "this family with static shapes"  # it sees only its prompt's last token
    if kind in _NEED_IMAGES and not any(name.startswith("pixel_values") for name in input_names):
        return "this family without an image"
    if kind == "gemma3" and "inputs_embeds" in input_names and "input_ids" not in input_names:
        return "this family without `input_ids`"
    if kind == "falcon_mamba" and is_graph_wrapped(model):
        return "a recurrent state in an HPU graph"
    if kind == "gpt_neo" and "local" in config.attention_layers and length > config.window_size:
        return "local attention past its window"
    if kind in _IGNORE_WINDOWS and config.use_sliding_window and length > (config.sliding_window or length):
        return "a sliding window"
    if kind in _WIDEN_WINDOWS and length > config.get_text_config().sliding_window:
        if not is_static:
            return "a sliding window without static shapes"
        if options.get("use_flash_attention") and options.get("flash_attention_causal_mask"):
            return "a sliding window with `flash_attention_causal_mask`"
    return None


def correct_windows(model: PreTrainedModel, length: int, overrides: Overrides) -> None:
    """Narrow the sliding layers' masks. These are tensor ops, so the user's graphs capture them too."""
    if model.config.model_type not in _WIDEN_WINDOWS:
        return
    window = model.config.get_text_config().sliding_window
    # A graph that a short call captures may be replayed by a longer one in the same bucket.
    if length <= window and not is_graph_wrapped(model):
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
