"""Cache groups: layers that keep the same tokens share a table of blocks. No tensors.

A pool is made of equal pages. A page holds one block of the main group, whose layers reach furthest back. A
block of any other group is a few such pages.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

DEFAULT_BLOCK_SIZE = 128  # as in vllm-gaudi
MAIN = 0


def power_of_two_within(count: int) -> int:
    return 1 << max(count.bit_length() - 1, 0)


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


class Reach(NamedTuple):
    """How far back a layer attends."""

    window: int | None = None  # positions, a token's own included; None for all of them
    chunked: bool = False  # the window does not slide: it starts at a multiple of its size

    def oldest(self, position: int) -> int:
        """The first position that a token at this one sees. No later token sees an earlier one."""
        if self.window is None:
            return 0
        return position - position % self.window if self.chunked else max(position - self.window + 1, 0)

    def most_blocks(self, length: int, fed: int, block_size: int) -> int:
        """The most that `fed` tokens in a row can see, in a sequence of this length."""
        whole = blocks_for(length, block_size)
        return whole if self.window is None else min(whole, blocks_for(self.window + fed - 2, block_size) + 1)


class CacheGroup(NamedTuple):
    keeps: Reach = Reach()
    pages: int = 1  # of one block


def most_pages(groups: Sequence[CacheGroup], length: int, fed: int, block_size: int) -> int:
    """What a sequence of this length holds at most, if a pass feeds it up to `fed` tokens."""
    return sum(group.pages * group.keeps.most_blocks(length, fed, block_size) for group in groups)


# The blocks of a group but the main one: the index of the first that is held, and all their pages.
Window = tuple[int, Sequence[int]]


class RowPages(NamedTuple):
    blocks: Sequence[int]  # the main group's pages, from the sequence's first block
    windows: Sequence[Window] = ()


class HasPages(Protocol):
    """What has the fields of `RowPages`, as a plan's rows do."""

    @property
    def blocks(self) -> Sequence[int]: ...

    @property
    def windows(self) -> Sequence[Window]: ...


def pages_of(row: HasPages, group: int, block_pages: int, blocks: range) -> Sequence[int]:
    """One that the row does not hold is replaced by its nearest: another row's might hold NaN."""
    first, pages = (0, row.blocks) if group == MAIN else row.windows[group - 1]
    held = len(pages) // block_pages
    if first <= blocks.start and blocks.stop <= first + held:
        return pages[(blocks.start - first) * block_pages : (blocks.stop - first) * block_pages]
    nearest = (min(max(block - first, 0), held - 1) * block_pages for block in blocks)
    return [page for start in nearest for page in pages[start : start + block_pages]]


class StateLines(NamedTuple):
    """Where recurrent states lie: first the slots' lines, then a spare one for padding, then snapshots.

    With drafts, a slot has a ring of lines, in which the state after n tokens takes place n. So nothing has
    to be undone when a draft is rejected: the next step reads the line of the position that it starts at.
    """

    slots: int
    drafts: int = 0
    snapshots: int = 0

    @property
    def per_slot(self) -> int:
        """One for each token of a step, and the one that it starts from, so that it can be run again."""
        return self.drafts + 2 if self.drafts else 1

    @property
    def spare(self) -> int:
        return self.slots * self.per_slot

    @property
    def total(self) -> int:
        return self.spare + 1 + self.snapshots

    @property
    def of_snapshots(self) -> range:
        return range(self.spare + 1, self.total)

    def after(self, slot: int, tokens: int) -> int:
        return slot * self.per_slot + tokens % self.per_slot
