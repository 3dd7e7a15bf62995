"""Fits a paged cache's step into a bucketed shape, and lists the shapes that can come of that. No tensors."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from optimum_gen_hpu.cache.groups import Reach, blocks_for

from .buckets import Buckets, all_buckets
from .plans import Shape, Step, StepRow, Tier, blocks_read

# Combining blocks takes a layer about 15 kernels more than one row's fused attention. Modelled for an 8B
# model on a Gaudi 2, gathering a row this long costs a third of that, and without grouped heads as much.
SHORT_ROW = 4096

# What a reader's queries and results move, against the bytes of its block, counted for an 8B model. They are
# more if they must be gathered, and sorted back into rows.
_READER_COST = 1 / 14
_GATHERED_READER_COST = 1 / 5
_REST_OF_A_STEP = 1024  # that model's weights, in blocks
# Each shape is a graph to warm up. So one with tiers is kept only if the next larger would make the step so
# many times slower, or attention alone so many times.
_WORTH_A_SHAPE = 1.25
_WORTH_A_SHAPE_IN_ATTENTION = 4
# For a large batch in which many groups of rows each share a prefix: the most rows of a group, and by what
# the step's pages are divided to give those for such prefixes.
_GROUPS = (4, 1), (16, 4), (16, 1)
_FEWEST_GROUPS = 8  # with fewer, it costs little more if all rows meet their blocks
_LONG_PREFIXES = 4, 8  # groups that get a tier even so, where not all rows can meet all blocks


@dataclass(frozen=True)
class StepShapes:
    """Steps that gather a list of blocks, or whole rows for a model's own attention."""

    buckets: Buckets
    block_size: int
    by_blocks: bool = True
    window: int | None = None  # the widest of any layer
    most_blocks: int = 2**30  # that one pass gathers; at least those of the longest sequence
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
            return Shape(count, width, blocks=self._round(self._blocks(rows), count), drafts=self.drafts)
        # ALiBi models take the new tokens for the last columns at the latest, so all must have one.
        return Shape(
            count, width, self.buckets.length(max(row.last for row in rows) + width), drafts=self.drafts
        )

    def all_shapes(self, width: int) -> Iterator[Shape]:
        """Every shape that `split` can give, largest first."""
        assert self.buckets.max_rows and self.buckets.max_length
        for rows in reversed(all_buckets(self.buckets.rows, self.buckets.max_rows)):
            plain = Shape(rows, width, drafts=self.drafts)
            if self.by_blocks:
                counts = all_buckets(functools.partial(self._round, rows=rows), self._limit(rows))
                yield from (plain._replace(blocks=count) for count in reversed(counts))
            else:
                lengths = all_buckets(self.buckets.length, self.buckets.max_length)
                yield from filter(self._fits, (plain._replace(length=length) for length in reversed(lengths)))

    def _blocks(self, rows: Sequence[StepRow]) -> int:
        return sum(len(blocks_read(row, self.block_size, Reach(self.window))) for row in rows)

    def _fits(self, shape: Shape) -> bool:
        return shape.rows == 1 or shape.rows * blocks_for(shape.length, self.block_size) <= self.most_blocks

    def _round(self, count: int, rows: int) -> int:
        return min(self.buckets.blocks(max(count, rows), self.block_size), self._limit(rows))

    def _limit(self, rows: int) -> int:
        """The most blocks that so many rows can gather."""
        longest = self.buckets.max_length
        if longest is None:
            return self.most_blocks
        return min(self.most_blocks, rows * blocks_for(longest, self.block_size))


