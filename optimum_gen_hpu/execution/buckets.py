"""Rounds sizes up to a few values, so that shapes, and with them graphs and recipes, repeat."""

import math
from collections.abc import Callable
from dataclasses import dataclass

# Modelled from a Gaudi 2's published peaks (432 TFLOP/s over 2.46 TB/s), reading the weights takes as long
# as computing 176 tokens. Launching takes time too, so padding up to this many beats a pass of its own.
PASS_OVERHEAD = 256
# By the same figures, the weights are read in under a tenth of the time of a chunk of this size.
DEFAULT_CHUNK_SIZE = 2048
# With fewer tokens than this to attend over, an 8B model's attention is small beside its weights, and
# finer buckets would not pay for their graphs.
_CHEAP_CONTEXT = 8192
# Modelled as above, reading so many tokens takes about half as long as a row's products with the weights.
_CHEAP_ROW = 384
# Few cards hold more. Those that do read at most their pool, which is a bucket itself.
_VAST_CONTEXT = 2**20


def doubling(size: int, first: int, halves_after: float = math.inf) -> int:
    """The next of first, 2 x first, 4 x first and so on, with a step in between above `halves_after`."""
    bucket = first
    while bucket < size:
        bucket *= 2
    between = bucket * 3 // 4
    return between if between >= size and between > halves_after else bucket


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


@dataclass(frozen=True)
class Buckets:
    step: int = -1  # positive: lengths are its multiples
    max_length: int | None = None
    max_rows: int | None = None
    coarse: bool = False  # fewer buckets, for when all of them are warmed up

    def rows(self, count: int) -> int:
        """1, 2, 4, 8, 12, 16, 24, 32, 48, ..."""
        bucket = self._double(count, first=1, halves_after=8)
        return min(bucket, self.max_rows or bucket)

    def prompt(self, tokens: int) -> int:
        """32, 64, 128, 192, 256, 384, 512, 768, 1024, 1280, ..., 2048, 3072, 4096, 6144, ...

        Coarse ones lack 192, where the weights' bytes still hide the padding. They have 640 and 896, since
        each pass of a few prompts has a shape that was compiled beforehand.
        """
        if self.coarse and PASS_OVERHEAD < tokens <= 4 * PASS_OVERHEAD:
            return self._limit(tokens, round_up(tokens, PASS_OVERHEAD // 2))
        if 2 * PASS_OVERHEAD < tokens <= DEFAULT_CHUNK_SIZE:
            return self._limit(tokens, round_up(tokens, PASS_OVERHEAD))
        return self._limit(tokens, self._double(tokens, first=32, halves_after=128))

    def length(self, tokens: int) -> int:
        """128, 192, 256, 384, 512, 768, ..."""
        return self._limit(tokens, self._double(tokens, first=128, halves_after=128))

    def context(self, tokens: int) -> int:
        """The columns of a chunk that continues a prompt."""
        if not self.coarse:
            return self.length(tokens)
        return self._limit(tokens, doubling(tokens, first=1024, halves_after=_CHEAP_CONTEXT))

    def blocks(self, count: int, block_size: int) -> int:
        """The blocks that a step reads, over all its rows."""
        return doubling(count, first=1, halves_after=_CHEAP_CONTEXT // block_size + 1)

    def blocks_in_place(self, count: int, block_size: int, rows: int) -> int:
        """The same, for a step that moves a third of the bytes for each, and so can do with fewer buckets."""
        if count * block_size > _VAST_CONTEXT:
            return doubling(count, first=1)
        cheap = max(_CHEAP_CONTEXT, rows * _CHEAP_ROW) // block_size
        return doubling(count, first=16, halves_after=cheap + 1)

    def _limit(self, tokens: int, bucket: int) -> int:
        if self.step > 0:
            bucket = round_up(tokens, self.step)
        return min(bucket, self.max_length or bucket)

    def _double(self, size: int, first: int, halves_after: int) -> int:
        return doubling(size, first, math.inf if self.coarse else halves_after)


def all_buckets(bucket: Callable[[int], int], largest: int, smallest: int = 1) -> list[int]:
    """Every value that `bucket` gives for sizes from `smallest` to `largest`, ascending."""
    sizes = [bucket(smallest)]
    while sizes[-1] < largest:
        sizes.append(bucket(sizes[-1] + 1))
    return sizes
