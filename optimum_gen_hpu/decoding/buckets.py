"""Rounds sizes up to a few values, so that shapes, and with them graphs and recipes, repeat."""

from collections.abc import Callable
from dataclasses import dataclass


def doubling(size: int, first: int, halves_after: float = float("inf")) -> int:
    """The next of first, 2 x first, 4 x first and so on, with a step in between above `halves_after`."""
    bucket = first
    while bucket < size:
        bucket *= 2
    between = bucket * 3 // 4
    return between if between >= size and between > halves_after else bucket


@dataclass(frozen=True)
class Buckets:
    step: int = -1  # positive: lengths are its multiples
    max_length: int | None = None
    max_rows: int | None = None
    powers_of_two: bool = False  # fewer buckets, for when all of them are warmed up

    def rows(self, count: int) -> int:
        """1, 2, 4, 8, 12, 16, 24, 32, 48, ..."""
        return min(self._double(count, first=1, halves_after=8), self.max_rows or 2 * count)

    def prompt(self, tokens: int) -> int:
        """32, 64, 128, 192, 256, 384, 512, 768, ..."""
        return self._round(tokens, first=32)

    def length(self, tokens: int) -> int:
        """128, 192, 256, 384, 512, 768, ..."""
        return self._round(tokens, first=128)

    def _round(self, tokens: int, first: int) -> int:
        size = -(-tokens // self.step) * self.step if self.step > 0 else self._double(tokens, first, 128)
        return min(size, self.max_length or size)

    def _double(self, size: int, first: int, halves_after: int) -> int:
        return doubling(size, first) if self.powers_of_two else doubling(size, first, halves_after)


def all_buckets(bucket: Callable[[int], int], largest: int) -> list[int]:
    """Every value that `bucket` gives for sizes up to `largest`, ascending."""
    sizes = [bucket(1)]
    while sizes[-1] < largest:
        sizes.append(bucket(sizes[-1] + 1))
    return sizes
