"""A step's attention over a paged cache: the blocks of all rows form lists, and are combined by row.

A block is read once, however many rows share it: their queries meet it in one product. The blocks of a list
have room for the same number of such readers, R. Other shapes are named as in `functions`.
"""

import abc
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optimum_gen_hpu.cache.layout import LayerKind, LayerShape, Placement
from optimum_gen_hpu.cache.storage import KEYS, VALUES, KVCache, PageTable, Runs, Stored
from optimum_gen_hpu.runtime import kernels
from optimum_gen_hpu.runtime.collectives import all_gather, all_reduce, own_share

from . import functions
from .access import CacheAccess, NewTokens
from .functions import Queries, Scoring, attention_scores, fold_heads, weigh_values

warnings.filterwarnings("ignore", r"index_reduce\(\) is in beta")

# Stands for a number that is not finite while blocks are added up. It outweighs any that is.
_POISON = -(2.0**80)
_SMALLEST_MASS = 2.0**-60


class BlockList(NamedTuple):
    pages: Tensor | slice  # [N, the pages of a block] to be gathered, or some of the pool's first
    starts: Tensor  # [N] the first position of each
    readers: Tensor  # [N, R] rows. Padding belongs to row B, which does not exist.


class Readers(abc.ABC):
    """Takes each row's values to the blocks of a list that it reads, and their results back."""

    def __init__(self, blocks: BlockList, visible: Tensor, dtype: torch.dtype) -> None:
        self.blocks, self.room = blocks.readers.shape
        self.visible = visible[:, None]  # [N, 1, R x Q, block_size]
        self.mask = functions.additive(self.visible, dtype, is_partial=True) if self.room > 1 else None

    @staticmethod
    def of(blocks: BlockList, positions: Tensor, offsets: Tensor, shape: LayerShape) -> "Readers":
        """`offsets` has the positions within a block that this rank holds."""
        columns = blocks.starts[:, None] + offsets
        is_for_all = blocks.readers.shape[1] == len(positions) > 1
        return (_AllRows if is_for_all else _SomeRows)(blocks, positions, columns, shape)

    @abc.abstractmethod
    def spread(self, by_row: Tensor) -> Tensor:
        """[B, H, Q, X] to [N, H, R x Q, X]"""

    @abc.abstractmethod
    def largest(self, by_block: Tensor) -> Tensor:
        """[N, H, R x Q, 1] to [B, H, Q, 1]"""

    @abc.abstractmethod
    def totals(self, parts: Tensor, weights: Tensor, masses: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's weighted sum of the parts, and its sum of the masses. One row's NaN reaches no other."""


class _SomeRows(Readers):
    """As in vllm-gaudi, maxima are found with one index for each reader, and sums by a product."""

    def __init__(self, blocks: BlockList, positions: Tensor, columns: Tensor, shape: LayerShape) -> None:
        rows = len(positions)
        self._owners = blocks.readers.flatten()
        self._query_rows = self._owners.clamp(max=rows - 1)  # padding meets the last row's query
        self._members = (self._owners == torch.arange(rows, device=positions.device)[:, None]).float()
        queries = Queries(positions.index_select(0, self._query_rows).view(len(columns), -1))
        super().__init__(blocks, functions.sees(queries, columns, shape.reach), shape.dtype)

    def spread(self, by_row: Tensor) -> Tensor:
        _, heads, _, size = by_row.shape
        grouped = by_row.index_select(0, self._query_rows).reshape(self.blocks, self.room, heads, -1)
        return grouped.transpose(1, 2).reshape(self.blocks, heads, -1, size)

    def largest(self, by_block: Tensor) -> Tensor:
        # Intel's `index_reduce_` takes no float16.
        by_reader = self._by_reader(by_block.float() if by_block.dtype == torch.float16 else by_block)
        rows = len(self._members)
        best = by_reader.new_full((rows + 1, by_reader.shape[1:].numel()), _lowest(by_reader))
        best = best.index_reduce_(0, self._owners, by_reader.flatten(1), "amax")
        return best[:rows].view(rows, *by_reader.shape[1:])

    def totals(self, parts: Tensor, weights: Tensor, masses: Tensor) -> tuple[Tensor, Tensor]:
        # A product adds up in float32, but its result could overflow float16.
        dtype = torch.bfloat16 if parts.dtype == torch.bfloat16 else torch.float32
        weighted = parts * weights.to(dtype)
        # The product would carry one row's NaN into all the others, because 0 x NaN is NaN. A mass that is
        # not finite comes with such parts, so those alone can tell the row.
        mixed = self._sum_by_row(weighted.nan_to_num(_POISON, _POISON, _POISON))
        return mixed, self._sum_by_row(masses.nan_to_num(0, 0, 0))

    def _sum_by_row(self, by_block: Tensor) -> Tensor:
        by_reader = self._by_reader(by_block)
        return torch.mm(self._members.to(by_reader.dtype), by_reader.flatten(1)).view(
            -1, *by_reader.shape[1:]
        )

    def _by_reader(self, by_block: Tensor) -> Tensor:
        """[N, H, R x Q, X] to [N x R, H, Q, X]"""
        _, heads, _, size = by_block.shape
        grouped = by_block.reshape(self.blocks, heads, self.room, -1)
        return grouped.transpose(1, 2).reshape(self.blocks * self.room, heads, -1, size)


class _AllRows(Readers):
    """Every row meets every block, so nothing is gathered. Reader i of a block is row i, or padding."""

    def __init__(self, blocks: BlockList, positions: Tensor, columns: Tensor, shape: LayerShape) -> None:
        self._rows, width = positions.shape
        is_reader = (blocks.readers < self._rows)[:, :, None].expand(-1, -1, width)
        self._is_reader = is_reader.reshape(len(columns), 1, -1, 1)
        super().__init__(
            blocks, functions.sees(Queries(positions.reshape(1, -1)), columns, shape.reach), shape.dtype
        )

    def spread(self, by_row: Tensor) -> Tensor:
        _, heads, _, size = by_row.shape
        by_head = by_row.flatten(2).transpose(0, 1)  # [H, B, Q x X]
        return by_head.repeat(self.blocks, 1, 1, 1).view(self.blocks, heads, -1, size)  # FP8 has no `expand`

    def largest(self, by_block: Tensor) -> Tensor:
        return self._by_row(torch.where(self._is_reader, by_block, _lowest(by_block)).amax(0))

    def totals(self, parts: Tensor, weights: Tensor, masses: Tensor) -> tuple[Tensor, Tensor]:
        mixed, mass = (torch.where(self._is_reader, each, 0).sum(0) for each in (parts * weights, masses))
        return self._by_row(mixed), self._by_row(mass)

    def _by_row(self, values: Tensor) -> Tensor:
        return values.unflatten(1, (self._rows, -1)).transpose(0, 1)


class BlockListAccess(CacheAccess):
    """Reads the blocks that hold live tokens, however they are spread over the rows."""

    def __init__(
        self,
        cache: KVCache,
        new: NewTokens,
        tables: Sequence[PageTable],
        lists: Mapping[LayerKind, Sequence[BlockList]],
    ) -> None:
        super().__init__(cache, new, tables)
        self._lists = lists
        self._readers: dict[LayerKind, list[Readers]] = {}
        self._head_blocks: dict[tuple[LayerKind, Placement], Tensor] = {}  # of the lists that are gathered
        for kind, placement, shape in zip(cache.kinds, cache.placements, cache.shapes, strict=True):
            if kind not in self._readers:
                offsets = cache.own_positions(placement, placement.block_entries, new.positions.device)
                self._readers[kind] = [
                    Readers.of(each, new.positions, offsets, shape) for each in lists[kind]
                ]
            pages = lists[kind][0].pages
            if isinstance(pages, Tensor) and (kind, placement) not in self._head_blocks:
                self._head_blocks[kind, placement] = cache.head_blocks(placement, pages).flatten()

    def _attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        kind = self._cache.kinds[layer]
        is_latent = not self._cache.shapes[layer].value_size
        is_shared = self._cache.placements[layer].ranks > 1
        if is_shared:  # the heads of all ranks attend to this rank's tokens
            query = all_gather(query, dim=1)
        partials = [
            attend_to_blocks(
                query, readers, functools.partial(self._fetch, layer, blocks), is_latent, scoring
            )
            for readers, blocks in zip(self._readers[kind], self._lists[kind], strict=True)
        ]
        return combine_blocks(partials, scoring.sinks, is_shared).to(query.dtype)

    def _fetch(self, layer: int, blocks: BlockList, part: int) -> Stored:
        cache = self._cache
        if isinstance(blocks.pages, slice):
            return cache.stored(layer, part, cache.as_pages(layer, part)[blocks.pages])
        placement = cache.placements[layer]
        head_blocks = self._head_blocks[cache.kinds[layer], placement]
        return cache.fetch(layer, part, Runs(head_blocks, placement.block_entries), len(blocks.pages))


class BlockResults(NamedTuple):
    """Each block's own attention for each of its readers, as [N, H, R x Q, X]."""

    readers: Readers
    parts: Tensor  # the values, weighted by exp(score - best)
    best: Tensor
    masses: Tensor  # the sums of those weights
    is_divided: bool  # whether the parts have been divided by the masses


def attend_to_blocks(
    query: Tensor, readers: Readers, fetch: Callable[[int], Stored], is_latent: bool, scoring: Scoring
) -> BlockResults:
    """`fetch` gives the list's KEYS or VALUES, as [N, G, block_size, D]. A latent serves as both."""
    keys = fetch(KEYS)
    # With several readers, a block's scores would move more bytes than its keys and values do.
    if readers.mask is not None and scoring.fuses_partials and not is_latent:
        queries, groups = readers.spread(query), keys.tensor.shape[1]
        # Folded heads make fewer and larger matrices, and no fifth axis, which is unsafe beside experts.
        mask = readers.mask.to(query.dtype).repeat(1, 1, query.shape[1] // groups, 1)
        found = kernels.attention_with_statistics(
            fold_heads(queries, groups), keys.tensor, fetch(VALUES).tensor, mask, scoring.scale
        )
        parts, best, masses = (each.reshape(*queries.shape[:3], -1) for each in found)
        return BlockResults(readers, parts, best, masses, is_divided=True)
    scores = attention_scores(query, keys, scoring, readers.spread)
    latents = keys if is_latent else None
    del keys  # they are freed before the values are fetched
    scores = torch.where(readers.visible, scores, _lowest(scores))
    return BlockResults(readers, *weigh_values(scores, latents or fetch(VALUES)), is_divided=False)


def combine_blocks(lists: Sequence[BlockResults], sinks: Tensor | None, is_shared: bool = False) -> Tensor:
    """[B, H, Q, D] float32: each row's attention over all its blocks.

    If `is_shared`, the results are for the heads of all ranks, and each rank ends with the sum for its own.
    """
    with kernels.without_autocast():
        best = functools.reduce(torch.maximum, (each.readers.largest(each.best) for each in lists))
        if is_shared:
            best = all_gather(best.float()).amax(3, keepdim=True)
        totals = []
        for each in lists:
            scales = (each.best.float() - each.readers.spread(best)).exp()
            masses = each.masses * scales
            totals.append(each.readers.totals(each.parts, masses if each.is_divided else scales, masses))
        mixed, mass = (functools.reduce(torch.add, parts) for parts in zip(*totals, strict=True))
        if is_shared:
            summed = own_share(all_reduce(torch.cat([mixed.float(), mass], dim=3)), dim=1)
            mixed, mass, best = summed[..., :-1], summed[..., -1:], own_share(best, dim=1)
        if sinks is not None:
            mass = mass + (sinks.float()[:, None, None] - best).exp()
        # The floor only touches idle rows, which have no block.
        return torch.where(mixed < _POISON / 2, torch.nan, mixed) / mass.clamp(min=_SMALLEST_MASS)


def _lowest(scores: Tensor) -> float:
    return torch.finfo(scores.dtype).min
