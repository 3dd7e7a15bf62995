"""Fits chunks into prefills of bucketed shapes, and lists the shapes that can come of that. No tensors."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from optimum_gen_hpu.cache.groups import Reach, blocks_for, power_of_two_within

from .buckets import PASS_OVERHEAD, Buckets, all_buckets, doubling, round_up
from .plans import Chunk, Prefill, Shape

# Rows x columns that a prefill of several rows may gather from one layer's cache.
PREFILL_CONTEXT = 2**16

# FusedSDPA is reported to be slower unless its keys are a multiple of this.
_TILE_STEP = 128
# The largest tile of keys has at most so many pairs of a query and a key. For a whole chunk that is 8,192
# keys, which others have run on cards. Modelled, it takes the card longer than the host needs to launch it.
_TILE_PAIRS = 2**24
_TILE_KEYS = 2**15  # over all rows
# With more query heads than this, tiles are smaller, so that their scores stay within the kernel's workspace.
_TILE_HEADS = 32
_SMALLEST_TILE = 512
_LARGEST_WINDOW_TILE = 4096
_SHORT_CONTEXT = 4096  # columns; up to so many, a shape for each bucket takes fewer recipes than tiles do

_ShapeSource = Callable[[Sequence[Chunk]], Iterable[Shape]]  # for a pass that begins with these chunks


@dataclass(frozen=True)
class PrefillShapes:
    """Chunks of like size share a pass. Each has a row to itself, so none needs a mask against another."""

    buckets: Buckets
    widest: int  # tokens of one chunk
    pass_tokens: int  # of one pass, padding included
    later_step: int = 1  # the widths of a prompt's later chunks are its multiples
    is_exact: bool = False  # each prompt is fed whole, alone and `unpadded`
    fills_room: bool = True  # whether a shorter chunk may use up the room that a whole one would exceed
    query_heads: int = 0  # of our attention, with which later chunks attend in tiles; 0 for a model's own
    longest_prompt: int = 0  # of one call, whose shapes are not warmed up

    def width(self, tokens: int) -> int:
        return tokens if self.is_exact else min(self.buckets.prompt(tokens), self.widest)

    def widths(self) -> list[int]:
        """Those that can be known beforehand."""
        return [] if self.is_exact else all_buckets(self.width, self.width(self.widest))

    def chunk_end(
        self, start: int, end: int, groups: Sequence[tuple[int, int]] = (), room: float = math.inf
    ) -> int:
        """Where the next chunk of these positions ends. It is `start` if none fits in `room` padded tokens.

        No chunk ends inside one of the `groups` of tokens that see each other, as an image's may.
        """
        if end - start <= self.widest and self.width(end - start) <= room:
            return end
        size = self.widest
        if size > room:
            # Part of a prompt fills its bucket, and is large enough to be worth a pass.
            size = max((width for width in self.widths() if width <= room), default=0)
            if not self.fills_room or size < min(PASS_OVERHEAD, self.widest):
                return start
        cut = cut_before_groups(start + size, groups)
        if cut > start or room < math.inf:
            return max(cut, start)
        cut = start + size  # a group is wider than a chunk, so the chunk must grow
        while cut_before_groups(cut, groups) < cut:
            cut += 1
        return min(cut, end)

    def group(self, chunks: Sequence[Chunk]) -> list[Prefill]:
        """The cheapest passes for chunks of different sequences."""

        def own_shapes(rest: Sequence[Chunk]) -> Iterator[Shape]:
            shapes = (self.shape(rest[:rows]) for rows in all_buckets(self.buckets.rows, len(rest)))
            return itertools.takewhile(self._fits, shapes)

        return unpadded(chunks) if self.is_exact else self._group(chunks, own_shapes)

    def group_among(self, chunks: Sequence[Chunk], allowed: Collection[tuple[Shape, bool]]) -> list[Prefill]:
        """The same for chunks with one start, in these shapes, each with its `is_last`. Empty if none do."""

        def allowed_shapes(rest: Sequence[Chunk]) -> Iterator[Shape]:
            first = rest[0]
            for known, is_last in sorted(allowed):
                shape = self._shape(known.rows, known.width, [first.start])
                if known.width >= len(first.tokens) and (known, is_last) == (shape.compiled, first.is_last):
                    yield shape

        prefills = self._group(chunks, allowed_shapes)
        return prefills if sum(len(prefill.chunks) for prefill in prefills) == len(chunks) else []

    def shape(self, chunks: Sequence[Chunk]) -> Shape:
        width = self.width(max(len(chunk.tokens) for chunk in chunks))
        if any(chunk.start for chunk in chunks):
            width = min(round_up(width, self.later_step), self.widest)
        return self._shape(self.buckets.rows(len(chunks)), width, [chunk.start for chunk in chunks])

    def all_shapes(self) -> Iterator[Shape]:
        """The `compiled` form of every shape that `group` can give, largest first."""
        assert self.buckets.max_rows and self.buckets.max_length
        for rows in reversed(all_buckets(self.buckets.rows, self.buckets.max_rows)):
            for width in reversed(self.widths()):
                lengths = all_buckets(self.buckets.context, self.buckets.max_length, width + 1)
                later = (
                    self._shape(rows, width, [max(length - width, 1)]) for length in [*reversed(lengths), 0]
                )
                fitting = filter(self._fits, (*later, Shape(rows, width)))
                yield from dict.fromkeys(shape.compiled for shape in fitting)

    def _shape(self, rows: int, width: int, starts: Sequence[int]) -> Shape:
        if not any(starts):
            return Shape(rows, width)
        length = self.buckets.context(max(starts) + width)
        tile = self.largest_tile(rows, width)
        # Where some chunk needs tiles, all use them, which spares the recipes of the other form.
        longest = self.buckets.max_length if self.buckets.coarse else max(length, self.longest_prompt)
        if not self.query_heads or (longest or math.inf) <= min(_SHORT_CONTEXT, tile):
            return Shape(rows, width, length)
        step = _SMALLEST_TILE
        while 8 * 4 * step <= max(starts):  # few tiles, which pad a long context by an eighth at most
            step *= 4
        return Shape(
            rows, width, round_up(max(starts), step) + width, tile=tile, common=min(starts) // tile * tile
        )

    def largest_tile(self, rows: int, width: int) -> int:
        keys = (
            min(_TILE_PAIRS // width, _TILE_KEYS) * _TILE_HEADS // max(self.query_heads, _TILE_HEADS) // rows
        )
        keys = max(keys, _TILE_STEP)
        return min(power_of_two_within(keys), doubling(self.buckets.max_length or keys, _TILE_STEP))

    def _fits(self, shape: Shape) -> bool:
        if shape.rows == 1:
            return True
        return shape.tokens <= self.pass_tokens and shape.rows * shape.length <= PREFILL_CONTEXT

    def _group(self, chunks: Sequence[Chunk], shapes_for: _ShapeSource) -> list[Prefill]:
        alike: defaultdict[tuple[bool, int], list[Chunk]] = defaultdict(list)
        for chunk in sorted(chunks, key=lambda chunk: -len(chunk.tokens)):
            context = self.buckets.context(chunk.start + self.shape([chunk]).width) if chunk.start else 0
            alike[chunk.is_last, context].append(chunk)
        return [prefill for group in alike.values() for prefill in _divide(group, shapes_for)]


def unpadded(prompts: Sequence[Chunk]) -> list[Prefill]:
    """A pass for each, in the shape that transformers would give it alone."""
    return [Prefill([prompt], Shape(1, len(prompt.tokens)), prompt.is_last) for prompt in prompts]


def cut_before_groups(end: int, groups: Sequence[tuple[int, int]]) -> int:
    """The latest end of a chunk, up to this one, that splits none of these runs of positions."""
    for start, stop in sorted(groups, reverse=True):
        if start < end < stop:
            end = start
    return end


def cost_of(prefills: Iterable[Prefill]) -> int:
    """In tokens: those fed, padding included, and the overhead of each pass."""
    return sum(prefill.shape.tokens + PASS_OVERHEAD for prefill in prefills)


def _divide(chunks: list[Chunk], shapes_for: _ShapeSource) -> list[Prefill]:
    """Cut chunks, widest first, into the runs that cost least together. Empty if the first has no shape."""
    cost = [math.inf] * len(chunks) + [0.0]  # of the chunks from each index on
    best: dict[int, Prefill] = {}
    for start in reversed(range(len(chunks))):
        for shape in shapes_for(chunks[start:]):
            prefill = Prefill(chunks[start : start + shape.rows], shape, chunks[start].is_last)
            total = cost_of([prefill]) + cost[start + len(prefill.chunks)]
            if total <= cost[start]:
                cost[start] = total
                best[start] = prefill
    prefills: list[Prefill] = []
    start = 0
    while start in best:
        prefills.append(best[start])
        start += len(best[start].chunks)
    return prefills


class TileRun(NamedTuple):
    """Tiles of one kind, one after another."""

    keys: int
    tiles: int = 1
    is_masked: bool = True


class TilePlan(NamedTuple):
    """The tiles in which one kind of layer attends. The flags are as in `Tiling`.

    Shapes with the same `compiled` form differ only in how many tiles each run has.
    """

    runs: Sequence[TileRun]
    merges: bool
    ends_before_chunk: bool = False
    window: int | None = None  # if they begin where that does

    def first(self, start: int) -> int:
        """The position of their first key, for a chunk with this start."""
        oldest = Reach(self.window).oldest(start)
        return oldest - oldest % _TILE_STEP


def tile_plan(shape: Shape, window: int | None, capacity: int) -> TilePlan:
    if window is not None and window < capacity:
        span = round_up(window - 1 + shape.width + _TILE_STEP - 1, _TILE_STEP)
        if not shape.tile:
            runs = [TileRun(min(span, shape.length))]
            return TilePlan(runs, merges=False, window=window if span < shape.length else None)
        largest = min(shape.tile, _LARGEST_WINDOW_TILE)
        keys = min(round_up(blocks_for(span, blocks_for(span, largest)), _TILE_STEP), largest)
        runs = [TileRun(keys, blocks_for(min(shape.length, span), keys))]
        return TilePlan(runs, merges=span > keys, window=window)
    if not shape.tile:
        return TilePlan([TileRun(shape.length)], merges=False)
    sizes = [shape.tile]
    while sizes[-1] // 4 >= _SMALLEST_TILE:
        sizes.append(sizes[-1] // 4)
    runs = [TileRun(shape.tile, shape.common // shape.tile, is_masked=False)]
    left = round_up(max(shape.length - shape.width, 0), sizes[-1]) - runs[0].tiles * shape.tile
    for size in sizes:
        count, left = divmod(left, size)
        runs.append(TileRun(size, count))
    return TilePlan(runs, merges=True, ends_before_chunk=True)
