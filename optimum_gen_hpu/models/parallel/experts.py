"""Shares an MoE layer between the ranks: as whole experts, or as a slice of each expert's inner features.

It goes by the layer's structure, since most plans leave experts out. All that the layer adds up is then a
partial sum, so one collective on its result serves the routed and the shared experts together.
"""

import functools
import inspect

import torch
from torch import Tensor, nn

from optimum_gen_hpu.models.moe.experts import StackedExperts, own_routes, projection_names
from optimum_gen_hpu.models.moe.forms import FEW_EXPERTS
from optimum_gen_hpu.models.moe.layers import HELD, MoELayer, StackedMoE
from optimum_gen_hpu.models.moe.layouts import FusedExperts
from optimum_gen_hpu.runtime.experts import Held, Routing

from .shares import ExpertShare, Shares, sum_outputs

_SHARED = ("shared_expert", "shared_experts")
# Anything else might add a whole term on every rank.
_KNOWN_PARTS = {
    *_SHARED,
    *("experts", "input_linear", "output_linear", "act_fn", "activation"),
    *("gate", "router", "shared_expert_gate", "moe_statics"),
    *("gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "up_proj_bias", "down_proj_bias"),
}


def share_experts(layer: MoELayer, shares: Shares, is_packed: bool) -> None:
    """A layer that cannot be shared stays whole. `is_packed` says that its weights will have 4 bits."""
    module = layer.module
    if not {*module._modules, *module._parameters} <= _KNOWN_PARTS:
        return
    mlps = [mlp for name in _SHARED if (mlp := getattr(module, name, None)) is not None]
    if not isinstance(layer, StackedMoE):
        mlps += module.experts
    if not all(_can_share(mlp, shares.count) for mlp in mlps):
        return
    if isinstance(layer, StackedMoE):
        experts = layer.experts()
        share = _share_of_stacks(experts, shares)
        can_be_whole = isinstance(layer, FusedExperts) and experts.count % shares.count == 0
        if can_be_whole and (share is None or favours_whole_experts(experts, is_packed)):
            share = _hold_whole_experts(module, experts.count, shares)
        if share is None:
            return
        shares.experts[layer.stacks()] = share
    for mlp in mlps:
        gate, up, down = (getattr(mlp, name) for name in projection_names(mlp))
        shares.cut_outputs(gate)
        shares.cut_outputs(up)
        shares.cut_inputs(down)
    module.register_forward_hook(sum_outputs)


def favours_whole_experts(experts: StackedExperts, is_packed: bool) -> bool:
    """Whole experts divide the fixed cost of Intel's op, which is large only for many experts.

    Without the op, shapes are static, so each rank would work as if every route were its own.
    `scripts/estimates/expert_layouts.py` prices both layouts.
    """
    takes_the_op = experts.kind is not None and not experts.biases and not is_packed
    return takes_the_op and experts.count > FEW_EXPERTS


def _hold_whole_experts(module: nn.Module, total: int, shares: Shares) -> ExpertShare:
    ids = shares.part(total)
    vars(module).update({HELD: Held(ids, total), "num_experts": len(ids)})
    cls: type = type(module)
    module.__class__ = _with_own_routes(cls)
    return ExpertShare(experts=slice(ids.start, ids.stop))


@functools.cache
def _with_own_routes(cls: type[nn.Module]) -> type:
    """The module's own forward pass must stay right: verification compares ours with it."""
    plain_loop = inspect.unwrap(cls.forward)
    signature = inspect.signature(plain_loop)

    def forward(module: nn.Module, *args: Tensor, **kwargs: Tensor) -> Tensor:
        routing = Routing(*signature.bind(module, *args, **kwargs).args[1:])
        return plain_loop(module, *own_routes(routing, vars(module)[HELD]))

    vars(forward)["__signature__"] = signature
    return type(cls.__name__, (cls,), {"__module__": cls.__module__, "forward": forward})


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
