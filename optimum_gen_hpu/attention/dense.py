"""Attention for which each row's keys and values lie side by side, as [B, G, L, D].

That is a dense cache read in place, a row gathered from its blocks, or a prompt that attends only to itself.
Shapes are named as in `functions`.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from optimum_gen_hpu.cache.groups import blocks_for
from optimum_gen_hpu.cache.layout import LayerShape, Placement
from optimum_gen_hpu.cache.storage import KEYS, VALUES, KVCache, PageTable, Runs, Stored
from optimum_gen_hpu.runtime.collectives import all_gather
from optimum_gen_hpu.runtime.kernels import take_lines

from . import functions
from .access import CacheAccess, NewTokens, Piece
from .functions import Scoring

# A gather reads and writes what attention then reads again, so it pays only if it leaves out enough.
_WORTH_GATHERING = 2


class FreshAccess(CacheAccess):
    """For prompts that start at position 0, so that nothing is read from the cache."""

    def _attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        shape = self._cache.shapes[layer]
        keys, values = self._context(layer, keys.to(values.dtype), values)
        ends = self._ends.get(shape.window)
        return functions.attend_to_own_tokens(query, keys, values, shape.reach, ends, scoring)

    def _context(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Rounded as a later pass would read them, so that it does not matter where a prompt is cut."""
        cache = self._cache
        shape = cache.shapes[layer]
        if not shape.in_fp8 or not shape.value_size:
            return keys, values
        return cache.rounded(layer, KEYS, keys), cache.rounded(layer, VALUES, values)


class RowAccess(CacheAccess):
    """Reads `length` columns for every row, or only the window of a layer that has one.

    It serves steps, and a model's own attention. With `in_place`, row i is page i of a dense cache.
    """

    def __init__(
        self, cache: KVCache, new: NewTokens, tables: Sequence[PageTable], length: int, in_place: bool
    ) -> None:
        super().__init__(cache, new, tables)
        self._length = length
        self._in_place = in_place
        self._columns: dict[LayerShape, Tensor] = {}
        self._runs: dict[tuple[LayerShape, Placement], Runs] = {}
        self._masks: dict[LayerShape, Tensor] = {}
        for shape, placement in dict.fromkeys(zip(cache.shapes, cache.placements, strict=True)):
            self._find_context(shape, placement)

    def make_masks(self) -> None:
        """For our attention, once for all layers."""
        for shape, columns in self._columns.items():
            visible = functions.sees(self._queries(shape), columns, shape.reach)
            self._masks[shape] = functions.additive(visible, shape.dtype)[:, None]

    def read(self, layer: int, part: int) -> Tensor:
        """[B, G, L, D]"""
        return self._fetch(layer, part).widened()

    def whole_rows(self, layer: int) -> Piece:
        shape = self._cache.shapes[layer]
        parts = [self._fetch(layer, part) for part in range(len(shape.sizes))]
        return Piece(parts, self._masks[shape], ranks=self._cache.placements[layer].ranks)

    def pick(self, layer: int, entries: Tensor) -> list[Stored]:
        """The keys and values, or the latents, of the entries with these [B, L] numbers."""
        cache = self._cache
        placement = cache.placements[layer]
        positions = entries if placement.stride == 1 else (entries + 1) * placement.stride - 1
        runs = cache.find(placement, self._tables[placement.group], positions)
        return [
            cache.fetch(layer, part, runs, len(entries)) for part in range(len(cache.shapes[layer].sizes))
        ]

    def _fetch(self, layer: int, part: int) -> Stored:
        """Only the entries that this rank holds."""
        cache = self._cache
        rows = len(self._positions)
        entries = blocks_for(self._length, cache.placements[layer].spacing)
        if runs := self._runs.get((cache.shapes[layer], cache.placements[layer])):
            fetched = cache.fetch(layer, part, runs, rows)
            return fetched._replace(tensor=fetched.tensor[:, :, :entries])
        columns = cache.as_pages(layer, part)[:, :, :entries]
        slots = self._tables[0].pages.flatten()
        return cache.stored(layer, part, columns[:rows] if self._in_place else take_lines(columns, slots))

    def _find_context(self, shape: LayerShape, placement: Placement) -> None:
        cache = self._cache
        device = self._positions.device
        table = self._tables[placement.group]
        back = self._length if shape.window is None else self._columns_back(shape.window)
        span = min(back + self._positions.shape[1], self._length)
        has_wrapped = not cache.paged and shape.window is not None and self._length > placement.block_size
        if has_wrapped or span * (_WORTH_GATHERING if self._in_place else 1) < self._length:
            first = (self._positions[:, :1] - back).clamp(0, self._length - span)
            columns = self._columns[shape] = first + torch.arange(span, device=device)
            self._runs[shape, placement] = cache.find(placement, table, columns)
            return
        entries = blocks_for(self._length, placement.spacing)
        own = self._columns[shape] = cache.own_positions(placement, entries, device)[None]
        if placement.ranks > 1:
            self._columns[shape] = torch.arange(entries * placement.ranks, device=device)[None]
        if cache.paged:
            is_even = placement.block_size % placement.spacing == 0
            run = math.gcd(cache.run, placement.block_entries) if is_even else 1
            self._runs[shape, placement] = Runs(
                cache.lines(placement, table, own[:, ::run]).flatten() // run, run
            )

    def _columns_back(self, window: int) -> int:
        """How many columns before a row's first new token its window covers."""
        return window - 1

    def _attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        shape = self._cache.shapes[layer]
        stored = [self._fetch(layer, part) for part in range(len(shape.sizes))]
        if self._cache.placements[layer].ranks > 1:  # for a short row, one sum beats merging the results
            stored = [
                Stored.plain(all_gather(stored[KEYS].widened()).view(len(query), 1, -1, shape.key_size))
            ]
        mask = self._masks[shape]
        # Under autocast, where the lowest number of one dtype is not the other's.
        if mask.dtype != query.dtype:
            mask = functions.additive(mask == 0, query.dtype)
        return functions.attend(query, stored[KEYS], stored[-1], mask, scoring)

    def _context(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self.read(layer, KEYS), self.read(layer, VALUES)
