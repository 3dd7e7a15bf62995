"""Which block holds which tokens, and who uses it. No tensors.

Blocks whose contents are known form a tree, in which a path from the root spells a prefix. Sequences share
full blocks. To share part of one, a sequence copies that part, so a block has at most one writer.

A block's id is its place on the device. It changes when the pool lines up the blocks that a step reads.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .prefixes import TOKEN_BYTES, PrefixIndex, as_key

DEFAULT_BLOCK_SIZE = 128  # as in vllm-gaudi
MOVES_AT_ONCE = 16  # even, so that both halves of a swap are made together
WORTH_REUSING = 16  # tokens; a shorter prefix costs less to compute than to copy or to wait for


@dataclass(eq=False)
class Block:
    id: int
    users: int = 0
    dirty: bool = False  # it may hold NaN, which no mask hides, because 0 x NaN is NaN
    key: bytes = b""  # the tokens under which it is in the tree
    parent: "Block | None" = None
    children: "PrefixIndex[Block]" = field(default_factory=PrefixIndex)
    mirrors: "list[Block]" = field(default_factory=list)  # copies of it, for its second and later readers


class BlockCopy(NamedTuple):
    """Copies so many leading tokens, and zeroes the rest of the target."""

    source: int
    target: int
    tokens: int


class BlockMoves(NamedTuple):
    """Copies up to `MOVES_AT_ONCE` whole blocks. All sources are read before any target is written."""

    sources: Sequence[int]
    targets: Sequence[int]


class CachedPrefix(NamedTuple):
    tokens: int
    full: list[Block]
    partial: Block | None  # holds the tokens after the full blocks


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


class BlockPool:
    """A block is in use, cached, a mirror, or free. Cached ones are evicted least recently used first."""

    def __init__(self, count: int, block_size: int, dirty: bool = False) -> None:
        self.count = count
        self.block_size = block_size
        self._root = Block(-1)
        self._by_id = [Block(number, dirty=dirty) for number in range(count)]
        self._free = self._by_id[::-1]
        self._mirrors: dict[Block, Block] = {}  # each with its original
        # A child always stands before its parent here, so only leaves are evicted.
        self._cached: OrderedDict[Block, None] = OrderedDict()
        self._copies: list[BlockCopy | BlockMoves] = []

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached) + len(self._mirrors)

    def find(self, key: bytes) -> CachedPrefix:
        """The longest known prefix of these tokens. The cost follows its length alone."""
        block_bytes = self.block_size * TOKEN_BYTES
        full: list[Block] = []
        parent = self._root
        while True:
            start = len(full) * block_bytes
            block, shared = parent.children.nearest(key[start : start + block_bytes])
            if block is None or shared < self.block_size:
                break
            full.append(block)
            parent = block
        in_full = len(full) * self.block_size
        if in_full + shared < WORTH_REUSING:
            return CachedPrefix(in_full, full, None)
        return CachedPrefix(in_full + shared, full, block)

    def allocate(self, prefix: CachedPrefix, tokens: int) -> list[Block] | None:
        """Blocks for so many tokens, which begin with the prefix. None if they do not fit now."""
        new = blocks_for(tokens, self.block_size) - len(prefix.full)
        if new + sum(not block.users for block in prefix.full) > self.available:
            return None
        blocks = list(prefix.full)
        for block in blocks:
            self._hold(block)
        if prefix.partial is not None:
            if prefix.partial in self._cached:
                self._cached.move_to_end(prefix.partial)
            # If nothing else is left, the source itself is evicted and becomes the target.
            target = self._take()
            self._copies.append(BlockCopy(prefix.partial.id, target.id, prefix.tokens % self.block_size))
            target.dirty = False
            blocks.append(target)
        self.extend(blocks, tokens)
        return blocks

    def extend(self, blocks: list[Block], tokens: int) -> bool:
        """Make room for so many tokens in all. False, and no change, if they do not fit now."""
        new = blocks_for(tokens, self.block_size) - len(blocks)
        if new > self.available:
            return False
        for _ in range(new):
            block = self._take()
            if block.dirty:
                self._copies.append(BlockCopy(block.id, block.id, 0))
                block.dirty = False
            blocks.append(block)
        return True

    def publish(self, blocks: list[Block], tokens: Sequence[int], start: int, end: int) -> None:
        """Let others reuse the keys and values up to `end`. Those before `start` are published already."""
        size = self.block_size
        for index in range(start // size, blocks_for(end, size)):
            key = as_key(tokens[index * size : min((index + 1) * size, end)])
            if blocks[index].key != key:
                blocks[index] = self._insert(blocks[index], blocks[index - 1] if index else self._root, key)

    def release(self, blocks: list[Block], clean_tokens: int | None = None) -> None:
        """Give up the blocks. With `clean_tokens`, the positions from there on may hold NaN."""
        for block in blocks[clean_tokens // self.block_size :] if clean_tokens is not None else ():
            self._unlink(block)
            block.dirty = True
        while blocks:
            self._drop(blocks.pop())

    def forget(self) -> None:
        """Empty the tree. No block may be in use."""
        while self._cached:
            self._free.append(self._evict(next(iter(self._cached))))

    def line_up(self, reads: Sequence[Sequence[Block]], room: int) -> list[list[Block]] | None:
        """Give each row blocks of its own with these contents, and ids below `room`.

        A step can then read the front of the pool in place. Moving a block once costs about as much as
        gathering it for one step does. None, and no change, if shared blocks have no room for their mirrors.
        """
        readers = Counter(block for blocks in reads for block in blocks if block.users > 1)
        missing = [block for block, count in readers.items() for _ in range(count - 1 - len(block.mirrors))]
        if len(missing) > len(self._free) + len(self._cached):
            return None
        new_mirrors = [self._add_mirror(block) for block in missing]
        copies = {block: iter([block, *block.mirrors]) for block in readers}
        own = [[next(copies[block]) if block in copies else block for block in blocks] for blocks in reads]
        self._move_to_front([block for blocks in own for block in blocks], room)
        self._move([block.id for block in missing], [mirror.id for mirror in new_mirrors])
        return own

    def take_copies(self) -> list[BlockCopy | BlockMoves]:
        """What the device must do, in this order, before the next pass."""
        copies = self._copies
        self._copies = []
        return copies

    def _add_mirror(self, block: Block) -> Block:
        mirror = self._take()
        mirror.users = 0
        mirror.dirty = False
        block.mirrors.append(mirror)
        self._mirrors[mirror] = block
        return mirror

    def _remove_mirror(self, mirror: Block) -> Block:
        self._mirrors.pop(mirror).mirrors.remove(mirror)
        return mirror

    def _move_to_front(self, blocks: Sequence[Block], room: int) -> None:
        """Each block that lies too far back swaps places with the first one that is not among these."""
        late = [block for block in blocks if block.id >= room]
        if not late:
            return
        staying = set(blocks)
        displaced = (block for block in self._by_id[:room] if block not in staying)
        sources: list[int] = []
        targets: list[int] = []
        for block in late:
            other = next(displaced)
            sources += block.id, other.id
            targets += other.id, block.id
            block.id, other.id = other.id, block.id
            self._by_id[block.id] = block
            self._by_id[other.id] = other
        self._move(sources, targets)

    def _move(self, sources: list[int], targets: list[int]) -> None:
        for start in range(0, len(sources), MOVES_AT_ONCE):
            part = slice(start, start + MOVES_AT_ONCE)
            self._copies.append(BlockMoves(sources[part], targets[part]))

    def _insert(self, block: Block, parent: Block, key: bytes) -> Block:
        """Enter the block in the tree. If one there holds the same tokens, that one is returned instead."""
        self._unlink(block)
        twin, shared = parent.children.nearest(key)
        if twin is not None and shared == self.block_size:
            self._hold(twin)
            self._drop(block)
            return twin
        if shared * TOKEN_BYTES == len(key):
            return block  # the twin already offers all of this block's tokens
        if twin is not None and shared * TOKEN_BYTES == len(twin.key) and not twin.users:
            self._free.append(self._evict(twin))
        block.key = key
        block.parent = parent
        parent.children.add(key, block)
        return block

    def _take(self) -> Block:
        if self._free:
            block = self._free.pop()
        elif self._cached:
            block = self._evict(next(iter(self._cached)))
        else:
            block = self._remove_mirror(next(iter(self._mirrors)))
        block.users = 1
        return block

    def _hold(self, block: Block) -> None:
        block.users += 1
        self._cached.pop(block, None)

    def _drop(self, block: Block) -> None:
        block.users -= 1
        if block.mirrors and len(block.mirrors) >= block.users:
            self._free.append(self._remove_mirror(block.mirrors[-1]))
        if block.users:
            return
        if block.parent is None:
            self._free.append(block)
        else:
            self._cached[block] = None

    def _evict(self, block: Block) -> Block:
        del self._cached[block]
        self._unlink(block)
        return block

    def _unlink(self, block: Block) -> None:
        assert not block.children
        if block.parent is not None:
            block.parent.children.remove(block.key, block)
        block.key = b""
        block.parent = None
