"""Attention to some of a sequence's entries: those that an indexer chooses, or a window and compressed ones.

An entry is a token, or a few tokens compressed into one. A step gathers what it has chosen. A prefill's
queries choose too many between them for that, so it attends in tiles under a mask.

Shapes are named as in `functions`, with I for an indexer's heads and K for the entries that a query chooses.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from optimum_gen_hpu.cache.groups import Reach, blocks_for
from optimum_gen_hpu.cache.storage import KEYS, Stored
from optimum_gen_hpu.runtime.collectives import all_gather, own_share
from optimum_gen_hpu.runtime.kernels import gather, without_autocast

from . import functions
from .access import CacheAccess, Piece
from .dense import RowAccess
from .functions import Queries, Scoring, additive, sees
from .tiled import Expand, MergedAttention

# So many products of an indexer's heads exist at a time, or those of one query in each row.
MOST_PRODUCTS = 2**26
# Ranking a row in groups of this size, and then their best, is reported to be several times faster.
_RANKED_AT_ONCE = 2**14
_HIDDEN = torch.finfo(torch.float32).min
_PRODUCTS = Scoring(scale=1.0, fused=False)


class Search(NamedTuple):
    """What an indexer asks. An entry's score is the weighted sum, over heads, of its positive products."""

    keys: Tensor  # [B, 1, L, D] of the entries that the new tokens may complete
    stride: int  # the tokens of an entry
    query: Tensor  # [B, I, Q, D]
    weights: Tensor  # [B, Q, I] float32
    budget: int  # K
    spreads: bool  # a query attends to the tokens of its entries, and to those of its own incomplete one

    @property
    def most_chosen(self) -> int:
        return (self.budget + 1) * self.stride - 1 if self.spreads else self.budget


def choose(store: CacheAccess, layer: int, search: Search, positions: Tensor, ranks: int) -> Tensor:
    """[B, Q, K]: the numbers of each query's best entries, and -1 where it sees fewer.

    `layer` has the indexer's keys. Each of the model's `ranks` takes some of a prefill's queries.
    """
    with without_autocast():
        if isinstance(store, RowAccess):
            chosen = _best_of_rows(search, store.whole_rows(layer))
        else:
            chosen = _best_of_pieces(store, layer, search, ranks if positions.shape[1] % ranks == 0 else 1)
    return _spread(chosen, positions, search.stride) if search.spreads else chosen


