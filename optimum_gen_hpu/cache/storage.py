"""The persistent tensors that hold keys and values, and copies to and from transformers' layout."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.runtime import fp8
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.tracing import end_region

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
    in_fp8: bool = False  # stored as FP8 codes; `dtype` is then only what the model computes in

    @property
    def stored_dtype(self) -> torch.dtype:
        return fp8.E4M3 if self.in_fp8 else self.dtype

    @property
    def window(self) -> int | None:
        return self.reach.window

    @property
    def bytes_per_token(self) -> int:
        return self.heads * (self.key_size + self.value_size) * self.stored_dtype.itemsize


class Stored(NamedTuple):
    """Keys or values of [..., L, D], as the cache holds them."""

    tensor: Tensor
    scale: Tensor | None  # [1], for FP8 codes
    dtype: torch.dtype  # of their values

    @classmethod
    def plain(cls, states: Tensor) -> "Stored":
        return cls(states, None, states.dtype)

    def select(self, blocks: Tensor | slice) -> "Stored":
        """A slice copies nothing."""
        if isinstance(blocks, slice):
            return self._replace(tensor=self.tensor[blocks])
        return self._replace(tensor=self.tensor.index_select(0, blocks))

    def widened(self) -> Tensor:
        return self.tensor if self.scale is None else fp8.decode(self.tensor, self.scale, self.dtype)

    def scores(self, queries: Tensor) -> Tensor:
        """The queries' products with these keys. Widening FP8 first would move more bytes than 16 bits do."""
        if self.scale is not None:
            return fp8.matmul(queries, self.tensor, self.scale, transposed=True)
        return queries @ self.tensor.to(queries.dtype).transpose(-2, -1)

    def mixed(self, weights: Tensor) -> Tensor:
        """The weighted sums of these values. The weights must not be negative."""
        if self.scale is not None:
            return fp8.matmul(weights, self.tensor, self.scale, transposed=False, is_signed=False)
        return weights.to(self.dtype) @ self.tensor


class KVCache:
    """Per layer, keys and values of [blocks, heads, block_size, size].

    A paged cache has many small blocks. A dense one has a single block for each row, as long as the row.

    Each tensor is kept flat, as cells of `size` numbers, so that one `index_copy_` on the tensor itself can
    write anywhere: HPU graphs do not support writes through views. Padding is written to a spare cell.

    An FP8 cache has `scales`: for each layer, a [1] tensor for its keys and one for its values.
    """

    def __init__(
        self,
        shapes: Sequence[LayerShape],
        blocks: int,
        block_size: int,
        paged: bool,
        device: torch.device,
        scales: Sequence[Sequence[Tensor]] = (),
    ) -> None:
        self._scales = scales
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
            dtype = shape.stored_dtype
            self.layers.append([torch.zeros(cells, size, dtype=dtype, device=device) for size in sizes])
            end_region()

    def stored(self, layer: int, part: int, tensor: Tensor) -> Stored:
        """Pair any selection from the layer's keys or values with their scale."""
        return Stored(tensor, self._scales[layer][part] if self._scales else None, self.shapes[layer].dtype)

    def narrow(self, layer: int, part: int, states: Tensor) -> Tensor:
        """These keys or values in the dtype that the layer stores."""
        if self._scales:
            return fp8.encode(states, self._scales[layer][part])
        return states.to(self.shapes[layer].dtype)

    def rounded(self, layer: int, part: int, states: Tensor) -> Tensor:
        return self.stored(layer, part, self.narrow(layer, part, states)).widened()

    def as_blocks(self, layer: int, part: int) -> Tensor:
        """A view of [blocks, heads, block_size, size]. `part` is KEYS or VALUES."""
        flat = self.layers[layer][part]
        whole_blocks = flat if self.paged else flat[:-1]
        return whole_blocks.view(-1, self.shapes[layer].heads, self.block_size, flat.shape[1])

    def cells(self, heads: int, blocks: Tensor, offsets: Tensor) -> Tensor:
        """[B, heads, N] places in a flat tensor, for [B, N] or [B, 1] blocks and [B, N] offsets in them."""
        head_blocks = blocks[:, None, :] * heads + torch.arange(heads, device=blocks.device)[:, None]
        return head_blocks * self.block_size + offsets[:, None, :]

    def spare_cell(self, heads: int) -> int:
        return self.blocks * heads * self.block_size

    def move_blocks(self, numbers: Tensor) -> None:
        """`numbers` is [2, N]: the sources, then the destinations."""
        sources, destinations = numbers
        offsets = torch.arange(self.block_size, device=numbers.device).expand(len(destinations), -1)
        all_heads = {shape.heads for shape in self.shapes}
        cells = {heads: self.cells(heads, destinations[:, None], offsets).flatten() for heads in all_heads}
        for layer, shape in enumerate(self.shapes):
            end_region()
            for part, flat in enumerate(self.layers[layer]):
                moved = self.as_blocks(layer, part).index_select(0, sources)
                flat.index_copy_(0, cells[shape.heads], moved.flatten(0, 2))

    def copy_block(self, numbers: Tensor) -> None:
        """`numbers` is [3]: the source, the destination, and the tokens to copy. The rest become zero."""
        source, destination, count = numbers.split(1)
        offsets = torch.arange(self.block_size, device=numbers.device)
        unused = offsets[:, None] >= count
        all_heads = {shape.heads for shape in self.shapes}
        cells = {heads: self.cells(heads, destination[None], offsets[None]).flatten() for heads in all_heads}
        for layer, shape in enumerate(self.shapes):
            end_region()
            for part, flat in enumerate(self.layers[layer]):
                block = self.stored(layer, part, self.as_blocks(layer, part).index_select(0, source))
                kept = self.narrow(layer, part, block.widened().masked_fill(unused, 0))
                flat.index_copy_(0, cells[shape.heads], kept.flatten(0, 2))


