"""Recognizes a model's expert code by its structure, and stands in for it.

transformers 5 has one interface for most of it. Version 4.55 routes and dispatches in one method, in a few
layouts. A match here is only a guess: `verification` compares each kind of block with its own code.
"""

import abc
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optimum_gen_hpu.models.code import is_library_code, is_untouched
from optimum_gen_hpu.models.quant.modules import Location, stack_in, weight_in
from optimum_gen_hpu.models.quant.weights import QuantizedWeight
from optimum_gen_hpu.runtime.experts import Routing

from .experts import (
    Activation,
    Experts,
    ListedExperts,
    StackedExperts,
    activation_kind,
    clamped_swiglu,
    gated,
    listed_kind,
)
from .forms import mix

Mix = Callable[[Routing], Tensor]
Reroute = Callable[[Routing], Routing]


class Stacks(NamedTuple):
    """Where a layer keeps its stacked weights, with the fields of `StackedExperts`."""

    inner: Location
    down: Location
    out_first: bool = True
    biases: tuple[Location, Location] | None = None


class MoELayer(abc.ABC):
    """`run(mix, ...)` takes the place of the module's `method`."""

    method = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module  # each subclass relies on the attributes that its `matches` has found

    @staticmethod
    @abc.abstractmethod
    def matches(module: Any) -> bool: ...

    @abc.abstractmethod
    def experts(self) -> Experts:
        """Made for each pass, since an adapter may compute a weight whenever it is read."""

    @abc.abstractmethod
    def run(self, mix: Mix, *args: Any, **kwargs: Any) -> Any: ...

    def hides_nothing(self) -> bool:
        """Two tokens cannot show all that a user's routing does, so we stand in only for the library's."""
        return is_library_code(getattr(type(self.module), self.method))

    def replacement(self, use_kernel: bool, reroute: Reroute = lambda routing: routing) -> Callable[..., Any]:
        return functools.partial(self.run, lambda routing: mix(self.experts(), reroute(routing), use_kernel))

    def own_method(self) -> Callable[..., Any]:
        """The plain loop, and not another implementation that the config may ask for."""
        return functools.partial(inspect.unwrap(getattr(type(self.module), self.method)), self.module)

    def example(self) -> tuple[Tensor, ...]:
        """Arguments for the method."""
        return (self._example_tokens()[None],)

    def _example_tokens(self) -> Tensor:
        experts = self.experts()
        if isinstance(experts, StackedExperts):
            weight, size = experts.inner, experts.hidden_size
        else:
            first = next(part for part in self.module.experts[0].modules() if isinstance(part, nn.Linear))
            weight = weight_in(first)
            size = weight.shape[1]
        return (torch.arange(2 * size, device=weight.device) * 2.4).sin().view(2, size).to(weight.dtype)

    def _example_routing(self) -> Routing:
        tokens = self._example_tokens()
        last = self.experts().count - 1
        experts = torch.tensor([[0, last], [last, last // 2]], device=tokens.device)
        weights = torch.tensor([[0.75, 0.25], [0.5, 1.0]], device=tokens.device, dtype=tokens.dtype)
        return Routing(tokens, experts, weights)


class StackedMoE(MoELayer):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        # The op applies an activation of its own, so one with a hook or a patch needs the static form.
        is_plain = all(is_untouched(part) for part in self._activation_owner().children())
        self._kind = activation_kind(self._activation()) if is_plain else None

    @abc.abstractmethod
    def stacks(self) -> Stacks: ...

    def experts(self) -> StackedExperts:
        inner, down, out_first, biases = self.stacks()
        bias_tensors = biases and (getattr(*biases[0]), getattr(*biases[1]))
        return StackedExperts(
            inner.get(), down.get(), self._activation(), self._kind, out_first, bias_tensors
        )

    def hides_nothing(self) -> bool:
        return super().hides_nothing() and all(map(is_untouched, self._bypassed()))

    def _bypassed(self) -> list[nn.Module]:
        return []

    def _activation_owner(self) -> nn.Module:
        return self.module

    @abc.abstractmethod
    def _activation(self) -> Activation: ...


class ListedMoE(MoELayer):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._kind = listed_kind(self.module.experts)

    def experts(self) -> Experts:
        return ListedExperts(self.module.experts, self._kind)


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


class GptOssMoE(StackedMoE):
    """gpt-oss on 4.55, whose routing weights have a column for every expert."""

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
    """Granite on 4.55."""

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
    """DeepSeek and its kin on 4.55, which dispatch in a method of its own."""

    method = "moe"

    @staticmethod
    def matches(module: Any) -> bool:
        return _lists_experts(module) and inspect.ismethod(getattr(module, "moe", None))

    def run(self, mix: Mix, *routing: Tensor) -> Tensor:
        return mix(Routing(*routing))

    def example(self) -> tuple[Tensor, ...]:
        return self._example_routing()


class MixtralMoE(ListedMoE):
    """Mixtral, Qwen and their kin on 4.55."""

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


_LAYOUTS: tuple[type[MoELayer], ...] = (
    FusedExperts,
    Llama4MoE,
    GptOssMoE,
    GraniteMoE,
    DeepseekMoE,
    MixtralMoE,
)


def find_moe_layers(model: nn.Module) -> list[MoELayer]:
    blocks = []
    for module in model.modules():
        layout = next((layout for layout in _LAYOUTS if layout.matches(module)), None)
        if layout is not None and layout.method not in vars(module):  # or else the user has replaced it
            blocks.append(layout(module))
    return [block for block in blocks if block.hides_nothing()]


def _lists_experts(module: nn.Module) -> bool:
    experts = getattr(module, "experts", None)
    return isinstance(experts, nn.ModuleList) and len(experts) > 0 and None not in list(experts)


def stacks_of(module: nn.Module, inner: str, out_first: bool, has_biases: bool) -> Stacks:
    biases = (Location(module, f"{inner}_bias"), Location(module, "down_proj_bias")) if has_biases else None
    return Stacks(Location(module, inner), Location(module, "down_proj"), out_first, biases)


def has_stack(module: object, name: str) -> bool:
    """Of plain values, or quantized by us."""
    stack = stack_in(module, name)
    if isinstance(stack, QuantizedWeight):
        return True
    return isinstance(stack, Tensor) and stack.dim() == 3 and stack.is_floating_point() and stack.itemsize > 1
