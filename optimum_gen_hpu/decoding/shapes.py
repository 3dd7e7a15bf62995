"""What the host asks of a pass, free of tensors."""

from collections.abc import Sequence
from typing import NamedTuple

from .buckets import Buckets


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


def step_shape(buckets: Buckets, rows: int, longest: int, drafts: int) -> Shape:
    """For rows of at most `longest` tokens. Near the last position there is no room for drafts."""
    drafts = drafts if longest + drafts <= (buckets.max_length or longest + drafts) else 0
    return Shape(buckets.rows(rows), buckets.length(longest + drafts), 1 + drafts)
