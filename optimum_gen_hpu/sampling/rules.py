"""Rules on single tokens: biases, bans, minimum lengths, forced tokens, and Whisper's timestamps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.compat import versions

from .history import recent_tokens

NEVER = 2**30  # a length that no history reaches, and that fits 32 bits
BIAS, BAN, FORCE = range(3)
HEADER = 4  # packed columns before the prefix: token, kind, start, end


class Rule(NamedTuple):
    """Applies to `token` while start <= history length < end and the history ends with `prefix`.

    A FORCE rule with a bias of -inf stands for a forced token that is also suppressed.
    """

    token: int
    kind: int = BAN
    bias: float = 0.0
    prefix: tuple[int, ...] = ()
    start: int = 0
    end: int = NEVER


def sequence_rule(ids: Sequence[int], kind: int, bias: float = 0.0) -> Rule:
    """A rule on the last of `ids`, for when the history ends with the others."""
    *prefix, token = ids
    return Rule(token, kind, bias, tuple(prefix), len(prefix) + versions.BIAS_EXTRA_CONTEXT if prefix else 0)


def pack_rules(rules: Sequence[Rule], count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """One row's tables: [count, HEADER + width] integers and [count] biases."""
    table = np.zeros((count, HEADER + width), np.int64)
    table[:, HEADER:] = -1
    biases = np.zeros(count, np.float32)
    for i, rule in enumerate(rules):
        fields = (rule.token, rule.kind, rule.start, min(rule.end, NEVER), *reversed(rule.prefix))
        table[i, : len(fields)] = fields
        biases[i] = rule.bias
    return table, biases


class MatchedRules:
    """The rules that hold at this step. `table` is [B, count, HEADER + width], and `used` of each count."""

    def __init__(self, table: Tensor, biases: Tensor, used: Tensor, history: Tensor, length: Tensor) -> None:
        self._token, self._kind, start, end = table[:, :, :HEADER].unbind(2)
        self._biases = biases
        prefix = table[:, :, HEADER:]
        recent = recent_tokens(history, length, prefix.shape[2])[:, None, :]
        follows_prefix = ((prefix == recent) | (prefix < 0)).all(2)
        in_use = torch.arange(table.shape[1], device=table.device) < used
        self._holds = in_use & follows_prefix & (start <= length) & (length < end)

    def add_biases(self, scores: Tensor) -> Tensor:
        return scores.scatter_add(1, self._token, torch.where(self._of_kind(BIAS), self._biases, 0.0))

    def ban_and_force(self, scores: Tensor, others: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Forcing overrides everything before it, as in transformers.

        `others` is [B, N] tokens, and which of them to ban too. One table of the vocabulary then serves all.
        """
        forces = self._of_kind(FORCE)
        is_forced = forces.any(1, keepdim=True)
        tokens = self._token
        # A mark allows its token in a row that is forced, and bans it in any other.
        marks = torch.where(is_forced, forces & (self._biases == 0), self._of_kind(BAN))
        if others is not None:
            tokens = torch.cat([tokens, others[0]], 1)
            marks = torch.cat([marks, others[1] & ~is_forced], 1)
        is_marked = torch.zeros_like(scores).scatter_add(1, tokens, marks.float()) > 0
        return scores.masked_fill(is_forced, 0.0).masked_fill(is_marked != is_forced, -math.inf)

    def _of_kind(self, kind: int) -> Tensor:
        return self._holds & (self._kind == kind)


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
