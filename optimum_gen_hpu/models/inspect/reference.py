"""The logits of a model's own forward pass for two short sequences, and how far ours may be from them."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from transformers import PreTrainedModel

from optimum_gen_hpu.models.patches.layers import separate_layers
from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.models.patches.rewrites import Rewrites, bypass_graph_wrappers, call_arguments
from optimum_gen_hpu.models.quant.weights import inputs_unrounded
from optimum_gen_hpu.runtime.experts import Routing

from .survey import Description

LENGTH = 8  # of the two sequences
# Differences, relative to the spread of the values. In 16 bits the mean over positions counts, not the worst.
WIDE_TOLERANCE = 2e-3
NARROW_TOLERANCE = 0.15


def check_tokens(model: PreTrainedModel, count: int) -> list[int]:
    """Low ids are common tokens, but the lowest are often special."""
    span = max(min(model.config.get_text_config().vocab_size, 2000) - 10, 1)
    first = min(10, span - 1)
    return [first + 389 * index % span for index in range(count)]


def check_sequences(model: PreTrainedModel) -> list[list[int]]:
    tokens = check_tokens(model, 2 * LENGTH)
    return [tokens[:LENGTH], tokens[LENGTH:]]


class _Routings:
    """The experts that the model's own pass chose, for ours to use too.

    In 16 bits, rounding sends a token to another expert now and then, and a deep model magnifies that.
    """

    def __init__(self, rewrites: Rewrites) -> None:
        self.rewrites = rewrites
        self._recorded: list[tuple[Tensor, Tensor]] = []  # experts and weights, with a line for each token

    def record(self, routing: Routing) -> Routing:
        self._recorded.append(
            (routing.experts.reshape(2 * LENGTH, -1), routing.weights.reshape(2 * LENGTH, -1))
        )
        return routing

    def begin_pass(self, places: Tensor) -> None:
        self._places = places.flatten()
        self._remaining = iter(self._recorded)

    def impose(self, routing: Routing) -> Routing:
        experts, weights = (lines.index_select(0, self._places) for lines in next(self._remaining))
        return Routing(
            routing.tokens, experts.view(routing.experts.shape), weights.view(routing.weights.shape)
        )


class Reference:
    """`logits` is [2, LENGTH, V]. A token's place is its sequence x LENGTH + its position."""

    def __init__(
        self,
        model: PreTrainedModel,
        sequences: Sequence[Sequence[int]],
        logits: Tensor,
        routings: _Routings | None = None,
        goes_by_worst: bool = False,
    ) -> None:
        self.sequences = sequences
        self.is_conclusive = True  # false if the model's own logits are not finite
        self._is_narrow = is_narrow(model.dtype, model.device)
        self._goes_by_worst = goes_by_worst or not self._is_narrow
        self._logits = logits.flatten(0, 1).cpu()
        self._routings = routings

    @classmethod
    def of(
        cls,
        model: PreTrainedModel,
        description: Description,
        rewrites: Rewrites,
        stepwise: bool,
        prompts: Sequence[int],
    ) -> "Reference":
        """Runs one uncached pass, or if `stepwise`, `prompts` and then steps on the model's own cache."""
        sequences = check_sequences(model)
        imposes = is_narrow(model.dtype, model.device) and not stepwise and rewrites.moe_layers
        routings = _Routings(rewrites) if imposes else None
        with evaluating(model), inputs_unrounded(), Overrides() as overrides:
            separate_layers([model.get_submodule(path) for path in description.layer_paths], overrides)
            bypass_graph_wrappers(model, overrides)
            if routings:
                overrides.attribute(rewrites, "reroute", routings.record)
            rewrites.apply(overrides)
            if stepwise:
                logits = torch.stack(
                    [_stepwise_logits(model, *row) for row in zip(sequences, prompts, strict=True)]
                )
            else:
                logits = _uncached_logits(model, sequences)
        # A stepwise reference is judged by the worst position in any dtype.
        return cls(model, sequences, logits, routings, goes_by_worst=stepwise)

    @contextlib.contextmanager
    def comparing(self, model: PreTrainedModel) -> Iterator[None]:
        """Frames the passes whose logits are compared. Each must call `begin_pass` first."""
        with evaluating(model), inputs_unrounded(), Overrides() as overrides:
            if self._routings:
                overrides.attribute(self._routings.rewrites, "reroute", self._routings.impose)
            yield

    def begin_pass(self, sequences: Tensor, positions: Tensor) -> None:
        """Takes the [B, 1] sequences and [B, Q] positions of the tokens that the pass feeds."""
        if self._routings:
            self._routings.begin_pass(sequences * LENGTH + positions)

    def agrees(self, logits: Tensor, places: Sequence[int]) -> bool:
        """`logits` has a line for each place."""
        found = differences(logits.cpu(), torch.stack([self._logits[place] for place in places]))
        self.is_conclusive &= len(found) == len(places)
        if not found:
            return True
        difference = max(found) if self._goes_by_worst else sum(found) / len(found)
        return difference <= (NARROW_TOLERANCE if self._is_narrow else WIDE_TOLERANCE)


def _uncached_logits(model: PreTrainedModel, sequences: Sequence[Sequence[int]]) -> Tensor:
    tokens = torch.tensor(sequences, device=model.device)
    arguments = call_arguments(model, None, torch.arange(LENGTH, device=model.device).repeat(2, 1))
    return model(
        input_ids=tokens, attention_mask=torch.ones_like(tokens), return_dict=True, **arguments
    ).logits


def _stepwise_logits(model: PreTrainedModel, sequence: Sequence[int], prompt: int) -> Tensor:
    """One sequence alone: its prompt, and then the tokens that our steps feed."""
    tokens = torch.tensor([sequence], device=model.device)
    cache = None
    logits = []
    for start, end in pairwise([0, *range(prompt, LENGTH + 1)]):
        arguments = call_arguments(model, cache, torch.arange(start, end, device=model.device)[None])
        output = model(input_ids=tokens[:, start:end], return_dict=True, **arguments | {"use_cache": True})
        cache = output["cache" if "cache" in output else "past_key_values"]
        logits.append(output.logits[0])
    return torch.cat(logits)


def differences(found: Tensor, expected: Tensor) -> list[float]:
    """The relative error, beyond rounding, of each line of [N, X] whose expected values are finite."""
    rounding = torch.finfo(expected.dtype).eps
    found = found.float()
    expected = expected.float()
    is_banned = (expected < -1e9) & (found < -1e9)  # some models ban tokens with the lowest number
    found, expected = (torch.where(is_banned, 0, values) for values in (found, expected))

    def spread(values: Tensor) -> Tensor:
        return (values - values.mean(1, keepdim=True)).square().mean(1).sqrt()

    lines = torch.stack([spread(found - expected), spread(expected), expected.abs().mean(1)], dim=1).tolist()
    return [
        max(error - rounding * size, 0) / max(scale, 1e-6) if math.isfinite(error) else math.inf
        for error, scale, size in lines
        if math.isfinite(scale)
    ]


def is_narrow(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype.itemsize < 4 or torch.is_autocast_enabled(device.type)


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Dropout would make any two passes differ."""
    with Overrides() as overrides:
        for module in model.modules():
            if module.training:
                overrides.attribute(module, "training", False)
        yield
