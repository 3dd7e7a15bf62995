"""From logits to tokens, with each row's own settings. Shapes are static, and nothing is read on the host."""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor

from .draw import draw, truncate
from .history import (
    block_ngrams,
    count_tokens,
    penalize_counts,
    penalize_repetition,
    repeating_columns,
    without_stale,
)
from .hooks import BIAS, GRAMMAR, PENALTY, PROCESSORS, SAMPLE, TOTAL, Change, Hooks, StageTimer
from .masks import apply_masks
from .rows import Variant
from .rules import MatchedRules, apply_timestamp_rules
from .state import State


class Branches(NamedTuple):
    """Q ways in which each of B rows may go on from its stored history, such as its beams."""

    tokens: Tensor  # [B, Q, N]
    counts: Tensor  # [B, Q], how many of them each branch has

    @classmethod
    def of_drafts(cls, drafts: Tensor) -> "Branches":
        """Each position gets the history that it would have if the [B, Q - 1] drafts before it were right."""
        rows, count = drafts.shape
        counts = torch.arange(count + 1, device=drafts.device).expand(rows, -1)
        return cls(drafts[:, None].expand(-1, count + 1, -1), counts)


class SamplerInputs(NamedTuple):
    logits: Tensor  # [B x Q, V]
    slots: Tensor  # [B]
    branches: Branches | None  # without them, Q is 1
    history_width: int
    uniforms: Tensor | None = None  # [B, N, 2], for the rows' next N new tokens
    first_uniform: Tensor | None = None  # [B, 1], which new token the first of those is for
    masks: tuple[Tensor, Tensor] | None = None  # as `apply_masks` takes them


class Choice(NamedTuple):
    token: Tensor  # [B x Q, 1]
    invalid: Tensor  # [B x Q, 1] bool
    scores: Tensor  # [B x Q, V], after every processor


