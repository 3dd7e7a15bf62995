"""Which blocks each sequence holds, and which are kept for later ones. No tensors.

Sequences share whole blocks. To share part of one, a sequence copies that part, so a block has one writer at
most. The device runs the pool's copies and the passes in order, so a page may be given to its next owner
while a pass that reads it is still in flight.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from .allocator import Allocator, HostMemory
from .copies import Copy, Discard, PageCopy, Reload, StateCopy
from .groups import MAIN, CacheGroup, blocks_for
from .prefixes import TOKEN_BYTES, as_key
from .tree import Block, CachedPrefix, Node, detach, find_prefix


@dataclass(frozen=True)
class PoolSizes:
    pages: int
    block_size: int
    groups: Sequence[CacheGroup] = (CacheGroup(),)
    snapshot_lines: range | None = None  # None for a model without recurrent layers
    host_bytes: int = 0
    page_bytes: int = 0
    snapshot_bytes: int = 0


@dataclass(eq=False)
class BlockTable:
    """One sequence's blocks. A group that has a window gives up its first ones."""

    node: Node  # of its last whole block that has been published
    published: int  # tokens
    firsts: list[int]  # by group: the index of the first block that it holds
    blocks: list[list[Block]]  # by group
    # Spans of positions from which later sequences are likely to resume, and which need their windows.
    resume_points: list[range] = field(default_factory=list)
    offloaded: list[Block] = field(default_factory=list)  # of its prefix, which may be on the host alone
    borrowed: list[int] = field(default_factory=list)  # the groups whose last block it has yet to copy

    @property
    def is_loaded(self) -> bool:
        return not (self.offloaded or self.borrowed)

    def end(self, group: int) -> int:
        """The index of the next block."""
        return self.firsts[group] + len(self.blocks[group])

    def page_ids(self, group: int) -> list[int]:
        return [page for block in self.blocks[group] for page in block.pages]


