"""The keys of the prefix cache, and the search for the sequence that shares the most with a new one."""

import array
import bisect
import hashlib
import itertools
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")
TOKEN_BYTES = 4


def as_key(tokens: Sequence[int]) -> bytes:
    """Bytes compare and slice at the speed of memory."""
    return array.array("i", tokens).tobytes()


def shared_tokens(first: bytes, second: bytes) -> int:
    count = min(len(first), len(second)) // TOKEN_BYTES
    if first.startswith(second) or second.startswith(first):
        return count
    differs = np.frombuffer(first, np.int32, count) != np.frombuffer(second, np.int32, count)
    return int(differs.argmax())


class PrefixIndex(Generic[T]):
    """In sorted order, the best match is one of a key's two neighbours. Nothing is hashed."""

    def __init__(self) -> None:
        self._keys: list[bytes] = []
        self._items: list[T] = []

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, key: bytes, item: T) -> None:
        at = bisect.bisect_right(self._keys, key)
        self._keys.insert(at, key)
        self._items.insert(at, item)

    def remove(self, key: bytes, item: T) -> None:
        at = self._items.index(item, bisect.bisect_left(self._keys, key))
        del self._keys[at]
        del self._items[at]

    def nearest(self, key: bytes) -> tuple[T | None, int]:
        """The best item, and how many leading tokens its key shares with this one."""
        at = bisect.bisect_left(self._keys, key)
        best: tuple[T | None, int] = None, 0
        for neighbour in range(max(at - 1, 0), min(at + 1, len(self._keys))):
            shared = shared_tokens(self._keys[neighbour], key)
            if shared > best[1]:
                best = self._items[neighbour], shared
        return best


# One that is forgotten gets a new number, so its cached blocks are missed, and never mistaken.
_NUMBERS_KNOWN = 2**16
# No token has a negative id. There is one series, since a request may outlast the reader that prepared it.
unused_keys = itertools.count(-1, -1)


class KeyNumbers:
    """Keys that are no token's: they stand for an image or a tenant."""

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}  # by digest, oldest first

    def number(self, digest: bytes) -> int:
        number = self._numbers[digest] = self._numbers.pop(digest, 0) or next(unused_keys)
        if len(self._numbers) > _NUMBERS_KNOWN:
            del self._numbers[next(iter(self._numbers))]
        return number

    def salted(self, keys: Sequence[int], salt: str) -> list[int]:
        """A first key that is this salt's own leads to a branch of its own."""
        return [self.number(hashlib.sha256(f"{keys[0]} {salt}".encode()).digest()), *keys[1:]]
