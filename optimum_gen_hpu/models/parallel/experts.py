"""Shares an MoE layer between the ranks, along each expert's inner features.

It goes by the layer's structure, since most plans leave experts out. All that the layer adds up is then a
partial sum, so one collective on its result serves the routed and the shared experts together.
"""

import torch
from torch import nn

from optimum_gen_hpu.models.moe.experts import StackedExperts, projection_names
from optimum_gen_hpu.models.moe.layers import MoELayer, StackedMoE

from .shares import ExpertShare, Shares, sum_outputs

_SHARED = ("shared_expert", "shared_experts")
# Anything else might add a whole term on every rank.
_KNOWN_PARTS = {
    *_SHARED,
    *("experts", "input_linear", "output_linear", "act_fn", "activation"),
    *("gate", "router", "shared_expert_gate", "moe_statics"),
    *("gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "up_proj_bias", "down_proj_bias"),
}


def share_experts(layer: MoELayer, shares: Shares) -> None:
    """A layer that cannot be shared stays whole."""
    module = layer.module
    if not {*module._modules, *module._parameters} <= _KNOWN_PARTS:
        return
    mlps = [mlp for name in _SHARED if (mlp := getattr(module, name, None)) is not None]
    if not isinstance(layer, StackedMoE):
        mlps += module.experts
    if not all(_can_share(mlp, shares.count) for mlp in mlps):
        return
    if isinstance(layer, StackedMoE):
        share = _share_of_stacks(layer.experts(), shares)
        if share is None:
            return
        shares.experts[layer.stacks()] = share
    for mlp in mlps:
        gate, up, down = (getattr(mlp, name) for name in projection_names(mlp))
        shares.cut_outputs(gate)
        shares.cut_outputs(up)
        shares.cut_inputs(down)
    module.register_forward_hook(sum_outputs)


def _can_share(mlp: nn.Module, ranks: int) -> bool:
    linears = [getattr(mlp, name) for name in projection_names(mlp)]
    own = {weight for linear in linears for weight in linear.parameters()}
    if (
        not linears
        or own != set(mlp.parameters())
        or any(type(linear) is not nn.Linear for linear in linears)
    ):
        return False
    return linears[0].out_features % ranks == 0


def _share_of_stacks(experts: StackedExperts, shares: Shares) -> ExpertShare | None:
    """The activation shows which inner outputs belong together: neighbours, or those of two halves."""
    inner_size = experts.inner.shape[1 if experts.out_first else 2]
    size = experts.down.shape[2 if experts.out_first else 1]
    if size % shares.count:
        return None
    own = shares.part(size)
    down_inputs = slice(own.start, own.stop)
    width = inner_size // size
    neighbours = [slice(own.start * width, own.stop * width)]
    halves = [slice(own.start + start, own.stop + start) for start in range(0, inner_size, size)]
    inner = (torch.arange(inner_size, dtype=torch.float32, device="cpu") * 2.4).sin()[None]
    for parts in (halves, neighbours):
        try:
            found = experts.activate(torch.cat([inner[:, part] for part in parts], dim=1))
        except (RuntimeError, TypeError):  # it has weights of its own
            return None
        if torch.allclose(found, experts.activate(inner)[:, down_inputs], 1e-4, 1e-6):
            return ExpertShare(parts, down_inputs)
    return None
