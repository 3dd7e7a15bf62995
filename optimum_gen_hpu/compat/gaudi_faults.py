"""Where optimum-habana's classes depart from transformers in its own loop."""

import functools
import sys
from collections.abc import Callable, Collection, Mapping
from types import ModuleType, SimpleNamespace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from optimum_gen_hpu.models.code import is_graph_wrapped
from optimum_gen_hpu.models.patches.overrides import Overrides

from . import versions
from .unpatched import stock_module

# LLaVA skips its LM head, and the other two raise.
_BROKEN = frozenset({"codegen", "llava", "xglm"})
# These give other logits than transformers: Gemma in every pass, and the others in their steps.
_MISCOMPUTED = frozenset({"gemma", "gemma3_text", "opt"})
# The faults of these families show only with a cache or static shapes.
RIGHT_WITHOUT_A_CACHE = frozenset({"falcon_mamba", "mamba", "opt"})
# Given text alone, these raise or give other tokens.
_NEED_IMAGES = frozenset(
    {"llava_next", "llava_onevision", "mllama", "paligemma", "qwen2_5_vl", "qwen2_vl", "video_llava"}
)
# All faults of these families in that loop are listed here, so it takes the calls that the step refuses.
LOOP_IS_TESTED = frozenset(
    {
        *("deepseek_v2", "deepseek_v3", "falcon_mamba", "gemma3", "gpt_neo", "gpt_oss", "gptj", "idefics2"),
        *("mamba", "mpt", "persimmon", "qwen2_moe", "qwen3_moe", *_BROKEN, *_NEED_IMAGES),
    }
)
_WRONG_WINDOWS = frozenset(
    {"gemma2", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "starcoder2"}
)
_WIDEN_WINDOWS = frozenset({"gemma3", "gpt_oss"})  # by one column
_LLAMAS_ROTARY = "GaudiLlamaRotaryEmbedding"  # it applies a linear factor twice


def check_layers(model: PreTrainedModel) -> None:
    """optimum-habana builds experts in Qwen's `mlp_only_layers` too, and loading leaves those at random."""
    for index in getattr(model.config, "mlp_only_layers", None) or ():
        if any(f".layers.{index}.mlp.experts." in f".{path}" for path, _ in model.named_modules()):
            raise ValueError(
                f"optimum-habana's class has experts in layer {index}, which `mlp_only_layers` makes dense, "
                "so it has not loaded that layer's weights. Load the model without "
                "`adapt_transformers_to_gaudi()`, or empty that setting if the checkpoint has those experts."
            )


def model_fault(
    model: PreTrainedModel, length: int, input_names: Collection[str], options: Mapping[str, object]
) -> str | None:
    """What optimum-habana's loop gets wrong for this model with rows of `length` tokens, or None."""
    config = model.config
    kind = config.model_type
    is_static = options.get("static_shapes", True)
    if kind in _BROKEN | _MISCOMPUTED:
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
    has_wrong_window = kind in _WRONG_WINDOWS and getattr(config, "use_sliding_window", True)
    if has_wrong_window and length > (config.sliding_window or length):
        return "a sliding window"
    rope = versions.rope_parameters(config)["rope_type"]
    if rope == "linear" and any(type(module).__name__ == _LLAMAS_ROTARY for module in model.modules()):
        return "linear rope scaling"
    if rope == "dynamic" and length > config.get_text_config().max_position_embeddings:
        return "dynamic rope scaling"
    if kind in _WIDEN_WINDOWS and length > config.get_text_config().sliding_window:
        if not is_static:
            return "a sliding window without static shapes"
        if options.get("use_flash_attention") and options.get("flash_attention_causal_mask"):
            return "a sliding window with `flash_attention_causal_mask`"
    return None


def forward_fault(model: PreTrainedModel) -> str | None:
    """What its class gets wrong in one uncorrected pass over as many tokens as the model takes, or None."""
    config = model.config.get_text_config()
    kind = model.config.model_type
    check_layers(model)
    if kind in RIGHT_WITHOUT_A_CACHE:
        return None
    if kind == "deepseek_v2" or (kind == "deepseek_v3" and not getattr(config, "rope_interleave", True)):
        return "this model's rotary embedding"
    length = getattr(config, "max_position_embeddings", 0)
    if kind in _WIDEN_WINDOWS and length > config.sliding_window:
        return "a sliding window"
    return model_fault(model, length, ["input_ids"], {})


def correct(model: PreTrainedModel, length: int, overrides: Overrides) -> None:
    """Corrects the faults that we can. The corrections are tensor ops, so a user's graphs capture them."""
    kind = model.config.model_type
    if kind in _WIDEN_WINDOWS:
        _narrow_windows(model, length, overrides)
    elif kind == "deepseek_v2":
        _correct_deepseek_v2(model, overrides)
    elif kind == "deepseek_v3" and not getattr(model.config, "rope_interleave", True):
        overrides.around(_home(kind), "apply_rotary_pos_emb", _rotate_halves)


def _home(kind: str) -> ModuleType:
    return sys.modules[f"optimum.habana.transformers.models.{kind}.modeling_{kind}"]


def _correct_deepseek_v2(model: PreTrainedModel, overrides: Overrides) -> None:
    home = _home("deepseek_v2")

    def rotate_pairs(query: Tensor, key: Tensor, *tables: Tensor) -> tuple[Tensor, Tensor]:
        return home.apply_rotary_pos_emb(query, *tables), home.apply_rotary_pos_emb(key, *tables)

    overrides.function(home, "apply_customized_rope", rotate_pairs)  # its prefill rotates halves
    for module in model.modules():
        if type(module) is home.MoEGate:
            overrides.function(module, "forward", functools.partial(_route_as_stock, module))
        elif isinstance(module, home.DeepseekV2Attention):  # transformers has no YaRN factor here
            overrides.attribute(module, "softmax_scale", module.q_head_dim**-0.5)


def _route_as_stock(gate: nn.Module, states: Tensor) -> tuple[Tensor, ...]:
    """Its own gate rounds to bfloat16 and may normalise the weights. The last result is a loss."""
    renamed = {"weight": gate.weight, "num_group": gate.n_group, "num_experts": gate.n_routed_experts}
    route = stock_module("deepseek_v2").DeepseekV2MoEGate.forward
    return *route(SimpleNamespace(**vars(gate), **renamed), states), states.new_zeros(())


def _rotate_halves(rotate_pairs: Callable[..., Tensor], states: Tensor, *tables: Tensor) -> Tensor:
    """`rotate_pairs` sorts neighbouring pairs into two halves first, which this undoes in advance."""
    return rotate_pairs(torch.stack(states.chunk(2, -1), -1).flatten(-2), *tables)


def _narrow_windows(model: PreTrainedModel, length: int, overrides: Overrides) -> None:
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
