"""The prefix tree, in which a path from the root spells a prefix, with the blocks of each. No tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .groups import CacheGroup, blocks_for
from .prefixes import TOKEN_BYTES, PrefixIndex

WORTH_REUSING = 16  # tokens; a shorter prefix costs less to compute than to copy or to wait for


@dataclass(eq=False, slots=True)
class Block:
    """One group's keys and values for a block of positions, or a snapshot of the recurrent states."""

    key: int | bytes  # its group, or for a snapshot the tokens that follow its node
    pages: list[int] = field(default_factory=list)  # for a snapshot, its line; empty if only the host has it
    users: int = 0
    node: Node | None = None  # its place in the prefix tree, once its contents are known to be finite
    host_keys: Sequence[int] = ()  # by page
    is_dirty: bool = False  # it may hold NaN

    @property
    def is_snapshot(self) -> bool:
        return isinstance(self.key, bytes)


@dataclass(eq=False, slots=True)
class Node:
    """Up to a block of tokens. Only a node with a whole block of them has children or snapshots."""

    key: bytes = b""
    parent: Node | None = None
    children: PrefixIndex[Node] = field(default_factory=PrefixIndex)
    blocks: dict[int | bytes, Block] = field(default_factory=dict)  # by their keys
    users: int = 0  # the sequences that will publish their next block under it

    def child(self, key: bytes) -> Node:
        """It is made if there is none."""
        node, _ = self.children.nearest(key)
        if node is None or node.key != key:
            node = Node(key, self)
            self.children.add(key, node)
        return node

    def attach(self, block: Block) -> None:
        self.blocks[block.key] = block
        block.node = self

    def prune(self) -> None:
        """Leave the tree if nothing needs this node, and let the parent do the same."""
        node = self
        while node.parent is not None and not (node.blocks or node.children or node.users):
            parent = node.parent
            parent.children.remove(node.key, node)
            node.parent = None
            node = parent


def detach(block: Block) -> None:
    node = block.node
    if node is not None:
        del node.blocks[block.key]
        block.node = None
        node.prune()


class CachedPrefix(NamedTuple):
    tokens: int  # that a sequence can resume after
    known: int  # that the tree has seen. It is more where a window or a recurrent state is lacking.
    is_branch: bool  # an earlier sequence went on differently from the `known` tokens
    nodes: list[Node]  # one for each block of the `known` tokens
    snapshot: Block | None = None


def find_prefix(
    root: Node, key: bytes, groups: Sequence[CacheGroup], block_size: int, is_recurrent: bool
) -> CachedPrefix:
    """The longest prefix of these tokens for which every layer has all that it needs to go on."""
    block_bytes = block_size * TOKEN_BYTES
    nodes: list[Node] = []
    while True:
        start = len(nodes) * block_bytes
        node, shared = (nodes[-1] if nodes else root).children.nearest(key[start : start + block_bytes])
        if node is None or shared < block_size:
            break
        nodes.append(node)
    is_branch = len(node.key) > shared * TOKEN_BYTES if node else bool(nodes and nodes[-1].children)
    known = len(nodes) * block_size
    edges = range(known, 0, -block_size)
    if node is not None and known + shared >= WORTH_REUSING:
        known += shared
        nodes.append(node)

    # By group: how many of the first so many nodes lack its block.
    lacking = [
        list(itertools.accumulate((group not in node.blocks for node in nodes), initial=0))
        for group in range(len(groups))
    ]
    candidates = (
        _snapshots([root, *nodes], key, block_size) if is_recurrent else dict.fromkeys([known, *edges])
    )
    for tokens in sorted(candidates, reverse=True):
        if tokens <= known and all(
            counts[group.keeps.oldest(tokens) // block_size] == counts[blocks_for(tokens, block_size)]
            for group, counts in zip(groups, lacking, strict=True)
        ):
            return CachedPrefix(tokens, known, is_branch, nodes, candidates[tokens])
    return CachedPrefix(0, known, is_branch, nodes)


def _snapshots(path: Sequence[Node], key: bytes, block_size: int) -> dict[int, Block | None]:
    """Those that follow a prefix of the key, by its length."""
    return {
        depth * block_size + len(tail) // TOKEN_BYTES: block
        for depth, node in enumerate(path)
        for tail, block in node.blocks.items()
        if isinstance(tail, bytes) and key.startswith(tail, depth * block_size * TOKEN_BYTES)
    }
