"""The persistent key and value cache, with a write position per row."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .batch import Batch


class LayerShape(NamedTuple):
    heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype

    @property
    def bytes_per_token(self) -> int:
        return self.heads * (self.key_size + self.value_size) * self.dtype.itemsize


class Store(Protocol):
    """Where a forward pass puts its keys and values, both [B, heads, Q, size]."""

    def update(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store them, and return the keys and values to attend over."""


class ShapeProbe:
    """A store that only notes shapes. Configs describe them in too many ways to be read."""

    def __init__(self) -> None:
        self.shapes: list[LayerShape] = []

    def update(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.shapes.append(LayerShape(keys.shape[1], keys.shape[3], values.shape[3], values.dtype))
        return keys, values


class KVCache:
    """Per layer, keys and values of [slots, heads, capacity, size].

    Each is kept flat, so that one `index_copy_` on the tensor itself writes a different column in every
    row: HPU graphs do not support writes through views. A spare last cell takes the writes of padding.
    """

    def __init__(self, shapes: Sequence[LayerShape], slots: int, capacity: int, device: torch.device) -> None:
        self.shapes, self.slots, self.capacity = shapes, slots, capacity
        self.layers = [
            [
                torch.zeros(slots * shape.heads * capacity + 1, size, dtype=shape.dtype, device=device)
                for size in (shape.key_size, shape.value_size)
            ]
            for shape in shapes
        ]

    def rows(self, flat: Tensor) -> Tensor:
        """One of `layers` as [slots, heads, capacity, size]."""
        return flat[:-1].view(self.slots, -1, self.capacity, flat.shape[1])

    def copy(self, source: Tensor, target: Tensor, count: Tensor, length: int) -> None:
        """Copy a slot's first `count` columns, and zero the rest up to `length`. The tensors are [1]."""
        columns = torch.arange(length, device=source.device)
        for layer, shape in zip(self.layers, self.shapes, strict=True):
            lanes = target * shape.heads + torch.arange(shape.heads, device=source.device)
            cells = (lanes[:, None] * self.capacity + columns).flatten()
            for flat in layer:
                kept = self.rows(flat)[:, :, :length].index_select(0, source)
                flat.index_copy_(0, cells, kept.masked_fill(columns[:, None] >= count, 0).flatten(0, 2))


class CacheAccess:
    """The cache as one forward pass sees it."""

    def __init__(self, cache: KVCache, batch: Batch) -> None:
        self._cache, self._batch = cache, batch
        self._cells: dict[int, Tensor] = {}

    def update(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.write(layer, 0, keys)
        self.write(layer, 1, values)
        return (keys, values) if self._batch.fresh else (self.read(layer, 0), self.read(layer, 1))

    def write(self, layer: int, part: int, states: Tensor) -> None:
        """`part` is 0 for keys and 1 for values."""
        flat, heads = self._cache.layers[layer][part], states.shape[1]
        if heads not in self._cells:
            self._cells[heads] = self._find_cells(heads)
        flat.index_copy_(0, self._cells[heads], states.reshape(-1, flat.shape[1]).to(flat.dtype))

    def read(self, layer: int, part: int) -> Tensor:
        batch = self._batch
        rows = self._cache.rows(self._cache.layers[layer][part])[:, :, : batch.length]
        return rows[: batch.tokens.shape[0]] if batch.slots is None else rows.index_select(0, batch.slots)

    def _find_cells(self, heads: int) -> Tensor:
        batch, cache, device = self._batch, self._cache, self._batch.tokens.device
        slots = torch.arange(batch.tokens.shape[0], device=device) if batch.slots is None else batch.slots
        lanes = slots[:, None, None] * heads + torch.arange(heads, device=device)[:, None]  # [B, heads, 1]
        cells = lanes * cache.capacity + batch.positions[:, None, :]
        return torch.where(batch.real[:, None, :], cells, cache.slots * heads * cache.capacity).flatten()
