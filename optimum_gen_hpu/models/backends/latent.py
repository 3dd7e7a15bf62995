"""DeepSeek's latent attention with only the latent cached: one vector for all heads' keys and values.

Shapes: B rows, H heads, Q new tokens, L columns, R the latent's size, P the rotated part of a key.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from optimum_gen_hpu.attention import sparse
from optimum_gen_hpu.attention.access import CacheAccess
from optimum_gen_hpu.attention.functions import Scoring
from optimum_gen_hpu.attention.tiled import TiledAccess
from optimum_gen_hpu.cache.layout import LayerShape
from optimum_gen_hpu.cache.storage import KEYS
from optimum_gen_hpu.models.code import is_plain_linear
from optimum_gen_hpu.models.inspect.survey import AttentionCall
from optimum_gen_hpu.models.patches.overrides import Overrides

from .base import Batch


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
        self,
        store: CacheAccess,
        layer: int,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        chosen: Tensor | None,
        scoring: Scoring,
    ) -> Tensor:
        """`chosen` has the tokens that each query attends to, in a sparse layer."""
        assert self._latent is not None
        rotated = keys[:, :1, :, self._plain_size :]
        latent = self._latent.reshape(*rotated.shape[:3], -1)
        latent = torch.cat([latent, rotated.to(latent.dtype)], dim=3).to(values.dtype)  # [B, 1, Q, R + P]
        store.write(layer, KEYS, latent)
        if self._batch.fresh and chosen is None:
            return store.attend(layer, query, keys, values, scoring)
        weights = self._expansion.weight.unflatten(0, (query.shape[1], -1))  # [H, key + value, R]
        if not self._batch.is_prefill:
            return self._attend_absorbed(store, layer, query, latent, weights, chosen, scoring)
        # For many queries, scoring against the wider latent would cost more than expanding it.
        expand = functools.partial(self._expand_tile, weights)
        size = values.shape[3]
        if chosen is not None:
            return sparse.attend(
                store, layer, query, [latent], chosen, scoring, value_size=size, expand=expand
            )
        assert isinstance(store, TiledAccess)
        return store.attend_to_tiles(layer, query.to(values.dtype), [latent], size, scoring, expand)

    def _expand(self, expand: Callable[[Tensor], Tensor], latent: Tensor) -> Tensor:
        self._latent = latent
        if self._batch.fresh:
            return expand(latent)
        return latent.new_zeros(*latent.shape[:-1], self._expansion.out_features)  # nothing reads it

    def _attend_absorbed(
        self,
        store: CacheAccess,
        layer: int,
        query: Tensor,
        latent: Tensor,
        weights: Tensor,
        chosen: Tensor | None,
        scoring: Scoring,
    ) -> Tensor:
        """For few queries: they are projected to the latent, so the context is never expanded."""
        size = self._plain_size
        projected = torch.einsum("bhqk,hkr->bhqr", query[..., :size].to(weights.dtype), weights[:, :size])
        query = torch.cat([projected, query[..., size:].to(projected.dtype)], dim=3)
        scoring = dataclasses.replace(scoring, fused=False)
        if chosen is None:
            mixed = store.attend(layer, query, latent, latent, scoring)
        else:
            mixed = sparse.attend(store, layer, query, [latent], chosen, scoring, value_size=latent.shape[3])
        return torch.einsum("bhqr,hvr->bhqv", mixed[..., : weights.shape[2]], weights[:, size:])

    def _expand_tile(self, weights: Tensor, tile: Tensor) -> tuple[Tensor, Tensor]:
        """Every head's keys and values, from [B, 1, L, R + P]."""
        heads, _, size = weights.shape
        expanded = (
            linear(tile[:, 0, :, :size], weights.flatten(0, 1)).unflatten(2, (heads, -1)).transpose(1, 2)
        )
        rotated = tile[..., size:].expand(-1, heads, -1, -1).to(expanded.dtype)
        return torch.cat([expanded[..., : self._plain_size], rotated], dim=3), expanded[
            ..., self._plain_size :
        ]
