"""Fits work into passes of bucketed shapes, and lists the shapes that can come of that. No tensors."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..cache.blocks import blocks_for
from .buckets import PASS_OVERHEAD, Buckets, all_buckets, round_up
from .plans import Chunk, Prefill, Shape, Step, StepRow, blocks_read

# Rows x columns that a prefill of several rows may gather from one layer's cache.
PREFILL_CONTEXT = 2**16

_ShapeSource = Callable[[Sequence[Chunk]], Iterable[Shape]]  # for a pass that begins with these chunks


@dataclass(frozen=True)
class PrefillPlanner:
    """Chunks of like size share a pass. Each has a row to itself, so none needs a mask against another."""

    buckets: Buckets
    widest: int  # tokens of one chunk
    pass_tokens: int  # of one pass, padding included
    later_step: int = 1  # the widths of a prompt's later chunks are its multiples

    def width(self, tokens: int) -> int:
        return min(self.buckets.prompt(tokens), self.widest)

    def widths(self) -> list[int]:
        return all_buckets(self.width, self.width(self.widest))

    def group(self, chunks: Sequence[Chunk]) -> list[Prefill]:
        """The cheapest passes for chunks of different sequences."""

        def own_shapes(rest: Sequence[Chunk]) -> Iterator[Shape]:
            shapes = (self.shape(rest[:rows]) for rows in all_buckets(self.buckets.rows, len(rest)))
            return itertools.takewhile(self._fits, shapes)

        return self._group(chunks, own_shapes)

    def group_among(self, chunks: Sequence[Chunk], allowed: Collection[tuple[Shape, bool]]) -> list[Prefill]:
        """The same for chunks with one start, in these shapes, each with its `is_last`. Empty if none do."""

        def allowed_shapes(rest: Sequence[Chunk]) -> Iterator[Shape]:
            first = rest[0]
            for shape, is_last in sorted(allowed):
                is_wide_enough = shape.width >= len(first.tokens)
                if is_wide_enough and (is_last, shape.length) == (
                    first.is_last,
                    self._length(first.start, shape.width),
                ):
                    yield shape

        prefills = self._group(chunks, allowed_shapes)
        return prefills if sum(len(prefill.chunks) for prefill in prefills) == len(chunks) else []

    def shape(self, chunks: Sequence[Chunk]) -> Shape:
        width = self.width(max(len(chunk.tokens) for chunk in chunks))
        start = max(chunk.start for chunk in chunks)
        if start:
            width = min(round_up(width, self.later_step), self.widest)
        return Shape(self.buckets.rows(len(chunks)), width, self._length(start, width))

    def all_shapes(self) -> Iterator[Shape]:
        """Every shape that `group` can give, largest first."""
        assert self.buckets.max_rows and self.buckets.max_length
        for rows in reversed(all_buckets(self.buckets.rows, self.buckets.max_rows)):
            for width in reversed(self.widths()):
                lengths = all_buckets(self.buckets.context, self.buckets.max_length, width + 1)
                yield from filter(self._fits, (Shape(rows, width, n) for n in [*reversed(lengths), 0]))

    def _fits(self, shape: Shape) -> bool:
        if shape.rows == 1:
            return True
        return shape.rows * shape.width <= self.pass_tokens and shape.rows * shape.length <= PREFILL_CONTEXT

    def _length(self, start: int, width: int) -> int:
        return self.buckets.context(start + width) if start else 0

    def _group(self, chunks: Sequence[Chunk], shapes_for: _ShapeSource) -> list[Prefill]:
        alike: defaultdict[tuple[bool, int], list[Chunk]] = defaultdict(list)
        for chunk in sorted(chunks, key=lambda chunk: -len(chunk.tokens)):
            alike[chunk.is_last, self.shape([chunk]).length].append(chunk)
        return [prefill for group in alike.values() for prefill in _divide(group, shapes_for)]


def cut_before_groups(end: int, groups: Sequence[tuple[int, int]]) -> int:
    """The latest end of a chunk, up to this one, that splits none of these runs of positions."""
    for start, stop in sorted(groups, reverse=True):
        if start < end < stop:
            end = start
    return end


def cost_of(prefills: Iterable[Prefill]) -> int:
    """In tokens: those fed, padding included, and the overhead of each pass."""
    return sum(prefill.shape.rows * prefill.shape.width + PASS_OVERHEAD for prefill in prefills)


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


@dataclass(frozen=True)
class StepPlanner:
    """Steps over a paged cache. They read a list of blocks, or whole rows for a model's own attention."""

    buckets: Buckets
    block_size: int
    by_blocks: bool = True
    window: int | None = None  # the widest of any layer
    most_blocks: int = 2**30  # that one pass reads; at least those of the longest sequence
    drafts: int = 0  # as in `Shape`

    def split(self, rows: Sequence[StepRow], width: int) -> list[Step]:
        """Usually one step. Past `most_blocks`, reading the weights again is a small part of the cost."""
        shape = self.shape(rows, width)
        if len(rows) == 1 or (self._blocks(rows) <= self.most_blocks and self._fits(shape)):
            return [Step(rows, shape)]
        by_length = sorted(rows, key=lambda row: row.last)
        half = self.buckets.rows(blocks_for(len(rows), 2))
        return self.split(by_length[:half], width) + self.split(by_length[half:], width)

    def shape(self, rows: Sequence[StepRow], width: int) -> Shape:
        count = self.buckets.rows(len(rows))
        if self.by_blocks:
            return Shape(
                count, width, blocks=self._round_blocks(self._blocks(rows), count), drafts=self.drafts
            )
        # ALiBi models take the new tokens for the last columns at the latest, so all must have one.
        return Shape(
            count, width, self.buckets.length(max(row.last for row in rows) + width), drafts=self.drafts
        )

    def all_shapes(self, width: int) -> Iterator[Shape]:
        """Every shape that `split` can give, largest first."""
        assert self.buckets.max_rows and self.buckets.max_length
        for rows in reversed(all_buckets(self.buckets.rows, self.buckets.max_rows)):
            if self.by_blocks:
                counts = all_buckets(lambda n: self._round_blocks(n, rows), self._limit(rows))  # noqa: B023
                yield from (
                    Shape(rows, width, blocks=count, drafts=self.drafts) for count in reversed(counts)
                )
            else:
                lengths = all_buckets(self.buckets.length, self.buckets.max_length)
                yield from filter(
                    self._fits, (Shape(rows, width, n, drafts=self.drafts) for n in reversed(lengths))
                )

    def _blocks(self, rows: Sequence[StepRow]) -> int:
        return sum(len(blocks_read(row, self.block_size, self.window)) for row in rows)

    def _fits(self, shape: Shape) -> bool:
        return shape.rows == 1 or shape.rows * blocks_for(shape.length, self.block_size) <= self.most_blocks

    def _round_blocks(self, count: int, rows: int) -> int:
        return min(self.buckets.blocks(max(count, rows), self.block_size), self._limit(rows))

    def _limit(self, rows: int) -> int:
        """The most blocks that so many rows can read."""
        longest = self.buckets.max_length
        if longest is None:
            return self.most_blocks
        return min(rows * blocks_for(longest, self.block_size), self.most_blocks)
