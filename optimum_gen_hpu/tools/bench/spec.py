"""The benchmark's data: a scenario, what its contenders measured, and its row in results.json."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

# The names of the worker processes.
OURS = "ours"
HABANA = "optimum-habana"
CONTINUOUS = "transformers-5-continuous"
SERVED = "served"
STOCK = ("transformers-4", "transformers-5")
PEERS = (*STOCK, HABANA, CONTINUOUS)

Load = dict[str, Any]  # a trial's arguments, as JSON
Measurement = dict[str, Any]  # one round's figures by metric, and its new token ids under "tokens"
# The subject is compared with the best rival. A reference is only shown.
Role = Literal["subject", "rival", "reference"]


@dataclass(frozen=True)
class Entry:
    """One contender in a scenario: the worker process that runs it, and the trial that it runs."""

    label: str
    worker: str
    trial: str
    arguments: Load = field(default_factory=dict)
    role: Role = "subject"
    needs_emulator: bool = False


@dataclass(frozen=True)
class Scenario:
    title: str
    metric: str  # a key of each measurement
    entries: list[Entry]  # the subject comes first
    timed: bool = True  # a count is taken once, and its trial does its own warm-up
    same_tokens: bool = True

    @property
    def more_is_better(self) -> bool:
        return self.metric == "tokens/s"


class About(TypedDict, total=False):
    """What a worker says of itself once its model is loaded."""

    emulated: bool
    device: str
    mode: str
    dtype: str
    threads: int
    versions: dict[str, str | None]


@dataclass
class EntryOutcome:
    rounds: list[Measurement] = field(default_factory=list)
    about: About = field(default_factory=About)
    error: str | None = None


class Standing(About, total=False):
    """One contender's line in a stored row. It has either an `error` or the figures."""

    label: str
    role: Role
    error: str
    median: float
    min: float
    max: float
    samples: list[Measurement]  # one for each round
    ratio: float | None  # how many times better it is than the best rival
    tokens: str | None  # "same", or where its greedy tokens differ from the subject's


class Comparison(TypedDict, total=False):
    """One row of results.json. Rows of earlier releases have further keys, which are kept and not read."""

    name: str
    model: str
    title: str
    metric: str
    more_is_better: bool
    emulated: bool | None  # None if the subject did not run
    against: str | None  # the best rival
    absent: list[str]
    tokens_differ: list[str]
    contenders: list[Standing]
    wall_s: float
    estimate: dict[str, Any] | None
    run: dict[str, object]
