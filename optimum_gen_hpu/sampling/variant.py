"""Which features a sampler graph computes."""

from collections.abc import Sequence
from dataclasses import dataclass

from optimum_gen_hpu.execution.buckets import doubling

from .rows import Row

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

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Variant":
        ngram_size = max(row.ngram_size for row in rows)
        rule_count = max(len(row.rules) for row in rows)
        rule_width = max((len(rule.prefix) for row in rows for rule in row.rules), default=0)
        return cls(
            stop_ids=doubling(max(len(row.stop_ids) for row in rows), 8),
            sample=any(row.temperature > 0 for row in rows),
            truncate=any(row.truncated for row in rows),
            penalties=any(row.penalized for row in rows),
            ngram_size=doubling(ngram_size, 8) if ngram_size else 0,
            rule_count=doubling(rule_count, 256) if rule_count else 0,
            rule_width=doubling(rule_width, 8) if rule_count else 0,
            timestamps=any(row.timestamps for row in rows),
        )

    @property
    def scores_need_history(self) -> bool:
        return bool(self.penalties or self.ngram_size or self.rule_count or self.timestamps)

    @property
    def needs_history(self) -> bool:
        return self.scores_need_history or bool(self.drafts)
