"""Gives each row its own positions, in a decoder that takes the whole batch's from its cache's length."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from torch import Tensor, nn

from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.models.code import forward_parameters

from .overrides import Overrides

_FROM_IDS = "create_position_ids_from_input_ids"


class PositionEmbeddings:
    """The modules of a decoder that are told the cache's length. Verification finds any that are missed."""

    def __init__(self, decoder: nn.Module) -> None:
        told = [module for module in decoder.modules() if versions.PAST_NAME in forward_parameters(module)]
        self.taking_positions = [module for module in told if "position_ids" in forward_parameters(module)]
        # M2M100's kind counts the ids that are not padding, in a method or in a function of its file.
        self._counters = {
            module: owner
            for module in told
            if module not in self.taking_positions
            for owner in (sys.modules[type(module).__module__], module)
            if hasattr(owner, _FROM_IDS)
        }

    def feed(self, overrides: Overrides, positions: Tensor) -> None:
        """`positions` is [B, Q]. These modules take one list, so all rows are laid end to end."""

        def embed(forward: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
            embedded = forward(*args, **kwargs | {"position_ids": positions.flatten()})
            return embedded.view(*positions.shape, -1)

        for module in self.taking_positions:
            overrides.around(module, "forward", embed)

    def feed_counters(self, overrides: Overrides, positions: Tensor) -> None:
        """For steps. Each token is counted as if it were fed alone, as transformers' loop would feed it."""

        def count(own: Callable[..., Tensor], ids: Tensor, padding_id: int, _: int = 0) -> Tensor:
            return own(ids.reshape(-1, 1), padding_id, positions.reshape(-1, 1)).view_as(ids)

        for module, owner in self._counters.items():
            overrides.argument(module, versions.PAST_NAME, lambda _: 0)  # or else its table would grow
            overrides.around(owner, _FROM_IDS, count)


class Biased(Protocol):
    def compute_bias(self, queries: int, keys: int, /) -> Tensor:
        """[1, heads, queries, keys]"""


def relative_biases(stack: nn.Module) -> list[Biased]:
    """The attention modules of T5's kind that have a table of biases by distance."""
    modules: Iterable[Any] = stack.modules()
    return [module for module in modules if getattr(module, "has_relative_attention_bias", False)]


def feed_distances(module: Biased, overrides: Overrides, distances: Tensor) -> None:
    """`distances` [B, Q, L] go back from each query to each key, and lie between 0 and L - 1."""

    def at_distances(compute_bias: Callable[[int, int], Tensor], *_: object, **__: object) -> Tensor:
        by_distance = compute_bias(distances.shape[2], 1)[
            0, :, :, 0
        ].T  # what L queries have for the first key
        return nn.functional.embedding(distances, by_distance).permute(0, 3, 1, 2)

    overrides.around(module, "compute_bias", at_distances)
