"""One layer's experts, whichever way their weights are kept.

Shapes: E experts, T tokens with k routes each, H the hidden size.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from optimum_gen_hpu.models.code import is_plain_tensor
from optimum_gen_hpu.models.quant.weights import Fp8Weight, Pick, QuantizedWeight, runs_in_fp8
from optimum_gen_hpu.runtime import experts as expert_op
from optimum_gen_hpu.runtime.experts import Held, Routing
from optimum_gen_hpu.runtime.tracing import end_region

Group = TypeVar("Group")
Activation = Callable[[Tensor], Tensor]
Kernel = Callable[[Routing], Tensor]
Stack = Tensor | QuantizedWeight

_KERNEL_ACTIVATIONS: dict[str, Activation] = {
    "silu": functional.silu,
    "gelu": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
WIDENED_AT_ONCE = 2 * 10**9  # bytes, for one call of the op
_PROJECTION_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class Experts(abc.ABC):
    held: Held | None = None  # if the other ranks have the rest

    @property
    @abc.abstractmethod
    def count(self) -> int: ...

    @property
    @abc.abstractmethod
    def first_weight(self) -> Stack:
        """A weight that the tokens meet first. They have its dtype and device."""

    @property
    @abc.abstractmethod
    def hidden_size(self) -> int: ...

    @property
    def widened_bytes(self) -> int:
        """What the weights take when a pass widens them, or 0 if none does."""
        return 0

    def in_turn(self, run: Callable[[Group], Tensor], groups: Sequence[Group]) -> list[Tensor]:
        """A group that is unpacked gets a region, since a recipe is reported to hold all its temporaries."""
        results: list[Tensor] = []
        for group in groups:
            if results and self.widened_bytes:
                end_region()
            results.append(run(group))
        return results

    @abc.abstractmethod
    def run_each(self, experts: slice, tokens: Tensor) -> Tensor:
        """[T, H] to [experts, T, H]"""

    @abc.abstractmethod
    def kernel(self) -> Kernel | None:
        """Intel's op over these weights, if it can express them."""


