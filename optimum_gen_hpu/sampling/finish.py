"""What follows a forward pass, in prefill and decoding alike: choose a token, test it, move on.

Shapes are static, nothing is read on the host, and the state changes in place.
"""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from .hooks import Hooks, StageTimer
from .rows import Variant
from .sampler import Branches, Choice, Sampler, SamplerInputs
from .state import Progress, State


class Finish(enum.IntEnum):
    RUNNING = 0
    STOP = 1
    LENGTH = 2
    INVALID = 3  # the scores held NaN, or nothing to draw from


class SamplerKind(NamedTuple):
    """All that decides the ops of `finish_pass`. The forward pass's columns and blocks are not among it."""

    rows: int
    width: int
    variant: Variant
    history_width: int


def finish_pass(
    state: State,
    kind: SamplerKind,
    logits: Tensor,
    masks: tuple[Tensor, Tensor] | None,
    hooks: Hooks,
    timer: StageTimer | None,
    packed: Tensor,
    uniforms: Tensor | None = None,
) -> dict[str, Tensor]:
    """`packed` is [B, 2]: the slot, and which new token the first of the row's `uniforms` is for.

    In the result, `record` is [B, Q, 2] int32: the token, or -1 where there is none, and a `Finish`.
    """
    variant = kind.variant
    slots = packed[:, 0].contiguous()
    drafts = state.drafts(slots, variant.drafts) if variant.drafts else None
    branches = None if drafts is None or kind.width == 1 else Branches.of_drafts(drafts[:, : kind.width - 1])
    inputs = SamplerInputs(logits, slots, branches, kind.history_width, uniforms, packed[:, 1:], masks)
    choice = Sampler(state, inputs, variant, timer).choose(hooks)
    rows = _Rows(state, slots, variant)
    outputs = {"record": rows.append(choice, drafts), "tokens": choice.token}
    if drafts is not None:
        # A step that fed no drafts still compares the first with its token.
        compared = min(kind.width, variant.drafts)
        outputs["was_drafted"] = choice.token.view(kind.rows, -1)[:, :compared] == drafts[:, :compared]
    if variant.keep_scores:
        outputs["scores"] = choice.scores
    return outputs


def find_stops(
    state: State, slots: Tensor, variant: Variant, tokens: Tensor, stop_states: Tensor
) -> tuple[Tensor, Tensor]:
    """Which of [B, N] tokens end their row, each after its state of the automaton, and the new states."""
    stopped = (state.read("stop_ids", slots, variant)[:, None] == tokens[:, :, None]).any(2)
    if not variant.stop_table:
        return stopped, stop_states
    offsets, table = state.automaton(variant)
    entries = table.index_select(0, offsets.index_select(0, tokens.flatten()) + stop_states.flatten())
    entries = entries.view_as(tokens)
    return stopped | (entries & 1 > 0), entries >> 1


class _Rows:
    def __init__(self, state: State, slots: Tensor, variant: Variant) -> None:
        self._state = state
        self._slots = slots
        self._variant = variant
        self.progress = state.progress(slots)

    def append(self, choice: Choice, drafts: Tensor | None) -> Tensor:
        """A position counts only if every draft before it was the token that was chosen there.

        Each position has its own random numbers, so the tokens are those that single steps would give.
        """
        tokens = choice.token.view(len(self._slots), -1)
        invalid = choice.invalid.view_as(tokens)
        if self._variant.needs_history:
            # Those that do not count land past the history's length, where nothing reads.
            self._state.histories.extend(self._slots, self.progress.length, tokens)
        counts = self.progress.active > 0
        records = []
        for i in range(tokens.shape[1]):
            if i and drafts is not None:
                accepted = tokens[:, i - 1 : i] == drafts[:, i - 1 : i]
                counts = counts & accepted & (self.progress.active > 0)
            records.append(self._advance(tokens[:, i : i + 1], invalid[:, i : i + 1], counts))
        self._state.write("progress", self._slots, torch.cat(self.progress, 1), self._variant)
        return torch.stack(records, 1)

    def _advance(self, token: Tensor, invalid: Tensor, counts: Tensor) -> Tensor:
        """Append the token where it counts. The other rows do not change."""
        old = self.progress
        stopped, stop_state = find_stops(self._state, self._slots, self._variant, token, old.stop_state)
        finish = (old.length + 1 >= old.end_length).long() * Finish.LENGTH.value
        finish = finish.masked_fill(stopped, Finish.STOP.value)
        finish = finish.masked_fill(invalid, Finish.INVALID.value)
        new = old._replace(
            token=token,
            position=old.position + 1,
            length=old.length + 1,
            active=(finish == 0).long(),
            stop_state=stop_state,
        )
        merged = torch.where(counts, torch.cat(new, 1), torch.cat(old, 1))
        self.progress = Progress(*merged.split(1, dim=1))
        # Lazy mode is reported to corrupt int64 that is joined first and cast afterwards.
        return torch.where(counts, torch.cat([token.int(), finish.int()], 1), -1)
