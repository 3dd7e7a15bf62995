"""Sends tokens through their experts with no host read. Shapes are named as in `experts`."""

import torch
from torch import Tensor

from optimum_gen_hpu.runtime.experts import Routing
from optimum_gen_hpu.runtime.tracing import end_region

from .experts import Experts, StackedExperts

# Modelled from a Gaudi 2's published peaks: reading a weight takes as long as using it on so many tokens.
_TOKENS_PER_READ = 176
# A gathered weight is read, written and read again.
_GATHER_TRAFFIC = 3
_TILES_AT_ONCE = 16  # bounds the memory that the copied weights take
# Intel's graph compiler fails on a dense pass over a long prompt. vllm-gaudi cuts its own to this size.
_DENSE_TOKENS = 512


def mix(experts: Experts, routing: Routing, use_kernel: bool) -> Tensor:
    """[T, H]: each token's weighted sum over its experts."""
    kernel = experts.kernel() if use_kernel else None
    if kernel is not None:
        return kernel(routing)
    routes = routing.experts.numel()
    tile_size, tiles = _tiling(routes, experts.count)
    tiled_cost = tiles * max(_GATHER_TRAFFIC * _TOKENS_PER_READ, tile_size)
    dense_cost = experts.count * max(_TOKENS_PER_READ, len(routing.tokens))
    if isinstance(experts, StackedExperts) and tiled_cost < dense_cost:
        return mix_in_tiles(experts, routing)
    return mix_densely(experts, routing)


def mix_densely(experts: Experts, routing: Routing) -> Tensor:
    """Every expert sees every token."""
    if len(routing.tokens) <= _DENSE_TOKENS:
        return _mix_piece(experts, routing)
    # A slice's bounds are part of a recipe, so only copies let the pieces share one.
    parts = ([piece.clone() for piece in tensor.split(_DENSE_TOKENS)] for tensor in routing)
    results = []
    for piece in zip(*parts, strict=True):
        end_region()
        results.append(_mix_piece(experts, Routing(*piece)))
    end_region()
    return torch.cat(results)


def _mix_piece(experts: Experts, routing: Routing) -> Tensor:
    tokens, chosen_ids, weights = routing
    mixed = torch.zeros_like(tokens, dtype=torch.float32)
    for expert in range(experts.count):
        chosen = chosen_ids == expert
        share = torch.where(chosen, weights, 0).sum(1, keepdim=True)
        # Not a product with zero: an expert may overflow on a token that it was never meant to see.
        mixed = mixed + torch.where(chosen.any(1, keepdim=True), experts.run_one(expert, tokens) * share, 0)
    return mixed.to(tokens.dtype)


def mix_in_tiles(experts: StackedExperts, routing: Routing) -> Tensor:
    """Routes are laid out by expert in tiles of one size, enough of them for the most uneven routing."""
    tokens, chosen_ids, weights = routing
    device = tokens.device
    routes = chosen_ids.flatten().long()
    tile_size, tiles = _tiling(len(routes), experts.count)

    is_routed = (routes[:, None] == torch.arange(experts.count, device=device)).long()  # [T x k, E]
    order = (is_routed.cumsum(0) * is_routed).sum(1) - 1  # of each route among those to its expert
    tile_counts = (is_routed.sum(0) + tile_size - 1) // tile_size
    first_tiles = tile_counts.cumsum(0) - tile_counts
    places = first_tiles.index_select(0, routes) * tile_size + order
    tile_experts = (torch.arange(tiles, device=device)[:, None] >= first_tiles).long().sum(1) - 1

    sources = torch.arange(len(routes), device=device) // chosen_ids.shape[1]
    sources = sources.new_zeros(tiles * tile_size).index_copy(0, places, sources)
    laid_out = tokens.index_select(0, sources).view(tiles, tile_size, -1)
    groups = zip(tile_experts.split(_TILES_AT_ONCE), laid_out.split(_TILES_AT_ONCE), strict=True)
    results = torch.cat([experts.run_many(*group) for group in groups]).flatten(0, 1)
    results = results.index_select(0, places).view(*chosen_ids.shape, -1)
    return (results * weights[:, :, None]).sum(1).to(tokens.dtype)


def copied_bytes(experts: Experts, use_kernel: bool) -> int:
    """The most that a pass copies or widens of these weights at once."""
    if use_kernel and experts.runs_in_fp8:
        return 0
    if not use_kernel and isinstance(experts, StackedExperts):
        return _TILES_AT_ONCE * (experts.inner.nbytes + experts.down.nbytes) // experts.count
    return experts.widened_bytes


def _tiling(routes: int, experts: int) -> tuple[int, int]:
    """A tile's size, and the most tiles that the routes can need: each expert leaves one partly filled."""
    size = -(-routes // experts)
    return size, min(routes, (routes + experts * (size - 1)) // size)