def _best_of_rows(search: Search, piece: Piece) -> Tensor:
    """In a shared cache, one rank chooses for each query. Cards are reported to order ties differently."""
    scores = _scores(search.query, search.weights, piece)
    rows, width, length = scores.shape
    scores = scores.flatten(0, 1)
    if piece.ranks > 1:
        scores = own_share(pad(scores, (0, 0, 0, -len(scores) % piece.ranks)), dim=0)
    chosen = _or_none(*_top(scores, min(search.budget, length)))
    if piece.ranks > 1:
        chosen = all_gather(chosen.float(), dim=0)[: rows * width].long()
    return chosen.view(rows, width, -1)


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest of each line of [N, L], and their places."""
    lines, length = scores.shape
    groups = blocks_for(length, _RANKED_AT_ONCE)
    if groups <= 2 or 2 * count > _RANKED_AT_ONCE:
        return scores.topk(count)
    padded = pad(scores, (0, -length % _RANKED_AT_ONCE), value=_HIDDEN)
    best, places = padded.view(-1, _RANKED_AT_ONCE).topk(count)
    best, finalists = best.view(lines, -1).topk(count)
    return best, gather(places.view(lines, -1), 1, finalists) + finalists // count * _RANKED_AT_ONCE


def _or_none(scores: Tensor, entries: Tensor) -> Tensor:
    return (entries + 1) * (scores > _HIDDEN).to(entries.dtype) - 1


def _best_of_pieces(store: CacheAccess, layer: int, search: Search, ranks: int) -> Tensor:
    """It keeps the best so far, with their numbers in float32, in which ranks can exchange them."""

    def own(by_query: Tensor, dim: int) -> Tensor:
        return own_share(by_query, dim) if ranks > 1 and by_query.shape[dim] > 1 else by_query

    query, weights = own(search.query, 2).contiguous(), own(search.weights, 1).contiguous()
    best = weights.new_full((*weights.shape[:2], search.budget), _HIDDEN)
    entries = torch.zeros_like(best)

    def take(piece: Piece) -> None:
        assert piece.first is not None
        scores = _scores(
            query, weights, piece._replace(mask=None if piece.mask is None else own(piece.mask, 2))
        )
        top, places = torch.cat([best, scores], dim=2).topk(search.budget)
        kept = entries.gather(2, places.clamp(max=search.budget - 1))
        added = (piece.first[:, :, None] + places - search.budget).float()
        entries.copy_(torch.where(places < search.budget, kept, added))
        best.copy_(top)

    store.read_in_pieces(layer, [search.keys], take)
    chosen = _or_none(best, entries)
    return (all_gather(chosen, dim=1) if ranks > 1 else chosen).long()


def _scores(query: Tensor, weights: Tensor, piece: Piece) -> Tensor:
    """[B, Q, L] float32"""
    keys = piece.parts[KEYS]
    at_once = max(MOST_PRODUCTS // (query.shape[:2].numel() * keys.tensor.shape[2]), 1)
    tiles = []
    for some, own in zip(query.split(at_once, 2), weights.split(at_once, 1), strict=True):
        products = functions.attention_scores(some.to(keys.dtype), keys, _PRODUCTS)
        tiles.append((products.relu() * own.mT[..., None]).sum(1))
    scores = tiles[0] if len(tiles) == 1 else torch.cat(tiles, dim=1)
    if piece.ranks > 1:
        scores = all_gather(scores[..., None]).flatten(2)
    return scores if piece.mask is None else torch.where(piece.mask[:, 0] == 0, scores, _HIDDEN)


def _spread(entries: Tensor, positions: Tensor, stride: int) -> Tensor:
    offsets = torch.arange(stride, device=entries.device)
    tokens = (entries[..., None] * stride + offsets).flatten(2).clamp(min=-1)
    incomplete = (positions + 1)[..., None] % stride
    latest = (positions[..., None] + 1 - offsets[:-1]) * (offsets[:-1] < incomplete).long() - 1
    return torch.cat([tokens, latest], dim=2)


def window_piece(latents: Tensor, positions: Tensor, window: int) -> Piece:
    """`latents` has the [B, Q] new tokens, and before them the `window - 1` earlier ones."""
    columns = positions[:, :1] + torch.arange(1 - window, positions.shape[1], device=positions.device)
    visible = sees(Queries(positions), columns, Reach(window)) & (columns >= 0)[:, None]
    return Piece([Stored.plain(latents)], additive(visible, latents.dtype, is_partial=True)[:, None])


def attend(
    store: CacheAccess,
    layer: int,
    query: Tensor,
    new: Sequence[Tensor],
    chosen: Tensor | None,
    scoring: Scoring,
    *,
    value_size: int,
    expand: Expand | None = None,
    window: Piece | None = None,
) -> Tensor:
    """Attend to the `chosen` of the layer's entries, or to all, and to the `window`.

    `new` has the keys and values, or the latents, that this pass has written.
    """
    query = query.to(new[-1].dtype)
    if not isinstance(store, RowAccess):
        merged = MergedAttention(query, value_size, scoring, expand)
        if window is not None:
            merged.add(window)
        store.read_in_pieces(layer, new, lambda piece: merged.add(_masked(piece, chosen)))
        return merged.result()
    piece = store.whole_rows(layer) if chosen is None else _picked(store, layer, chosen, query.dtype)
    parts, mask = piece.parts, piece.mask
    assert mask is not None
    if window is not None:
        assert window.mask is not None
        parts = [Stored.plain(torch.cat([each.parts[KEYS].widened() for each in (window, piece)], dim=2))]
        mask = torch.cat([window.mask, mask], dim=3)
    return functions.attend(query, parts[KEYS], parts[-1], mask, scoring)


def _picked(store: RowAccess, layer: int, chosen: Tensor, dtype: torch.dtype) -> Piece:
    """A row's queries have their entries side by side, and each sees only its own."""
    rows, width, count = chosen.shape
    visible = (chosen >= 0).view(rows, 1, width * count)
    if width > 1:
        owners = torch.arange(width * count, device=chosen.device) // count
        visible = visible & (owners == torch.arange(width, device=chosen.device)[:, None])
    return Piece(store.pick(layer, chosen.clamp(min=0).flatten(1)), additive(visible, dtype)[:, None])


def _masked(piece: Piece, chosen: Tensor | None) -> Piece:
    if chosen is None:
        return piece
    assert piece.first is not None
    size, dtype = piece.parts[KEYS].tensor.shape[2], piece.parts[KEYS].dtype
    # What lies outside the piece lands in a spare column at either end. Booleans cannot be scattered.
    places = (chosen - piece.first[:, :, None] + 1).clamp(0, size + 1)
    marks = places.new_zeros(*places.shape[:2], size + 2, dtype=dtype)
    is_chosen = marks.scatter_(2, places, torch.ones_like(places, dtype=dtype))[:, None, :, 1:-1] > 0
    visible = is_chosen if piece.mask is None else is_chosen & (piece.mask == 0)
    return piece._replace(mask=additive(visible, dtype, is_partial=True))
