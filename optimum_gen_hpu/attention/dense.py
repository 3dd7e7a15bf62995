"""Attention for which each row's keys and values lie side by side, as [B, G, L, D].

That is a dense cache read in place, a row gathered from its blocks, or a prompt that attends only to itself.
Shapes are named as in `functions`.
"""

import torch
from torch import Tensor

from optimum_gen_hpu.cache.storage import KEYS, VALUES, KVCache, LayerShape, Stored
from optimum_gen_hpu.runtime.kernels import gather

from . import functions
from .access import CacheAccess, NewTokens
from .functions import Context, Scoring

# A gather reads and writes what attention then reads again, so it pays only if it leaves out enough.
_WORTH_GATHERING = 2


class FreshAccess(CacheAccess):
    """For prompts that start at position 0, so that nothing is read from the cache."""

    def __init__(self, cache: KVCache, new: NewTokens, table: Tensor) -> None:
        super().__init__(cache, new, gather(table, 1, new.positions // cache.block_size))

    def _attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        shape = self._cache.shapes[layer]
        keys, values = self._context(layer, keys.to(values.dtype), values)
        if shape.window not in self._ends:
            return functions.attend_to_own_tokens(query, keys, values, shape.reach, scoring)
        columns = torch.arange(query.shape[2], device=query.device)[None]
        return functions.attend_to_rows(
            query, keys, values, self._queries(shape), columns, shape.reach, scoring
        )

    def _context(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Rounded as a later pass would read them, so that it does not matter where a prompt is cut."""
        cache = self._cache
        shape = cache.shapes[layer]
        if not shape.in_fp8 or not shape.value_size:
            return keys, values
        return cache.rounded(layer, KEYS, keys), cache.rounded(layer, VALUES, values)


class RowAccess(CacheAccess):
    """Reads `length` columns for every row, or only the window of a layer that has one.

    `table` [B, N] lists each row's blocks. With `in_place`, row i is block i of a dense cache.
    """

    def __init__(self, cache: KVCache, new: NewTokens, table: Tensor, length: int, in_place: bool) -> None:
        super().__init__(cache, new, gather(table, 1, new.positions // cache.block_size))
        self._table = table
        self._length = length
        self._in_place = in_place
        self._columns: dict[LayerShape, Tensor] = {}
        self._window_cells: dict[LayerShape, Tensor] = {}
        self._head_block_ids: dict[LayerShape, Tensor] = {}  # among a paged cache's blocks x heads
        self._masks: dict[LayerShape, Tensor] = {}
        for shape in dict.fromkeys(cache.shapes):
            self._find_context(shape)

    def share_masks(self) -> None:
        """Make each mask once for all layers. That is for a step, whose few queries have small masks."""
        for shape, columns in self._columns.items():
            visible = functions.sees(self._queries(shape), columns, shape.reach)
            self._masks[shape] = functions.additive(visible, shape.dtype)[:, None]

    def read(self, layer: int, part: int) -> Tensor:
        """[B, G, L, D]"""
        return self._stored(layer, part).widened()

    def _stored(self, layer: int, part: int) -> Stored:
        return self._cache.stored(layer, part, self._fetch(layer, part))

    def _fetch(self, layer: int, part: int) -> Tensor:
        cache = self._cache
        shape = cache.shapes[layer]
        flat = cache.layers[layer][part]
        rows = len(self._table)
        if shape in self._window_cells:
            return flat.index_select(0, self._window_cells[shape]).view(rows, shape.heads, -1, flat.shape[1])
        if cache.paged:
            # Fetching each head's part of a block by itself puts the columns in order with no second copy.
            parts = cache.as_blocks(layer, part).flatten(0, 1).index_select(0, self._head_block_ids[shape])
            return parts.view(rows, shape.heads, -1, flat.shape[1])[:, :, : self._length]
        columns = cache.as_blocks(layer, part)[:, :, : self._length]
        return columns[:rows] if self._in_place else columns.index_select(0, self._table[:, 0])

    def _find_context(self, shape: LayerShape) -> None:
        cache = self._cache
        device = self._table.device
        back = self._length if shape.window is None else self._columns_back(shape.window)
        span = back + self._positions.shape[1]
        if span * (_WORTH_GATHERING if self._in_place else 1) >= self._length:
            self._columns[shape] = torch.arange(self._length, device=device)[None]
            if cache.paged:
                heads = torch.arange(shape.heads, device=device)[:, None]
                self._head_block_ids[shape] = (self._table[:, None, :] * shape.heads + heads).flatten()
            return
        first = (self._positions[:, :1] - back).clamp(0, self._length - span)
        columns = self._columns[shape] = first + torch.arange(span, device=device)
        blocks = gather(self._table, 1, columns // cache.block_size)
        self._window_cells[shape] = cache.cells(shape.heads, blocks, columns % cache.block_size).flatten()

    def _columns_back(self, window: int) -> int:
        """How many columns before a row's first new token its window covers."""
        return window - 1

    def attend_to_context(
        self, layer: int, query: Tensor, keys: Context, values: Context, scoring: Scoring
    ) -> Tensor:
        """`keys` and `values` must have the same columns as what `read` returns."""
        shape = self._cache.shapes[layer]
        if shape in self._masks and query.dtype == shape.dtype:
            return functions.attend(query, keys, values, self._masks[shape], scoring)
        queries = self._queries(shape)
        return functions.attend_to_rows(
            query, keys, values, queries, self._columns[shape], shape.reach, scoring
        )

    def _attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        if not (scoring.is_step and self._cache.shapes[layer].in_fp8):
            return self.attend_to_context(layer, query, *self._context(layer, keys, values), scoring)
        stored = [self._stored(layer, part) for part in range(len(self._cache.layers[layer]))]
        return self.attend_to_context(layer, query, stored[KEYS], stored[-1], scoring)

    def _context(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        keys = self.read(layer, KEYS)
        return keys, self.read(layer, VALUES) if self._cache.shapes[layer].value_size else keys
