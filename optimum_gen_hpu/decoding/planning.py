"""Fits work into passes of bucketed shapes, and lists the shapes that can come of that. No tensors."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..cache.blocks import blocks_for
from .buckets import PASS_OVERHEAD, Buckets, all_buckets
from .plans import Chunk, Prefill, Shape, Step, StepRow, blocks_read

# Rows x columns that a prefill of several rows may gather from one layer's cache.
PREFILL_CONTEXT = 2**16


@dataclass(frozen=True)
class PrefillPlanner:
    """Chunks of like size share a pass. Each has a row to itself, so none needs a mask against another."""

    buckets: Buckets
    widest: int  # tokens of one chunk
    pass_tokens: int  # of one pass, padding included

    def width(self, tokens: int) -> int:
        return min(self.buckets.prompt(tokens), self.widest)

    def widths(self) -> list[int]:
        return all_buckets(self.width, self.width(self.widest))

    def group(self, chunks: Sequence[Chunk]) -> list[Prefill]:
        """The cheapest passes for chunks of different sequences."""
        alike: defaultdict[tuple[bool, int], list[Chunk]] = defaultdict(list)
        for chunk in sorted(chunks, key=lambda chunk: -len(chunk.tokens)):
            alike[chunk.is_last, self.shape([chunk]).length].append(chunk)
        return [prefill for group in alike.values() for prefill in self._divide(group)]

    def shape(self, chunks: Sequence[Chunk]) -> Shape:
        width = self.width(max(len(chunk.tokens) for chunk in chunks))
        start = max(chunk.start for chunk in chunks)
        length = self.buckets.context(start + width) if start else 0
        return Shape(self.buckets.rows(len(chunks)), width, length)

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

    def _divide(self, chunks: list[Chunk]) -> list[Prefill]:
        """Cut chunks, widest first, into the runs with the fewest padded tokens and passes together."""
        sizes = all_buckets(self.buckets.rows, len(chunks))
        cost = [math.inf] * len(chunks) + [0.0]  # of the chunks from each index on
        best: dict[int, Prefill] = {}
        for start in reversed(range(len(chunks))):
            for size in sizes:
                run = chunks[start : start + size]
                shape = self.shape(run)
                if not self._fits(shape):
                    break
                total = shape.rows * shape.width + PASS_OVERHEAD + cost[start + len(run)]
                if total <= cost[start]:
                    cost[start] = total
                    best[start] = Prefill(run, shape, run[0].is_last)
        prefills: list[Prefill] = []
        start = 0
        while start < len(chunks):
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
            return Shape(count, width, blocks=self._round_blocks(self._blocks(rows), count))
        # ALiBi models take the new tokens for the last columns at the latest, so all must have one.
        return Shape(count, width, self.buckets.length(max(row.last for row in rows) + width))

    def all_shapes(self, width: int) -> Iterator[Shape]:
        """Every shape that `split` can give, largest first."""
        assert self.buckets.max_rows and self.buckets.max_length
        for rows in reversed(all_buckets(self.buckets.rows, self.buckets.max_rows)):
            if self.by_blocks:
                counts = all_buckets(lambda n: self._round_blocks(n, rows), self._limit(rows))  # noqa: B023
                yield from (Shape(rows, width, blocks=count) for count in reversed(counts))
            else:
                lengths = all_buckets(self.buckets.length, self.buckets.max_length)
                yield from filter(self._fits, (Shape(rows, width, n) for n in reversed(lengths)))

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
