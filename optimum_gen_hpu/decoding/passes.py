"""The forward passes over one KV cache: prefill, and the decode step's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..models.adapter import Adapter, ModelOptions
from ..models.batch import Batch
from ..models.kv_cache import CacheAccess, KVCache
from ..models.seq2seq import Source
from ..runtime.device import Runtime
from ..sampling.lookup import draft_tokens
from .row import Variant
from .shapes import Chunk, Shape
from .state import State
from .step import Forward

_PACKED = 4  # columns before the tokens: the cache slot, the state slot to answer, start, token count


def pack(chunks: Sequence[Chunk], shape: Shape, spare: int) -> np.ndarray:
    """Everything that a prefill needs, in one upload."""
    packed = np.zeros((shape.rows, _PACKED + shape.width), np.int64)
    packed[:, 1] = spare
    for line, (slot, tokens, start, is_last) in zip(packed, chunks, strict=False):
        line[:_PACKED] = slot, slot if is_last else spare, start, len(tokens)
        line[_PACKED : _PACKED + len(tokens)] = tokens
    return packed


class Passes:
    def __init__(self, runtime: Runtime, adapter: Adapter, slots: int, capacity: int, source: int) -> None:
        self._adapter, self._device = adapter, runtime.device
        with runtime.launch():
            self.cache = KVCache(adapter.cache_shapes, slots, capacity, runtime.device)
            self.source = Source(adapter.cache_shapes, slots, source, runtime.device) if source else None
            self.state = State(runtime, slots, capacity)
            self.state.allocate(Variant())

    def prefill(
        self, length: int, options: ModelOptions, packed: Tensor, embeds: Tensor | None = None
    ) -> Forward:
        slots, answered, start, count = packed[:, :_PACKED].unbind(1)
        tokens = packed[:, _PACKED:].contiguous()
        columns, fresh = torch.arange(tokens.shape[1], device=self._device), tokens.shape[1] == length
        positions, real = start[:, None] + columns, columns < count[:, None]
        batch = Batch(tokens, positions, real, length, slots, fresh, (count - 1).clamp(min=0), embeds)
        return Forward(self._forward(batch, options), answered.clone())

    def step(self, shape: Shape, options: ModelOptions, longest_match: int) -> Forward:
        slots, drafts = torch.arange(shape.rows, device=self._device), None
        progress = self.state.progress(slots, Variant())
        # An idle row may lie beyond this length bucket, so it feeds token 0 at position 0.
        tokens, positions = progress.token * progress.active, progress.position * progress.active
        if shape.width > 1:
            history = self.state.read("history", slots, Variant(longest_match=longest_match))
            drafts = draft_tokens(history, progress.length, shape.width - 1, longest_match)
            tokens = torch.cat([tokens, drafts], 1)
            positions = positions + torch.arange(shape.width, device=self._device)
        batch = Batch(tokens, positions, (progress.active > 0).expand_as(tokens), shape.length)
        return Forward(self._forward(batch, options), slots, drafts)

    def _forward(self, batch: Batch, options: ModelOptions) -> Tensor:
        return self._adapter.forward(batch, CacheAccess(self.cache, batch), options, self.source)
