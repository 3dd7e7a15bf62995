"""Stands in for Intel Neural Compressor, which optimum-habana uses for FP8 and which needs real weights.

As with its default settings, every linear layer, the KV cache and attention are in FP8 with static scales.
Attention reads the cache without widening it, which is the best case.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from optimum_gen_hpu.runtime import fp8


def quantize_as_neural_compressor(model: PreTrainedModel) -> None:
    if model.config.model_type != "llama":
        raise ValueError("optimum-habana's FP8 can be estimated for Llama models only.")
    scale = torch.ones(1, device="meta")
    for module in model.modules():
        replaced = vars(module)
        if isinstance(module, nn.Linear):
            module.weight = nn.Parameter(module.weight.to(fp8.E4M3), requires_grad=False)
            replaced["forward"] = functools.partial(_linear, module, scale)
        elif type(module).__name__ == "KVCache":
            replaced["update"] = functools.partial(_update_cache, module.update, scale)
            replaced["allocate"] = functools.partial(_allocate_cache, module.allocate)
        elif type(module).__name__ == "ModuleFusedSDPA":
            replaced["forward"] = functools.partial(_attend, module.forward, scale)
        elif hasattr(module, "get_k_proj_weight_dtype"):
            replaced["get_k_proj_weight_dtype"] = lambda: fp8.E4M3


def _encoded(states: Tensor, scale: Tensor) -> Tensor:
    if states.dtype == fp8.E4M3:
        return states
    return torch.ops.hpu.cast_to_fp8_v2(states, scale, False, False, fp8.E4M3)[0]


def _linear(module: nn.Linear, scale: Tensor, inputs: Tensor) -> Tensor:
    codes = _encoded(inputs, scale).flatten(0, -2)
    product = torch.ops.hpu.fp8_gemm_v2(codes, False, module.weight, True, None, inputs.dtype, scale, scale)
    return product.view(*inputs.shape[:-1], -1)


def _allocate_cache(allocate: Callable[..., None], tokens: int, _: torch.dtype, *others: Any) -> None:
    allocate(tokens, fp8.E4M3, *others)


def _update_cache(
    update: Callable[..., Tensor], scale: Tensor, cache: Tensor, new: Tensor, *others: Any
) -> Tensor:
    return update(cache, _encoded(new, scale), *others)


def _attend(attend: Callable[..., Tensor], scale: Tensor, query: Tensor, *others: Any) -> Tensor:
    keys, values, *options = others
    attended = attend(*(_encoded(states, scale) for states in (query, keys, values)), *options)
    return attended.to(query.dtype)
