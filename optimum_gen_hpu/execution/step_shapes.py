"""Fits a paged cache's step into a bucketed shape, and lists the shapes that can come of that. No tensors."""

import bisect
import functools
import itertools
import math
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
_ROW_COST = 6  # a row's products with those weights, by the figures in `buckets`
_TIER_COST = 100  # starting the kernels that a tier adds to each layer
# Each shape is a graph to warm up. So one with tiers is kept only if the next larger would make the step so
# many times slower, or attention alone so many times.
_WORTH_A_SHAPE = 1.25
_WORTH_A_SHAPE_IN_ATTENTION = 4
_WORTH_A_FINER_BUCKET = 1.1  # the same, for one more bucket of blocks between two others
# Tiers and finer buckets raise the number of shapes to this at most. With the samplers', 256 rows then have
# 160 graphs.
_MOST_SHAPES = 112
_PLAIN_WEIGHT = 4  # we assume that a shape without tiers is asked for so many times as often as one with
# For a large batch in which many groups of rows each share a prefix: the most rows of a group, and by what
# the step's pages are divided to give those for such prefixes.
_GROUPS = (4, 1), (16, 4), (16, 1)
_FEWEST_GROUPS = 8  # with fewer, it costs little more if all rows meet their blocks
_LONG_PREFIXES = 4, 8  # groups that get a tier even so, where not all rows can meet all blocks


@dataclass(frozen=True)
class StepShapes:
    """Steps that gather a list of blocks, or whole rows for sparse attention or a model's own."""

    buckets: Buckets
    block_size: int
    by_blocks: bool = True
    window: int | None = None  # the widest of any layer
    most_blocks: int = 2**30  # that one pass gathers; at least those of the longest sequence
    drafts: int = 0  # as in `Shape`
    pass_columns: float = math.inf  # gathering so many takes as long as one more pass does
    is_sparse: bool = False

    def split(self, rows: Sequence[StepRow], width: int) -> list[Step]:
        """Usually one step. Past `most_blocks`, reading the weights again is a small part of the cost."""
        shape = self.shape(rows, width)
        by_length = sorted(rows, key=lambda row: row.last)
        cut = self._cut_to_pad_less(by_length, shape)
        if not cut:
            if len(rows) == 1 or (self._blocks(rows) <= self.most_blocks and self._fits(shape)):
                return [Step(rows, shape)]
            cut = self.buckets.rows(blocks_for(len(rows), 2))
        return self.split(by_length[:cut], width) + self.split(by_length[cut:], width)

    def _cut_to_pad_less(self, by_length: Sequence[StepRow], shape: Shape) -> int:
        """How many of the shortest rows to take apart, or 0 if that would save less than a pass costs."""
        if shape.rows * shape.length <= self.pass_columns:
            return 0
        columns = {0: shape.rows * shape.length - self.pass_columns}
        for cut, row in enumerate(by_length[:-1], 1):
            shorter = self.buckets.rows(cut) * self._length(row.last + shape.width)
            columns[cut] = shorter + self.buckets.rows(len(by_length) - cut) * shape.length
        return min(columns, key=columns.__getitem__)

    def shape(self, rows: Sequence[StepRow], width: int) -> Shape:
        count = self.buckets.rows(len(rows))
        if self.by_blocks:
            return Shape(count, width, blocks=self._round(self._blocks(rows), count), drafts=self.drafts)
        # ALiBi models take the new tokens for the last columns at the latest, so all must have one.
        return Shape(count, width, self._length(max(row.last for row in rows) + width), drafts=self.drafts)

    def all_shapes(self, width: int) -> Iterator[Shape]:
        """Every shape that `split` can give, largest first."""
        assert self.buckets.max_rows and self.buckets.max_length
        for rows in reversed(all_buckets(self.buckets.rows, self.buckets.max_rows)):
            plain = Shape(rows, width, drafts=self.drafts)
            if self.by_blocks:
                counts = all_buckets(functools.partial(self._round, rows=rows), self._limit(rows))
                yield from (plain._replace(blocks=count) for count in reversed(counts))
            else:
                lengths = all_buckets(self._length, self.buckets.max_length)
                yield from filter(self._fits, (plain._replace(length=length) for length in reversed(lengths)))

    def _length(self, columns: int) -> int:
        """A sparse layer's columns cost little, but come in great numbers, so the buckets are a prefill's."""
        return self.buckets.context(columns) if self.is_sparse else self.buckets.length(columns)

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
    is_frugal: bool = False  # it has no more shapes than it would without tiers and finer buckets

    def whole_row(self, rows: Sequence[StepRow], width: int) -> Shape | None:
        if len(rows) > 1 or rows[0].last >= self.short_row:
            return None
        return Shape(1, width, self.buckets.length(rows[0].last + 1), drafts=self.drafts)

    def shape(self, rows: int, width: int, blocks: int, readers: Sequence[int]) -> Shape:
        """For so many different blocks, of which the shared ones have these `readers`, ascending.

        It is the cheapest that holds them. If it has fewer rows than were asked for, they must take turns.
        """
        fitting = (
            shape
            for fewer in reversed(all_buckets(self.buckets.rows, self.buckets.rows(rows)))
            for shape in self._kept
            if shape.blocks >= blocks and _serves(shape, fewer) and _seats(shape, readers)
        )
        return next(fitting)._replace(width=width)

    def all_shapes(self, width: int) -> Iterator[Shape]:
        """Every shape that `whole_row` and `shape` can give, those with the most rows first."""
        by_rows = sorted([*self._whole_rows(), *self._kept], key=lambda shape: shape.rows)
        return (shape._replace(width=width) for shape in reversed(by_rows))

    def _whole_rows(self) -> list[Shape]:
        assert self.buckets.max_length
        if not self.short_row:
            return []
        lengths = all_buckets(self.buckets.length, min(self.short_row, self.buckets.max_length))
        return [Shape(1, length=length, drafts=self.drafts) for length in lengths]

    @functools.cached_property
    def _kept(self) -> tuple[Shape, ...]:
        """Those that `shape` chooses from, cheapest first."""
        assert self.buckets.max_rows and self.buckets.max_length
        counts = all_buckets(self.buckets.rows, self.buckets.max_rows)
        plain = [
            self._plain(rows, blocks)
            for rows in counts
            if rows > 1 or self.buckets.max_length > self.short_row
            for blocks in self._counts(rows)
        ]
        with_tiers = [shape for rows in counts[1:] for shape in _thinned(tuple(self._candidates(rows)))]
        # With this one, any step can run, though perhaps for only so many of its rows at a time.
        rows = max(rows for rows in counts if rows * self.pages <= self.most_readers)
        last_resort = self._plain(rows, self.pages)._replace(tiers=(Tier(self.pages, rows),))
        if rows < counts[-1] and last_resort not in with_tiers:
            with_tiers.append(last_resort)
        limit = max(0 if self.is_frugal else _MOST_SHAPES - len(self._whole_rows()), len(plain))
        return _with_finer_buckets(_most_useful((*plain, *with_tiers), limit), limit)

    def _plain(self, rows: int, blocks: int) -> Shape:
        return Shape(rows, blocks=blocks, drafts=self.drafts, in_place=True)

    def _counts(self, rows: int) -> list[int]:
        return all_buckets(functools.partial(self._round, rows=rows), min(rows * self.row_blocks, self.pages))

    def _round(self, count: int, rows: int) -> int:
        fewest = rows if rows > 1 else blocks_for(self.short_row + 1, self.block_size)
        bucket = self.buckets.blocks_in_place(max(count, fewest), self.block_size, rows)
        return min(bucket, rows * self.row_blocks, self.pages)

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


