"""Attention for a chunk that continues a prompt: over tiles of keys, which are merged by their softmax sums.

Tiles have a few fixed sizes, and each is a region of its own. So the context decides only how many times a
recipe runs, and neither its shapes nor its workspace. Shapes are named as in `functions`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optimum_gen_hpu.cache.layout import LayerKind, LayerShape, Placement
from optimum_gen_hpu.cache.storage import KVCache, PageTable, Runs, Stored
from optimum_gen_hpu.runtime import kernels
from optimum_gen_hpu.runtime.tracing import end_region

from . import functions
from .access import CacheAccess, NewTokens, Piece, entry_positions
from .functions import QUERY_TILE, Scoring, attention_scores, by_groups

# Makes every head's keys and values of [B, 1, L, D] latents.
Expand = Callable[[Tensor], Sequence[Tensor]]


class Tile(NamedTuple):
    size: int
    first: Tensor  # [B, 1] positions
    table: PageTable
    is_masked: bool = True  # False if every query sees every key


class Tiling(NamedTuple):
    """The tiles that cover what one kind of layer sees."""

    tiles: Sequence[Tile]
    merges: bool  # False if one tile covers it at any length
    # They end before the chunk, all of whose tokens see all of them. It then attends to itself apart.
    ends_before_chunk: bool = False


class _Fetch(NamedTuple):
    runs: Mapping[Placement, Runs]
    mask: Tensor | None
    first: Tensor  # as in `Piece`


class _Partial(NamedTuple):
    """Attention over some of the keys."""

    mixed: Tensor  # [B, H, Q, D]
    best: Tensor  # [B, H, Q, 1] float32, the largest score
    mass: Tensor  # [B, H, Q, 1] float32, the sum of exp(score - best)


class TiledAccess(CacheAccess):
    def __init__(
        self, cache: KVCache, new: NewTokens, tables: Sequence[PageTable], tilings: Mapping[LayerKind, Tiling]
    ) -> None:
        super().__init__(cache, new, tables)
        self._tilings = tilings
        # Layers of one kind and one stride see the same entries.
        examples = dict(zip(map(self._view_of, range(len(cache.shapes))), cache.shapes, strict=True))
        self._own_masks = {
            view: self._own_mask(shape)
            for view, shape in examples.items()
            if tilings[view[0]].ends_before_chunk
        }
        self._fetches: dict[tuple[LayerKind, int], list[_Fetch]] = {view: [] for view in examples}
        for (kind, stride), shape in examples.items():
            tiling = tilings[kind]
            for tile in tiling.tiles:
                if tiling.merges:  # their number varies, so each needs a region of its own
                    end_region()
                self._fetches[kind, stride].append(self._prepare(kind, shape, tile))
            if tiling.merges:
                end_region()

    def _view_of(self, layer: int) -> tuple[LayerKind, int]:
        return self._cache.kinds[layer], self._cache.shapes[layer].stride

    def _prepare(self, kind: LayerKind, shape: LayerShape, tile: Tile) -> _Fetch:
        cache = self._cache
        stride = shape.stride
        columns = entry_positions(tile.first, tile.size, stride)
        placements = (
            each for layer, each in enumerate(cache.placements) if self._view_of(layer) == (kind, stride)
        )
        runs = {
            placement: cache.find(placement, tile.table, columns, math.gcd(cache.run, tile.size))
            for placement in dict.fromkeys(placements)
        }
        first = tile.first if stride == 1 else tile.first // stride
        if not tile.is_masked and tile.size % stride == 0:
            return _Fetch(runs, None, first)
        if self._tilings[kind].ends_before_chunk:
            visible = (columns < self._positions[:, :1])[:, None]
        else:
            visible = functions.sees(self._queries(shape), columns, kind.reach)
        if tile.size % stride:  # its last entry may end in the next tile
            visible = visible & (columns < tile.first + tile.size)[:, None]
        return _Fetch(runs, functions.additive(visible, shape.dtype, is_partial=True)[:, None], first)

    def read_in_pieces(self, layer: int, new: Sequence[Tensor], take: Callable[[Piece], None]) -> None:
        """A compiled pass repeats a tile's region, so `take` must keep its results by writing in place."""
        view = self._view_of(layer)
        merges = self._tilings[self._cache.kinds[layer]].merges
        if view in self._own_masks:
            take(self._own_piece(layer, new, self._own_masks[view]))
        for fetch in self._fetches[view]:
            if merges:
                end_region()
            take(self._piece(layer, fetch))
        if merges:
            end_region()

    def _piece(self, layer: int, fetch: _Fetch) -> Piece:
        cache = self._cache
        runs, rows = fetch.runs[cache.placements[layer]], len(self._positions)
        parts = [cache.fetch(layer, part, runs, rows) for part in range(len(cache.shapes[layer].sizes))]
        return Piece(parts, fetch.mask, fetch.first)

    def _attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        return self.attend_to_tiles(layer, query, [keys, values], values.shape[3], scoring)

    def attend_to_tiles(
        self,
        layer: int,
        query: Tensor,
        new: Sequence[Tensor],
        value_size: int,
        scoring: Scoring,
        expand: Expand | None = None,
    ) -> Tensor:
        """`new` has the chunk's keys and values, or its latents."""
        if self._tilings[self._cache.kinds[layer]].merges:
            merged = MergedAttention(query, value_size, scoring, expand)
            self.read_in_pieces(layer, new, merged.add)
            return merged.result()
        (fetch,) = self._fetches[self._view_of(layer)]
        assert fetch.mask is not None
        keys, values = _keys_and_values(self._piece(layer, fetch), query, expand)
        return functions.attend_under_mask(query, keys, values, fetch.mask, scoring)


