"""Recognizes a model's MoE layers by their structure.

A match here is only a guess: `verification` compares each kind of layer with its own code.
"""

import inspect
from typing import Any

from torch import Tensor, nn

from optimum_gen_hpu.compat import moe_layouts
from optimum_gen_hpu.models.code import is_library_code
from optimum_gen_hpu.runtime.experts import Routing

from .experts import (
    Activation,
    gated,
)
from .layers import HELD, Mix, MoELayer, StackedMoE, Stacks, has_stack, stacks_of


class FusedExperts(StackedMoE):
    """transformers 5's experts, which declare their layout and are handed their routing."""

    @staticmethod
    def matches(module: Any) -> bool:
        is_declared = all(name in vars(module) for name in ("has_gate", "has_bias", "is_transposed"))
        is_special = any(
            getattr(module, name, False) for name in ("has_post_expert_norm", "_is_expert_parallel")
        )
        return is_declared and not is_special and has_stack(module, "down_proj")

    def stacks(self) -> Stacks:
        module = self.module
        inner = "gate_up_proj" if module.has_gate else "up_proj"
        return stacks_of(module, inner, not module.is_transposed, module.has_bias)

    def run(self, mix: Mix, *args: Tensor, **kwargs: Tensor) -> Tensor:
        return mix(Routing(*inspect.signature(self.own_method()).bind(*args, **kwargs).args))

    def example(self) -> tuple[Tensor, ...]:
        return self._example_routing()

    def hides_nothing(self) -> bool:
        """Hub code may declare the interface too. What counts is the code that transformers would run."""
        forward = type(self.module).forward
        if HELD in vars(self.module):  # it was judged before its ranks shared it
            return is_library_code(forward)
        if not inspect.isfunction(forward) or "experts_interface" not in forward.__code__.co_freevars:
            return False
        implementations = inspect.getclosurevars(forward).nonlocals["experts_interface"]
        plain_loop = inspect.unwrap(forward)
        return is_library_code(implementations.get(self.module.config._experts_implementation, plain_loop))

    def _activation(self) -> Activation:
        return self.module._apply_gate if self.module.has_gate else self.module.act_fn


class Llama4MoE(StackedMoE):
    """Llama 4: a route's weight scales the expert's input, and not its output."""

    @staticmethod
    def matches(module: Any) -> bool:
        experts = getattr(module, "experts", None)
        has_parts = all(hasattr(module, name) for name in ("router", "shared_expert", "top_k"))
        return has_parts and has_stack(experts, "gate_up_proj") and not FusedExperts.matches(experts)

    def stacks(self) -> Stacks:
        return stacks_of(self.module.experts, "gate_up_proj", out_first=False, has_biases=False)

    def run(self, mix: Mix, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        tokens = hidden_states.flatten(0, -2)
        scores, logits = self.module.router(tokens)
        experts = logits.topk(self.module.top_k, dim=1).indices
        scaled = tokens[:, None] * scores.gather(1, experts)[:, :, None]  # [T, k, H]
        routes = experts.reshape(-1, 1)
        mixed = mix(Routing(scaled.flatten(0, 1), routes, tokens.new_ones(routes.shape)))
        return self.module.shared_expert(tokens) + mixed.view(scaled.shape).sum(1), logits

    def _bypassed(self) -> list[nn.Module]:
        return [self.module.experts]

    def _activation_owner(self) -> nn.Module:
        return self.module.experts

    def _activation(self) -> Activation:
        return gated(self.module.experts.act_fn)


_LAYOUTS: tuple[type[MoELayer], ...] = (FusedExperts, Llama4MoE, *moe_layouts.LAYOUTS)


def find_moe_layers(model: nn.Module) -> list[MoELayer]:
    """The layers that we may stand in for. A user's code in one keeps it out of the list."""
    layers = []
    for module in model.modules():
        layout = next((layout for layout in _LAYOUTS if layout.matches(module)), None)
        if layout is not None and layout.method not in vars(module):  # or else the user has replaced it
            layers.append(layout(module))
    return [layer for layer in layers if layer.hides_nothing()]
