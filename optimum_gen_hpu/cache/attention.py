"""Attention as pure tensor functions. Grouped heads are never copied.

Shapes: B rows, H query heads, G key and value heads, Q new tokens, L columns, N blocks, D a head's size.
A query is [B, H, Q, D], and so is each result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..runtime import kernels
from .storage import KEYS, VALUES, Reach, Stored

# A mask covers so many queries at a time, so that it grows with the context and never with its square.
QUERY_TILE = 256
# A head grows by so many numbers to carry a sink. One would do, but eight keep its size aligned.
_SINK_LANES = 8

Context = Tensor | Stored


@dataclass(frozen=True)
class Scoring:
    """How queries and keys become weights."""

    scale: float
    fused: bool  # use FusedSDPA where the keys lie in rows
    softcap: float | None = None
    wide_scores: bool = False  # multiply in float32
    narrow_softmax: bool = False  # keep an unfused softmax in the model's dtype
    fast_softmax: bool = False
    is_step: bool = False  # few queries read a long context
    sinks: Tensor | None = None  # [H] scores that join the softmax, and have no value


class BlockList(NamedTuple):
    """The blocks of all rows in one list. Padding belongs to row B, which does not exist."""

    ids: Tensor | slice  # [N], or the pool's first N
    owners: Tensor  # [N] rows
    askers: Tensor  # [N] the rows whose queries they meet, which exist for padding too
    visible: Tensor  # [N, Q, block_size] bool


class Queries(NamedTuple):
    """Where the attending tokens stand."""

    positions: Tensor  # [B, Q]
    ends: Tensor | None = None  # [B, Q] the last position that each sees, if some see later ones

    def tile(self, tile: slice) -> "Queries":
        return Queries(self.positions[:, tile], None if self.ends is None else self.ends[:, tile])


def sees(queries: Queries, columns: Tensor, reach: Reach) -> Tensor:
    """[B, Q, L] bool: whether the queries attend to the tokens at [B, L] or [1, L] positions."""
    positions = queries.positions[:, :, None]
    keys = columns[:, None, :]
    causal = keys <= (positions if queries.ends is None else queries.ends[:, :, None])
    if reach.window is None:
        return causal
    if reach.chunked:
        return causal & (keys >= positions - positions % reach.window)
    return causal & (keys > positions - reach.window)


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def attend(query: Tensor, keys: Context, values: Context, mask: Tensor, scoring: Scoring) -> Tensor:
    """Keys and values are [B, G, L, D]. The mask is additive, and broadcasts to [B, G, Q, L]."""
    keys, values = (part if isinstance(part, Stored) else Stored.plain(part) for part in (keys, values))
    if scoring.fused:
        return _fused(query, keys.widened(), values.widened(), mask.expand(len(query), -1, -1, -1), scoring)
    groups = keys.tensor.shape[1]
    scores = _scores(_fold_heads(query, groups), keys, scoring)  # [B, G, H/G x Q, L]
    if not scoring.narrow_softmax:
        scores = scores.float()
    masked = scores.unflatten(2, (-1, query.shape[2])) + mask[:, :, None]
    if scoring.sinks is None:
        weights = torch.softmax(masked, dim=-1)
    else:
        sinks = scoring.sinks.to(masked.dtype).view(groups, -1, 1, 1).expand(*masked.shape[:4], 1)
        weights = torch.softmax(torch.cat([masked, sinks], dim=-1), dim=-1)[..., :-1]
    return values.mixed(weights.flatten(2, 3)).to(values.dtype).view(*query.shape[:3], -1)


def attend_to_own_tokens(
    query: Tensor, keys: Tensor, values: Tensor, reach: Reach, scoring: Scoring
) -> Tensor:
    """For prompts that start at position 0. They are padded on the right, where no real token looks."""
    width = query.shape[2]
    window = reach.window
    if scoring.fused and (window is None or window >= width):
        return _fused(query, keys, values, None, scoring)
    columns = torch.arange(width, device=query.device)[None]

    def attend_tile(tile: slice) -> Tensor:
        seen = slice(0 if window is None else max(tile.start - window + 1, 0), tile.stop)
        mask = additive(sees(Queries(columns[:, tile]), columns[:, seen], reach), query.dtype)[:, None]
        return attend(query[:, :, tile], keys[:, :, seen], values[:, :, seen], mask, scoring)

    return _by_tiles(attend_tile, width)


def attend_to_rows(
    query: Tensor,
    keys: Context,
    values: Context,
    queries: Queries,
    columns: Tensor,
    reach: Reach,
    scoring: Scoring,
) -> Tensor:
    """`columns` [B, L] or [1, L] are the positions of the keys."""

    def attend_tile(tile: slice) -> Tensor:
        mask = additive(sees(queries.tile(tile), columns, reach), query.dtype)[:, None]
        return attend(query[:, :, tile], keys, values, mask, scoring)

    return _by_tiles(attend_tile, query.shape[2])


def attend_to_blocks(query: Tensor, stored: Sequence[Stored], blocks: BlockList, scoring: Scoring) -> Tensor:
    """The cost follows the number of blocks. `stored` is the layer's whole cache, [blocks, G, block_size, D].

    That is its keys and its values, or one latent that serves as both.

    Blocks and rows meet through gathers and scatters. A product with a one-hot matrix would carry one
    row's NaN into all the others, because 0 x NaN is NaN.
    """
    rows, _, width, _ = query.shape
    groups = stored[KEYS].tensor.shape[1]
    queries = _fold_heads(query, groups).index_select(0, blocks.askers)
    fetched = stored[KEYS].select(blocks.ids)
    scores = _scores(queries, fetched, scoring).float()
    latents = fetched if len(stored) == 1 else None
    del fetched  # keys are freed before the values are fetched
    lowest = torch.finfo(torch.float32).min
    scores = torch.where(blocks.visible[:, None, None], scores.unflatten(2, (-1, width)), lowest)
    scores = scores.flatten(2, 3)  # [N, G, H/G x Q, block_size]

    owners = blocks.owners[:, None, None, None]
    block_best = scores.amax(3, keepdim=True)
    row_best = block_best.new_full((rows + 1, *block_best.shape[1:]), lowest)
    row_best = row_best.scatter_reduce(0, owners.expand_as(block_best), block_best, "amax")
    weights = (scores - row_best.index_select(0, blocks.owners)).exp()
    del scores

    def sum_by_row(parts: Tensor) -> Tensor:
        totals = parts.new_zeros(rows + 1, *parts.shape[1:])
        return totals.scatter_add(0, owners.expand_as(parts), parts)[:rows]

    mass = sum_by_row(weights.sum(3, keepdim=True))
    if scoring.sinks is not None:
        sinks = scoring.sinks.float().view(groups, -1, 1, 1)  # [G, H/G, 1, 1]
        mass = mass + (sinks - row_best[:rows].unflatten(2, (-1, width))).exp().flatten(2, 3)
    values = stored[VALUES].select(blocks.ids) if latents is None else latents
    parts = values.mixed(weights)
    del values
    mixed = sum_by_row(parts.float())
    # A row's best score alone weighs 1, so the floor only touches idle rows, which have no block.
    return (mixed / mass.clamp(min=1.0)).to(query.dtype).view(*query.shape[:3], -1)


def _fold_heads(query: Tensor, groups: int) -> Tensor:
    """[B, G, H/G x Q, D]. Broadcasting the keys over a group's heads would copy them."""
    return query.reshape(len(query), groups, -1, query.shape[3])


