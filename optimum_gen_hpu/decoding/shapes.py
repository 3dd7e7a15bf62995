"""What the host asks of a pass, free of tensors."""

from collections.abc import Sequence
from typing import NamedTuple


class Chunk(NamedTuple):
    """Part of a prompt. The last part yields the row's first token, so insert the row before it."""

    slot: int
    tokens: Sequence[int]
    start: int = 0
    is_last: bool = True


class Shape(NamedTuple):
    """Bucketed sizes of a pass."""

    rows: int
    length: int  # cache columns attended over
    width: int = 1  # tokens fed per row
