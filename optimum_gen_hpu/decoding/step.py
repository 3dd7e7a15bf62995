"""What follows every forward pass, in prefill and decoding alike: choose a token, test it, move on.

Shapes are static, nothing is read on the host, and the state changes in place.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..sampling.draw import draw
from ..sampling.logprobs import top_logprobs
from ..sampling.ngrams import block_ngrams
from ..sampling.penalties import count_tokens, penalize_counts, penalize_repetition
from ..sampling.rules import MatchedRules
from ..sampling.truncation import truncate
from .row import Variant
from .state import Progress, State


class Finish(enum.IntEnum):
    RUNNING = 0
    STOP = 1
    LENGTH = 2
    INVALID = 3  # the scores held NaN, or nothing to draw from


def _unchanged(scores: Tensor) -> Tensor:
    return scores


@dataclass(frozen=True)
class Hooks:
    """Places for Python that changes the [B, V] scores. A step with hooks cannot be captured whole."""

    first: Callable[[Tensor], Tensor] = _unchanged
    before_truncation: Callable[[Tensor], Tensor] = _unchanged
    last: Callable[[Tensor], Tensor] = _unchanged


class Chooser:
    """One pass over the rows in `slots`."""

    def __init__(self, state: State, slots: Tensor, variant: Variant) -> None:
        self._state, self._slots, self._variant = state, slots, variant
        self.progress = state.progress(slots, variant)
        if variant.sample or variant.penalties:
            self._settings = state.settings(slots, variant)
        if variant.needs_history:
            self._history = self._read("history")

    def run(self, logits: Tensor, hooks: Hooks) -> dict[str, Tensor]:
        """`record` is [B, 2] int32: the token, or -1 for an idle row, and a `Finish`."""
        scores = hooks.before_truncation(self._adjust(hooks.first(logits)))
        invalid = scores.isnan().any(1, keepdim=True)
        scores = hooks.last(self._truncate(scores) if self._variant.sample else scores)
        token = scores.argmax(1, keepdim=True)
        if self._variant.sample:
            sampled = self._settings.temperature > 0
            invalid = invalid | (sampled & ~scores.amax(1, keepdim=True).isfinite())
            token = torch.where(sampled, self._draw(scores), token)
        outputs = {"record": self._advance(token, invalid)}
        if self._variant.logprobs:
            outputs["logprobs"], outputs["top_ids"] = top_logprobs(logits, token[:, 0])
        if self._variant.keep_scores:
            outputs.update(scores=scores, logits=logits)
        return outputs

    def _adjust(self, scores: Tensor) -> Tensor:
        """transformers' order: biases, penalties, n-grams, bans, forced tokens."""
        variant, length = self._variant, self.progress.length
        if variant.rule_count:
            rules = MatchedRules(self._read("rules"), self._read("biases"), self._history, length)
            scores = rules.add_biases(scores)
        if variant.penalties:
            scores = self._penalize(scores)
        if variant.ngram_size:
            scores = block_ngrams(scores, self._history, length, self.progress.ngram_size, variant.ngram_size)
        return rules.ban_and_force(scores) if variant.rule_count else scores

    def _penalize(self, scores: Tensor) -> Tensor:
        settings, progress = self._settings, self.progress
        seen = count_tokens(self._history, 0, progress.length, scores)
        generated = count_tokens(self._history, progress.prompt_length, progress.length, scores)
        scores = penalize_repetition(scores, seen, settings.repetition_penalty)
        return penalize_counts(scores, generated, settings.frequency_penalty, settings.presence_penalty)

    def _truncate(self, scores: Tensor) -> Tensor:
        settings = self._settings
        temperature = torch.where(settings.temperature > 0, settings.temperature, 1.0)
        return truncate(scores, temperature, self.progress.top_k, settings.top_p, settings.min_p)

    def _draw(self, scores: Tensor) -> Tensor:
        generated = self.progress.length - self.progress.prompt_length
        uniform = self._read("uniforms").gather(1, generated[:, :, None].expand(-1, 1, 2))
        return draw(scores, uniform[:, 0])[:, None]

    def _advance(self, token: Tensor, invalid: Tensor) -> Tensor:
        """Append the token to the active rows. The others do not change."""
        old, active = self.progress, self.progress.active > 0
        stopped, stop_state = self._test_stops(token)
        finish = (old.length + 1 >= old.end_length).long() * Finish.LENGTH.value
        finish = finish.masked_fill(stopped, Finish.STOP.value).masked_fill(invalid, Finish.INVALID.value)
        new = Progress(token, old.position + 1, old.length + 1, (finish == 0).long(), stop_state, *old[5:])
        self._write("progress", torch.where(active, torch.cat(new, 1), torch.cat(old, 1)))
        if self._variant.needs_history:
            # An idle row writes just past its history, where nothing reads.
            self._write("history", self._history.scatter(1, old.length, token))
        return torch.cat([torch.where(active, token, -1), finish * old.active], 1).int()

    def _test_stops(self, token: Tensor) -> tuple[Tensor, Tensor]:
        stopped = (self._read("stop_ids") == token).any(1, keepdim=True)
        if not self._variant.stop_table:
            return stopped, self.progress.stop_state
        offsets, table = self._state.automaton(self._variant)
        entry = table.index_select(0, offsets.index_select(0, token[:, 0]) + self.progress.stop_state[:, 0])
        return stopped | (entry[:, None] & 1 > 0), entry[:, None] >> 1

    def _read(self, name: str) -> Tensor:
        return self._state.read(name, self._slots, self._variant)

    def _write(self, name: str, values: Tensor) -> None:
        self._state.write(name, self._slots, values, self._variant)
