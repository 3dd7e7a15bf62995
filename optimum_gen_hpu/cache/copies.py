"""What the pool asks the device to do between passes. Each is a plan in plain values.

A *line* is the place of one sequence's recurrent state, or of a snapshot.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .groups import MAIN

MOVES_AT_ONCE = 16  # even, so that both halves of a swap are made together


class PageCopy(NamedTuple):
    """Copies so many leading tokens of a group's page, and zeroes the rest of the target."""

    source: int
    target: int
    tokens: int
    group: int = MAIN


class PageMoves(NamedTuple):
    """Copies up to `MOVES_AT_ONCE` whole pages. All sources are read before any target is written."""

    sources: Sequence[int]
    targets: Sequence[int]


class StateCopy(NamedTuple):
    """From one line to another."""

    source: int
    target: int


class Offload(NamedTuple):
    """Copies a page, or a line of states, to the host's memory."""

    place: int
    is_state: bool
    key: int  # of the copy


class Reload(NamedTuple):
    """The reverse. The host keeps its copy."""

    place: int
    is_state: bool
    key: int


class Discard(NamedTuple):
    """Frees copies on the host."""

    keys: Sequence[int] | None = None  # None for all of them


Copy = PageCopy | PageMoves | StateCopy | Offload | Reload | Discard
