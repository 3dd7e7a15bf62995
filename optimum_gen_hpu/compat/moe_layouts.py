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
    activation_kind,
    clamped_swiglu,
    gated,
    projection_names,
)
from optimum_gen_hpu.models.moe.layers import Mix, MoELayer, StackedMoE, Stacks, has_stack, stacks_of
from optimum_gen_hpu.models.quant.modules import Location, QuantizedLinear, weight_in
from optimum_gen_hpu.models.quant.weights import QuantizedWeight, runs_in_fp8
from optimum_gen_hpu.runtime import experts as expert_op
from optimum_gen_hpu.runtime.experts import Routing


@dataclass(frozen=True)
class ListedExperts(Experts):
    """Each expert is a module."""

    modules: Sequence[nn.Module]
    kind: str | None  # as `_listed_kind` gives it

    @property
    def count(self) -> int:
        return len(self.modules)

    @property
    def runs_in_fp8(self) -> bool:
        return all(runs_in_fp8(weight) for weights in self.weights() for weight in weights)

    @property
    def first_weight(self) -> Stack:
        return weight_in(next(part for part in self.modules[0].modules() if isinstance(part, nn.Linear)))

    @property
    def hidden_size(self) -> int:
        return self.first_weight.shape[1]

    @property
    def widened_bytes(self) -> int:
        listed = () if self.runs_in_fp8 else (weight for weights in self.weights() for weight in weights)
        return sum(weight.nbytes for weight in listed if isinstance(weight, QuantizedWeight))

    def weights(self) -> list[list[Stack]]:
        """Gates, ups and downs, each by expert. Empty for another layout."""
        if self.kind is None:
            return []
        names = projection_names(self.modules[0])
        return [[weight_in(getattr(expert, name)) for expert in self.modules] for name in names]

    def run_each(self, experts: slice, tokens: Tensor) -> Tensor:
        return torch.stack([module(tokens) for module in list(self.modules)[experts]])

    def kernel(self) -> Kernel | None:
        return None if self.kind is None else self._mix

    def _mix(self, routing: Routing) -> Tensor:
        assert self.kind is not None
        listed: list[list[Any]] = self.weights()
        if self.runs_in_fp8:
            codes = [[weight.codes for weight in weights] for weights in listed]
            scales = [[weight.scales for weight in weights] for weights in listed]
            return expert_op.mixture_of_fp8_experts(routing, codes, scales, self.kind)
        widened = [
            [w.widened() if isinstance(w, QuantizedWeight) else w for w in weights] for weights in listed
        ]
        return expert_op.mixture_of_experts(routing, widened, True, self.kind)


class ListedMoE(MoELayer):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._kind = _listed_kind(self.module.experts)

    def experts(self) -> Experts:
        return ListedExperts(self.module.experts, self._kind)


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


def _listed_kind(experts: Sequence[nn.Module]) -> str | None:
    """The op's activation for these modules. None if one has a LoRA, a hook or another layout."""
    names = projection_names(experts[0])
    activation = getattr(experts[0], "act_fn", None)
    if not names or activation is None:
        return None
    for expert in experts:
        if type(expert) is not type(experts[0]) or not all(map(is_untouched, expert.modules())):
            return None
        own = getattr(expert, "act_fn", None)
        is_alike = own is activation or (isinstance(own, nn.Module) and repr(own) == repr(activation))
        if not is_alike or not all(_is_bare_product(getattr(expert, name, None)) for name in names):
            return None
    return activation_kind(gated(activation))


def _is_bare_product(module: object) -> bool:
    return module.bias is None if isinstance(module, QuantizedLinear) else is_plain_linear(module)
