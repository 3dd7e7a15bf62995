"""A step's attention over a paged cache: the blocks of all rows form lists, and are combined by row.

A block is read once, however many rows share it: their queries meet it in one product. The blocks of a list
have room for the same number of such readers, R. Other shapes are named as in `functions`.
"""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optimum_gen_hpu.cache.groups import Reach
from optimum_gen_hpu.cache.layout import LayerKind
from optimum_gen_hpu.cache.storage import KEYS, VALUES, KVCache, PageTable, Stored
from optimum_gen_hpu.runtime import kernels

from . import functions
from .access import CacheAccess, NewTokens
from .functions import Queries, Scoring, attention_scores, fold_heads

warnings.filterwarnings("ignore", r"index_reduce\(\) is in beta")

# Replaces the mass of a block that is not finite. It outweighs the other blocks, so its row's mass is < 0.
_POISON = -(2.0**80)
_LOWEST = torch.finfo(torch.float32).min


class BlockList(NamedTuple):
    pages: Tensor | slice  # [N, the pages of a block] to be gathered, or some of the pool's first
    starts: Tensor  # [N] the first position of each
    readers: Tensor  # [N, R] rows. Padding belongs to row B, which does not exist.


class FewReaders:
    """Each block is given its readers' queries. Blocks are combined by row as in vllm-gaudi.

    That is their maxima with one index for each reader, and their sums by a product.
    """

    def __init__(self, blocks: BlockList, positions: Tensor, block_size: int, reach: Reach) -> None:
        rows = len(positions)
        self._blocks, self._room = blocks.readers.shape
        self._owners = blocks.readers.flatten()
        self._query_rows = self._owners.clamp(max=rows - 1)  # padding meets the last row's query
        queries = Queries(positions.index_select(0, self._query_rows).view(self._blocks, -1))
        self.visible = functions.sees(queries, _columns(blocks, block_size), reach)  # [N, R x Q, block_size]
        self._members = (self._owners == torch.arange(rows, device=positions.device)[:, None]).float()

    def spread(self, by_row: Tensor) -> Tensor:
        """[B, H, Q, X] to [N, H, R x Q, X]"""
        return self._by_block(by_row.index_select(0, self._query_rows))

    def best(self, scores: Tensor) -> Tensor:
        """[B, H, Q, 1], from [N, H, R x Q, block_size]."""
        by_reader = self._by_reader(scores.amax(3, keepdim=True))
        rows = len(self._members)
        best = by_reader.new_full((rows + 1, by_reader.shape[1:].numel()), _LOWEST)
        best = best.index_reduce_(0, self._owners, by_reader.flatten(1), "amax")
        return best[:rows].view(rows, *by_reader.shape[1:])

    def totals(self, parts: Tensor, masses: Tensor) -> tuple[Tensor, Tensor]:
        """[B, H, Q, X] sums, from [N, H, R x Q, X]."""
        parts, masses = self._by_reader(parts), self._by_reader(masses)
        # The product would carry one row's NaN into all the others, because 0 x NaN is NaN. So what is not
        # finite becomes zero, and only its block's mass tells the row that owns it.
        is_finite = (masses + parts.sum(3, keepdim=True, dtype=torch.float32)).isfinite()
        mass = self._sum_by_row(torch.where(is_finite, masses, _POISON))
        return self._sum_by_row(torch.where(is_finite, parts, 0)), mass

    def _sum_by_row(self, parts: Tensor) -> Tensor:
        """A product adds up in float32, but its result could overflow float16."""
        dtype = torch.bfloat16 if parts.dtype == torch.bfloat16 else torch.float32
        with kernels.without_autocast():
            return torch.mm(self._members.to(dtype), parts.flatten(1).to(dtype)).view(-1, *parts.shape[1:])

    def _by_block(self, values: Tensor) -> Tensor:
        """[N x R, H, Q, X] to [N, H, R x Q, X]"""
        _, heads, _, size = values.shape
        grouped = values.reshape(self._blocks, self._room, heads, -1)
        return grouped.transpose(1, 2).reshape(self._blocks, heads, -1, size)

    def _by_reader(self, values: Tensor) -> Tensor:
        _, heads, _, size = values.shape
        grouped = values.reshape(self._blocks, heads, self._room, -1)
        return grouped.transpose(1, 2).reshape(self._blocks * self._room, heads, -1, size)


