"""The layouts of MoE layers that only transformers 4.55 has.

Its layers route and dispatch in one method, so each class here restates the routing. Most keep each expert as
a module of its own. Version 5 has one interface for all of these: `FusedExperts`.
"""

import functools
import inspect
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from optimum_gen_hpu.models.code import is_plain_linear, is_untouched
from optimum_gen_hpu.models.moe.experts import (
    Activation,
    Experts,
    Kernel,
    Stack,
    StackedExperts,
    activation_kind,
    clamped_swiglu,
    gated,
    projection_names,
)
from optimum_gen_hpu.models.moe.layers import Mix, MoELayer, StackedMoE, Stacks, has_stack, stacks_of
from optimum_gen_hpu.models.quant.modules import Location, put_in_stack, stack_part, weight_in
from optimum_gen_hpu.runtime import experts as expert_op
from optimum_gen_hpu.runtime.experts import Routing


@dataclass(frozen=True)
class ListedExperts(Experts):
    """Each expert is a module with weights of its own, so they cannot be gathered."""

    modules: Sequence[nn.Module]
    kind: str | None  # None unless the op can stand in for the modules

    @property
    def count(self) -> int:
        return len(self.modules)

    @property
    def first_weight(self) -> Stack:
        return weight_in(next(part for part in self.modules[0].modules() if isinstance(part, nn.Linear)))

    @property
    def hidden_size(self) -> int:
        return self.first_weight.shape[-1]

    def run_each(self, experts: slice, tokens: Tensor) -> Tensor:
        return torch.stack([module(tokens) for module in list(self.modules)[experts]])

    def kernel(self) -> Kernel | None:
        return None if self.kind is None else self._mix

    def _mix(self, routing: Routing) -> Tensor:
        assert self.kind is not None
        names = projection_names(self.modules[0])
        weights = [[getattr(expert, name).weight for expert in self.modules] for name in names]
        return expert_op.mixture_of_experts(routing, weights, True, self.kind)


class ListedMoE(MoELayer):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        experts = self.module.experts
        stacks = _stacks_behind(experts)
        activation = _common_activation(experts)
        self._experts: Experts = ListedExperts(experts, None)
        if activation is None:
            return
        if stacks is not None:
            self._experts = StackedExperts(*stacks, activation, activation_kind(activation))
        elif all(is_plain_linear(linear) for expert in experts for linear in projections(expert)):
            self._experts = ListedExperts(experts, activation_kind(activation))

    def experts(self) -> Experts:
        return self._experts


class GptOssMoE(StackedMoE):
    """gpt-oss, whose routing weights have a column for every expert."""

    @staticmethod
    def matches(module: Any) -> bool:
        has_parts = all(hasattr(module, name) for name in ("gate_up_proj_bias", "alpha", "limit"))
        return has_parts and has_stack(module, "down_proj")

    def stacks(self) -> Stacks:
        return stacks_of(self.module, "gate_up_proj", out_first=False, has_biases=True)

    def run(self, mix: Mix, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor) -> Tensor:
        weights = routing_weights.gather(1, router_indices)
        return mix(Routing(hidden_states.flatten(0, -2), router_indices, weights)).view(hidden_states.shape)

    def example(self) -> tuple[Tensor, ...]:
        tokens, experts, weights = self._example_routing()
        chosen = experts[:, :, None] == torch.arange(self.experts().count, device=experts.device)
        return tokens[None], experts, (chosen * weights[:, :, None]).sum(1)

    def _activation(self) -> Activation:
        return functools.partial(clamped_swiglu, alpha=self.module.alpha, limit=self.module.limit)


