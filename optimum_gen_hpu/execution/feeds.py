"""The [B, Q] tokens that a step feeds, which only the device knows when the step is launched."""

import torch
from torch import Tensor

from optimum_gen_hpu.attention.access import NewTokens
from optimum_gen_hpu.runtime.collectives import all_reduce
from optimum_gen_hpu.sampling.state import State


def newest_tokens(state: State, slots: Tensor, width: int, drafts: int) -> tuple[Tensor, NewTokens]:
    """Each row's newest token, and the first of its `drafts`."""
    progress = state.progress(slots)
    # An idle row may lie beyond this pass's columns, so it feeds token 0 at position 0.
    tokens = progress.token * progress.active
    positions = progress.position * progress.active
    real = progress.active > 0
    if width > 1:
        ahead = torch.arange(width, device=slots.device)
        tokens = torch.cat([tokens, state.drafts(slots, drafts)[:, : width - 1] * progress.active], 1)
        # A draft past the row's last token could never be accepted, and has no room in the cache.
        real = real & (ahead < progress.end_length - progress.length)
        positions = positions + ahead * real.long()
    return tokens, NewTokens(positions, real)


def from_first_rank(tokens: Tensor, new: NewTokens) -> tuple[Tensor, NewTokens]:
    """Only rank 0 has active rows, and an idle row feeds zeros, so the sum is rank 0's on every rank."""
    summed = all_reduce(torch.stack([tokens.float(), new.positions.float(), new.real.float()])).long()
    return summed[0], NewTokens(summed[1], summed[2] > 0)


def tokens_before_draft(
    state: State, slots: Tensor, width: int, drafts: int, draft: Tensor
) -> tuple[Tensor, NewTokens]:
    """For a draft model: the one or two tokens that precede the draft of this [1] index."""
    progress = state.progress(slots)
    chain = torch.cat(
        [state.previous_token(slots, progress.length), progress.token, state.drafts(slots, drafts)], 1
    )
    ahead = draft + torch.arange(1 - width, 1, device=slots.device)  # from the newest token
    real = (progress.active > 0) & (ahead < progress.end_length - progress.length)
    tokens = chain.index_select(1, ahead + 1)
    return tokens * real.long(), NewTokens((progress.position + ahead) * real.long(), real)
