"""Mixtral's routing with static shapes.

transformers sends each expert its own tokens, which takes a host read and a new shape per expert and
step. Here every expert sees every token, and those that were not chosen get weight zero.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear


def is_routed_block(module: Any) -> bool:
    return type(module).__name__ == "MixtralSparseMoeBlock"


def mix_experts(block: Any, hidden_states: Tensor) -> Any:
    tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
    listed = isinstance(block.experts, torch.nn.ModuleList)  # or else stacked into two weights
    router_logits = block.gate(tokens) if listed else block.gate(tokens)[0]
    chosen, indices = router_logits.float().softmax(1).topk(block.top_k, dim=1)
    weights = torch.zeros_like(router_logits, dtype=torch.float32)
    weights = weights.scatter(1, indices, chosen / chosen.sum(1, keepdim=True)).to(tokens.dtype)
    mixed = torch.zeros_like(tokens)
    for i in range(weights.shape[1]):
        output = block.experts[i](tokens) if listed else _stacked_expert(block.experts, i, tokens)
        mixed = mixed + output * weights[:, i : i + 1]
    mixed = mixed.view(hidden_states.shape)
    return (mixed, router_logits) if listed else mixed


def _stacked_expert(experts: Any, index: int, tokens: Tensor) -> Tensor:
    gate, up = linear(tokens, experts.gate_up_proj[index]).chunk(2, dim=-1)
    return linear(experts.act_fn(gate) * up, experts.down_proj[index])
