"""Temperature, top-k, top-p and min-p with per-row values, and without a sort.

Top-k and top-p both keep a token when the weight of the strictly better tokens is below a budget; the
weight is 1 for top-k and the probability for top-p. The boundary is found by zooming a histogram in on
it, so the cost does not depend on k or p and one graph serves all values.
"""

import math

import torch
from torch import Tensor

_BINS = 4096
_ROUNDS = 3
_DEPTH = 256.0  # how far below the best score the search reaches; exp(-104) is already 0 in float32
_MARGIN = 2  # bins searched again on each side of the boundary, since its edges are rounded


def keep_best(scores: Tensor, weights: Tensor, budget: Tensor) -> Tensor:
    """[B, V] mask of the tokens whose betters weigh less than `budget`. Ties stay together."""
    best = top = scores.amax(1, keepdim=True)
    width = _DEPTH / _BINS
    for _ in range(_ROUNDS):
        # Bin 0 holds all above the window and the last bin all below it.
        bins = ((top - scores) * (1 / width)).nan_to_num(0.0).clamp(-1, _BINS).floor().long() + 1
        histogram = weights.new_zeros(scores.shape[0], _BINS + 2).scatter_add(1, bins, weights)
        boundary = (histogram.cumsum(1) < budget).float().sum(1, keepdim=True).clamp(max=_BINS)
        top = top - (boundary - 1 - _MARGIN) * width
        width *= (2 * _MARGIN + 1) / _BINS
    return (bins <= boundary.long()) | (scores == best)


def truncate(scores: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Scale, then filter in transformers' order. Neutral values: 1, 0, 1 and 0."""
    # Scaling keeps the order, and unscaled scores lie closer together.
    outside_k = (top_k > 0) & ~keep_best(scores, torch.ones_like(scores), top_k.float())
    best = scores.amax(1, keepdim=True)
    weights = ((scores - best) / temperature).exp().masked_fill(outside_k, 0.0)
    scores = scores / temperature
    outside_p = (top_p < 1) & ~keep_best(scores, weights, top_p * weights.sum(1, keepdim=True))
    return scores.masked_fill(outside_k | outside_p | (weights < min_p), -math.inf)
