"""Whisper's rules for timestamp tokens, which are the last of its vocabulary."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .ngrams import recent_tokens


class TimestampRules(NamedTuple):
    """One row's. On the device, they are a line of integers in this order."""

    begin: int  # the history's length where the transcript starts
    first_timestamp: int  # the id before it says "no timestamps"
    text_end: int  # the ids from here on are no text
    last_initial: int  # the latest timestamp that a transcript may start with
    by_mass: bool  # take a timestamp if together they are likelier than any other token


def apply_timestamp_rules(scores: Tensor, history: Tensor, length: Tensor, rules: Tensor) -> Tensor:
    """Timestamps come first, then in pairs between texts, and never go back. `rules` is [B, 5]."""
    begin, first_timestamp, text_end, last_initial, by_mass = rules.split(1, dim=1)
    ids = torch.arange(scores.shape[1], device=scores.device)
    is_timestamp = ids >= first_timestamp  # [B, V]

    written = length - begin
    newest, previous = recent_tokens(history, length, 2).split(1, dim=1)
    after_timestamp = (written >= 1) & (newest >= first_timestamp)
    after_text = (written >= 2) & (previous < first_timestamp)
    pair_is_open = after_timestamp & after_text

    columns = torch.arange(history.shape[1], device=history.device)
    latest = torch.where((columns >= begin) & (columns < length), history, 0).amax(1, keepdim=True)
    earliest = latest + (~pair_is_open).long()  # a segment may start where the last one ended

    banned = ids == first_timestamp - 1
    banned = banned | (is_timestamp & ((ids < earliest) | (after_timestamp & ~after_text)))
    banned = banned | (pair_is_open & (ids < text_end))
    banned = banned | ((written == 0) & (~is_timestamp | (ids > last_initial)))
    scores = scores.masked_fill(banned, -math.inf)

    best_other = scores.masked_fill(is_timestamp, -math.inf).amax(1, keepdim=True)
    mass = torch.where(is_timestamp, (scores - best_other).exp(), 0.0).sum(1, keepdim=True)
    return scores.masked_fill((by_mass > 0) & (mass > 1) & ~is_timestamp, -math.inf)
