"""The persistent tensors that hold keys and values."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.tracing import end_region

KEYS, VALUES = 0, 1


class Reach(NamedTuple):
    """How far back a layer attends."""

    window: int | None = None  # positions, a token's own included; None for all of them
    chunked: bool = False  # the window does not slide: it starts at a multiple of its size


class LayerShape(NamedTuple):
    heads: int
    key_size: int
    value_size: int  # 0 for a latent, which is stored once and serves as both
    dtype: torch.dtype
    reach: Reach = Reach()

    @property
    def window(self) -> int | None:
        return self.reach.window

    @property
    def bytes_per_token(self) -> int:
        return self.heads * (self.key_size + self.value_size) * self.dtype.itemsize


class KVCache:
    """Per layer, keys and values of [blocks, heads, block_size, size].

    A paged cache has many small blocks. A dense one has a single block for each row, as long as the row.

    Each tensor is kept flat, as cells of `size` numbers, so that one `index_copy_` on the tensor itself can
    write anywhere: HPU graphs do not support writes through views. Padding is written to a spare cell.
    """

    def __init__(
        self, shapes: Sequence[LayerShape], blocks: int, block_size: int, paged: bool, device: torch.device
    ) -> None:
        self.shapes = shapes
        self.blocks = blocks
        self.block_size = block_size
        self.paged = paged
        self.layers: list[list[Tensor]] = []
        for shape in shapes:
            # With a whole spare block, a paged cache is gathered from without being sliced first.
            spare = shape.heads * block_size if paged else 1
            cells = blocks * shape.heads * block_size + spare
            sizes = filter(None, (shape.key_size, shape.value_size))
            self.layers.append([torch.zeros(cells, size, dtype=shape.dtype, device=device) for size in sizes])
            end_region()

    def as_blocks(self, layer: int, part: int) -> Tensor:
        """A view of [blocks, heads, block_size, size]. `part` is KEYS or VALUES."""
        flat = self.layers[layer][part]
        whole_blocks = flat if self.paged else flat[:-1]
        return whole_blocks.view(-1, self.shapes[layer].heads, self.block_size, flat.shape[1])

    def cells(self, heads: int, blocks: Tensor, offsets: Tensor) -> Tensor:
        """[B, heads, N] places in a flat tensor, for [B, N] or [B, 1] blocks and [B, N] offsets in them."""
        lanes = blocks[:, None, :] * heads + torch.arange(heads, device=blocks.device)[:, None]
        return lanes * self.block_size + offsets[:, None, :]

    def spare_cell(self, heads: int) -> int:
        return self.blocks * heads * self.block_size

    def copy_block(self, numbers: Tensor) -> None:
        """`numbers` is [3]: the source, the target, and how many tokens to copy. The rest become zero."""
        source, target, count = numbers.split(1)
        offsets = torch.arange(self.block_size, device=numbers.device)
        unused = offsets[:, None] >= count
        all_heads = {shape.heads for shape in self.shapes}
        cells = {heads: self.cells(heads, target[None], offsets[None]).flatten() for heads in all_heads}
        for layer, shape in enumerate(self.shapes):
            end_region()
            for part, flat in enumerate(self.layers[layer]):
                block = self.as_blocks(layer, part).index_select(0, source)
                flat.index_copy_(0, cells[shape.heads], block.masked_fill(unused, 0).flatten(0, 2))
