"""One sequence's settings, their builder, and the features that a sampler graph needs for them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from optimum_gen_hpu import checks, params

from .rules import BAN, BIAS, FORCE, Rule, TimestampRules, sequence_rule


@dataclass(frozen=True)
class Row:
    """The defaults are neutral."""

    history: Sequence[int]  # without padding
    positions: int  # differs from len(history) only for a prompt of embeddings
    max_new_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: tuple[int, ...] = (0,)
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    ngram_size: int = 0
    rules: Sequence[Rule] = ()
    stop_ids: Sequence[int] = ()
    stop_state: int = 0  # of the stop-string automaton, after the prompt
    generated: int = 0  # new tokens at the end of the history, after a preemption
    timestamps: TimestampRules | None = None
    renormalized: bool = False  # the last scores are log-probabilities; the same for all rows

    @property
    def truncated(self) -> bool:
        return self.temperature > 0 and (self.top_k, self.top_p, self.min_p) != (0, 1, 0)

    @property
    def penalized(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)

    @property
    def needs_history(self) -> bool:
        return bool(self.penalized or self.ngram_size or self.rules or self.timestamps)


@dataclass(frozen=True)
class Controls:
    """What a generation config and `SamplingParams` are both translated into. The numbers are unchecked."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    logit_bias: Mapping[int, float] | None = None
    sequence_bias: Mapping[tuple[int, ...], float] = field(default_factory=dict)
    bad_words: Sequence[Sequence[int]] = ()
    stop_ids: Sequence[int] = ()
    banned_early: Sequence[int] = ()  # until a row has its fewest new tokens
    suppressed: Sequence[int] = ()
    suppressed_first: Sequence[int] = ()
    forced_first: Sequence[int] = ()  # after a history of one token
    forced_last: Sequence[int] = ()
    renormalized: bool = False


class RowBuilder:
    """Checks the controls once, then makes a row per sequence. Lengths count real tokens, never padding."""

    def __init__(self, controls: Controls, vocab_size: int) -> None:
        for name in filter(params.RANGES.__contains__, vars(controls)):
            params.check_range(name, getattr(controls, name))
        self._controls = controls
        self._top_k = min(max(controls.top_k, 0), vocab_size)
        logit_bias = checks.logit_bias(controls.logit_bias, vocab_size)
        self._shared_rules = [
            *(sequence_rule(ids, BIAS, bias) for ids, bias in controls.sequence_bias.items()),
            *(Rule(token, BIAS, bias) for token, bias in logit_bias.items()),
            *(sequence_rule(ids, BAN) for ids in controls.bad_words),
            *map(Rule, controls.suppressed),
        ]

    def build(
        self, history: Sequence[int], positions: int, *, fewest: int, most: int, seed: int, index: int
    ) -> Row:
        """`fewest` and `most` count new tokens. Each `index` of a seed has its own random numbers."""
        controls = self._controls
        params.check_range("seed", seed)
        return Row(
            history,
            positions,
            most,
            temperature=float(controls.temperature),
            top_k=self._top_k,
            top_p=float(controls.top_p),
            min_p=float(controls.min_p),
            seed=(int(seed) % 2**64 if seed < 0 else int(seed), index),
            repetition_penalty=float(controls.repetition_penalty),
            frequency_penalty=float(controls.frequency_penalty),
            presence_penalty=float(controls.presence_penalty),
            ngram_size=controls.no_repeat_ngram_size,
            rules=[*self._shared_rules, *self._timed_rules(len(history), fewest, most)],
            stop_ids=controls.stop_ids,
            renormalized=controls.renormalized,
        )

    def _timed_rules(self, length: int, fewest: int, most: int) -> Iterator[Rule]:
        """The rules that depend on where the row's prompt ends."""
        controls = self._controls
        if fewest:
            yield from (Rule(token, end=length + fewest) for token in controls.banned_early)
        first = length + 1 if length <= 1 and controls.forced_first else length
        yield from (Rule(token, start=first, end=first + 1) for token in controls.suppressed_first)
        forced = {1: controls.forced_first}
        if controls.forced_last:
            forced[length + most - 1] = controls.forced_last
        for at, tokens in forced.items():
            suppressed = [*controls.suppressed, *(controls.suppressed_first if at == first else ())]
            for token in tokens:
                yield Rule(token, FORCE, -math.inf if token in suppressed else 0.0, start=at, end=at + 1)


# What transformers adds to the sum of a beam that must not be chosen. Unlike -inf, it still fills a place.
UNLIKELY = -1e9


@dataclass(frozen=True)
class Variant:
    """Features, and the sizes of their tables; 0 is off. No option's value is in here."""

    stop_ids: int = 8
    sample: bool = False
    truncate: bool = False
    penalties: bool = False
    ngram_size: int = 0
    rule_count: int = 0
    rule_width: int = 0
    stop_table: int = 0
    keep_scores: bool = False
    drafts: int = 0  # the most that a step checks
    timestamps: bool = False  # Whisper's rules
    beams: int = 0
    candidates: int = 0  # that each step of beam search chooses, for each prompt
    beam_length: int = 0  # the bucket of new tokens
    masked: bool = False  # by grammars
    renormalize: bool = False

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Variant":
        ngram_size = max(row.ngram_size for row in rows)
        rule_count = max(len(row.rules) for row in rows)
        rule_width = max((len(rule.prefix) for row in rows for rule in row.rules), default=0)
        return cls(
            stop_ids=table_size(max(len(row.stop_ids) for row in rows), 8),
            sample=any(row.temperature > 0 for row in rows),
            truncate=any(row.truncated for row in rows),
            penalties=any(row.penalized for row in rows),
            ngram_size=table_size(ngram_size, 8) if ngram_size else 0,
            rule_count=table_size(rule_count, 256) if rule_count else 0,
            rule_width=table_size(rule_width, 8) if rule_count else 0,
            timestamps=any(row.timestamps for row in rows),
            renormalize=rows[0].renormalized,
        )

    @property
    def scores_need_history(self) -> bool:
        return bool(self.penalties or self.ngram_size or self.rule_count or self.timestamps)

    @property
    def needs_history(self) -> bool:
        return self.scores_need_history or bool(self.drafts)


def table_size(needed: int, smallest: int) -> int:
    """A power of two, so that few sizes occur, and with them few graphs."""
    return max(smallest, 1 << (needed - 1).bit_length())
