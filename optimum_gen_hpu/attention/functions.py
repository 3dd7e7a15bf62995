"""Attention as pure tensor functions. Grouped heads are never copied.

Shapes: B rows, H query heads, G key and value heads, Q new tokens, L columns, N blocks, D a head's size.
A query is [B, H, Q, D], and so is each result.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from optimum_gen_hpu.cache.groups import Reach, power_of_two_within
from optimum_gen_hpu.cache.storage import Stored
from optimum_gen_hpu.runtime import fp8, kernels
from optimum_gen_hpu.runtime.tracing import end_region

# A mask covers at most so many queries at a time, so that it grows with the context and not with its square.
QUERY_TILE = 256
# Masked attention is reported to hold a float32 for each head, query and key of a recipe, and never to give
# that memory back. Other engines keep it within this size.
WORKSPACE_BYTES = 2**31
# A head grows by so many numbers to carry a sink. One would do, but eight keep its size aligned.
_SINK_WIDTH = 8
# The FP8 code of the best key's weight. That weight is always 1, so the weights need no scale of their own.
_LARGEST_WEIGHT = 128

Context = Tensor | Stored


@dataclass(frozen=True)
class Scoring:
    """How queries and keys become weights."""

    scale: float
    fused: bool  # use FusedSDPA where the keys lie in rows
    fuses_partials: bool = False  # use the op behind it for tiles and shared blocks, with its statistics
    softcap: float | None = None
    wide_scores: bool = False  # multiply in float32
    narrow_softmax: bool = False  # keep an unfused softmax in the model's dtype
    fast_softmax: bool = False
    is_step: bool = False  # few queries read a long context
    sinks: Tensor | None = None  # [H] scores that join the softmax, and have no value


class Queries(NamedTuple):
    """Where the attending tokens stand."""

    positions: Tensor  # [B, Q]
    ends: Tensor | None = None  # [B, Q] the last position that each sees, if some see later ones

    def map(self, change: Callable[[Tensor], Tensor]) -> "Queries":
        return Queries(change(self.positions), None if self.ends is None else change(self.ends))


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


def additive(visible: Tensor, dtype: torch.dtype, is_partial: bool = False) -> Tensor:
    """A partial mask may hide all its keys from a query, whose best score must then still be finite."""
    lowest = torch.finfo(dtype).min / (2 if is_partial else 1)
    return torch.where(visible, visible.new_zeros((), dtype=dtype), lowest)


def attend(query: Tensor, keys: Context, values: Context, mask: Tensor, scoring: Scoring) -> Tensor:
    """Keys and values are [B, G, L, D]. The mask is additive, and broadcasts to [B, H, Q, L]."""
    keys, values = (part if isinstance(part, Stored) else Stored.plain(part) for part in (keys, values))
    # Copying a step's context for the kernel would triple its bytes.
    if scoring.fused and (not scoring.is_step or kernels.takes_in_place(keys.tensor, is_step=True)):
        return _fused(query, keys.widened(), values.widened(), mask.expand(len(query), -1, -1, -1), scoring)
    scores = attention_scores(query, keys, scoring)
    if values.scale is not None:
        parts, best, mass = weigh_values(scores + mask, values)
        if scoring.sinks is not None:
            mass = mass + (scoring.sinks.float()[:, None, None] - best).exp()
        return (parts / mass).to(values.dtype)
    masked = (scores if scoring.narrow_softmax else scores.float()) + mask
    if scoring.sinks is None:
        weights = torch.softmax(masked, dim=-1)
    else:
        sinks = scoring.sinks.to(masked.dtype)[:, None, None].expand(*query.shape[:3], 1)
        weights = torch.softmax(torch.cat([masked, sinks], dim=-1), dim=-1)[..., :-1]
    return by_groups(torch.matmul, weights.to(values.dtype), values.tensor)


def attend_to_own_tokens(
    query: Tensor, keys: Tensor, values: Tensor, reach: Reach, ends: Tensor | None, scoring: Scoring
) -> Tensor:
    """For prompts that start at position 0. They are padded on the right, where no real token looks.

    `ends` is as in `Queries`.
    """
    width = query.shape[2]
    window = reach.window
    if scoring.fused and ends is None and (window is None or window >= width):
        return _fused(query, keys, values, None, scoring)
    columns = torch.arange(width, device=query.device)[None]

    def attend_tile(tile: slice, part: Tensor, queries: Queries) -> Tensor:
        seen = slice(Reach(window).oldest(tile.start), tile.stop if ends is None else width)
        mask = additive(sees(queries, columns[:, seen], reach), query.dtype)[:, None]
        return attend(part, keys[:, :, seen], values[:, :, seen], mask, scoring)

    keys_seen = min((window or width) + QUERY_TILE, width) if ends is None else width
    return _by_tiles(attend_tile, query, Queries(columns, ends), keys_seen)


def attend_under_mask(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    """As `attend`, for a chunk. Without the kernel, its scores exist for a tile of queries at a time."""
    if scoring.fused:
        return attend(query, keys, values, mask.to(query.dtype), scoring)
    pairs = zip(query.split(QUERY_TILE, 2), mask.split(QUERY_TILE, 2), strict=True)
    return torch.cat([attend(part, keys, values, own, scoring) for part, own in pairs], dim=2)


def within_workspace(
    attend_some: Callable[[Tensor, Tensor], Sequence[Tensor]], query: Tensor, keys: int, mask: Tensor
) -> Sequence[Tensor]:
    """Calls a kernel on as many queries at a time as its workspace allows under a mask for so many `keys`.

    `attend_some` gets those queries, and their lines of the `mask`, or of what it makes one from.
    """
    if query.shape[2] <= _queries_at_once(query, keys):
        return attend_some(query, mask)
    at_once = power_of_two_within(_queries_at_once(query, keys))  # so that most parts have one shape
    # A slice's bounds would give each part its own recipe.
    queries = [some.clone() for some in query.split(at_once, 2)]
    masks = [own.clone() for own in mask.split(at_once, 2)] if mask.shape[2] > 1 else [mask] * len(queries)
    results = []
    for some, own in zip(queries, masks, strict=True):
        end_region()
        results.append(attend_some(some, own))
    end_region()
    return [torch.cat(each, dim=2) for each in zip(*results, strict=True)]


def _queries_at_once(query: Tensor, keys: int) -> int:
    return max(WORKSPACE_BYTES // (4 * query.shape[:2].numel() * keys), 1)


def fold_heads(query: Tensor, groups: int) -> Tensor:
    """[B, G, H/G x Q, D]. Broadcasting the keys over a group's heads would copy them."""
    return query.reshape(len(query), groups, -1, query.shape[3])


