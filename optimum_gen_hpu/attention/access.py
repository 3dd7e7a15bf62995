"""The base of every kind of attention: the cache as one forward pass sees it.

Every index is worked out when the access is made. All layers of a kind then run the same ops, and so
share a recipe. Shapes are named as in `functions`.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from optimum_gen_hpu.cache.layout import LayerShape, Placement
from optimum_gen_hpu.cache.storage import KEYS, VALUES, KVCache, PageTable, Stored

from .functions import Queries, Scoring, additive, sees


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


class Piece(NamedTuple):
    """Some of the entries that a pass's queries attend to."""

    parts: Sequence[Stored]  # their keys and values, or their latents, as [B, G, L, D]
    mask: Tensor | None  # additive, [B, 1, Q or 1, L]. None if every query sees them all.
    first: Tensor | None = None  # [B, 1]: the number of the first in its sequence, if they are consecutive
    ranks: int = 1  # if `parts` has only this rank's entries, which are every so-manyth of the mask's


def entry_positions(start: Tensor, tokens: int, stride: int) -> Tensor:
    """[B, L]: the position of the last token of each entry that may end among so many tokens from `start`."""
    if stride == 1:
        return start + torch.arange(tokens, device=start.device)
    return start - start % stride + torch.arange(stride - 1, tokens + stride - 1, stride, device=start.device)


class CacheAccess(abc.ABC):
    """Stores one pass's new keys and values. A subclass says how they are read."""

    def __init__(self, cache: KVCache, new: NewTokens, tables: Sequence[PageTable]) -> None:
        """`tables` has the blocks of the new tokens, for each group."""
        self._cache = cache
        self.in_fp8 = any(shape.in_fp8 for shape in cache.shapes)
        self._positions = new.positions
        self._ends = new.ends or {}
        self._total: Tensor | None = None  # [B], of all that each row has stored
        self._tables = tables
        self._written = {each: self._cells_to_write(each, new) for each in dict.fromkeys(cache.placements)}

    def _cells_to_write(self, placement: Placement, new: NewTokens) -> Tensor:
        cache = self._cache
        positions, real = new.positions, new.real
        if placement.stride > 1:  # an entry is stored once it is complete
            positions = entry_positions(new.positions[:, :1], real.shape[1], placement.stride)
            real = real[:, :1] & (positions < new.positions[:, :1] + real.long().sum(1, keepdim=True))
        if placement.ranks > 1:
            real = real & cache.holds(placement, positions)
        return cache.cells(placement, cache.lines(placement, self._tables[placement.group], positions), real)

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

    def read_in_pieces(self, layer: int, new: Sequence[Tensor], take: Callable[[Piece], None]) -> None:
        """In a prefill: all that the layer has, the `new` entries included, which must have been written."""
        take(self._own_piece(layer, new, self._own_mask(self._cache.shapes[layer])))

    def _own_piece(self, layer: int, new: Sequence[Tensor], mask: Tensor) -> Piece:
        """Rounded as a later pass would read them, so that it does not matter where a prompt is cut."""
        cache = self._cache
        parts = [cache.stored(layer, part, cache.narrow(layer, part, each)) for part, each in enumerate(new)]
        stride = cache.shapes[layer].stride
        return Piece(parts, mask, self._positions[:, :1] if stride == 1 else self._positions[:, :1] // stride)

    def _own_mask(self, shape: LayerShape) -> Tensor:
        columns = entry_positions(self._positions[:, :1], self._positions.shape[1], shape.stride)
        return additive(sees(self._queries(shape), columns, shape.reach), shape.dtype, is_partial=True)[
            :, None
        ]

    def _queries(self, shape: LayerShape) -> Queries:
        return Queries(self._positions, self._ends.get(shape.window))

    @abc.abstractmethod
    def _attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """[B, H, Q, D]. `keys` and `values` are the new ones, which the cache holds already."""

    def _context(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values for a model's own attention. Only some kinds can lay them out in rows."""
        raise TypeError(f"{type(self).__name__} serves only our own attention.")
