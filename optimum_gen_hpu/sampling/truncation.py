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
    """[B, V] scores as three fixed-point digits each. `best` is [B, 1]."""

    def __init__(self, scores: Tensor, best: Tensor) -> None:
        self._ranks = (scores * _SCALE).nan_to_num()
        self._origin = (best * _SCALE).nan_to_num().floor()
        self._first_digits = (self._ranks.floor() - self._origin).clamp(0, _BASE).long()

    def lowest_kept(self, weights: Tensor, budget: Tensor) -> Tensor:
        """[B, 1] cut-off for the tokens whose betters weigh less than `budget`. Ties stay together."""
        first, budget = _search(self._first_digits, weights, budget)
        fractions = (self._ranks - (self._origin + first)) * _BASE
        second, budget = _search(_digits(fractions), weights, budget)
        third, _ = _search(_digits((fractions - second) * _BASE), weights, budget)
        fraction = (second * _BASE + third + 1) / _BASE**2
        return (self._origin + first + fraction) / _SCALE


def _digits(values: Tensor) -> Tensor:
    """The extra digit takes the tokens whose earlier digits are not those that were found."""
    return torch.where(values >= 0, values.clamp(max=_BASE), _BASE).long()


def _search(digits: Tensor, weights: Tensor, budget: Tensor) -> tuple[Tensor, Tensor]:
    """The digit at which the budget runs out, and what the lower digits leave of it."""
    totals = (
        budget.new_zeros(len(digits), _BASE + 1).scatter_add(1, digits, weights).cumsum(1)[:, : _BASE - 1]
    )
    within = (totals < budget).float()
    return within.sum(1, keepdim=True), budget - (totals * within).amax(1, keepdim=True)


def truncate(
    scores: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, fewest: int = 1
) -> Tensor:
    """Scale, then filter in transformers' order. Neutral values: 1, 0, 1 and 0. `fewest` always stay."""
    # Scaling keeps the order, and unscaled scores lie closer together.
    best = scores.amax(1, keepdim=True)
    ranking = _Ranking(scores, best)
    ones = torch.ones_like(best).expand_as(scores)
    always_kept = best if fewest == 1 else scores.topk(fewest, dim=1).values[:, -1:]
    by_k = torch.where(top_k > 0, ranking.lowest_kept(ones, top_k.float()), -math.inf)
    in_top_k = torch.where(scores < by_k.minimum(always_kept), -math.inf, (scores - best) / temperature)
    by_p = torch.where(top_p < 1, ranking.lowest_kept(in_top_k.softmax(1), top_p), -math.inf)
    by_min_p = torch.where(min_p > 0, best + temperature * min_p.log(), -math.inf)
    lowest = by_k.maximum(by_p).maximum(by_min_p).minimum(always_kept)
    return torch.where(scores < lowest, -math.inf, scores / temperature)
