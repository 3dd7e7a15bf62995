"""Sends tokens through their experts with no host read, in the form that is modelled to be the fastest.

Shapes are named as in `experts`.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from optimum_gen_hpu.runtime.experts import Routing
from optimum_gen_hpu.runtime.kernels import LARGEST_GATHER_BYTES
from optimum_gen_hpu.runtime.tracing import end_region

from .experts import WIDENED_AT_ONCE, Experts, StackedExperts, own_routes

# Costs are in bytes that a Gaudi 2 could read in the same time, by the constants of docs/estimate.md.
_TOKENS_PER_READ = 176  # reading a weight takes as long as using it on so many tokens
_GATHER_COST = 2.7  # for each byte, which is read and written at two thirds of the bandwidth
_KERNEL_COST_FOR_EACH_EXPERT = 9_200_000  # chosen or not
_KERNEL_COST_FOR_EACH_CHOSEN = 4_900_000  # starting its two products
# Intel's op is reported to be fast with so few experts, so they never leave it.
FEW_EXPERTS = 16

_TILES_AT_ONCE = 16  # bounds the memory that copied weights take
_UNPACKED_AT_ONCE = 2**30  # bytes, with the packed copy
# Intel's graph compiler fails on a dense pass over a long prompt. vllm-gaudi cuts its own to these sizes.
_DENSE_TOKENS = 512
_DENSE_EXPERTS = 32


def mix(experts: Experts, routing: Routing, use_kernel: bool, may_skip_kernel: bool = False) -> Tensor:
    """[T, H]: each token's weighted sum over its experts."""
    kernel = experts.kernel() if use_kernel else None
    if kernel is not None and not (may_skip_kernel and can_skip_kernel(experts)):
        return kernel(routing)
    if not isinstance(experts, StackedExperts):
        return mix_densely(experts, routing)
    tokens, routes = len(routing.tokens), routing.experts.numel()
    stored, widened = experts.stored_bytes / experts.count, experts.widened_bytes / experts.count
    widening = widened and stored + widened

    def product(rows: float) -> float:
        return (widened or stored) * (1 + rows / _TOKENS_PER_READ)

    tile_size, tiles = _tiling(routes, experts)
    costs: dict[Callable[[Routing], Tensor], float] = {
        functools.partial(mix_densely, experts): experts.count * (widening + product(tokens)),
        functools.partial(mix_in_tiles, experts): tiles
        * (_GATHER_COST * stored + widening + product(tile_size)),
    }
    if kernel is not None:
        if experts.held:  # only the op skips the other ranks' routes
            routes = -(-routes * experts.count // experts.held.total)
        chosen = min(routes, experts.count)
        costs[kernel] = experts.count * (_KERNEL_COST_FOR_EACH_EXPERT + widening)
        costs[kernel] += chosen * (_KERNEL_COST_FOR_EACH_CHOSEN + product(routes / chosen))
    return min(costs, key=costs.__getitem__)(routing)


def can_skip_kernel(experts: Experts) -> bool:
    """Whether ordinary products may beat the op. Experts that are modules of their own cannot be gathered."""
    total = experts.held.total if experts.held else experts.count
    return isinstance(experts, StackedExperts) and (total > FEW_EXPERTS or bool(experts.widened_bytes))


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
    tokens, chosen_ids, weights = own_routes(routing, experts.held) if experts.held else routing
    chosen = chosen_ids == torch.arange(experts.count, device=tokens.device)[:, None, None]  # [E, T, k]
    shares = torch.where(chosen, weights.float(), 0).sum(2, keepdim=True)
    at_once = _DENSE_EXPERTS
    if isinstance(experts, StackedExperts) and experts.widened_bytes:
        at_once = min(_tiles_at_once(experts), at_once)

    def mix_from(start: int) -> Tensor:
        run = slice(start, start + at_once)
        # Not a product with zero: an expert may overflow on a token that it was never meant to see.
        return torch.where(shares[run] != 0, experts.run_each(run, tokens) * shares[run], 0).sum(0)

    sums = experts.in_turn(mix_from, range(0, experts.count, at_once))
    return functools.reduce(torch.add, sums).to(tokens.dtype)


def mix_in_tiles(experts: StackedExperts, routing: Routing) -> Tensor:
    """Routes are laid out by expert in tiles of one size, enough of them for the most uneven routing."""
    tokens, chosen_ids, weights = own_routes(routing, experts.held) if experts.held else routing
    routes = chosen_ids.flatten().long()
    if len(routes) <= experts.count:  # each route is a tile
        laid_out = tokens[:, None].expand(*chosen_ids.shape, -1).reshape(len(routes), 1, -1)
        results = _run_tiles(experts, routes, laid_out)
    else:
        tile_experts, sources, places = _lay_out(routes, experts, chosen_ids.shape[1])
        laid_out = tokens.index_select(0, sources).view(len(tile_experts), -1, tokens.shape[1])
        results = _run_tiles(experts, tile_experts, laid_out).flatten(0, 1).index_select(0, places)
    weighted = results.view(*chosen_ids.shape, -1) * weights[:, :, None]
    if experts.held:  # an expert may overflow on a token that it was never meant to see
        weighted = torch.where(weights[:, :, None] != 0, weighted, 0)
    return weighted.sum(1).to(tokens.dtype)


def _run_tiles(experts: StackedExperts, tile_experts: Tensor, tiles: Tensor) -> Tensor:
    at_once = _tiles_at_once(experts)
    groups = list(zip(tile_experts.split(at_once), tiles.split(at_once), strict=True))
    results = experts.in_turn(lambda group: experts.run_gathered(*group), groups)
    return results[0] if len(results) == 1 else torch.cat(results)


def _tiles_at_once(experts: StackedExperts) -> int:
    most = _TILES_AT_ONCE
    if experts.widened_bytes:  # unpacking takes the host many ops for each group of tiles, however small
        fitting = _UNPACKED_AT_ONCE * experts.count // (experts.stored_bytes + experts.widened_bytes)
        most = min(fitting, 2 * experts.count)  # no routing needs more tiles
    return max(min(LARGEST_GATHER_BYTES * experts.count // experts.stored_bytes, most), 1)


def _lay_out(routes: Tensor, experts: StackedExperts, routes_per_token: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each tile's expert, the token of each place in the tiles, and the place of each route."""
    device = routes.device
    tile_size, tiles = _tiling(len(routes), experts)
    is_routed = (routes[:, None] == torch.arange(experts.count, device=device)).long()  # [T x k, E]
    order = (is_routed.cumsum(0) * is_routed).sum(1) - 1  # of each route among those to its expert
    tile_counts = (is_routed.sum(0) + tile_size - 1) // tile_size
    first_tiles = tile_counts.cumsum(0) - tile_counts
    places = first_tiles.index_select(0, routes) * tile_size + order
    tile_experts = (torch.arange(tiles, device=device)[:, None] >= first_tiles).long().sum(1) - 1
    sources = torch.arange(len(routes), device=device) // routes_per_token
    return tile_experts, sources.new_zeros(tiles * tile_size).index_copy(0, places, sources), places


def copied_bytes(experts: Experts, use_kernel: bool) -> int:
    """The most that a pass copies or widens of these weights at once."""
    if not isinstance(experts, StackedExperts) or (use_kernel and not can_skip_kernel(experts)):
        return 0
    gathered = _tiles_at_once(experts) * (experts.stored_bytes + experts.widened_bytes) // experts.count
    return max(gathered, min(experts.widened_bytes, WIDENED_AT_ONCE) if use_kernel else 0)


def _tiling(routes: int, experts: StackedExperts) -> tuple[int, int]:
    """A tile's size, and the most tiles that the routes can need: each expert leaves one partly filled."""
    size = -(-routes // experts.count)
    if size > 1 and experts.widened_bytes:
        size *= 2  # each tile unpacks its expert, which costs more than the padding
    return size, min(routes, (routes + experts.count * (size - 1)) // size)