class AllReaders:
    """Every row's queries meet every block, so none is gathered. Reader i of a block is row i, or padding."""

    def __init__(self, blocks: BlockList, positions: Tensor, block_size: int, reach: Reach) -> None:
        self._rows, width = positions.shape
        is_reader = blocks.readers < self._rows
        self._is_reader = is_reader[:, :, None].expand(-1, -1, width).reshape(len(is_reader), -1, 1)
        seen = functions.sees(Queries(positions.reshape(1, -1)), _columns(blocks, block_size), reach)
        self.visible = seen & self._is_reader

    def spread(self, by_row: Tensor) -> Tensor:
        """[B, H, Q, X] to [1, H, B x Q, X]"""
        return by_row.transpose(0, 1).reshape(1, by_row.shape[1], -1, by_row.shape[3])

    def best(self, scores: Tensor) -> Tensor:
        return self._by_row(scores.amax(3, keepdim=True).amax(0))

    def totals(self, parts: Tensor, masses: Tensor) -> tuple[Tensor, Tensor]:
        """A block's NaN must not reach the rows that do not read it, for which its weights are only zero."""
        own = torch.where(self._is_reader[:, None], parts, 0)
        return self._by_row(own.sum(0, dtype=torch.float32)), self._by_row(masses.sum(0))

    def _by_row(self, values: Tensor) -> Tensor:
        return values.unflatten(1, (self._rows, -1)).transpose(0, 1)


Readers = FewReaders | AllReaders


def _columns(blocks: BlockList, block_size: int) -> Tensor:
    return blocks.starts[:, None] + torch.arange(block_size, device=blocks.starts.device)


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
        self._head_blocks = {}  # of the lists that are gathered
        for kind, placement in dict.fromkeys(zip(cache.kinds, cache.placements, strict=True)):
            if kind not in self._readers:
                self._readers[kind] = [
                    readers_of(blocks, new.positions, placement.block_size, kind.reach)
                    for blocks in lists[kind]
                ]
            if isinstance(pages := lists[kind][0].pages, Tensor):
                self._head_blocks[kind, placement] = cache.head_blocks(placement, pages).flatten()

    def _attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        kind = self._cache.kinds[layer]
        fetches = [functools.partial(self._fetch, layer, blocks) for blocks in self._lists[kind]]
        is_latent = not self._cache.shapes[layer].value_size
        return attend_to_blocks(
            query, list(zip(self._readers[kind], fetches, strict=True)), is_latent, scoring
        )

    def _fetch(self, layer: int, blocks: BlockList, part: int) -> Stored:
        cache = self._cache
        if isinstance(blocks.pages, slice):
            return cache.stored(layer, part, cache.as_pages(layer, part)[blocks.pages])
        placement = cache.placements[layer]
        head_blocks = self._head_blocks[cache.kinds[layer], placement]
        return cache.fetch(layer, part, head_blocks, placement.block_size, len(blocks.pages))


def readers_of(blocks: BlockList, positions: Tensor, block_size: int, reach: Reach) -> Readers:
    is_for_all = blocks.readers.shape[1] == len(positions) > 1
    return (AllReaders if is_for_all else FewReaders)(blocks, positions, block_size, reach)


def attend_to_blocks(
    query: Tensor, lists: Sequence[tuple[Readers, Callable[[int], Stored]]], is_latent: bool, scoring: Scoring
) -> Tensor:
    """Each list comes with a function that fetches its KEYS or VALUES, as [N, G, block_size, D].

    A latent serves as both.
    """
    heads = query.shape[1]
    scores = []
    latents = []
    for readers, fetch in lists:
        keys = fetch(KEYS)
        blocks, groups, size, _ = keys.tensor.shape
        found = attention_scores(fold_heads(readers.spread(query), groups), keys, scoring).float()
        scores.append(torch.where(readers.visible[:, None], found.view(blocks, heads, -1, size), _LOWEST))
        latents += [keys] if is_latent else []
        del keys, found  # the keys are freed before the values are fetched

    # All lists weigh against the same maximum, so an FP8 cache rounds alike whichever blocks are shared.
    bests = (readers.best(own) for (readers, _), own in zip(lists, scores, strict=True))
    best = functools.reduce(torch.maximum, bests)
    totals = []
    for readers, fetch in lists:
        weights = (scores.pop(0) - readers.spread(best)).exp()
        values = latents.pop(0) if is_latent else fetch(VALUES)
        parts = values.mixed(fold_heads(weights, groups)).view(*weights.shape[:3], -1)
        del values
        totals.append(readers.totals(parts, weights.sum(3, keepdim=True)))
        del weights, parts
    mixed, mass = (functools.reduce(torch.add, each) for each in zip(*totals, strict=True))
    is_poisoned = mass < 0
    if scoring.sinks is not None:
        mass = mass + (scoring.sinks.float()[:, None, None] - best).exp()
    # A row's best score alone weighs 1, so the floor only touches idle rows, which have no block.
    return (mixed / torch.where(is_poisoned, torch.nan, mass.clamp(min=1.0))).to(query.dtype)
