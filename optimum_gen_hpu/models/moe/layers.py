"""The base of every layout of MoE layer: where it keeps its experts, and how we stand in for its code."""

import abc
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optimum_gen_hpu.models.code import is_library_code, is_untouched
from optimum_gen_hpu.models.quant.modules import Location, stack_in
from optimum_gen_hpu.models.quant.weights import QuantizedWeight
from optimum_gen_hpu.runtime.experts import Routing

from .experts import (
    Activation,
    Experts,
    StackedExperts,
    activation_kind,
)
from .forms import mix

HELD = "held_experts"  # the attribute of a module that has only some of its experts

Mix = Callable[[Routing], Tensor]
Reroute = Callable[[Routing], Routing]


class Stacks(NamedTuple):
    """Where a layer keeps its stacked weights, with the fields of `StackedExperts`."""

    inner: Location
    down: Location
    out_first: bool = True
    biases: tuple[Location, Location] | None = None


class MoELayer(abc.ABC):
    """One module of a model. In our passes, `run(mix, ...)` takes the place of the module's `method`."""

    method = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module  # each subclass relies on the attributes that its `matches` has found

    @staticmethod
    @abc.abstractmethod
    def matches(module: Any) -> bool: ...

    @abc.abstractmethod
    def experts(self) -> Experts:
        """Made anew for each pass, since a LoRA may compute a weight whenever it is read."""

    @abc.abstractmethod
    def run(self, mix: Mix, *args: Any, **kwargs: Any) -> Any: ...

    def hides_nothing(self) -> bool:
        """Whether the code is the library's. Two tokens cannot show all that a user's routing does."""
        return is_library_code(getattr(type(self.module), self.method))

    def replacement(
        self, use_kernel: bool, may_skip_kernel: bool = False, reroute: Reroute = lambda routing: routing
    ) -> Callable[..., Any]:
        return functools.partial(
            self.run, lambda routing: mix(self.experts(), reroute(routing), use_kernel, may_skip_kernel)
        )

    def own_method(self) -> Callable[..., Any]:
        """The module's plain loop, and not another implementation that the config may ask for."""
        return functools.partial(inspect.unwrap(getattr(type(self.module), self.method)), self.module)

    def example(self) -> tuple[Tensor, ...]:
        """Arguments for the method, with which `replacement` can be compared to `own_method`."""
        return (self._example_tokens()[None],)

    def _example_tokens(self) -> Tensor:
        experts = self.experts()
        weight = experts.first_weight
        size = experts.hidden_size
        return (torch.arange(2 * size, device=weight.device) * 2.4).sin().view(2, size).to(weight.dtype)

    def _example_routing(self) -> Routing:
        tokens = self._example_tokens()
        held, count = self.experts().held, self.experts().count
        first = held.ids.start if held else 0
        last = first + count - 1
        other = (last + 1) % held.total if held else last // 2
        experts = torch.tensor([[first, last], [last, other]], device=tokens.device)
        weights = torch.tensor([[0.75, 0.25], [0.5, 1.0]], device=tokens.device, dtype=tokens.dtype)
        return Routing(tokens, experts, weights)


class StackedMoE(MoELayer):
    """A layer that keeps each projection of all its experts in one tensor."""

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
        held = vars(self.module).get(HELD)
        return StackedExperts(
            inner.get(), down.get(), self._activation(), self._kind, out_first, bias_tensors, held
        )

    def hides_nothing(self) -> bool:
        return super().hides_nothing() and all(map(is_untouched, self._bypassed()))

    def _bypassed(self) -> list[nn.Module]:
        """The submodules that `run` never calls, so that a hook on one would be skipped."""
        return []

    def _activation_owner(self) -> nn.Module:
        return self.module

    @abc.abstractmethod
    def _activation(self) -> Activation: ...


def stacks_of(module: nn.Module, inner: str, out_first: bool, has_biases: bool) -> Stacks:
    biases = (Location(module, f"{inner}_bias"), Location(module, "down_proj_bias")) if has_biases else None
    return Stacks(Location(module, inner), Location(module, "down_proj"), out_first, biases)


def has_stack(module: object, name: str) -> bool:
    """Whether the attribute is a stack of plain values, or one that we have quantized."""
    stack = stack_in(module, name)
    if isinstance(stack, QuantizedWeight):
        return True
    return isinstance(stack, Tensor) and stack.dim() == 3 and stack.is_floating_point() and stack.itemsize > 1