def _serves(shape: Shape, rows: int) -> bool:
    """A bucket of rows may use the next, but no larger: experts, states and windows make idle rows dear."""
    return rows <= shape.rows <= (2 * rows if rows > 1 else 1)


def _seats(shape: Shape, readers: Sequence[int]) -> bool:
    """Whether its tiers have room for shared blocks with these `readers`, ascending."""
    if not shape.tiers:
        return not readers
    return all(len(readers) - bisect.bisect_right(readers, few) <= end for few, end in tier_ends(shape))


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


def _with_finer_buckets(kept: Sequence[Shape], limit: int) -> tuple[Shape, ...]:
    """Cheapest first. While there is room, the gap between buckets of blocks that costs most is halved."""
    shapes = list(kept)
    while len(shapes) < limit:
        gaps = {
            low._replace(blocks=(low.blocks + high.blocks) // 2): _step_cost(high) / _step_cost(low)
            for low, high in itertools.pairwise(sorted(shape for shape in shapes if not shape.tiers))
            if low.rows == high.rows
        }
        if max(gaps.values(), default=1) <= _WORTH_A_FINER_BUCKET:
            break
        shapes.append(max(gaps, key=gaps.__getitem__))
    return tuple(sorted(shapes, key=_step_cost))


def _step_cost(shape: Shape) -> float:
    return _REST_OF_A_STEP + shape.rows * _ROW_COST + len(shape.tiers) * _TIER_COST + _cost(shape)


@functools.lru_cache(maxsize=64)
def _most_useful(shapes: tuple[Shape, ...], limit: int) -> tuple[Shape, ...]:
    """Cheapest first. While there are too many, the one goes whose steps lose least by running in another."""
    costs = {shape: _step_cost(shape) for shape in sorted(shapes, key=_step_cost)}
    kept = list(costs)
    if len(kept) <= limit:
        return tuple(kept)
    holders = {
        shape: [each for each in kept if _serves(each, shape.rows) and _holds(each, shape)] for shape in kept
    }
    while len(kept) > limit:
        losses = dict.fromkeys(kept, 0.0)
        for shape, (first, *others) in holders.items():
            # Slowdowns are squared, so that many steps lose a little before one loses much.
            slower = (costs[others[0]] if others else math.inf) ** 2 - costs[first] ** 2
            losses[first] += (1 if shape.tiers else _PLAIN_WEIGHT) * slower / costs[shape] ** 2
        dropped = min(kept, key=losses.__getitem__)
        if losses[dropped] == math.inf:  # each of the rest is the only one for some step
            break
        kept.remove(dropped)
        for each in holders.values():
            if dropped in each:
                each.remove(dropped)
    return tuple(kept)


def _holds(larger: Shape, shape: Shape) -> bool:
    return larger.blocks >= shape.blocks and all(
        end <= sum(each.pages for each in larger.tiers if each.readers >= tier.readers)
        for tier, (_, end) in zip(shape.tiers, tier_ends(shape), strict=True)
    )
