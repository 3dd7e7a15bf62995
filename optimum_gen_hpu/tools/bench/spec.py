"""What a scenario consists of."""

from dataclasses import dataclass, field
from typing import Any, Literal

# The workers.
OURS = "ours"
HABANA = "optimum-habana"
CONTINUOUS = "transformers-5-continuous"
SERVED = "served"
EAGER_LAUNCHER = "eager"
STOCK = ("transformers-4", "transformers-5")
PEERS = (*STOCK, HABANA, CONTINUOUS)

# In place of a checkpoint's name, for the scenarios whose trials build their own model.
RANDOM_MODEL = "random Llama"

Measurement = dict[str, Any]
# Both as results.json stores them.
Comparison = dict[str, Any]
Standing = dict[str, Any]  # one contender's line in a comparison


@dataclass(frozen=True)
class Entry:
    """One line of a table: a trial of the worker package, and the process that runs it."""

    label: str
    worker: str
    trial: str
    arguments: dict[str, Any] = field(default_factory=dict)
    # The subject is compared with the best rival. A reference is only shown.
    role: Literal["subject", "rival", "reference"] = "subject"
    needs_emulator: bool = False


@dataclass(frozen=True)
class Target:
    """A bound on the subject's own value, or on how it compares with the best rival.

    "ratio" is how many times better it must be. "growth" is how many times the rival's cost it may have.
    """

    kind: Literal["ratio", "growth", "at most", "under"]
    bound: float

    @property
    def least_ratio(self) -> float | None:
        """The bound as times better than the rival, if it is a relative one."""
        if self.kind == "growth":
            return 1 / self.bound
        return self.bound if self.kind == "ratio" else None

    def __str__(self) -> str:
        if self.kind == "growth":
            return f"at most {self.bound:g}x the cost"
        return f"at least {self.bound:g}x" if self.kind == "ratio" else f"{self.kind} {self.bound:g}"


@dataclass(frozen=True)
class Scenario:
    title: str
    metric: str  # a key of each sample
    entries: list[Entry]  # the subject comes first
    target: Target | None = None
    timed: bool = True  # a count is taken once, and its trial does its own warm-up
    same_tokens: bool = True

    @property
    def more_is_better(self) -> bool:
        return self.metric == "tokens/s"


@dataclass
class EntryOutcome:
    """What became of one entry."""

    samples: list[Measurement] = field(default_factory=list)
    about: dict[str, Any] = field(default_factory=dict)  # the worker's versions and device
    error: str | None = None
