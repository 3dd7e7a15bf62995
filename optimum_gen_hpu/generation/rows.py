"""Turns a generation config into the rows that the step runs."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .. import checks
from ..decoding.row import Row
from ..sampling.rules import BAN, BIAS, FORCE, Rule, sequence_rule
from .options import Options
from .prompts import Prompts

# The config's options that the step computes, each with the processor that transformers builds for it.
IN_GRAPH = {
    "sequence_bias": "SequenceBiasLogitsProcessor",
    "repetition_penalty": "RepetitionPenaltyLogitsProcessor",
    "no_repeat_ngram_size": "NoRepeatNGramLogitsProcessor",
    "bad_words_ids": "NoBadWordsLogitsProcessor",
    "min_length": "MinLengthLogitsProcessor",
    "min_new_tokens": "MinNewTokensLengthLogitsProcessor",
    "forced_bos_token_id": "ForcedBOSTokenLogitsProcessor",
    "forced_eos_token_id": "ForcedEOSTokenLogitsProcessor",
    "suppress_tokens": "SuppressTokensLogitsProcessor",
    "begin_suppress_tokens": "SuppressTokensAtBeginLogitsProcessor",
    "temperature": None,
    "top_k": None,
    "top_p": None,
    "min_p": None,
}


class RowBuilder:
    """Checks the options once, then makes a row per prompt. Lengths count real tokens, never padding."""

    def __init__(self, config: Any, options: Options, vocab_size: int, max_new_tokens: int) -> None:
        self._config, self._options = config, options
        self._vocab_size, self._new = vocab_size, max_new_tokens
        self._eos = self._known("eos_token_id")
        self._suppressed = self._known("suppress_tokens")
        self._suppressed_first = self._known("begin_suppress_tokens")
        self._forced_bos = checks.token_ids("forced_bos_token_id", config.forced_bos_token_id, vocab_size)
        self._forced_eos = checks.token_ids("forced_eos_token_id", config.forced_eos_token_id, vocab_size)
        self._shared_rules = [*self._biases(), *self._bad_words(), *map(Rule, self._suppressed)]
        self._settings = {**self._sampling(), **self._penalties()}

    def build(self, prompts: Prompts, stop_at_eos: bool, fresh_seed: Callable[[], int]) -> list[Row]:
        histories, positions = prompts.ids.lists(), prompts.fed.lengths
        seeds = self._seeds(len(histories), fresh_seed)
        return [
            Row(
                history,
                fed,
                self._new,
                seed=seed,
                rules=[*self._shared_rules, *self._timed_rules(len(history), fed)],
                stop_ids=self._eos if stop_at_eos else (),
                logprobs=self._options.logprobs is not None,
                **self._settings,
            )
            for history, fed, seed in zip(histories, positions, seeds, strict=True)
        ]

    def _value(self, name: str, neutral: float) -> Any:
        value = getattr(self._config, name)
        return neutral if value is None else value

    def _known(self, name: str) -> list[int]:
        """Here an id outside the vocabulary is no mistake: -1 is a common way to say "none"."""
        ids = [checks.integer(name, token, -(2**31)) for token in checks.id_list(getattr(self._config, name))]
        return [token for token in ids if 0 <= token < self._vocab_size]

    def _sampling(self) -> dict[str, Any]:
        sample = bool(self._config.do_sample)
        settings = {
            "temperature": checks.number("temperature", self._value("temperature", 1), 0, 1e30, above=sample),
            "top_k": min(checks.integer("top_k", self._value("top_k", 0), 0), self._vocab_size),
            "top_p": checks.number("top_p", self._value("top_p", 1), 0, 1),
            "min_p": checks.number("min_p", self._value("min_p", 0), 0, 1),
        }
        return settings if sample else {}

    def _penalties(self) -> dict[str, Any]:
        repetition, ngram_size = self._value("repetition_penalty", 1), self._value("no_repeat_ngram_size", 0)
        return {
            "repetition_penalty": checks.number("repetition_penalty", repetition, 0, 1e30, above=True),
            "frequency_penalty": self._options.frequency_penalty,
            "presence_penalty": self._options.presence_penalty,
            "ngram_size": checks.integer("no_repeat_ngram_size", ngram_size, 0, 1024),
        }

    def _seeds(self, rows: int, fresh_seed: Callable[[], int]) -> list[tuple[int, ...]]:
        """With one seed, each prompt gets what it would alone; its return sequences still differ."""
        copies, seed = self._config.num_return_sequences, self._options.seed
        if seed is None:
            base = fresh_seed() if self._config.do_sample else 0
            return [(base, i) for i in range(rows)]
        seeds = checks.token_ids("seed", seed)
        if len(seeds) == rows:
            return [(seed, 0) for seed in seeds]
        if len(seeds) not in (1, rows // copies):
            raise ValueError(f"`seed` must be one integer or one per row ({rows}), but has {len(seeds)}.")
        return [(seeds[i // copies % len(seeds)], i % copies) for i in range(rows)]

    def _biases(self) -> Iterator[Rule]:
        entries = self._config.sequence_bias or {}
        try:
            biases = {
                tuple(ids): bias for ids, bias in (entries.items() if isinstance(entries, dict) else entries)
            }
        except (TypeError, ValueError):
            raise ValueError("`sequence_bias` must pair lists of token ids with numbers.") from None
        for ids, bias in biases.items():
            yield self._sequence_rule("sequence_bias", ids, BIAS, checks.bias("sequence_bias", bias))
        for token, bias in checks.logit_bias(self._options.logit_bias, self._vocab_size).items():
            yield Rule(token, BIAS, bias)

    def _bad_words(self) -> Iterator[Rule]:
        words = self._config.bad_words_ids or []
        if not isinstance(words, Sequence) or not all(isinstance(word, list | tuple) for word in words):
            raise ValueError("`bad_words_ids` must be a list of lists of token ids.")
        for word in words:
            if len(word) != 1 or word[0] not in self._eos:  # transformers lets a lone EOS through
                yield self._sequence_rule("bad_words_ids", word, BAN)

    def _sequence_rule(self, name: str, ids: Sequence[int], kind: int, bias: float = 0.0) -> Rule:
        if not ids:
            raise ValueError(f"`{name}` holds an empty sequence.")
        return sequence_rule(checks.token_ids(name, ids, self._vocab_size), kind, bias)

    def _timed_rules(self, length: int, fed: int) -> Iterator[Rule]:
        """The rules that depend on where the row's prompt ends."""
        shortest = checks.integer("min_length", self._value("min_length", 0), 0) - fed
        shortest = checks.integer("min_new_tokens", self._value("min_new_tokens", max(shortest, 0)), 0)
        if shortest:
            yield from (Rule(token, end=length + shortest) for token in self._eos)
        first = length + (length <= 1 and bool(self._forced_bos))
        yield from (Rule(token, start=first, end=first + 1) for token in self._suppressed_first)
        forced = {1: self._forced_bos}
        if self._forced_eos:
            forced[length + self._new - 1] = self._forced_eos
        for at, tokens in forced.items():
            suppressed = self._suppressed + (self._suppressed_first if at == first else [])
            for token in tokens:
                yield Rule(token, FORCE, -math.inf if token in suppressed else 0.0, start=at, end=at + 1)