def _scores(folded: Tensor, keys: Stored, scoring: Scoring) -> Tensor:
    if scoring.wide_scores:
        folded = folded.float()
    # The scale fuses with the rounding of FP8 queries, or else with the ops that follow the product. In
    # float16, that product might overflow.
    if keys.scale is not None or folded.dtype == torch.float16:
        scores = keys.scores(folded * scoring.scale)
    else:
        scores = keys.scores(folded) * scoring.scale
    if scoring.softcap is None:
        return scores
    return torch.tanh(scores / scoring.softcap) * scoring.softcap


def _fused(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scoring: Scoring) -> Tensor:
    softmax = "None"
    if scoring.fast_softmax:
        softmax = "fast"
    elif scoring.wide_scores and query.dtype == torch.bfloat16:
        softmax = "fp32"
    if scoring.sinks is None:
        return kernels.attention(query, keys, values, mask, scoring.scale, softmax, not scoring.is_step)
    size = values.shape[3]
    query, keys, values = _with_sink_token(query, keys, values, scoring.sinks.float() / scoring.scale)
    if mask is None:
        query = pad(query, (0, 0, 1, 0))  # the causal kernel pairs query i with key i
    else:
        mask = pad(mask, (1, 0))
    mixed = kernels.attention(query, keys, values, mask, scoring.scale, softmax, not scoring.is_step)
    return mixed[:, :, 1 if mask is None else 0 :, :size]


def _with_sink_token(query: Tensor, keys: Tensor, values: Tensor, products: Tensor) -> tuple[Tensor, ...]:
    """Put first a key whose product with each head's queries is given, [H], and whose value is zero.

    Only recent releases of the kernel take sinks themselves.
    """
    lanes = pad(products.to(query.dtype)[:, None, None], (0, _SINK_LANES - 1))  # [H, 1, lanes]
    query = torch.cat([query, lanes.expand(*query.shape[:3], -1)], dim=3)
    sink_key = pad(keys.new_ones(*keys.shape[:2], 1, _SINK_LANES), (keys.shape[3], 0))
    keys = torch.cat([sink_key, pad(keys, (0, _SINK_LANES))], dim=2)
    return query, keys, pad(values, (0, _SINK_LANES, 1, 0))


def _by_tiles(attend_tile: Callable[[slice], Tensor], width: int) -> Tensor:
    tiles = [attend_tile(slice(start, start + QUERY_TILE)) for start in range(0, width, QUERY_TILE)]
    return tiles[0] if len(tiles) == 1 else torch.cat(tiles, dim=2)
