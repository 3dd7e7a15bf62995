"""What follows from a row's earlier tokens: banned n-grams, penalties, and drafts by prompt lookup."""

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


def draft_tokens(history: Tensor, length: Tensor, count: int, longest_match: int) -> Tensor:
    """[B, count] tokens that followed the longest match, and of equals the latest."""
    width = history.shape[1]
    columns = torch.arange(width, device=history.device)
    recent = recent_tokens(history, length, longest_match)
    padded = torch.nn.functional.pad(history, (longest_match, 0), value=-2)
    matching = columns < length  # [B, L]: the tokens before this column equal the ending
    matched = torch.zeros_like(history)
    for back in range(1, longest_match + 1):
        matching = matching & (padded[:, longest_match - back : -back] == recent[:, back - 1 : back])
        matched = matched + matching.long()
    start = (matched * width + columns).argmax(1, keepdim=True)
    # Past its length, a history holds what an earlier request left there.
    following = start + torch.arange(count, device=history.device)
    return gather(history, 1, torch.minimum(following, (length - 1).clamp(0, width - 1)))
