"""Where each block is: in pages on the device, on the host, or both. No tensors."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

from .copies import MOVES_AT_ONCE, Copy, Discard, Offload, PageMoves
from .tree import Block


class Allocator:
    """Hands out the pool's pages, or the lines for snapshots. Each is free, in use, or cached.

    Expendable blocks are cached too, but are unlikely to be wanted again, and so are evicted first.
    """

    def __init__(self, pages: range) -> None:
        self.count = len(pages)
        self.free = dict.fromkeys(reversed(pages))
        self.owners: dict[int, Block] = {}  # by page
        self.cached_pages = 0
        self.expendable: OrderedDict[Block, None] = OrderedDict()
        self.cached: OrderedDict[Block, None] = OrderedDict()  # least recently used first

    @property
    def available(self) -> int:
        return len(self.free) + self.cached_pages

    def give(self, block: Block, pages: int) -> None:
        block.pages = [self.free.popitem()[0] for _ in range(pages)]
        self.owners.update(dict.fromkeys(block.pages, block))

    def take_back(self, block: Block) -> None:
        self.uncache(block)
        for page in block.pages:
            del self.owners[page]
            self.free[page] = None
        block.pages = []

    def cache(self, block: Block, is_expendable: bool) -> None:
        self.uncache(block)
        (self.expendable if is_expendable else self.cached)[block] = None
        self.cached_pages += len(block.pages)

    def uncache(self, block: Block) -> None:
        for queue in (self.expendable, self.cached):
            if block in queue:
                del queue[block]
                self.cached_pages -= len(block.pages)

    def move_to_front(self, blocks: Sequence[Block], room: int) -> list[PageMoves]:
        """Each of these blocks of one page that lies at `room` or beyond swaps with a page before that."""
        late = [block.pages[0] for block in blocks if block.pages[0] >= room]
        if not late:
            return []
        staying = {block.pages[0] for block in blocks}
        others = (page for page in range(room) if page not in staying)
        sources: list[int] = []
        targets: list[int] = []
        for page, other in zip(late, others, strict=False):
            sources += page, other
            targets += other, page
            self._swap(page, other)
        parts = (slice(start, start + MOVES_AT_ONCE) for start in range(0, len(sources), MOVES_AT_ONCE))
        return [PageMoves(sources[part], targets[part]) for part in parts]

    def _swap(self, page: int, other: int) -> None:
        block = self.owners.pop(page)
        if (displaced := self.owners.get(other)) is None:
            del self.free[other]
            self.free[page] = None
        else:
            displaced.pages[displaced.pages.index(other)] = page
            self.owners[page] = displaced
        block.pages[0] = other
        self.owners[other] = block


class HostMemory:
    """The blocks that the host has a copy of, within a number of bytes.

    A block keeps its copy when it returns to the device, so that evicting it again moves nothing. Such copies
    are the first to go when room is needed.
    """

    def __init__(self, capacity: int, page_bytes: int, snapshot_bytes: int, copies: list[Copy]) -> None:
        self.capacity = capacity
        self.bytes = 0
        self._page_bytes = page_bytes
        self._snapshot_bytes = snapshot_bytes
        self._copies = copies
        self._keys = itertools.count()
        self._redundant: OrderedDict[Block, None] = OrderedDict()
        self.evictable: OrderedDict[Block, None] = OrderedDict()  # least recently used first

    def keep(self, block: Block) -> list[Block]:
        """For a block that leaves the device. Returns those that the host has given up for it."""
        given_up = []
        if not block.host_keys:
            needed = self._bytes_of(block, len(block.pages))
            while needed <= self.capacity < self.bytes + needed and (self._redundant or self.evictable):
                given_up.append(next(iter(self._redundant or self.evictable)))
                self.discard(given_up[-1])
            if not self.capacity or self.bytes + needed > self.capacity:
                return given_up
            self.bytes += needed
            block.host_keys = [next(self._keys) for _ in block.pages]
            for page, key in zip(block.pages, block.host_keys, strict=True):
                self._copies.append(Offload(page, block.is_snapshot, key))
        self._redundant.pop(block, None)
        self.evictable[block] = None
        return given_up

    def note_reload(self, block: Block) -> None:
        self._redundant[block] = None

    def discard(self, block: Block) -> None:
        if block.host_keys:
            self._redundant.pop(block, None)
            self.evictable.pop(block, None)
            self.bytes -= self._bytes_of(block, len(block.host_keys))
            self._copies.append(Discard(block.host_keys))
            block.host_keys = ()

    def _bytes_of(self, block: Block, pages: int) -> int:
        return self._snapshot_bytes if block.is_snapshot else pages * self._page_bytes
