"""Fits work into passes of bucketed shapes, and lists the shapes that can come of that. No tensors."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from optimum_gen_hpu.cache.blocks import blocks_for

from .buckets import PASS_OVERHEAD, Buckets, all_buckets, round_up
from .plans import Chunk, Prefill, Shape, Step, StepRow, blocks_read

# Rows x columns that a prefill of several rows may gather from one layer's cache.
PREFILL_CONTEXT = 2**16

# Combining blocks takes a layer about 15 kernels more than one row's fused attention. Modelled for an 8B
# model on a Gaudi 2, gathering a row this long costs a third of that, and without grouped heads as much.
SHORT_ROW = 4096
# A step gathers its blocks only from a full pool, when a few rows more are little work beside its attention.
_FEWEST_GATHERING_ROWS = 32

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
class StepShapes:
    """Steps over a paged cache. They read a list of blocks, or whole rows for a model's own attention.

    With `pool_blocks`, the caller can line blocks up. Gathering is then the exception, with few shapes.
    """

    buckets: Buckets
    block_size: int
    by_blocks: bool = True
    window: int | None = None  # the widest of any layer
    most_blocks: int = 2**30  # that one pass gathers; at least those of the longest sequence
    drafts: int = 0  # as in `Shape`
    pool_blocks: int = 0
    short_row: int = 0  # with `pool_blocks`: the longest single row that is read as a whole

    def usual_shape(self, rows: Sequence[StepRow], width: int) -> Shape | None:
        """One that reads blocks in place, or a single short row as a whole. None if there is none."""
        if not self.pool_blocks:
            return None
        if len(rows) == 1 and rows[0].last < self.short_row:
            return Shape(1, width, self.buckets.length(rows[0].last + 1), drafts=self.drafts)
        count = self.buckets.rows(len(rows))
        blocks = self._blocks(rows)
        if blocks > self.pool_blocks:
            return None
        return Shape(count, width, 0, self._round_in_place(blocks, count), drafts=self.drafts, in_place=True)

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
            count = self._gathering_rows(count)
            return Shape(
                count, width, blocks=self._round_blocks(self._blocks(rows), count), drafts=self.drafts
            )
        # ALiBi models take the new tokens for the last columns at the latest, so all must have one.
        return Shape(
            count, width, self.buckets.length(max(row.last for row in rows) + width), drafts=self.drafts
        )

    def all_shapes(self, width: int) -> Iterator[Shape]:
        """Every shape that `split` and `usual_shape` can give, largest first."""
        assert self.buckets.max_rows
        for rows in reversed(all_buckets(self.buckets.rows, self.buckets.max_rows)):
            plain = Shape(rows, width, drafts=self.drafts)
            yield from reversed(self._gathering_shapes(plain))
            yield from reversed(self._usual_shapes(plain))

    def _gathering_shapes(self, plain: Shape) -> list[Shape]:
        rows = plain.rows
        if not self.by_blocks:
            assert self.buckets.max_length
            lengths = all_buckets(self.buckets.length, self.buckets.max_length)
            return list(filter(self._fits, (plain._replace(length=length) for length in lengths)))
        if rows != self._gathering_rows(rows) or not self._may_gather():
            return []
        counts = all_buckets(lambda count: self._round_blocks(count, rows), self._limit(rows))
        return [plain._replace(blocks=count) for count in counts]

    def _usual_shapes(self, plain: Shape) -> list[Shape]:
        if not self.pool_blocks:
            return []
        assert self.buckets.max_length
        rows = plain.rows
        most = min(self._readable(rows), self.pool_blocks)
        counts = all_buckets(lambda count: self._round_in_place(count, rows), most)
        in_place = [plain._replace(blocks=count, in_place=True) for count in counts]
        if rows > 1 or not self.short_row:
            return in_place
        lengths = all_buckets(self.buckets.length, min(self.short_row, self.buckets.max_length))
        short = [plain._replace(length=length) for length in lengths]
        return short + in_place if self.buckets.max_length > self.short_row else short

    def _may_gather(self) -> bool:
        """A pool that holds every row at its longest always has room for mirrors."""
        assert self.buckets.max_rows
        return self.pool_blocks < self._readable(self.buckets.max_rows)

    def _gathering_rows(self, rows: int) -> int:
        return self.buckets.rows(max(rows, _FEWEST_GATHERING_ROWS)) if self.pool_blocks else rows

    def _round_in_place(self, count: int, rows: int) -> int:
        fewest = rows if rows > 1 else blocks_for(self.short_row + 1, self.block_size)
        bucket = self.buckets.blocks_in_place(max(count, fewest), self.block_size, rows)
        return min(bucket, self._readable(rows), self.pool_blocks)

    def _blocks(self, rows: Sequence[StepRow]) -> int:
        return sum(len(blocks_read(row, self.block_size, self.window)) for row in rows)

    def _fits(self, shape: Shape) -> bool:
        return shape.rows == 1 or shape.rows * blocks_for(shape.length, self.block_size) <= self.most_blocks

    def _round_blocks(self, count: int, rows: int) -> int:
        fewest = max(rows, min(self.pool_blocks, self.most_blocks) // 2)
        return min(self.buckets.blocks(max(count, fewest), self.block_size), self._limit(rows))

    def _limit(self, rows: int) -> int:
        """The most blocks that so many rows can gather."""
        return min(self._readable(rows), self.most_blocks)

    def _readable(self, rows: int) -> int:
        longest = self.buckets.max_length
        return self.most_blocks if longest is None else rows * blocks_for(longest, self.block_size)
