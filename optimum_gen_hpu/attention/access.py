"""The cache as one forward pass sees it.

Every index is worked out when the access is made. All layers of a kind then run the same ops, and so
share a recipe. Shapes are named as in `attention`.
"""

import abc
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from optimum_gen_hpu.cache.storage import KEYS, VALUES, KVCache, LayerShape, Reach, Stored
from optimum_gen_hpu.runtime.kernels import gather

from . import functions
from .functions import BlockList, Context, Queries, Scoring

# A gather reads and writes what attention then reads again, so it pays only if it leaves out enough.
_WORTH_GATHERING = 2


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
        """Both are [B, 1]. Padding repeats the last position, since the model may have none beyond it."""
        columns = torch.arange(width, device=start.device)
        return cls(start + torch.minimum(columns, (count - 1).clamp(min=0)), columns < count)


class CacheAccess(abc.ABC):
    def __init__(self, cache: KVCache, new: NewTokens, blocks: Tensor) -> None:
        """`blocks` [B, Q] holds each new token's block."""
        self._cache = cache
        self.in_fp8 = any(shape.in_fp8 for shape in cache.shapes)
        self._positions = new.positions
        self._ends = new.ends or {}
        self._total: Tensor | None = None  # [B], of all that each row has stored
        offsets = new.positions % cache.block_size
        self._written = {
            heads: torch.where(
                new.real[:, None], cache.cells(heads, blocks, offsets), cache.spare_cell(heads)
            )
            for heads in {shape.heads for shape in cache.shapes}
        }

    def write(self, layer: int, part: int, states: Tensor) -> None:
        flat = self._cache.layers[layer][part]
        cells = self._written[states.shape[1]].flatten()
        flat.index_copy_(0, cells, self._cache.narrow(layer, part, states.reshape(-1, flat.shape[1])))
        if self._total is not None:
            self._total = self._total + states.sum((1, 2, 3), dtype=torch.float32)

    def watch(self) -> None:
        """Call it before the pass, to ask for `total` after it."""
        self._total = self._positions.new_zeros(len(self._positions), dtype=torch.float32)

    def total(self) -> Tensor:
        """[B], and finite if all that the row has stored is.

        The logits cannot tell: most chunks have none, and a window may hide a NaN from them.
        """
        assert self._total is not None
        return self._total

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Over the layer's context. The new `keys` and `values` have been written."""
        # Under autocast, rotary embedding leaves queries and keys wider than values.
        return self._attend(layer, query.to(values.dtype), keys, values, scoring)

    def update(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.write(layer, KEYS, keys)
        self.write(layer, VALUES, values)
        return self._context(layer, keys, values)

    def _queries(self, shape: LayerShape) -> Queries:
        return Queries(self._positions, self._ends.get(shape.window))

    @abc.abstractmethod
    def _attend(
        self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor: ...

    def _context(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        raise TypeError(f"{type(self).__name__} serves only our own attention.")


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
        """As a later pass would read them, so that it does not matter where a prompt is cut."""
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
        self._lanes: dict[LayerShape, Tensor] = {}
        self._masks: dict[LayerShape, Tensor] = {}
        for shape in dict.fromkeys(cache.shapes):
            self._find_context(shape)

    def share_masks(self) -> None:
        """Call it before a step, whose few queries have small masks, so that no layer makes its own."""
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
            lanes = cache.as_blocks(layer, part).flatten(0, 1).index_select(0, self._lanes[shape])
            return lanes.view(rows, shape.heads, -1, flat.shape[1])[:, :, : self._length]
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
                self._lanes[shape] = (self._table[:, None, :] * shape.heads + heads).flatten()
            return
        first = (self._positions[:, :1] - back).clamp(0, self._length - span)
        columns = self._columns[shape] = first + torch.arange(span, device=device)
        blocks = gather(self._table, 1, columns // cache.block_size)
        self._window_cells[shape] = cache.cells(shape.heads, blocks, columns % cache.block_size).flatten()

    def _columns_back(self, window: int) -> int:
        """Those before a row's first new token that its window covers."""
        return window - 1

    def attend_to_context(
        self, layer: int, query: Tensor, keys: Context, values: Context, scoring: Scoring
    ) -> Tensor:
        """`keys` and `values` have a column for each that `read` gives."""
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


class BlockListAccess(CacheAccess):
    """Reads the blocks that hold live tokens, however they are spread over the rows.

    `lists` has a [3, N] tensor for each window, widest first: block ids, their rows, and their first
    positions. Position p of a row lies in entry `origins[row] + p // block_size` of the first.

    With `in_place`, the first list's rows and positions are those of the pool's first N blocks.
    """

    def __init__(
        self,
        cache: KVCache,
        new: NewTokens,
        origins: Tensor,
        lists: Mapping[int | None, Tensor],
        in_place: bool,
    ) -> None:
        widest_window = next(iter(lists))
        widest = lists[widest_window][0]
        # An idle row may point anywhere, since it stores nothing.
        entries = (origins[:, None] + new.positions // cache.block_size).clamp(0, len(widest) - 1)
        super().__init__(cache, new, widest.index_select(0, entries.flatten()).view_as(entries))
        offsets = torch.arange(cache.block_size, device=origins.device)
        self._lists: dict[Reach, BlockList] = {}
        for reach in dict.fromkeys(shape.reach for shape in cache.shapes):
            ids, owners, starts = lists[reach.window]
            askers = owners.clamp(max=len(origins) - 1)
            positions = new.positions.index_select(0, askers)
            visible = functions.sees(Queries(positions), starts[:, None] + offsets, reach)
            read = slice(len(ids)) if in_place and reach.window == widest_window else ids
            members = (owners == torch.arange(len(origins), device=owners.device)[:, None]).float()
            self._lists[reach] = BlockList(read, owners, askers, visible, members)

    def _attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        cache = self._cache
        parts = range(len(cache.layers[layer]))
        stored = [cache.stored(layer, part, cache.as_blocks(layer, part)) for part in parts]
        return functions.attend_to_blocks(query, stored, self._lists[cache.shapes[layer].reach], scoring)