def by_groups(multiply: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor) -> Tensor:
    """[B, H, Q, Y], from [B, H, Q, X] and a matrix for each of G groups of heads."""
    return multiply(fold_heads(left, right.shape[1]), right).view(*left.shape[:3], -1)


def attention_scores(
    query: Tensor, keys: Stored, scoring: Scoring, spread: Callable[[Tensor], Tensor] = lambda by_row: by_row
) -> Tensor:
    """[B, H, Q, L]. With keys in blocks, `spread` takes each row's values to the blocks that it reads."""
    dtype = torch.float32 if scoring.wide_scores else query.dtype
    if keys.scale is not None:  # widening the keys first would move more bytes than 16 bits do
        codes, scales = fp8.encode_rows(query.to(dtype) * scoring.scale)
        multiply = functools.partial(fp8.matmul, scale=keys.scale, transposed=True, dtype=dtype)
        scores = by_groups(multiply, spread(codes), keys.tensor)
        scores = scores * spread(scales).to(scores.dtype)
    elif dtype == torch.float16:  # in which the product might overflow before it is scaled
        scores = by_groups(torch.matmul, spread(query * scoring.scale), keys.tensor.to(dtype).mT)
    else:
        scores = by_groups(torch.matmul, spread(query).to(dtype), keys.tensor.to(dtype).mT) * scoring.scale
    if scoring.softcap is None:
        return scores
    return torch.tanh(scores / scoring.softcap) * scoring.softcap


def weigh_values(scores: Tensor, values: Stored) -> tuple[Tensor, Tensor, Tensor]:
    """The values' sums with the weights exp(score - best), each query's best score, and its weights' sum.

    That sum reads the rounded weights, which the product needs anyway, so no exponential is computed twice.
    """
    best = scores.amax(3, keepdim=True)
    weights = (scores - best).exp()
    if values.scale is None:
        weights = weights.to(values.dtype)
        mass = weights.sum(3, keepdim=True, dtype=torch.float32)
        return by_groups(torch.matmul, weights, values.tensor), best, mass
    codes = fp8.encode(weights * _LARGEST_WEIGHT, inverse_scales=None)
    multiply = functools.partial(fp8.matmul, scale=values.scale, transposed=False, dtype=values.dtype)
    mass = fp8.decode(codes, None, values.dtype).sum(3, keepdim=True, dtype=torch.float32)
    return by_groups(multiply, codes, values.tensor) / _LARGEST_WEIGHT, best, mass / _LARGEST_WEIGHT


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
    """Prepend a token with a value of zero, whose key has the [H] `products` with each head's queries.

    Only recent releases of the kernel take sinks themselves.
    """
    extra = pad(products.to(query.dtype)[:, None, None], (0, _SINK_WIDTH - 1))  # [H, 1, _SINK_WIDTH]
    query = torch.cat([query, extra.expand(*query.shape[:3], -1)], dim=3)
    sink_key = pad(keys.new_ones(*keys.shape[:2], 1, _SINK_WIDTH), (keys.shape[3], 0))
    keys = torch.cat([sink_key, pad(keys, (0, _SINK_WIDTH))], dim=2)
    return query, keys, pad(values, (0, _SINK_WIDTH, 1, 0))


def _by_tiles(
    attend_tile: Callable[[slice, Tensor, Queries], Tensor], query: Tensor, queries: Queries, keys: int
) -> Tensor:
    """Attend tile by tile, each to at most `keys` keys, so that no recipe needs more than the workspace."""
    width = query.shape[2]
    at_once = _queries_at_once(query, keys)
    size = min(QUERY_TILE, power_of_two_within(at_once))
    is_split = width > at_once

    def cut(tile: slice, tensor: Tensor, dim: int = 1) -> Tensor:
        part = tensor.narrow(dim, tile.start, min(size, width - tile.start))
        return part.clone() if is_split else part  # a slice's bounds would give each tile its own recipe

    tiles = [slice(start, start + size) for start in range(0, width, size)]
    inputs = [(tile, cut(tile, query, 2), queries.map(functools.partial(cut, tile))) for tile in tiles]
    results = []
    for number, arguments in enumerate(inputs):
        if is_split and number % (at_once // size) == 0:
            end_region()
        results.append(attend_tile(*arguments))
    if is_split:
        end_region()
    return results[0] if len(results) == 1 else torch.cat(results, dim=2)