class Sampler:
    """Samples each position as a row of its own."""

    def __init__(
        self, state: State, inputs: SamplerInputs, variant: Variant, timer: StageTimer | None
    ) -> None:
        self._state = state
        self._inputs = inputs
        self._variant = variant
        self._timer = timer
        self._slots = self._per_position(inputs.slots)
        self._progress = state.progress(self._slots)
        self._length = self._progress.length
        if inputs.branches is not None:
            self._length = self._length + inputs.branches.counts.reshape(-1, 1)
        if variant.sample or variant.penalties:
            self._settings = state.settings(self._slots)
        if variant.scores_need_history:
            self._history = self._branch_history()
            self._history_length = self._length.clamp(max=inputs.history_width - 1)

    def choose(self, hooks: Hooks) -> Choice:
        with self._stage(TOTAL):
            final, unscaled, invalid = self.process(hooks)
            with self._stage(SAMPLE):
                return self._pick(final, unscaled, invalid)

    def process(self, hooks: Hooks) -> tuple[Tensor, Tensor, Tensor]:
        """The scores after every processor, those that a greedy row goes by, and which rows hold NaN."""
        scores = self._run_hook(hooks.first, self._inputs.logits)
        scores = self._adjust(scores)
        scores = self._run_hook(hooks.before_truncation, scores)
        if self._variant.timestamps:
            with self._stage(BIAS):
                rules = self._state.read("timestamps", self._slots, self._variant)
                scores = apply_timestamp_rules(scores, self._history, self._history_length, rules)
        if self._inputs.masks is not None:  # after the processors, so that none can lift a ban
            with self._stage(GRAMMAR):
                scores = apply_masks(scores, *self._inputs.masks)
        with self._stage(SAMPLE):
            invalid = scores.isnan().any(1, keepdim=True)
            warped = self._warp(scores)
        final = self._run_hook(hooks.last, warped)
        if self._variant.renormalize:
            final = final.log_softmax(1)
        return final, scores if hooks.last is None else final, invalid

    def _branch_history(self) -> Tensor:
        branches = self._inputs.branches
        history = self._state.histories.read(self._slots, self._inputs.history_width)
        if branches is None:
            return history
        columns = self._progress.length + torch.arange(branches.tokens.shape[2], device=history.device)
        return history.scatter(1, columns.clamp(max=history.shape[1] - 1), branches.tokens.flatten(0, 1))

    def _adjust(self, scores: Tensor) -> Tensor:
        """transformers' order: biases, penalties, n-grams, bans, forced tokens."""
        variant = self._variant
        if variant.rule_count:
            with self._stage(BIAS):
                table = self._state.read("rules", self._slots, variant)
                biases = self._state.read("biases", self._slots, variant)
                used = self._progress.rule_count
                rules = MatchedRules(table, biases, used, self._history, self._history_length)
                scores = rules.add_biases(scores)
        if variant.penalties:
            with self._stage(PENALTY):
                scores = self._penalize(scores)
        repeats = None
        if variant.ngram_size:
            with self._stage(PENALTY):
                ngrams = self._history, self._history_length, self._progress.ngram_size, variant.ngram_size
                if variant.rule_count:
                    repeats = self._history, repeating_columns(*ngrams)
                else:
                    scores = block_ngrams(scores, *ngrams)
        if variant.rule_count:
            with self._stage(BIAS):
                scores = rules.ban_and_force(scores, repeats)
        return scores

    def _penalize(self, scores: Tensor) -> Tensor:
        settings = self._settings
        length = self._history_length
        history = without_stale(self._history, length)
        generated = count_tokens(history, self._progress.prompt_length, length, scores)
        # Only the history's tokens are worked on. One that is there twice is written twice, with one value.
        some = penalize_repetition(scores.gather(1, history), length > 0, settings.repetition_penalty)
        some = penalize_counts(some, generated, settings.frequency_penalty, settings.presence_penalty)
        return scores.scatter(1, history, some)

    def _warp(self, scores: Tensor) -> Tensor:
        if not self._variant.sample:
            return scores
        settings = self._settings
        temperature = torch.where(settings.temperature > 0, settings.temperature, 1.0)
        if not self._variant.truncate:
            return scores / temperature
        # Each beam keeps one token more than there are EOS ids, so that it can go on.
        fewest = self._variant.candidates // self._variant.beams if self._variant.beams else 1
        return truncate(scores, temperature, self._progress.top_k, settings.top_p, settings.min_p, fewest)

    def _pick(self, scores: Tensor, unscaled: Tensor, invalid: Tensor) -> Choice:
        best = unscaled.argmax(1, keepdim=True)
        if not self._variant.sample:
            return Choice(best, invalid, scores)
        sampled = self._settings.temperature > 0
        # A temperature so low that the best score overflows leaves that token all the probability.
        drawn = sampled & scores.gather(1, best).isfinite()
        token = torch.where(drawn, draw(scores, self._uniforms())[:, None], best)
        nothing_to_draw = sampled & ~unscaled.gather(1, best).isfinite()
        return Choice(token, invalid | nothing_to_draw, scores)

    def _uniforms(self) -> Tensor:
        """[B x Q, 2]: the numbers of the new token that each position would be."""
        uniforms = self._inputs.uniforms
        assert uniforms is not None and self._inputs.first_uniform is not None
        generated = (self._length - self._progress.prompt_length).view(len(uniforms), -1)
        index = (generated - self._inputs.first_uniform).clamp(0, uniforms.shape[1] - 1)
        return uniforms.gather(1, index[:, :, None].expand(-1, -1, 2)).flatten(0, 1)

    def _run_hook(self, change: Change | None, scores: Tensor) -> Tensor:
        if change is None:
            return scores
        with self._stage(PROCESSORS):
            return change(scores)

    def _stage(self, name: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._timer is None else self._timer.stage(name)

    def _per_position(self, rows: Tensor) -> Tensor:
        """[B, ...] to [B x Q, ...]"""
        if self._inputs.branches is None:
            return rows
        return rows[:, None].expand(-1, self._inputs.branches.counts.shape[1], *rows.shape[1:]).flatten(0, 1)