@dataclass(frozen=True)
class StackedExperts(Experts):
    """Each projection is one stack of [E, out, in]. A plain one is [E, in, out] unless `out_first`."""

    inner: Stack  # gates and ups together, or ups alone
    down: Stack
    activate: Activation  # from the inner projection's result to the down projection's input
    kind: str | None  # what `activation_kind` makes of that
    out_first: bool = True
    biases: tuple[Tensor, Tensor] | None = None  # [E, out], inner and down
    held: Held | None = None

    @property
    def count(self) -> int:
        return self.inner.shape[0]

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.inner, QuantizedWeight) or isinstance(self.down, QuantizedWeight)

    @property
    def first_weight(self) -> Stack:
        return self.inner

    @property
    def widened_bytes(self) -> int:
        return self.inner.nbytes + self.down.nbytes if self.is_quantized and not self._is_fp8 else 0

    @property
    def stored_bytes(self) -> int:
        stacks = self.inner, self.down
        parts = (stack.parameters() if isinstance(stack, QuantizedWeight) else [stack] for stack in stacks)
        return sum(tensor.nbytes for part in parts for tensor in part)

    @property
    def hidden_size(self) -> int:
        return self.inner.shape[2 if self.out_first or isinstance(self.inner, QuantizedWeight) else 1]

    @property
    def _is_fp8(self) -> bool:
        return runs_in_fp8(self.inner) and runs_in_fp8(self.down)

    def run_each(self, experts: slice, tokens: Tensor) -> Tensor:
        return self._run(lambda stacked: stacked[experts], tokens)

    def run_gathered(self, experts: Tensor, tiles: Tensor) -> Tensor:
        """`tiles` [N, tokens, H] each go through one of `experts` [N], whose weights are copied for it."""
        return self._run(lambda stacked: stacked.index_select(0, experts), tiles)

    def kernel(self) -> Kernel | None:
        is_known = isinstance(self.inner, QuantizedWeight) or is_plain_tensor(self.inner)
        if self.kind is None or not is_known or (self.kind == "clamped") != bool(self.biases):
            return None
        # Intel's FP8 overload with biases needs a fixed scale for its inner results, which we lack.
        if self.biases and (isinstance(self.inner, Fp8Weight) or not expert_op.has_biased_experts()):
            return None
        return self._mix_widened if self.widened_bytes else self._mix

    def _mix(self, routing: Routing) -> Tensor:
        assert self.kind is not None
        stacks: list[Any] = [self.inner, self.down]
        activation = self.kind
        if activation == "squared_relu":  # relu(x) times x
            stacks.insert(0, self.inner)
            activation = "relu"
        if self.is_quantized:
            codes = [stack.codes.unbind() for stack in stacks]
            scales = [stack.scales.unbind() for stack in stacks]
            return expert_op.mixture_of_fp8_experts(routing, codes, scales, activation, self.held)
        weights = [stack.unbind() for stack in stacks]
        if self.biases:
            biases = [bias.unbind() for bias in self.biases]
            return expert_op.mixture_of_biased_experts(routing, weights, biases, self.out_first, self.held)
        return expert_op.mixture_of_experts(routing, weights, self.out_first, activation, self.held)

    def _mix_widened(self, routing: Routing) -> Tensor:
        """The op gets a run of experts at a time, as if other ranks had the rest."""
        ids, total = self.held or Held(range(self.count), self.count)
        at_once = max(WIDENED_AT_ONCE * self.count // self.widened_bytes, 1)

        def mix_from(start: int) -> Tensor:
            run = slice(start, start + at_once)
            inner, down = (self._matrices(stack, itemgetter(run)) for stack in (self.inner, self.down))
            is_out_first = inner.is_contiguous()  # 4-bit weights unpack with their inputs first
            inner, down = (stack if is_out_first else stack.mT for stack in (inner, down))
            biases = self.biases and (self.biases[0][run], self.biases[1][run])
            plain = StackedExperts(
                inner, down, self.activate, self.kind, is_out_first, biases, Held(ids[run], total)
            )
            return plain._mix(routing)

        return functools.reduce(torch.add, self.in_turn(mix_from, range(0, self.count, at_once)))

    def _matrices(self, stack: Stack, pick: Pick) -> Tensor:
        """[..., out, in]"""
        if isinstance(stack, QuantizedWeight):
            return stack.widened(pick)
        return pick(stack) if self.out_first else pick(stack).mT

    def _run(self, pick: Pick, tokens: Tensor) -> Tensor:
        def project(states: Tensor, stack: Stack, bias: Tensor | None) -> Tensor:
            if isinstance(stack, Fp8Weight) and self._is_fp8:
                states = stack.batched_product(states, pick)
            else:
                matrices = self._matrices(stack, pick)
                states = torch.bmm(states.expand(len(matrices), -1, -1), matrices.mT)
            return states if bias is None else states + pick(bias).unsqueeze(-2)

        inner_bias, down_bias = self.biases or (None, None)
        return project(self.activate(project(tokens, self.inner, inner_bias)), self.down, down_bias)


def own_routes(routing: Routing, held: Held) -> Routing:
    """With ids into this rank's stacks. A route to another rank's expert goes to any, and weighs nothing."""
    ids = routing.experts - held.ids.start
    own = ids.clamp(0, len(held.ids) - 1)
    return Routing(routing.tokens, own, routing.weights * (own == ids))


def activation_kind(activate: Activation) -> str | None:
    """Which of the op's activations this is, going by its results on the host. None for any other."""
    # Magnitudes from 0.01 to 10,000, since a clamp may be set high.
    magnitudes = torch.logspace(-2, 4, 512, device="cpu").repeat(2)
    inner = (torch.linspace(-40, 40, 1024, device="cpu").sin() * magnitudes)[None]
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


def gated(activation: Activation) -> Activation:
    def activate(inner: Tensor) -> Tensor:
        gate, up = inner.chunk(2, dim=-1)
        return activation(gate) * up

    return activate


def clamped_swiglu(inner: Tensor, alpha: float = 1.702, limit: float = 7.0) -> Tensor:
    """gpt-oss's activation, with the op's default constants. Gates and ups alternate."""
    gate = inner[..., 0::2].clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (inner[..., 1::2].clamp(-limit, limit) + 1)


def projection_names(expert: nn.Module) -> tuple[str, ...]:
    """The names of its gate, up and down projections, or none for another layout."""
    return next((names for names in _PROJECTION_NAMES if all(hasattr(expert, name) for name in names)), ())
