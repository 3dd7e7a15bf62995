"""One layer's experts, whichever way their weights are kept.

Shapes: E experts, T tokens with k routes each, H the hidden size.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...runtime import kernels
from ...runtime.kernels import Routing
from ..code import is_plain_linear, is_plain_tensor, is_untouched

Activation = Callable[[Tensor], Tensor]
Kernel = Callable[[Routing], Tensor]

_KERNEL_ACTIVATIONS: dict[str, Activation] = {
    "silu": functional.silu,
    "gelu": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
_PROJECTION_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class Bank(abc.ABC):
    @property
    @abc.abstractmethod
    def count(self) -> int: ...

    @abc.abstractmethod
    def run_one(self, expert: int, tokens: Tensor) -> Tensor:
        """[T, H] to [T, H]"""

    @abc.abstractmethod
    def kernel(self) -> Kernel | None:
        """Intel's op over these weights, if it can express them."""


@dataclass(frozen=True)
class StackedBank(Bank):
    """Each projection is one tensor of [E, out, in], or of [E, in, out] unless `out_first`."""

    inner: Tensor  # gates and ups together, or ups alone
    down: Tensor
    activate: Activation  # from the inner projection's result to the down projection's input
    kind: str | None  # what `activation_kind` makes of that
    out_first: bool = True
    biases: tuple[Tensor, Tensor] | None = None  # [E, out], inner and down

    @property
    def count(self) -> int:
        return len(self.inner)

    @property
    def hidden_size(self) -> int:
        return self.inner.shape[2 if self.out_first else 1]

    def run_one(self, expert: int, tokens: Tensor) -> Tensor:
        return self._run(lambda stacked: stacked[expert], tokens)

    def run_many(self, experts: Tensor, tiles: Tensor) -> Tensor:
        """`tiles` [N, tokens, H] each go through one of `experts` [N], whose weights are copied for it."""
        return self._run(lambda stacked: stacked.index_select(0, experts), tiles)

    def kernel(self) -> Kernel | None:
        if (
            self.kind is None
            or not is_plain_tensor(self.inner)
            or (self.kind == "clamped") != bool(self.biases)
        ):
            return None
        weights = [self.inner.unbind(), self.down.unbind()]
        if self.biases:
            biases = [bias.unbind() for bias in self.biases]
            return lambda routing: kernels.mixture_of_biased_experts(routing, weights, biases, self.out_first)
        activation = self.kind
        if activation == "squared_relu":  # relu(x) times x
            weights.insert(0, weights[0])
            activation = "relu"
        return lambda routing: kernels.mixture_of_experts(routing, weights, self.out_first, activation)

    def _run(self, pick: Activation, tokens: Tensor) -> Tensor:
        def project(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            states = states @ (pick(weight).mT if self.out_first else pick(weight))
            return states if bias is None else states + pick(bias).unsqueeze(-2)

        inner_bias, down_bias = self.biases or (None, None)
        return project(self.activate(project(tokens, self.inner, inner_bias)), self.down, down_bias)


@dataclass(frozen=True)
class ListedBank(Bank):
    """Each expert is a module."""

    experts: Sequence[nn.Module]
    kind: str | None  # as `listed_kind` gives it

    @property
    def count(self) -> int:
        return len(self.experts)

    def run_one(self, expert: int, tokens: Tensor) -> Tensor:
        return self.experts[expert](tokens)

    def kernel(self) -> Kernel | None:
        activation = self.kind
        if activation is None:
            return None
        names = _projection_names(self.experts[0])
        weights = [[getattr(expert, name).weight for expert in self.experts] for name in names]
        return lambda routing: kernels.mixture_of_experts(routing, weights, True, activation)


def activation_kind(activate: Activation) -> str | None:
    """Which of the op's activations this is, going by its results on the host. None for any other."""
    # Magnitudes from 0.01 to 10,000, since a clamp may be set high.
    inner = torch.linspace(-40, 40, 1024, device="cpu").sin() * torch.logspace(
        -2, 4, 512, device="cpu"
    ).repeat(2)
    inner = inner[None]
    gate, up = inner.chunk(2, dim=1)
    known = {name: function(gate) * up for name, function in _KERNEL_ACTIVATIONS.items()}
    known["squared_relu"] = inner.relu() * inner
    known["clamped"] = clamped_swiglu(inner)
    try:
        found = activate(inner)
    except (RuntimeError, TypeError):  # it has weights of its own
        return None
    alike = (name for name, values in known.items() if values.shape == found.shape)
    return next((name for name in alike if torch.allclose(found, known[name], 1e-5, 1e-5)), None)


def listed_kind(experts: Sequence[nn.Module]) -> str | None:
    """The op's activation for these modules. None if one has an adapter, a hook or another layout."""
    names = _projection_names(experts[0])
    activation = getattr(experts[0], "act_fn", None)
    if not names or activation is None:
        return None
    for expert in experts:
        if type(expert) is not type(experts[0]) or not all(map(is_untouched, expert.modules())):
            return None
        own = getattr(expert, "act_fn", None)
        is_alike = own is activation or (isinstance(own, nn.Module) and repr(own) == repr(activation))
        if not is_alike or not all(is_plain_linear(getattr(expert, name, None)) for name in names):
            return None
    return activation_kind(gated(activation))


def gated(activation: Activation) -> Activation:
    def activate(inner: Tensor) -> Tensor:
        gate, up = inner.chunk(2, dim=-1)
        return activation(gate) * up

    return activate


def clamped_swiglu(inner: Tensor, alpha: float = 1.702, limit: float = 7.0) -> Tensor:
    """gpt-oss's activation, with the op's default constants. Gates and ups alternate."""
    gate = inner[..., 0::2].clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (inner[..., 1::2].clamp(-limit, limit) + 1)


def _projection_names(expert: nn.Module) -> tuple[str, ...]:
    """Gate, up and down."""
    return next((names for names in _PROJECTION_NAMES if all(hasattr(expert, name) for name in names)), ())
