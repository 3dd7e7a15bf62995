"""What follows every forward pass, in prefill and decoding alike: choose a token, test it, move on.

Shapes are static, nothing is read on the host, and the state changes in place.
"""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from ..sampling.logprobs import top_logprobs
from .hooks import Hooks, StageTimer
from .row import Variant
from .sampler import Choice, Sampler
from .state import Progress, State


class Finish(enum.IntEnum):
    RUNNING = 0
    STOP = 1
    LENGTH = 2
    INVALID = 3  # the scores held NaN, or nothing to draw from


class Forward(NamedTuple):
    """What a forward pass over Q positions of B rows leaves."""

    logits: Tensor  # [B x Q, V]
    slots: Tensor  # [B]
    drafts: Tensor | None = None  # [B, Q - 1], the guesses that were fed after each row's newest token


def finish_pass(
    state: State, forward: Forward, variant: Variant, hooks: Hooks, timer: StageTimer | None = None
) -> dict[str, Tensor]:
    """`record` is [B, Q, 2] int32: the token, or -1 where there is none, and a `Finish`."""
    logits, slots, drafts = forward
    choice = Sampler(state, slots, variant, drafts, timer).choose(logits, hooks)
    outputs = {"record": _Rows(state, slots, variant).append(choice, drafts)}
    if variant.logprobs:
        outputs["logprobs"], outputs["top_ids"] = top_logprobs(logits, choice.token[:, 0])
    if variant.keep_scores:
        outputs.update(scores=choice.scores, logits=logits)
    return outputs


class _Rows:
    def __init__(self, state: State, slots: Tensor, variant: Variant) -> None:
        self._state, self._slots, self._variant = state, slots, variant
        self._progress = state.progress(slots, variant)
        self._stop_ids = state.read("stop_ids", slots, variant)
        self._history = state.read("history", slots, variant) if variant.needs_history else None

    def append(self, choice: Choice, drafts: Tensor | None) -> Tensor:
        """A position counts only if every draft before it was the token that was chosen there.

        Each position has its own random numbers, so the tokens are those that single steps would give.
        """
        rows = self._slots.shape[0]
        tokens, invalid = choice.token.view(rows, -1), choice.invalid.view(rows, -1)
        counts, records = self._progress.active > 0, []
        for i in range(tokens.shape[1]):
            if i and drafts is not None:
                counts = counts & (self._progress.active > 0) & (tokens[:, i - 1 : i] == drafts[:, i - 1 : i])
            records.append(self._advance(tokens[:, i : i + 1], invalid[:, i : i + 1], counts))
        self._state.write("progress", self._slots, torch.cat(self._progress, 1), self._variant)
        if self._history is not None:
            self._state.write("history", self._slots, self._history, self._variant)
        return torch.stack(records, 1).int()

    def _advance(self, token: Tensor, invalid: Tensor, counts: Tensor) -> Tensor:
        """Append the token where it counts. The other rows do not change."""
        old = self._progress
        stopped, stop_state = self._test_stops(token)
        finish = (old.length + 1 >= old.end_length).long() * Finish.LENGTH.value
        finish = finish.masked_fill(stopped, Finish.STOP.value).masked_fill(invalid, Finish.INVALID.value)
        new = Progress(token, old.position + 1, old.length + 1, (finish == 0).long(), stop_state, *old[5:])
        self._progress = Progress(*torch.where(counts, torch.cat(new, 1), torch.cat(old, 1)).split(1, dim=1))
        if self._history is not None:
            # The other rows write just past their history, where nothing reads.
            self._history = self._history.scatter(1, old.length, token)
        return torch.where(counts, torch.cat([token, finish], 1), -1)

    def _test_stops(self, token: Tensor) -> tuple[Tensor, Tensor]:
        stopped, stop_state = (self._stop_ids == token).any(1, keepdim=True), self._progress.stop_state
        if not self._variant.stop_table:
            return stopped, stop_state
        offsets, table = self._state.automaton(self._variant)
        entry = table.index_select(0, offsets.index_select(0, token[:, 0]) + stop_state[:, 0])[:, None]
        return stopped | (entry & 1 > 0), entry >> 1
