"""A step's attention over a paged cache: the blocks of all rows form one list, and are combined by row.

Shapes are named as in `functions`.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optimum_gen_hpu.cache.storage import KEYS, VALUES, KVCache, Reach, Stored
from optimum_gen_hpu.runtime import kernels

from . import functions
from .access import CacheAccess, NewTokens
from .functions import Queries, Scoring, attention_scores, fold_heads

warnings.filterwarnings("ignore", r"index_reduce\(\) is in beta")

# Replaces the mass of a block that is not finite. It outweighs the other blocks, so its row's mass is < 0.
_POISON = -(2.0**80)


class BlockList(NamedTuple):
    """The blocks of all rows in one list. Padding belongs to row B, which does not exist."""

    ids: Tensor | slice  # [N], or the pool's first N
    owners: Tensor  # [N] rows
    query_rows: Tensor  # [N] the row whose query each block meets; padding meets the last row's
    visible: Tensor  # [N, Q, block_size] bool
    members: Tensor  # [B, N] float32: 1 where the row owns the block, and else 0


class BlockListAccess(CacheAccess):
    """Reads the blocks that hold live tokens, however they are spread over the rows.

    `lists` has a [3, N] tensor for each window, widest first: block ids, their rows, and their first
    positions. Position p of a row lies in entry `origins[row] + p // block_size` of the first.

    With `in_place`, the first list's rows and positions are those of the pool's first N blocks.
    """

    def __init__(
        self,
        cache: KVCache,
        new: NewTokens,
        origins: Tensor,
        lists: Mapping[int | None, Tensor],
        in_place: bool,
    ) -> None:
        widest_window = next(iter(lists))
        widest = lists[widest_window][0]
        # An idle row may point anywhere, since it stores nothing.
        entries = (origins[:, None] + new.positions // cache.block_size).clamp(0, len(widest) - 1)
        super().__init__(cache, new, widest.index_select(0, entries.flatten()).view_as(entries))
        offsets = torch.arange(cache.block_size, device=origins.device)
        self._lists: dict[Reach, BlockList] = {}
        for reach in dict.fromkeys(shape.reach for shape in cache.shapes):
            ids, owners, starts = lists[reach.window]
            query_rows = owners.clamp(max=len(origins) - 1)
            positions = new.positions.index_select(0, query_rows)
            visible = functions.sees(Queries(positions), starts[:, None] + offsets, reach)
            read = slice(len(ids)) if in_place and reach.window == widest_window else ids
            members = (owners == torch.arange(len(origins), device=owners.device)[:, None]).float()
            self._lists[reach] = BlockList(read, owners, query_rows, visible, members)

    def _attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        cache = self._cache
        parts = range(len(cache.layers[layer]))
        stored = [cache.stored(layer, part, cache.as_blocks(layer, part)) for part in parts]
        return attend_to_blocks(query, stored, self._lists[cache.shapes[layer].reach], scoring)


def attend_to_blocks(query: Tensor, stored: Sequence[Stored], blocks: BlockList, scoring: Scoring) -> Tensor:
    """The cost follows the number of blocks. `stored` is the layer's whole cache, [blocks, G, block_size, D].

    That is its keys and its values, or one latent that serves as both. Blocks are combined by row as in
    vllm-gaudi: their maxima with one index for each block, and their sums by a product.
    """
    rows, heads, width, _ = query.shape
    groups = stored[KEYS].tensor.shape[1]
    queries = fold_heads(query, groups).index_select(0, blocks.query_rows)
    fetched = stored[KEYS].select(blocks.ids)
    scores = attention_scores(queries, fetched, scoring).float()
    latents = fetched if len(stored) == 1 else None
    del fetched  # keys are freed before the values are fetched
    lowest = torch.finfo(torch.float32).min
    # [N, H, Q, block_size]
    scores = torch.where(blocks.visible[:, None], scores.view(len(scores), heads, width, -1), lowest)

    block_best = scores.amax(3).flatten(1)
    row_best = block_best.new_full((rows + 1, heads * width), lowest)
    row_best = row_best.index_reduce_(0, blocks.owners, block_best, "amax").view(-1, heads, width, 1)
    weights = (scores - row_best.index_select(0, blocks.owners)).exp()
    del scores
    values = stored[VALUES].select(blocks.ids) if latents is None else latents
    parts = values.mixed(fold_heads(weights, groups)).view(*weights.shape[:3], -1)
    del values

    # The product would carry one row's NaN into all the others, because 0 x NaN is NaN. So what is not
    # finite becomes zero, and only its block's mass tells the row that owns it.
    masses = weights.sum(3, keepdim=True)
    is_finite = (masses + parts.sum(3, keepdim=True, dtype=torch.float32)).isfinite()
    mass = _sum_by_row(torch.where(is_finite, masses, _POISON), blocks)
    mixed = _sum_by_row(torch.where(is_finite, parts, 0), blocks)
    is_poisoned = mass < 0
    if scoring.sinks is not None:
        mass = mass + (scoring.sinks.float()[:, None, None] - row_best[:rows]).exp()
    # A row's best score alone weighs 1, so the floor only touches idle rows, which have no block.
    return (mixed / torch.where(is_poisoned, torch.nan, mass.clamp(min=1.0))).to(query.dtype)


def _sum_by_row(parts: Tensor, blocks: BlockList) -> Tensor:
    """[N, ...] to [B, ...]. A product adds up in float32, but its result could overflow float16."""
    dtype = torch.bfloat16 if parts.dtype == torch.bfloat16 else torch.float32
    with kernels.without_autocast():
        return torch.mm(blocks.members.to(dtype), parts.flatten(1).to(dtype)).view(-1, *parts.shape[1:])
