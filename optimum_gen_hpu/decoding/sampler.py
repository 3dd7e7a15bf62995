"""From logits to tokens, with each row's own settings. Shapes are static, and nothing is read on the host."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..sampling.draw import draw
from ..sampling.ngrams import block_ngrams
from ..sampling.penalties import count_tokens, penalize_counts, penalize_repetition
from ..sampling.rules import MatchedRules
from ..sampling.truncation import truncate
from .hooks import BIAS, PENALTY, PROCESSORS, SAMPLE, TOTAL, Change, Hooks, StageTimer
from .row import Variant
from .state import State


class Choice(NamedTuple):
    token: Tensor  # [N, 1]
    invalid: Tensor  # [N, 1] bool
    scores: Tensor  # [N, V], after every processor


class Sampler:
    """Samples N = B x Q positions. Each row has one, and one more after each of its [B, Q - 1] drafts."""

    def __init__(
        self, state: State, slots: Tensor, variant: Variant, drafts: Tensor | None, timer: StageTimer | None
    ) -> None:
        self._state, self._variant, self._timer = state, variant, timer
        self._slots = slots if drafts is None else _repeat(slots, drafts.shape[1] + 1)
        self._progress = state.progress(self._slots, variant)
        self._length = self._progress.length
        if variant.sample or variant.penalties:
            self._settings = state.settings(self._slots, variant)
        if variant.needs_history:
            self._history = self._read("history")
        if drafts is not None:
            self._assume(drafts)

    def choose(self, logits: Tensor, hooks: Hooks) -> Choice:
        with self._stage(TOTAL):
            scores = self._process(hooks.before_truncation, self._adjust(self._process(hooks.first, logits)))
            with self._stage(SAMPLE):
                invalid = scores.isnan().any(1, keepdim=True)
                scores = self._truncate(scores) if self._variant.sample else scores
            scores = self._process(hooks.last, scores)
            with self._stage(SAMPLE):
                return self._pick(scores, invalid)

    def _assume(self, drafts: Tensor) -> None:
        """Give each position the history that it would have if the drafts before it were right."""
        rows, count = drafts.shape
        ahead, end = torch.arange(count + 1, device=drafts.device), self._history.shape[1] - 1
        columns = (self._length + ahead[:count]).clamp(max=end)
        self._history = self._history.scatter(1, columns, _repeat(drafts, count + 1))
        self._length = (self._length + ahead.expand(rows, -1).reshape(-1, 1)).clamp(max=end)

    def _adjust(self, scores: Tensor) -> Tensor:
        """transformers' order: biases, penalties, n-grams, bans, forced tokens."""
        variant = self._variant
        if variant.rule_count:
            with self._stage(BIAS):
                rules = MatchedRules(self._read("rules"), self._read("biases"), self._history, self._length)
                scores = rules.add_biases(scores)
        if variant.penalties or variant.ngram_size:
            with self._stage(PENALTY):
                scores = self._block_ngrams(self._penalize(scores))
        if variant.rule_count:
            with self._stage(BIAS):
                scores = rules.ban_and_force(scores)
        return scores

    def _penalize(self, scores: Tensor) -> Tensor:
        if not self._variant.penalties:
            return scores
        settings = self._settings
        seen = count_tokens(self._history, 0, self._length, scores)
        generated = count_tokens(self._history, self._progress.prompt_length, self._length, scores)
        # Only the history's tokens are worked on. One that is there twice is written twice, with one value.
        some = penalize_repetition(scores.gather(1, self._history), seen, settings.repetition_penalty)
        some = penalize_counts(some, generated, settings.frequency_penalty, settings.presence_penalty)
        return scores.scatter(1, self._history, some)

    def _block_ngrams(self, scores: Tensor) -> Tensor:
        largest, size = self._variant.ngram_size, self._progress.ngram_size
        return block_ngrams(scores, self._history, self._length, size, largest) if largest else scores

    def _truncate(self, scores: Tensor) -> Tensor:
        settings = self._settings
        temperature = torch.where(settings.temperature > 0, settings.temperature, 1.0)
        return truncate(scores, temperature, self._progress.top_k, settings.top_p, settings.min_p)

    def _pick(self, scores: Tensor, invalid: Tensor) -> Choice:
        best = scores.argmax(1, keepdim=True)
        if not self._variant.sample:
            return Choice(best, invalid, scores)
        sampled, generated = self._settings.temperature > 0, self._length - self._progress.prompt_length
        uniform = self._read("uniforms").gather(1, generated[:, :, None].expand(-1, 1, 2))
        token = torch.where(sampled, draw(scores, uniform[:, 0])[:, None], best)
        return Choice(token, invalid | (sampled & ~scores.amax(1, keepdim=True).isfinite()), scores)

    def _process(self, change: Change | None, scores: Tensor) -> Tensor:
        if change is None:
            return scores
        with self._stage(PROCESSORS):
            return change(scores)

    def _stage(self, name: str) -> Any:
        return contextlib.nullcontext() if self._timer is None else self._timer.stage(name)

    def _read(self, name: str) -> Tensor:
        return self._state.read(name, self._slots, self._variant)


def _repeat(rows: Tensor, times: int) -> Tensor:
    return rows[:, None].expand(-1, times, *rows.shape[1:]).flatten(0, 1)
