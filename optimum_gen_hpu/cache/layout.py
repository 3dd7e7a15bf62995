"""Which tensor holds each layer's keys and values, and where in it.

In a paged cache only the main group's layers have tensors, and a page is one block in each of them. A layer
of another group is the guest of one of those layers. Its heads take some of the room that its group's pages
have in that layer's tensors, which are the same tensors and not views of them: HPU graphs do not support
writes through views.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from optimum_gen_hpu.runtime import fp8

from .groups import MAIN, CacheGroup, Reach, blocks_for


class LayerShape(NamedTuple):
    heads: int
    key_size: int
    value_size: int  # 0 for a latent, which is stored once and serves as both
    dtype: torch.dtype
    reach: Reach = Reach()
    in_fp8: bool = False  # stored as FP8 codes; `dtype` is then only what the model computes in
    stride: int = 1  # so many tokens are compressed into one entry, which the last of them stores
    chosen: int = 0  # the most entries that one query attends to, if an indexer chooses them
    index_heads: int = 0  # of the indexer whose keys these are

    @property
    def stored_dtype(self) -> torch.dtype:
        return fp8.E4M3 if self.in_fp8 else self.dtype

    @property
    def window(self) -> int | None:
        return self.reach.window

    @property
    def sizes(self) -> list[int]:
        """Of a head's key and value, or of its latent."""
        return [size for size in (self.key_size, self.value_size) if size]

    @property
    def is_latent(self) -> bool:
        return not (self.value_size or self.index_heads)

    @property
    def entry_bytes(self) -> int:
        return self.heads * sum(self.sizes) * self.stored_dtype.itemsize

    @property
    def bytes_per_token(self) -> int:
        return blocks_for(self.entry_bytes, self.stride)


class Placement(NamedTuple):
    """Layers with the same placement use the same indices, each in its own tensors."""

    group: int
    heads: int
    page_heads: int  # of this layer's size, that a page has room for in one tensor
    block_size: int
    first_head: int = 0  # counted through the pages of a block
    cells: int = 1  # of the tensor, for one head of one entry
    stride: int = 1  # as in `LayerShape`
    ranks: int = 1  # that share the layer. A rank holds the positions that leave its number as the remainder.

    @property
    def spacing(self) -> int:
        """The positions from one entry that this rank holds to the next."""
        return self.stride * self.ranks

    @property
    def block_entries(self) -> int:
        return blocks_for(self.block_size, self.spacing)


class LayerKind(NamedTuple):
    """Layers of one kind read the same blocks."""

    group: int
    reach: Reach


class Layout(NamedTuple):
    groups: Sequence[CacheGroup]
    placements: Sequence[Placement]  # by layer
    homes: Sequence[int]  # by layer: the layer whose tensors it is stored in

    @classmethod
    def plain(cls, shapes: Sequence[LayerShape], block_size: int, ranks: int = 1) -> "Layout":
        """Each layer stores every position. If `can_share`, a block may be spread over several ranks."""
        placements = [
            Placement(MAIN, shape.heads, shape.heads, block_size, stride=shape.stride, ranks=ranks)
            for shape in shapes
        ]
        return cls([CacheGroup()], placements, range(len(shapes)))

    @classmethod
    def with_rings(cls, shapes: Sequence[LayerShape], capacity: int, margin: int) -> "Layout":
        """For a dense cache. A layer with a window stores that and the `margin`, round and round."""
        plain = cls.plain(shapes, capacity)
        placements = [
            placement._replace(block_size=min(ring_size(shape.window or capacity, margin), capacity))
            for placement, shape in zip(plain.placements, shapes, strict=True)
        ]
        return plain._replace(placements=placements)

    @classmethod
    def with_groups(cls, shapes: Sequence[LayerShape], block_size: int) -> "Layout":
        """For a paged cache. A layer that fits no page stays in the main group."""
        widest = max(shapes, key=lambda shape: (shape.window or math.inf, shape.chosen))
        hosts = [layer for layer, shape in enumerate(shapes) if shape == widest]
        guests = Counter(shape for shape in shapes if shape.window != widest.window and _fits(shape, widest))
        cell = math.gcd(widest.key_size, *(shape.key_size for shape in guests))
        groups = [CacheGroup(Reach(widest.window))]
        placements = list(cls.plain(shapes, block_size).placements)
        homes = list(range(len(shapes)))
        for host in hosts:
            placements[host] = placements[host]._replace(cells=widest.key_size // cell)
        for guest, count in guests.items():
            page_heads = widest.heads * widest.key_size // guest.key_size
            placement = Placement(len(groups), guest.heads, page_heads, block_size, 0, guest.key_size // cell)
            for number, layer in enumerate(layer for layer, shape in enumerate(shapes) if shape == guest):
                turn, host = divmod(number, len(hosts))
                placements[layer] = placement._replace(first_head=turn * guest.heads)
                homes[layer] = hosts[host]
            heads = blocks_for(count, len(hosts)) * guest.heads
            groups.append(CacheGroup(guest.reach, blocks_for(heads, page_heads)))
        return cls(groups, placements, homes)

    @property
    def owners(self) -> list[int]:
        """The layers that have tensors."""
        return sorted(set(self.homes))

    def block_bytes(self, shapes: Sequence[LayerShape]) -> int:
        """Of a page, or of a row of a dense cache."""
        return sum(shapes[layer].entry_bytes * self.placements[layer].block_entries for layer in self.owners)


def can_share(shapes: Sequence[LayerShape]) -> bool:
    """Whether every rank would store the same for every token, as with latents and an indexer's keys."""
    return bool(shapes) and all(
        shape.stride == 1 and not (shape.value_size or shape.window) for shape in shapes
    )


# A ring's size is a multiple of this, so that its tokens can be fetched in runs.
_RING_STEP = 128


def ring_size(window: int, margin: int) -> int:
    return blocks_for(window + margin, _RING_STEP) * _RING_STEP


def _fits(guest: LayerShape, host: LayerShape) -> bool:
    """Whether whole heads of the guest fill the host's tensors, for keys and values alike."""
    is_alike = guest.key_size * host.value_size == host.key_size * guest.value_size
    fills = host.heads * host.key_size % guest.key_size == 0
    return guest.stored_dtype == host.stored_dtype and is_alike and fills and host.stride == 1
