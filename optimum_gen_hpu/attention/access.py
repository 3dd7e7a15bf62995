"""The base of every kind of attention: the cache as one forward pass sees it.

Every index is worked out when the access is made. All layers of a kind then run the same ops, and so
share a recipe. Shapes are named as in `functions`.
"""

import abc
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from optimum_gen_hpu.cache.layout import LayerShape
from optimum_gen_hpu.cache.storage import KEYS, VALUES, KVCache, PageTable

from .functions import Queries, Scoring


class Store(Protocol):
    """Where a model that has its own attention puts its new keys and values, both [B, G, Q, D]."""

    def update(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store them, and return the whole context."""


class ShapeProbe:
    """A store that only notes shapes. Configs describe them in too many ways to be read."""

    def __init__(self) -> None:
        self.shapes: list[LayerShape] = []

    def update(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.shapes.append(LayerShape(keys.shape[1], keys.shape[3], values.shape[3], values.dtype))
        return keys, values


class NewTokens(NamedTuple):
    positions: Tensor  # [B, Q]
    real: Tensor  # [B, Q] bool; the keys and values of the others are not stored
    ends: Mapping[int | None, Tensor] | None = None  # by window, as in `Queries`: an image sees all of itself

    @classmethod
    def of_chunks(cls, start: Tensor, count: Tensor, width: int) -> "NewTokens":
        """`start` and `count` are [B, 1].

        Padding repeats the last position, since the model may have none beyond it.
        """
        columns = torch.arange(width, device=start.device)
        return cls(start + torch.minimum(columns, (count - 1).clamp(min=0)), columns < count)


class CacheAccess(abc.ABC):
    """Stores one pass's new keys and values. A subclass says how they are read."""

    def __init__(self, cache: KVCache, new: NewTokens, tables: Sequence[PageTable]) -> None:
        """`tables` has the blocks of the new tokens, for each group."""
        self._cache = cache
        self.in_fp8 = any(shape.in_fp8 for shape in cache.shapes)
        self._positions = new.positions
        self._ends = new.ends or {}
        self._total: Tensor | None = None  # [B], of all that each row has stored
        self._written = {
            placement: cache.cells(
                placement, cache.lines(placement, tables[placement.group], new.positions), new.real
            )
            for placement in dict.fromkeys(cache.placements)
        }

    def write(self, layer: int, part: int, states: Tensor) -> None:
        self._cache.write(layer, part, self._written[self._cache.placements[layer]], states)
        if self._total is not None:
            self._total = self._total + states.sum((1, 2, 3), dtype=torch.float32)

    def watch(self) -> None:
        """Call this before the pass, to be able to ask for `total` after it."""
        self._total = self._positions.new_zeros(len(self._positions), dtype=torch.float32)

    def total(self) -> Tensor:
        """[B] sums of what each row has stored, which are finite only if all of that is.

        The logits cannot tell: most chunks have none, and a window may hide a NaN from them.
        """
        assert self._total is not None
        return self._total

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Attend to the layer's whole context. The new `keys` and `values` must have been written."""
        # Under autocast, rotary embedding leaves queries and keys wider than values.
        return self._attend(layer, query.to(values.dtype), keys, values, scoring)

    def update(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.write(layer, KEYS, keys)
        self.write(layer, VALUES, values)
        return self._context(layer, keys, values)

    def _queries(self, shape: LayerShape) -> Queries:
        return Queries(self._positions, self._ends.get(shape.window))

    @abc.abstractmethod
    def _attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """[B, H, Q, D]. `keys` and `values` are the new ones, which the cache holds already."""

    def _context(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values for a model's own attention. Only some kinds can lay them out in rows."""
        raise TypeError(f"{type(self).__name__} serves only our own attention.")
