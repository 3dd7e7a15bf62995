"""Attention for a chunk that continues a prompt: over tiles of keys, which are merged by their softmax sums.

Tiles have a few fixed sizes, and each is a region of its own. So the context decides only how many times a
recipe runs, and neither its shapes nor its workspace. Shapes are named as in `functions`.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optimum_gen_hpu.cache.layout import LayerKind, Placement
from optimum_gen_hpu.cache.storage import KVCache, PageTable, Stored
from optimum_gen_hpu.runtime import kernels
from optimum_gen_hpu.runtime.tracing import end_region

from . import functions
from .access import CacheAccess, NewTokens
from .functions import QUERY_TILE, Scoring, attention_scores, by_groups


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
    run: int
    runs: Mapping[Placement, Tensor]
    mask: Tensor | None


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
        self._own_masks: dict[LayerKind, Tensor] = {}
        for kind, tiling in tilings.items():
            if tiling.ends_before_chunk:
                shape = cache.shapes[cache.kinds.index(kind)]
                columns = new.positions[:, :1] + torch.arange(
                    new.positions.shape[1], device=new.positions.device
                )
                visible = functions.sees(self._queries(shape), columns, kind.reach)
                self._own_masks[kind] = functions.additive(visible, shape.dtype, is_partial=True)[:, None]
        self._fetches: dict[LayerKind, list[_Fetch]] = {kind: [] for kind in tilings}
        for kind, tiling in tilings.items():
            for tile in tiling.tiles:
                if tiling.merges:  # their number varies, so each needs a region of its own
                    end_region()
                self._fetches[kind].append(self._prepare(kind, tile))
            if tiling.merges:
                end_region()

    def _prepare(self, kind: LayerKind, tile: Tile) -> _Fetch:
        cache = self._cache
        layers = [layer for layer, own in enumerate(cache.kinds) if own == kind]
        run = math.gcd(cache.run, tile.size)
        columns = tile.first + torch.arange(tile.size, device=tile.first.device)
        runs = {
            placement: cache.lines(placement, tile.table, columns[:, ::run]).flatten() // run
            for placement in dict.fromkeys(cache.placements[layer] for layer in layers)
        }
        if not tile.is_masked:
            return _Fetch(run, runs, None)
        shape = cache.shapes[layers[0]]
        if self._tilings[kind].ends_before_chunk:
            visible = (columns < self._positions[:, :1])[:, None]
        else:
            visible = functions.sees(self._queries(shape), columns, kind.reach)
        return _Fetch(run, runs, functions.additive(visible, shape.dtype, is_partial=True)[:, None])

    def _attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        return self.attend_to_tiles(layer, query, [keys, values], values.shape[3], scoring)

    def attend_to_tiles(
        self,
        layer: int,
        query: Tensor,
        new: Sequence[Tensor],
        value_size: int,
        scoring: Scoring,
        expand: Callable[[Tensor], Sequence[Tensor]] | None = None,
    ) -> Tensor:
        """`new` has the chunk's keys and values, or its latents, which `expand` makes keys and values of."""
        cache = self._cache
        kind = cache.kinds[layer]

        def expanded(parts: Iterable[Tensor]) -> Sequence[Tensor]:
            narrowed = [part.to(query.dtype) for part in parts]
            return narrowed if expand is None else expand(*narrowed)

        def fetched(fetch: _Fetch) -> Sequence[Tensor]:
            runs = fetch.runs[cache.placements[layer]]
            return expanded(
                cache.fetch(layer, part, runs, fetch.run, len(query)).widened() for part in range(len(new))
            )

        if not self._tilings[kind].merges:
            (fetch,) = self._fetches[kind]
            assert fetch.mask is not None
            keys, values = fetched(fetch)
            return functions.attend_under_mask(query, keys, values, fetch.mask, scoring)

        query = query.contiguous()
        so_far = _before_any_key(query, value_size, scoring.sinks)
        if kind in self._own_masks:
            # Rounded as a later pass would read them, so that it does not matter where a prompt is cut.
            own = (cache.rounded(layer, part, states) for part, states in enumerate(new))
            _merge(so_far, _attend_to_tile(query, expanded(own), self._own_masks[kind], scoring))
        for fetch in self._fetches[kind]:
            end_region()
            _merge(so_far, _attend_to_tile(query, fetched(fetch), fetch.mask, scoring))
        end_region()
        return (so_far.mixed / so_far.mass).to(query.dtype)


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


def _attend_to_tile(query: Tensor, tile: Sequence[Tensor], mask: Tensor | None, scoring: Scoring) -> _Partial:
    keys, values = tile
    if scoring.fuses_partials:
        mask = None if mask is None else mask.to(query.dtype)
        return _Partial(
            *kernels.attention_with_statistics(query, keys, values, mask, scoring.scale, scoring.wide_scores)
        )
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
