"""One sequence's settings, and the shape of the step that a set of them needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..sampling.rules import Rule
from .buckets import doubling


@dataclass(frozen=True)
class Row:
    """The defaults are neutral."""

    history: Sequence[int]  # the prompt's ids, without padding
    prompt_positions: int  # differs from len(history) only for a prompt of embeddings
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
    logprobs: bool = False

    @property
    def penalized(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)


@dataclass(frozen=True)
class Variant:
    """Which features the step computes, and their table sizes; 0 is off. No option's value is in here."""

    stop_ids: int = 8
    sample: bool = False
    penalties: bool = False
    ngram_size: int = 0
    rule_count: int = 0
    rule_width: int = 0
    stop_table: int = 0
    logprobs: bool = False
    keep_scores: bool = False
    longest_match: int = 0  # of prompt lookup

    @classmethod
    def of(cls, rows: Sequence[Row], **others: Any) -> "Variant":
        """`others` are the fields that rows do not decide."""
        ngram_size = max(row.ngram_size for row in rows)
        rule_count = max(len(row.rules) for row in rows)
        rule_width = max((len(rule.prefix) for row in rows for rule in row.rules), default=0)
        return cls(
            stop_ids=doubling(max(len(row.stop_ids) for row in rows), 8),
            sample=any(row.temperature > 0 for row in rows),
            penalties=any(row.penalized for row in rows),
            ngram_size=ngram_size and doubling(ngram_size, 8),
            rule_count=rule_count and doubling(rule_count, 256),
            rule_width=rule_count and doubling(rule_width, 8),
            logprobs=any(row.logprobs for row in rows),
            **others,
        )

    @property
    def needs_history(self) -> bool:
        return bool(self.penalties or self.ngram_size or self.rule_count or self.longest_match)
