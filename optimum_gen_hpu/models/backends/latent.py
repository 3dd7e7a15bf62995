"""DeepSeek's latent attention with only the latent cached: one vector for all heads' keys and values.

Shapes: B rows, H heads, Q new tokens, L columns, R the latent's size, P the rotated part of a key.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from optimum_gen_hpu.attention.access import CacheAccess
from optimum_gen_hpu.attention.dense import RowAccess
from optimum_gen_hpu.attention.functions import Scoring
from optimum_gen_hpu.cache.storage import KEYS, LayerShape
from optimum_gen_hpu.models.code import is_plain_linear
from optimum_gen_hpu.models.inspect.survey import AttentionCall
from optimum_gen_hpu.models.patches.overrides import Overrides

from .base import Batch

# A later chunk expands its whole context, for so many heads at a time.
HEADS_AT_ONCE = 16


def is_latent(call: AttentionCall) -> bool:
    """Whether the layer can cache its latent. We would bypass an adapter or a hook on its expansion."""
    module: Any = call.module
    shape = call.shape
    if not is_plain_linear(getattr(module, "kv_b_proj", None)) or not hasattr(module, "qk_nope_head_dim"):
        return False
    return bool(module.kv_b_proj.out_features == shape.heads * (module.qk_nope_head_dim + shape.value_size))


def latent_shape(call: AttentionCall) -> LayerShape:
    module: Any = call.module
    size = module.kv_b_proj.in_features + call.shape.key_size - module.qk_nope_head_dim
    return call.shape._replace(heads=1, key_size=size, value_size=0)


class LatentAttention:
    """One layer's attention in one pass. It takes the latent from the input of the model's own expansion."""

    def __init__(self, module: Any, batch: Batch, overrides: Overrides) -> None:
        self._expansion: nn.Linear = module.kv_b_proj
        self._plain_size: int = module.qk_nope_head_dim  # the part of a key that is not rotated
        self._batch = batch
        self._latent: Tensor | None = None
        overrides.around(self._expansion, "forward", self._expand)

    def attend(
        self, store: CacheAccess, layer: int, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor:
        assert self._latent is not None
        rotated = keys[:, :1, :, self._plain_size :]
        latent = self._latent.reshape(*rotated.shape[:3], -1)
        latent = torch.cat([latent, rotated.to(latent.dtype)], dim=3).to(values.dtype)  # [B, 1, Q, R + P]
        store.write(layer, KEYS, latent)
        if self._batch.fresh:
            return store.attend(layer, query, keys, values, scoring)
        weights = self._expansion.weight.unflatten(0, (query.shape[1], -1))  # [H, key + value, R]
        if self._batch.is_prefill:
            assert isinstance(store, RowAccess)
            return self._attend_expanded(store, layer, query.to(values.dtype), weights, scoring)
        return self._attend_absorbed(store, layer, query, latent, weights, scoring)

    def _expand(self, expand: Callable[[Tensor], Tensor], latent: Tensor) -> Tensor:
        self._latent = latent
        if self._batch.fresh:
            return expand(latent)
        return latent.new_zeros(*latent.shape[:-1], self._expansion.out_features)  # nothing reads it

    def _attend_absorbed(
        self, store: CacheAccess, layer: int, query: Tensor, latent: Tensor, weights: Tensor, scoring: Scoring
    ) -> Tensor:
        """For few queries: they are projected to the latent, so the context is never expanded."""
        size = self._plain_size
        projected = torch.einsum("bhqk,hkr->bhqr", query[..., :size].to(weights.dtype), weights[:, :size])
        query = torch.cat([projected, query[..., size:].to(projected.dtype)], dim=3)
        mixed = store.attend(layer, query, latent, latent, dataclasses.replace(scoring, fused=False))
        return torch.einsum("bhqr,hvr->bhqv", mixed[..., : weights.shape[2]], weights[:, size:])

    def _attend_expanded(
        self, store: RowAccess, layer: int, query: Tensor, weights: Tensor, scoring: Scoring
    ) -> Tensor:
        """For many queries, where scoring against the wider latent would cost more than expanding it."""
        context = store.read(layer, KEYS)
        latent = context[:, 0, :, : weights.shape[2]]  # [B, L, R]
        rotated = context[..., weights.shape[2] :]  # [B, 1, L, P]
        results = []
        for heads, part in zip(query.split(HEADS_AT_ONCE, dim=1), weights.split(HEADS_AT_ONCE), strict=True):
            expanded = linear(latent, part.flatten(0, 1)).unflatten(2, part.shape[:2]).transpose(1, 2)
            keys = torch.cat(
                [expanded[..., : self._plain_size], rotated.expand(-1, len(part), -1, -1)], dim=3
            )
            results.append(
                store.attend_to_context(layer, heads, keys, expanded[..., self._plain_size :], scoring)
            )
        return torch.cat(results, dim=1)
