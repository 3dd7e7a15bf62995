"""Penalties on tokens that a row's history already holds."""

import torch
from torch import Tensor


def count_tokens(history: Tensor, start: Tensor, end: Tensor, like: Tensor) -> Tensor:
    """[B, L]: how often each column's token occurs in the columns start <= column < end.

    `like` is [B, V] float32: Gaudi scatter-adds only floats.
    """
    columns = torch.arange(history.shape[1], device=history.device)
    counted = (columns >= start) & (columns < end)
    return torch.zeros_like(like).scatter_add(1, history, counted.float()).gather(1, history)


def without_stale(history: Tensor, length: Tensor) -> Tensor:
    """[B, L], with the first token again in the columns past each row's length."""
    columns = torch.arange(history.shape[1], device=history.device)
    return torch.where(columns < length, history, history[:, :1])


def penalize_repetition(scores: Tensor, is_seen: Tensor, penalty: Tensor) -> Tensor:
    """An extreme penalty overflows float32, or is 0 there. A finite score stays finite, and a ban stays."""
    penalized = torch.where(scores < 0, scores * penalty, scores / penalty).nan_to_num()
    return torch.where(is_seen & scores.isfinite(), penalized, scores)


def penalize_counts(scores: Tensor, counts: Tensor, frequency: Tensor, presence: Tensor) -> Tensor:
    return scores - frequency * counts - presence * counts.clamp(max=1.0)