@dataclass(frozen=True)
class InPlaceShapes:
    """Steps that read the pool's first pages, where the caller lines their blocks up."""

    buckets: Buckets
    block_size: int
    pages: int  # of the pool
    row_blocks: int  # the most that one row reads
    most_readers: int  # that the tiers of a step have room for in all; at least two for each page
    drafts: int = 0  # as in `Shape`
    short_row: int = 0  # the longest single row that is gathered and read as a whole

    def whole_row(self, rows: Sequence[StepRow], width: int) -> Shape | None:
        if len(rows) > 1 or rows[0].last >= self.short_row:
            return None
        return Shape(1, width, self.buckets.length(rows[0].last + 1), drafts=self.drafts)

    def shape(self, rows: int, width: int, blocks: int, readers: Sequence[int]) -> Shape:
        """For so many different blocks, of which the shared ones have these `readers`, ascending.

        If the shape has fewer rows than were asked for, they must take turns.
        """
        count = self.buckets.rows(rows)
        if not readers:
            return self._plain(count, self._round(blocks, count))._replace(width=width)
        fitting = (
            shape
            for fewer in reversed(all_buckets(self.buckets.rows, count))
            for shape in self._with_tiers[fewer]
            if shape.blocks >= blocks
            and all(len(readers) - bisect.bisect_right(readers, few) <= end for few, end in tier_ends(shape))
        )
        return next(fitting)._replace(width=width)

    def all_shapes(self, width: int) -> Iterator[Shape]:
        """Every shape that `whole_row` and `shape` can give, those with the most rows first."""
        assert self.buckets.max_rows and self.buckets.max_length
        for rows in reversed(all_buckets(self.buckets.rows, self.buckets.max_rows)):
            shapes = []
            if rows == 1 and self.short_row:
                lengths = all_buckets(self.buckets.length, min(self.short_row, self.buckets.max_length))
                shapes += [Shape(1, length=length, drafts=self.drafts) for length in lengths]
            if rows > 1 or self.buckets.max_length > self.short_row:
                shapes += [self._plain(rows, blocks) for blocks in self._counts(rows)]
            yield from (shape._replace(width=width) for shape in reversed([*shapes, *self._with_tiers[rows]]))

    def _plain(self, rows: int, blocks: int) -> Shape:
        return Shape(rows, blocks=blocks, drafts=self.drafts, in_place=True)

    def _counts(self, rows: int) -> list[int]:
        return all_buckets(functools.partial(self._round, rows=rows), min(rows * self.row_blocks, self.pages))

    def _round(self, count: int, rows: int) -> int:
        fewest = rows if rows > 1 else blocks_for(self.short_row + 1, self.block_size)
        bucket = self.buckets.blocks_in_place(max(count, fewest), self.block_size, rows)
        return min(bucket, rows * self.row_blocks, self.pages)

    @functools.cached_property
    def _with_tiers(self) -> dict[int, tuple[Shape, ...]]:
        """By rows, cheapest first."""
        assert self.buckets.max_rows
        counts = all_buckets(self.buckets.rows, self.buckets.max_rows)
        shapes = {rows: _thinned(tuple(self._candidates(rows))) if rows > 1 else () for rows in counts}
        # With this one, any step can run, though perhaps for only so many of its rows at a time.
        rows = max(rows for rows in counts if rows * self.pages <= self.most_readers)
        last_resort = self._plain(rows, self.pages)._replace(tiers=(Tier(self.pages, rows),))
        if rows < counts[-1] and last_resort not in shapes[rows]:
            shapes[rows] += (last_resort,)
        return shapes

    def _candidates(self, rows: int) -> Iterator[Shape]:
        """Some part of the pages is for all rows. With many rows, a second part may be for groups of them."""
        parts = [*itertools.takewhile(rows.__gt__, (4**power for power in itertools.count())), rows]
        counts = self._counts(rows)
        for blocks in counts:
            plain = self._plain(rows, blocks)
            # The buckets between powers of two are only for the usual case, which is a short system prompt.
            is_between = blocks.bit_count() > 1 and blocks < counts[-1]
            for part in parts[-1:] if is_between else parts:
                common = Tier(max(min(blocks // part, self.most_readers // rows), 1), rows)
                yield plain._replace(tiers=(common,))
            groups = [(size, part) for size, part in _GROUPS if _FEWEST_GROUPS * size <= rows]
            if blocks * rows > self.most_readers:  # or else rows with long prefixes would take turns
                groups += [(rows // count, 1) for count in _LONG_PREFIXES if rows >= 2 * count]
            room = self.most_readers - common.pages * rows
            for size, part in () if is_between else groups:
                if (pages := min(blocks // part, blocks - common.pages, room // size)) > 0:
                    yield plain._replace(tiers=(common, Tier(pages, size)))


def tier_ends(shape: Shape) -> list[tuple[int, int]]:
    """For each tier: a number of readers, and the page before which a block with more than that must lie."""
    following = [*(tier.readers for tier in shape.tiers[1:]), 1]
    return list(zip(following, itertools.accumulate(tier.pages for tier in shape.tiers), strict=False))


def window_blocks(shape: Shape, window: int, block_size: int) -> int:
    """Those that a step gathers for layers with a narrower window than the widest.

    They follow from the shape, so windows add no graphs.
    """
    each_row = blocks_for(window + shape.positions_fed - 2, block_size) + 1
    return min(shape.readers, shape.rows * each_row)


def _cost(shape: Shape) -> float:
    """Of attention, in reads of a block."""
    for_all = sum(tier.pages * tier.readers for tier in shape.tiers if tier.readers == shape.rows)
    return shape.blocks + for_all * _READER_COST + (shape.readers - for_all) * _GATHERED_READER_COST


@functools.lru_cache(maxsize=256)  # a pool is sized by trying many, which differ in few of their shapes
def _thinned(candidates: tuple[Shape, ...]) -> tuple[Shape, ...]:
    costs = {shape: _cost(shape) for shape in candidates}
    kept: list[Shape] = []
    for shape in sorted(costs, key=costs.__getitem__, reverse=True):
        own = costs[shape]
        most = min(
            _WORTH_A_SHAPE * (own + _REST_OF_A_STEP) - _REST_OF_A_STEP, _WORTH_A_SHAPE_IN_ATTENTION * own
        )
        if not any(costs[larger] <= most and _holds(larger, shape) for larger in kept):
            kept.append(shape)
    return tuple(reversed(kept))


def _holds(larger: Shape, shape: Shape) -> bool:
    return larger.blocks >= shape.blocks and all(
        end <= sum(each.pages for each in larger.tiers if each.readers >= tier.readers)
        for tier, (_, end) in zip(shape.tiers, tier_ends(shape), strict=True)
    )
