"""Moves keys and values between a cache and tensors of [B, G, W, D], as transformers has them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.runtime.device import Runtime

from .storage import KVCache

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
    """A column without a place gets finite numbers that mean nothing."""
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
