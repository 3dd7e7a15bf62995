"""Temperature, top-k, top-p and min-p with per-row values, and without a sort.

Top-k and top-p both keep a token when the weight of the strictly better tokens is below a budget; the
weight is 1 for top-k and the probability for top-p. A radix search finds the lowest score that is kept,
so the cost does not depend on k or p and one graph serves all values.
"""

import math

import torch
from torch import Tensor

_BASE = 4096
# The first digit counts sixteenths of a logit, so the search reaches 256 below the best score: exp(-104) is
# already 0 in float32. The sign makes worse tokens larger, and powers of two keep the digits exact.
_SCALE = -16.0


class _Ranking:
    """[B, V] scores as three fixed-point digits each."""

    def __init__(self, scores: Tensor) -> None:
        ranks = (scores * _SCALE).nan_to_num()
        whole = ranks.floor()
        self._origin = whole.amin(1, keepdim=True)
        fraction = (ranks - whole) * _BASE
        digits = (whole - self._origin).clamp(max=_BASE), fraction, fraction.frac() * _BASE
        self._digits = [digit.long() for digit in digits]

    def lowest_kept(self, weights: Tensor, budget: Tensor) -> Tensor:
        """[B, 1] cut-off for the tokens whose betters weigh less than `budget`. Ties stay together."""
        found: list[Tensor] = []
        for level, digits in enumerate(self._digits):
            if level:
                weights = torch.where(self._digits[level - 1] == found[-1].long(), weights, 0.0)
            # The extra bin takes what lies out of reach, or was rounded up to a whole unit.
            totals = weights.new_zeros(len(weights), _BASE + 1).scatter_add(1, digits, weights).cumsum(1)
            within = (totals[:, : _BASE - 1] < budget).float()
            found.append(within.sum(1, keepdim=True))
            budget = budget - (totals[:, : _BASE - 1] * within).amax(1, keepdim=True)
        fraction = (found[1] * _BASE + found[2] + 1) / _BASE**2
        return (self._origin + found[0] + fraction) / _SCALE


def truncate(
    scores: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, fewest: int = 1
) -> Tensor:
    """Scale, then filter in transformers' order. Neutral values: 1, 0, 1 and 0. `fewest` always stay."""
    # Scaling keeps the order, and unscaled scores lie closer together.
    ranking = _Ranking(scores)
    best = scores.amax(1, keepdim=True)
    always_kept = best if fewest == 1 else scores.topk(fewest, dim=1).values[:, -1:]
    by_k = torch.where(top_k > 0, ranking.lowest_kept(torch.ones_like(scores), top_k.float()), -math.inf)
    in_top_k = torch.where(scores < by_k.minimum(always_kept), -math.inf, (scores - best) / temperature)
    by_p = torch.where(top_p < 1, ranking.lowest_kept(in_top_k.softmax(1), top_p), -math.inf)
    by_min_p = torch.where(min_p > 0, best + temperature * min_p.log(), -math.inf)
    lowest = by_k.maximum(by_p).maximum(by_min_p).minimum(always_kept)
    return torch.where(scores < lowest, -math.inf, scores / temperature)
