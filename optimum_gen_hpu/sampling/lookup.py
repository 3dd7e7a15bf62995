"""Prompt lookup: guesses that the text goes on as it did after an earlier copy of its ending."""

import torch
from torch import Tensor

from optimum_gen_hpu.runtime.kernels import gather

from .ngrams import recent_tokens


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