class GraniteMoE(StackedMoE):
    """Granite, whose stacks are the weights of two modules."""

    @staticmethod
    def matches(module: Any) -> bool:
        return (
            has_stack(getattr(module, "input_linear", None), "weight")
            and hasattr(module, "activation")
            and hasattr(getattr(module, "router", None), "layer")
        )

    def stacks(self) -> Stacks:
        return Stacks(
            Location(self.module.input_linear, "weight"), Location(self.module.output_linear, "weight")
        )

    def run(self, mix: Mix, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        tokens = hidden_states.flatten(0, -2)
        logits = self.module.router.layer(tokens).float()
        best, experts = logits.topk(self.module.router.top_k, dim=1)
        return mix(Routing(tokens, experts, best.softmax(1))).view(hidden_states.shape), logits

    def _bypassed(self) -> list[nn.Module]:
        return [self.module.input_linear, self.module.output_linear, self.module.router]

    def _activation(self) -> Activation:
        return gated(self.module.activation)


class DeepseekMoE(ListedMoE):
    """DeepSeek and its kin, which dispatch in a method of their own."""

    method = "moe"

    @staticmethod
    def matches(module: Any) -> bool:
        return _lists_experts(module) and inspect.ismethod(getattr(module, "moe", None))

    def run(self, mix: Mix, *routing: Tensor) -> Tensor:
        return mix(Routing(*routing))

    def example(self) -> tuple[Tensor, ...]:
        return self._example_routing()


class MixtralMoE(ListedMoE):
    """Mixtral, Qwen and their kin."""

    @staticmethod
    def matches(module: Any) -> bool:
        return _lists_experts(module) and hasattr(module, "gate") and hasattr(module, "top_k")

    def run(self, mix: Mix, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        module = self.module
        tokens = hidden_states.flatten(0, -2)
        logits = module.gate(tokens.to(module.gate.weight.dtype))
        weights, experts = self._route(logits)
        mixed = mix(Routing(tokens, experts, weights.to(tokens.dtype)))
        if hasattr(module, "shared_expert_gate"):
            mixed = mixed + module.shared_expert_gate(tokens).sigmoid() * module.shared_expert(tokens)
        if getattr(module, "shared_experts", None) is not None:
            mixed = mixed + module.shared_experts(tokens)
        return mixed.view(hidden_states.shape), logits

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        module = self.module
        if hasattr(module, "router_jitter_noise"):  # Phi-MoE's routing is a function beside it
            route = sys.modules[type(module).__module__].sparsemixer
            return route(logits, module.router_jitter_noise, module.training)
        shares = logits.float().softmax(1)
        ranked = module.moe_statics(shares) if hasattr(module, "moe_statics") else shares  # ERNIE's bias
        experts = ranked.topk(module.top_k, dim=1).indices
        weights = shares.gather(1, experts)
        if getattr(module, "norm_topk_prob", True):
            weights = weights / weights.sum(1, keepdim=True).clamp(min=getattr(module, "norm_min", 0))
        return weights, experts


LAYOUTS: tuple[type[MoELayer], ...] = (GptOssMoE, GraniteMoE, DeepseekMoE, MixtralMoE)


def _lists_experts(module: nn.Module) -> bool:
    experts = getattr(module, "experts", None)
    return isinstance(experts, nn.ModuleList) and len(experts) > 0 and None not in list(experts)


def _common_activation(experts: Sequence[nn.Module]) -> Activation | None:
    """None if an expert has a LoRA, a hook or another layout."""
    activation = getattr(experts[0], "act_fn", None)
    if not projection_names(experts[0]) or activation is None:
        return None
    for expert in experts:
        if type(expert) is not type(experts[0]) or not all(map(is_untouched, expert.modules())):
            return None
        own = getattr(expert, "act_fn", None)
        if own is not activation and not (isinstance(own, nn.Module) and repr(own) == repr(activation)):
            return None
    return gated(activation)


def projections(expert: nn.Module) -> list[nn.Module]:
    """Its gate, up and down projections."""
    return [getattr(expert, name) for name in projection_names(expert)]


def stackable_lists(model: nn.Module) -> list[Sequence[nn.Module]]:
    """The lists of experts that are three products of the same sizes each, and an activation."""

    def sizes(expert: nn.Module) -> tuple[torch.Size, ...]:
        linears: list[Any] = projections(expert)
        is_bare = all(type(linear) is nn.Linear and linear.bias is None for linear in linears)
        has_no_more = {*expert.children()} <= {*linears, getattr(expert, "act_fn", None)}
        return tuple(linear.weight.shape for linear in linears if is_bare and has_no_more)

    lists: dict[Any, None] = dict.fromkeys(part.experts for part in model.modules() if _lists_experts(part))
    return [experts for experts in lists if sizes(experts[0]) and len({*map(sizes, experts)}) == 1]


def put_in_stacks(experts: Sequence[nn.Module], inner: Stack, down: Stack) -> None:
    """Make the experts' weights parts of these, so that a pass can gather the chosen ones."""
    size = down.shape[2]
    places = (inner, slice(0, size)), (inner, slice(size, 2 * size)), (down, slice(0, down.shape[1]))
    for number, expert in enumerate(experts):
        for linear, (stack, outputs) in zip(projections(expert), places, strict=True):
            put_in_stack(linear, stack, number, outputs)


def _stacks_behind(experts: Sequence[nn.Module]) -> tuple[Stack, Stack] | None:
    """Those of `put_in_stacks`, unless the user has since replaced, moved or pruned anything."""
    parts = [[stack_part(linear) for linear in projections(expert)] for expert in experts]
    first = [part for part in parts[0] if part is not None]
    if len(first) != 3 or first[0].stack is not first[1].stack or first[0].stack.shape[0] != len(experts):
        return None
    for number, own in enumerate(parts):
        found = [part and (id(part.stack), part.expert, part.outputs) for part in own]
        if found != [(id(part.stack), number, part.outputs) for part in first]:
            return None
    return first[0].stack, first[2].stack