class MergedAttention:
    """Attention over the pieces that have been added so far."""

    def __init__(self, query: Tensor, value_size: int, scoring: Scoring, expand: Expand | None) -> None:
        self._query = query.contiguous()
        self._scoring = scoring
        self._expand = expand
        self._so_far = _before_any_key(self._query, value_size, scoring.sinks)

    def add(self, piece: Piece) -> None:
        keys, values = _keys_and_values(piece, self._query, self._expand)
        _merge(self._so_far, _attend_to_tile(self._query, keys, values, piece.mask, self._scoring))

    def result(self) -> Tensor:
        return (self._so_far.mixed / self._so_far.mass).to(self._query.dtype)


def _keys_and_values(piece: Piece, query: Tensor, expand: Expand | None) -> tuple[Tensor, Tensor]:
    """A latent that is not expanded serves as both."""
    parts: Sequence[Tensor] = [part.widened().to(query.dtype) for part in piece.parts]
    parts = parts if expand is None else expand(*parts)
    return parts[0], parts[-1]


def _merge(so_far: _Partial, tile: _Partial) -> None:
    """The tile's `mixed` has been divided by its mass, and that of `so_far` has not.

    In place, so that a compiled pass can repeat a tile's region, and no queued tile holds a result.
    """
    with kernels.without_autocast():
        best = torch.maximum(so_far.best, tile.best)
        kept = (so_far.best - best).exp()
        added = (tile.best - best).exp() * tile.mass
        so_far.mixed.mul_(kept).add_(tile.mixed * added)
        so_far.mass.copy_(so_far.mass * kept + added)
        so_far.best.copy_(best)


def _before_any_key(query: Tensor, value_size: int, sinks: Tensor | None) -> _Partial:
    """A sink is a score without a value."""
    size = *query.shape[:3], 1
    mixed = query.new_zeros(*query.shape[:3], value_size, dtype=torch.float32)
    if sinks is None:
        return _Partial(mixed, mixed.new_full(size, torch.finfo(torch.float32).min), mixed.new_zeros(size))
    return _Partial(mixed, sinks.float()[:, None, None] + mixed.new_zeros(size), mixed.new_ones(size))


def _attend_to_tile(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scoring: Scoring
) -> _Partial:
    def fused(some: Tensor, own: Tensor | None) -> Sequence[Tensor]:
        return kernels.attention_with_statistics(some, keys, values, own, scoring.scale, scoring.wide_scores)

    if scoring.fuses_partials:
        if mask is None:
            return _Partial(*fused(query, None))
        return _Partial(*functions.within_workspace(fused, query, keys.shape[2], mask.to(query.dtype)))
    parts = []
    for start in range(0, query.shape[2], QUERY_TILE):
        queries = query[:, :, start : start + QUERY_TILE]
        scores = attention_scores(queries, Stored.plain(keys), scoring).float()
        if mask is not None:
            scores = scores + mask.expand(-1, -1, query.shape[2], -1)[:, :, start : start + QUERY_TILE]
        best = scores.amax(3, keepdim=True)
        weights = (scores - best).exp()
        mass = weights.sum(3, keepdim=True)
        parts.append((by_groups(torch.matmul, (weights / mass).to(values.dtype), values), best, mass))
    return _Partial(*(torch.cat(each, dim=2) for each in zip(*parts, strict=True)))
