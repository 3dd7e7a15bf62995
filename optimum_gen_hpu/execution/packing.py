"""Turns the blocks of a plan into arrays on the host, and those into tables and lists inside the pass."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.attention.paged import BlockList
from optimum_gen_hpu.attention.tiled import Tile, Tiling
from optimum_gen_hpu.cache.groups import Reach, blocks_for, pages_of
from optimum_gen_hpu.cache.layout import LayerKind
from optimum_gen_hpu.cache.storage import KVCache, PageTable
from optimum_gen_hpu.runtime.compiled import Input, Repeated
from optimum_gen_hpu.runtime.tracing import leaves_of

from .plans import CacheSize, Chunk, Shape, StepRow, Tier, blocks_read
from .prefill_shapes import tile_plan
from .step_shapes import window_blocks


class _ListSize(NamedTuple):
    blocks: int
    readers: int
    first_page: int | None = None  # None if its blocks are gathered


class Packer:
    def __init__(self, cache: KVCache, size: CacheSize) -> None:
        self._is_paged = cache.paged
        self._capacity = size.capacity
        self._block_size = size.block_size or size.capacity
        self._group_pages = [group.pages for group in cache.layout.groups]
        # The first is the one that a step may read in place.
        self._kinds = sorted(
            set(cache.kinds),
            key=lambda kind: (kind.group, -(kind.reach.window or np.inf), kind.reach.chunked),
        )

    # Tables: for each row and group, the index of a block, and the pages of that and the next ones

    def table_blocks(self, positions: int, is_aligned: bool = False) -> int:
        """That so many positions in a row touch."""
        if not self._is_paged:
            return 1
        return (
            blocks_for(positions, self._block_size)
            if is_aligned
            else blocks_for(positions - 1, self._block_size) + 1
        )

    def tables_width(self, blocks: int) -> int:
        return 1 + blocks * sum(self._group_pages)

    def pack_tables(self, row: Chunk | StepRow, position: int, blocks: int) -> list[int]:
        first = position // self._block_size if self._is_paged else 0
        line = [first]
        for group, pages in enumerate(self._group_pages):
            line += pages_of(row, group, pages, range(first, first + blocks))
        return line

    def tables(self, packed: Tensor) -> list[PageTable]:
        blocks = (packed.shape[1] - 1) // sum(self._group_pages)
        first, *parts = packed.split([1, *(blocks * pages for pages in self._group_pages)], dim=1)
        return [PageTable(part.unflatten(1, (blocks, -1)), first) for part in parts]

    # Tiles of keys: an array for each, so that no recipe sees how many there are

    def pack_tiles(self, chunks: Sequence[Chunk], shape: Shape) -> Iterator[Tensor | Repeated]:
        """An input for each run of tiles. A pass without chunks has one tile in each."""
        for kind in self._kinds:
            plan = tile_plan(shape, kind.reach.window, self._capacity)
            firsts = [plan.first(chunk.start) for chunk in chunks]
            for run in plan.runs:
                blocks = self.table_blocks(run.keys)
                empty = np.zeros((shape.rows, 1 + self.tables_width(blocks)), np.int64)
                tiles = []
                for _ in range(run.tiles if chunks else 1):
                    packed = empty.copy()
                    for line, chunk, first in zip(packed, chunks, firsts, strict=False):
                        line[:] = first, *self.pack_tables(chunk, first, blocks)
                    firsts = [first + run.keys for first in firsts]
                    tiles.append(torch.from_numpy(packed))
                yield Repeated(torch.from_numpy(empty), tiles) if plan.merges else tiles[0]

    def tilings(self, shape: Shape, inputs: Sequence[Input]) -> dict[LayerKind, Tiling]:
        remaining = iter(inputs)
        tilings = {}
        for kind in self._kinds:
            plan = tile_plan(shape, kind.reach.window, self._capacity)
            tiles = [
                Tile(run.keys, packed[:, :1], self.tables(packed[:, 1:])[kind.group], run.is_masked)
                for run, given in zip(plan.runs, remaining, strict=False)
                for packed in leaves_of(given)
            ]
            tilings[kind] = Tiling(tiles, plan.merges, plan.ends_before_chunk)
        return tilings

    # Lists of blocks, for a step

    def pack_lists(self, rows: Sequence[StepRow], shape: Shape) -> Iterator[np.ndarray]:
        """Each list has a line for each block: its first position, its readers, and any pages to gather."""
        for kind in self._kinds:
            count = self._group_pages[kind.group]
            reach = Reach(kind.reach.window) if kind == self._kinds[0] else kind.reach
            spans = [blocks_read(row, self._block_size, reach) for row in rows]
            listed = (
                pages_of(row, kind.group, count, span) for row, span in zip(rows, spans, strict=True) if span
            )
            pages = np.fromiter(itertools.chain.from_iterable(listed), np.int64)
            owners = np.repeat(np.arange(len(rows)), [len(span) for span in spans])
            starts = np.fromiter(itertools.chain.from_iterable(spans), np.int64) * self._block_size
            for size in self._list_sizes(shape, kind):
                packed = np.zeros((size.blocks, self._line_width(size, kind)), np.int64)
                packed[:, 1 : 1 + size.readers] = shape.rows
                if size.first_page is None:
                    packed[: len(owners)] = np.column_stack([starts, owners, pages.reshape(-1, count)])
                else:
                    own = (pages >= size.first_page) & (pages < size.first_page + size.blocks)
                    lines = pages[own] - size.first_page
                    packed[lines, 0] = starts[own]
                    packed[lines, 1 + _reader_places(lines, owners[own], size.readers, shape.rows)] = owners[
                        own
                    ]
                yield packed.ravel()

    def lists(self, shape: Shape, packed: Tensor) -> dict[LayerKind, list[BlockList]]:
        sizes = [(kind, size) for kind in self._kinds for size in self._list_sizes(shape, kind)]
        parts = (
            packed.split([size.blocks * self._line_width(size, kind) for kind, size in sizes])
            if sizes
            else ()
        )
        lists: dict[LayerKind, list[BlockList]] = {kind: [] for kind in self._kinds}
        for (kind, size), part in zip(sizes, parts, strict=True):
            lines = part.view(size.blocks, -1)
            first = size.first_page
            pages = lines[:, 1 + size.readers :] if first is None else slice(first, first + size.blocks)
            lists[kind].append(BlockList(pages, lines[:, 0], lines[:, 1 : 1 + size.readers]))
        return lists

    def _list_sizes(self, shape: Shape, kind: LayerKind) -> list[_ListSize]:
        if kind != self._kinds[0]:
            assert kind.reach.window is not None
            return [_ListSize(window_blocks(shape, kind.reach.window, self._block_size), 1)]
        if not shape.in_place:
            return [_ListSize(shape.blocks, 1)]
        tiers = [*shape.tiers, Tier(shape.blocks - sum(tier.pages for tier in shape.tiers), 1)]
        firsts = itertools.accumulate((tier.pages for tier in tiers), initial=0)
        return [_ListSize(*tier, first) for tier, first in zip(tiers, firsts, strict=False) if tier.pages]

    def _line_width(self, size: _ListSize, kind: LayerKind) -> int:
        return 1 + size.readers + (self._group_pages[kind.group] if size.first_page is None else 0)


def _reader_places(lines: np.ndarray, owners: np.ndarray, room: int, rows: int) -> np.ndarray | int:
    """Which of its block's readers each owner is."""
    if room == 1:
        return 0
    if room == rows:
        return owners
    order = lines.argsort(kind="stable")
    places = np.empty_like(lines)
    places[order] = np.arange(len(lines)) - lines[order].searchsorted(lines[order])
    return places