class BlockPool:
    def __init__(self, sizes: PoolSizes, dirty: bool = False) -> None:
        """A `dirty` pool takes over from another, and knows nothing of what that one has left."""
        self.sizes = sizes
        self._copies: list[Copy] = [Discard()] if dirty and sizes.host_bytes else []
        self.pages = Allocator(range(sizes.pages))
        self.snapshots = Allocator(sizes.snapshot_lines or range(0))
        self.host = HostMemory(sizes.host_bytes, sizes.page_bytes, sizes.snapshot_bytes, self._copies)
        self.root = Node()
        # Free pages that may hold NaN, which no mask hides, because 0 x NaN is NaN.
        self._dirty = set(range(sizes.pages) if dirty else ())

    def take_copies(self) -> list[Copy]:
        """What the device must do, in this order, before the next pass."""
        copies = self._copies.copy()
        self._copies.clear()
        return copies

    def forget(self) -> None:
        """Empty the tree. No block may be in use."""
        for block in [*self.pages.owners.values(), *self.snapshots.owners.values(), *self.host.evictable]:
            self._delete(block)

    # A sequence's start

    def find(self, key: bytes) -> CachedPrefix:
        sizes = self.sizes
        return find_prefix(self.root, key, sizes.groups, sizes.block_size, sizes.snapshot_lines is not None)

    def pages_to_start(self, prefix: CachedPrefix, tokens: int, fed: int) -> int:
        """Of the available ones, for a prompt of so many tokens that is `fed` so many at a time."""
        size = self.sizes.block_size
        total = 0
        for number, group in enumerate(self.sizes.groups):
            whole = prefix.nodes[group.keeps.oldest(prefix.tokens) // size : prefix.tokens // size]
            unused = sum(not (node.blocks[number].users and node.blocks[number].pages) for node in whole)
            new = blocks_for(tokens, size) - prefix.tokens // size
            total += group.pages * min(unused + new, group.keeps.most_blocks(tokens, fed, size))
        return total

    def pages_to_go_on(self, table: BlockTable, tokens: int, fed: int) -> int:
        """The same, for a prompt that has started."""
        size = self.sizes.block_size
        total = 0
        for number, group in enumerate(self.sizes.groups):
            absent = sum(block.key == number and not block.pages for block in table.offloaded)
            absent += number in table.borrowed and table.blocks[number][-1].users > 1
            room = group.keeps.most_blocks(tokens, fed, size) - len(table.blocks[number])
            total += group.pages * (absent + max(min(blocks_for(tokens, size) - table.end(number), room), 0))
        return total

    def open(self, prefix: CachedPrefix, state_line: int) -> BlockTable:
        """A table that begins with the prefix. It must be loaded before a pass can use it."""
        size = self.sizes.block_size
        whole = prefix.tokens // size
        table = BlockTable(prefix.nodes[whole - 1] if whole else self.root, prefix.tokens, [], [])
        table.node.users += 1
        for number, group in enumerate(self.sizes.groups):
            first = group.keeps.oldest(prefix.tokens) // size
            blocks = [node.blocks[number] for node in prefix.nodes[first : blocks_for(prefix.tokens, size)]]
            for block in blocks:
                self._hold(block)
            table.firsts.append(first)
            table.blocks.append(blocks)
            table.offloaded += [block for block in blocks if not block.pages]
            table.borrowed += [number] if prefix.tokens % size else []
        if (snapshot := prefix.snapshot) is not None:
            self._hold(snapshot)
            if snapshot.pages:
                self._copies.append(StateCopy(snapshot.pages[0], state_line))
            else:
                self._copies.append(Reload(state_line, True, snapshot.host_keys[0]))
            # A conversation that has only grown will not come back to it.
            self._drop(snapshot, is_expendable=not prefix.is_branch)
        return table

    def load(self, table: BlockTable, most_pages: int) -> int:
        """Go on with making the table's prefix ready. Returns the pages that it has asked the host for."""
        loaded = 0
        while table.offloaded:
            block = table.offloaded[-1]
            if not block.pages:
                if loaded >= most_pages or len(block.host_keys) > self.pages.available:
                    return loaded
                self._give_pages(block, len(block.host_keys))
                for page, key in zip(block.pages, block.host_keys, strict=True):
                    self._copies.append(Reload(page, False, key))
                self.host.note_reload(block)
                loaded += len(block.pages)
            table.offloaded.pop()
        while table.borrowed and self._copy_last_block(table, table.borrowed[-1]):
            table.borrowed.pop()
        return loaded

    def _copy_last_block(self, table: BlockTable, group: int) -> bool:
        source = table.blocks[group][-1]
        if self.pages.available >= len(source.pages):
            target = self._new_block(group)
        elif source.users == 1:  # with nothing else left, the source itself becomes the target
            target = source
        else:
            return False
        tokens = table.published % self.sizes.block_size
        for pages in zip(source.pages, target.pages, strict=True):
            self._copies.append(PageCopy(*pages, tokens, group))
        if target is source:
            self._unpublish(source)
            source.is_dirty = False
        else:
            self._drop(source)
        table.blocks[group][-1] = target
        return True

    # While it runs

    def extend(self, table: BlockTable, tokens: int) -> bool:
        """Make room for so many tokens in all. False, and no change, if they do not fit now."""
        new = blocks_for(tokens, self.sizes.block_size) - table.end(MAIN)
        if new * sum(group.pages for group in self.sizes.groups) > self.pages.available:
            return False
        for group, blocks in enumerate(table.blocks):
            blocks += (self._new_block(group) for _ in range(new))
        return True

    def publish(self, table: BlockTable, keys: Sequence[int], end: int) -> None:
        """Let others reuse the keys and values up to `end`, which are known to be finite."""
        size = self.sizes.block_size
        for index in range(table.published // size, blocks_for(end, size)) if end > table.published else ():
            key = as_key(keys[index * size : min((index + 1) * size, end)])
            if len(key) == size * TOKEN_BYTES:
                self._publish_whole(table, index, key)
            else:
                self._publish_part(table, index, key)
        table.published = max(table.published, end)

    def _publish_whole(self, table: BlockTable, index: int, key: bytes) -> None:
        """Where the device has another block with the same tokens, the table takes that one."""
        parent = table.node
        self._clear_way(table, index, key)
        node = table.node = parent.child(key)
        node.users += 1
        parent.users -= 1
        for group, blocks in enumerate(table.blocks):
            place = index - table.firsts[group]
            twin = node.blocks.get(group)
            if twin is not None and twin.pages:
                self._hold(twin)
                self._drop(blocks[place])
                blocks[place] = twin
            elif twin is None or not twin.users:  # or else a sequence is waiting for it to be reloaded
                if twin is not None:
                    self._delete(twin)
                node.attach(blocks[place])

    def _publish_part(self, table: BlockTable, index: int, key: bytes) -> None:
        twin, shared = table.node.children.nearest(key)
        groups = range(len(self.sizes.groups))
        if twin and shared * TOKEN_BYTES == len(key) and all(group in twin.blocks for group in groups):
            return  # the twin already offers all of these tokens
        self._clear_way(table, index, key)
        node = table.node.child(key)
        for block in _blocks_at(table, index):
            if block.key not in node.blocks:
                node.attach(block)

    def _clear_way(self, table: BlockTable, index: int, key: bytes) -> None:
        """Take out of the tree what offers only the start of this block's tokens."""
        for block in _blocks_at(table, index):
            detach(block)
        shorter, shared = table.node.children.nearest(key)
        if shorter is not None and shared * TOKEN_BYTES == len(shorter.key) < len(key):
            for block in [block for block in shorter.blocks.values() if not block.users]:
                self._delete(block)

    def slide(self, table: BlockTable, position: int) -> bool:
        """Give up the blocks that no token from this position on sees. Returns whether there were any."""
        before = sum(table.firsts)
        size = self.sizes.block_size
        for number, (group, blocks) in enumerate(zip(self.sizes.groups, table.blocks, strict=True)):
            first = table.firsts[number]
            passed = range(first, group.keeps.oldest(position) // size)
            for index, block in zip(passed, blocks, strict=False):
                # A long prompt passes through many windows, which must not push other prefixes out.
                is_wanted = any(
                    group.keeps.oldest(point.start) // size <= index < blocks_for(point.stop, size)
                    for point in table.resume_points
                )
                self._drop(block, is_expendable=not is_wanted)
            del blocks[: len(passed)]
            table.firsts[number] += len(passed)
        return sum(table.firsts) > before

    def take_snapshot(self, state_line: int, evicts_cached: bool = True) -> Block | None:
        """A copy of the states in this line, if there is room. Pass it to `publish_snapshot`."""
        lines = self.snapshots
        if not (lines.free or lines.expendable or (evicts_cached and lines.cached)):
            return None
        snapshot = Block(b"", users=1)
        self._give_pages(snapshot, 1)
        self._copies.append(StateCopy(state_line, snapshot.pages[0]))
        return snapshot

    def publish_snapshot(
        self, table: BlockTable, keys: Sequence[int], snapshot: Block, end: int, is_expendable: bool = False
    ) -> None:
        """It follows `end` tokens, and is dropped unless the table has published just those."""
        if end == table.published:
            snapshot.key = as_key(keys[end - end % self.sizes.block_size : end])
            if (twin := table.node.blocks.get(snapshot.key)) is not None:
                is_expendable = is_expendable and twin in self.snapshots.expendable
                self._delete(twin)
            table.node.attach(snapshot)
        self._drop(snapshot, is_expendable)

    def line_up(self, blocks: Sequence[Block], room: int) -> bool:
        """Move these blocks of the main group into the first `room` pages. Returns whether any has moved.

        A step can then read them in place. Moving a block once costs about as much as one gather of it.
        """
        moves = self.pages.move_to_front(blocks, room)
        for move in moves:
            dirty = [target for source, target in zip(*move, strict=True) if source in self._dirty]
            self._dirty.difference_update(move.sources)
            self._dirty.update(dirty)
        self._copies += moves
        return bool(moves)

    def close(self, table: BlockTable, clean_tokens: int | None = None) -> None:
        """Give up the blocks. With `clean_tokens`, the positions from there on may hold NaN."""
        # The last blocks are evicted first, since the others are of use without them.
        for index in reversed(range(min(table.firsts), table.end(MAIN))):
            for block in _blocks_at(table, index):
                if clean_tokens is not None and index >= clean_tokens // self.sizes.block_size:
                    self._unpublish(block)
                    block.is_dirty = True
                self._drop(block)
        table.node.users -= 1
        table.node.prune()

    # Blocks

    def _allocator(self, block: Block) -> Allocator:
        return self.snapshots if block.is_snapshot else self.pages

    def _new_block(self, group: int) -> Block:
        block = Block(group, users=1)
        self._give_pages(block, self.sizes.groups[group].pages)
        return block

    def _give_pages(self, block: Block, count: int) -> None:
        allocator = self._allocator(block)
        while len(allocator.free) < count:
            self._evict(next(iter(allocator.expendable or allocator.cached)))
        allocator.give(block, count)
        for page in self._dirty.intersection(block.pages) if allocator is self.pages else ():
            self._copies.append(PageCopy(page, page, 0))
            self._dirty.remove(page)

    def _evict(self, block: Block) -> None:
        allocator = self._allocator(block)
        given_up = self.host.keep(block) if block.host_keys or block not in allocator.expendable else []
        allocator.take_back(block)
        for each in (*given_up, block):
            if not (each.pages or each.host_keys):
                detach(each)

    def _hold(self, block: Block) -> None:
        block.users += 1
        self._allocator(block).uncache(block)
        self.host.evictable.pop(block, None)

    def _drop(self, block: Block, is_expendable: bool = False) -> None:
        block.users -= 1
        if block.users:
            return
        if block.node is None:
            self._dirty.update(block.pages if block.is_dirty else ())
            self._delete(block)
        elif block.pages:
            self._allocator(block).cache(block, is_expendable)
        else:
            self.host.evictable[block] = None

    def _unpublish(self, block: Block) -> None:
        detach(block)
        self.host.discard(block)

    def _delete(self, block: Block) -> None:
        self._unpublish(block)
        self._allocator(block).take_back(block)


def _blocks_at(table: BlockTable, index: int) -> Iterator[Block]:
    """Those that the table still holds."""
    for first, blocks in zip(table.firsts, table.blocks, strict=True):
        if index >= first:
            yield blocks[index - first]
