"""From scores to a token: truncation without a sort, a draw from the host's numbers, log-probabilities.

Top-k and top-p both keep a token when the weight of the strictly better tokens is below a budget; the
weight is 1 for top-k and the probability for top-p. A search finds the lowest score that is kept, by
comparisons and sums alone, so the cost does not depend on k or p and one graph serves all values.

A request's numbers depend on its seed alone, so its slot, its batch and the graph settings cannot
change them, and a card gets the same numbers as the emulator.
"""

import math

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.params import MAX_LOGPROBS
from optimum_gen_hpu.runtime.kernels import without_autocast

# The search reaches so far below the best score. Up to a temperature of 2, lower ones weigh 0 in float32.
_REACH = 256
_FINEST = 2.0**-28  # the distance between neighbouring floats from 1/32 on
_WAYS = 4  # into which each pass over the scores cuts the interval; a power of two keeps the cuts exact


def _lowest_kept(scores: Tensor, best: Tensor, budget: Tensor, weights: Tensor | None = None) -> Tensor:
    """[B, 1]: the highest cut-off that keeps tokens which weigh `budget` together. Ties stay together."""
    cuts = torch.arange(1, _WAYS, device=scores.device, dtype=torch.float32)
    lowest = best.nan_to_num().floor() + (1 - _REACH)
    step = _REACH / _WAYS
    while step >= _FINEST:
        candidates = torch.add(lowest, cuts, alpha=step)  # [B, ways - 1]
        is_kept = scores[:, None] >= candidates[:, :, None]
        kept = (is_kept.float() if weights is None else torch.where(is_kept, weights[:, None], 0.0)).sum(2)
        lowest = torch.where(kept >= budget, candidates, lowest).amax(1, keepdim=True)
        step /= _WAYS
    return lowest


def truncate(
    scores: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, fewest: int = 1
) -> Tensor:
    """Scale, then filter in transformers' order. Neutral values: 1, 0, 1 and 0. `fewest` always stay."""
    # Scaling keeps the order, and unscaled scores lie closer together.
    best = scores.amax(1, keepdim=True)
    always_kept = best if fewest == 1 else scores.topk(fewest, dim=1).values[:, -1:]
    by_k = torch.where(top_k > 0, _lowest_kept(scores, best, top_k.float()), -math.inf)
    in_top_k = torch.where(scores < by_k.minimum(always_kept), -math.inf, (scores - best) / temperature)
    by_p = torch.where(top_p < 1, _lowest_kept(scores, best, top_p, in_top_k.softmax(1)), -math.inf)
    by_min_p = torch.where(min_p > 0, best + temperature * min_p.log(), -math.inf)
    lowest = by_k.maximum(by_p).maximum(by_min_p).minimum(always_kept)
    return torch.where(scores < lowest, -math.inf, scores / temperature)


_BLOCK = 256


def uniforms(seed: tuple[int, ...], count: int) -> np.ndarray:
    """[count, 2] numbers in [0, 1). A larger count extends the same sequence."""
    return np.random.default_rng(seed).random((count, 2), dtype=np.float32)


class UniformStream:
    """One seed's `uniforms`, made as they are needed."""

    def __init__(self, seed: tuple[int, ...]) -> None:
        self._seed = seed
        self._numbers = np.zeros((0, 2), np.float32)

    def take(self, start: int, count: int) -> np.ndarray:
        end = start + count
        if end > len(self._numbers):
            self._numbers = uniforms(self._seed, max(2 * end, 256))
        return self._numbers[start:end]


def fresh_seed() -> int:
    """Taken from torch's host generator, so that `torch.manual_seed` makes it repeatable."""
    return int(torch.randint(2**62, (), device="cpu"))


def draw(scores: Tensor, uniform: Tensor) -> Tensor:
    """[B] tokens distributed as softmax(scores), given [B, 2] uniform numbers.

    One number picks a block of tokens and the other a token in it. A single float32 running sum over
    the vocabulary would lose the rare tokens.
    """
    rows, vocab_size = scores.shape
    probabilities = scores.softmax(1)
    if vocab_size % _BLOCK:  # padding copies, even by nothing
        probabilities = torch.nn.functional.pad(probabilities, (0, -vocab_size % _BLOCK))
    blocks = probabilities.view(rows, -1, _BLOCK)
    block = _invert(blocks.sum(2), uniform[:, :1])
    inside = blocks.gather(1, block[:, None, None].expand(rows, 1, _BLOCK)).squeeze(1)
    return block * _BLOCK + _invert(inside, uniform[:, 1:])


def draw_distinct(scores: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """M draws without replacement, given [B, M, 2] numbers: the [B, M] scores drawn, and their columns.

    Only the first draw reads all scores. Each block keeps its mass as a logarithm, since what is left after a
    few draws may be too little for float32. Once nothing is left, the scores are -inf.
    """
    rows, size = scores.shape
    blocks = torch.nn.functional.pad(scores, (0, -size % _BLOCK), value=-math.inf).view(rows, -1, _BLOCK)
    masses = _log_mass(blocks)[:, :, 0]
    numbers = torch.arange(blocks.shape[1], device=scores.device)
    offsets = torch.arange(_BLOCK, device=scores.device)
    values: list[Tensor] = []
    columns: list[Tensor] = []
    for pair in uniform.unbind(1):
        block = _invert(masses.softmax(1), pair[:, :1])[:, None]
        inside = blocks.gather(1, block[:, :, None].expand(rows, 1, _BLOCK)).squeeze(1)
        if columns:
            taken = (torch.cat(columns, 1)[:, :, None] == (block * _BLOCK + offsets)[:, None]).any(1)
            inside = inside.masked_fill(taken, -math.inf)
        offset = _invert(inside.softmax(1), pair[:, 1:])[:, None]
        values.append(inside.gather(1, offset))
        columns.append(block * _BLOCK + offset)
        masses = torch.where(
            numbers == block, _log_mass(inside.masked_fill(offsets == offset, -math.inf)), masses
        )
    return torch.cat(values, 1), torch.cat(columns, 1)


def _log_mass(scores: Tensor) -> Tensor:
    """The logarithm of the summed exponentials along the last dimension, which stays with a size of 1."""
    best = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
    return best + (scores - best).exp().sum(-1, keepdim=True).log()


def _invert(weights: Tensor, uniform: Tensor) -> Tensor:
    """The last entry with weight whose interval starts at or below the target, so never an empty one."""
    ends = weights.cumsum(1)
    starts = torch.nn.functional.pad(ends[:, :-1], (1, 0))
    reached = (starts <= uniform * ends[:, -1:]) & (weights > 0)
    columns = torch.arange(weights.shape[1], device=weights.device, dtype=torch.float32)
    return (reached.float() * columns).amax(1).long()


def top_logprobs(logits: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Log-probabilities [B, 1 + top], the chosen token's first, and the top tokens' ids [B, top]."""
    with without_autocast():
        logprobs = logits.log_softmax(1)
    values, ids = logprobs.topk(min(MAX_LOGPROBS, logits.shape[1]), dim=1)
    return torch.cat([logprobs.gather(1, chosen[:, None]), values], 1), ids.int()
