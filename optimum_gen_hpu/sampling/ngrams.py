"""Blocking of repeated n-grams, with n a per-row tensor."""

import math

import torch
from torch import Tensor

from optimum_gen_hpu.runtime.kernels import gather


def recent_tokens(history: Tensor, length: Tensor, width: int) -> Tensor:
    """[B, width] newest tokens, newest first; -1 before the start of the history."""
    columns = length - 1 - torch.arange(width, device=history.device)
    return torch.where(columns >= 0, gather(history, 1, columns.clamp(min=0)), -1)


def block_ngrams(scores: Tensor, history: Tensor, length: Tensor, size: Tensor, max_size: int) -> Tensor:
    """Ban each token that would complete an n-gram of `size` seen before. Size 0 bans nothing."""
    repeats = repeating_columns(history, length, size, max_size)
    banned = torch.zeros_like(scores).scatter_add(1, history, repeats.float())
    return scores.masked_fill(banned > 0, -math.inf)


def repeating_columns(history: Tensor, length: Tensor, size: Tensor, max_size: int) -> Tensor:
    """[B, L] bool: the columns whose tokens `block_ngrams` bans."""
    columns = torch.arange(history.shape[1], device=history.device)
    recent = recent_tokens(history, length, max_size - 1)
    padded = torch.nn.functional.pad(history, (max_size, 0))
    repeats = (size > 0) & (columns >= size - 1) & (columns < length)  # [B, L]: an n-gram ends here
    for back in range(1, max_size):
        before = padded[:, max_size - back : -back]
        repeats = repeats & ((before == recent[:, back - 1 : back]) | (size <= back))
    return repeats
