"""Keys for the prefix cache that are no token's: they stand for an image, a LoRA or a tenant."""

import hashlib
import itertools
from collections.abc import Sequence

# One that is forgotten gets a new number, so its cached blocks are missed, and never mistaken.
_NUMBERS_KNOWN = 2**16
# No token has a negative id. There is one series, since a request may outlast the reader that prepared it.
unused_keys = itertools.count(-1, -1)


class KeyNumbers:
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
