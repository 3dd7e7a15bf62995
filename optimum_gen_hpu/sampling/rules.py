"""Rules on single tokens: one mechanism for biases, bans, minimum lengths and forced tokens."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.compat import versions

from .ngrams import recent_tokens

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