Layers = Sequence[Sequence[Tensor]]  # by layer: its keys and its values, or its latent


class Places(NamedTuple):
    """Where in a cache the token of each of [B, W] columns lies."""

    blocks: np.ndarray
    offsets: np.ndarray
    real: np.ndarray  # the other columns have no place

    @classmethod
    def of_rows(
        cls, is_token: np.ndarray, counts: Sequence[int], blocks: Sequence[Sequence[int]], block_size: int
    ) -> "Places":
        """For the first `counts` of the tokens that [B, W] `is_token` marks in each row."""
        positions = is_token.cumsum(1) - 1
        real = is_token & (positions < np.array(counts)[:, None])
        positions = positions * real
        ids = [
            np.array(own, np.int64)[line // block_size] for own, line in zip(blocks, positions, strict=True)
        ]
        return cls(np.stack(ids), positions % block_size, real)

    def window(self, start: int, rows: int, width: int) -> "Places":
        """[rows, width] from a column on, padded with columns that have no place."""
        parts = (array[:, start : start + width] for array in self)
        return Places(*(np.pad(part, [(0, rows - len(part)), (0, width - part.shape[1])]) for part in parts))


def read_tokens(cache: KVCache, places: Places, runtime: Runtime) -> Layers:
    """Copy tokens out, as [B, heads, W, size]. A column without a place gets finite numbers of no meaning."""
    rows, width = places.real.shape
    cells = {
        heads: _cells(cache, heads, places, runtime) for heads in {shape.heads for shape in cache.shapes}
    }
    layers = []
    for layer, shape in enumerate(cache.shapes):
        runtime.flush()
        parts = (cache.stored(layer, part, flat) for part, flat in enumerate(cache.layers[layer]))
        selected = (stored.select(cells[shape.heads]).widened() for stored in parts)
        layers.append([states.view(rows, shape.heads, width, -1) for states in selected])
    return layers


def write_tokens(
    cache: KVCache, places: Places, layers: Layers, starts: Sequence[int], runtime: Runtime
) -> None:
    """A layer's tensors begin at its column of `starts`: a sliding layer may have kept only its last."""
    cells: dict[tuple[int, ...], Tensor] = {}
    for layer, (parts, given, start) in enumerate(zip(cache.layers, layers, starts, strict=True)):
        rows, heads, width, _ = given[0].shape
        key = start, rows, heads, width
        if key not in cells:
            cells[key] = _cells(cache, heads, places.window(start, rows, width), runtime)
        runtime.flush()
        for part, (flat, states) in enumerate(zip(parts, given, strict=True)):
            lines = states.to(flat.device).reshape(-1, flat.shape[1])
            flat.index_copy_(0, cells[key], cache.narrow(layer, part, lines))


def _cells(cache: KVCache, heads: int, places: Places, runtime: Runtime) -> Tensor:
    blocks, offsets, real = map(runtime.start_upload, places)
    return torch.where(real[:, None], cache.cells(heads, blocks, offsets), cache.spare_cell(heads)).flatten()
