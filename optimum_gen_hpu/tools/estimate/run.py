"""What is noted while a load runs on a weightless card."""

from collections.abc import Callable
from dataclasses import dataclass, field

from optimum_gen_hpu.emulator.weightless.card import Card
from optimum_gen_hpu.models.backends.base import ModelBackend

from .limit import Need
from .loads import Load
from .timeline import Timeline


@dataclass
class Memory:
    """Bytes on each card."""

    total: int
    weights: int = 0
    kv_cache: int = 0  # with any recurrent states
    passes: int = 0  # temporaries, graphs and the sampler's state


@dataclass
class Warmup:
    step_graphs: int
    other_graphs: int
    prefill_graphs: int
    prefill_shapes: int
    recipes: int
    ops: int  # in those recipes


@dataclass
class Run:
    card: Card
    load: Load
    memory: Memory
    mode: str = "lazy"
    timeline: Timeline = field(default_factory=Timeline)
    # By request: the moments at which it was sent, and at which the host had its first and its last token.
    sent: dict[int, int] = field(default_factory=dict)
    first_token: dict[int, int] = field(default_factory=dict)
    last_token: dict[int, int] = field(default_factory=dict)
    shortage: str | None = None  # why the load does not fit

    # Of our own loops.
    request_in: Callable[[int], int] = int  # the request that a slot holds now
    needs: list[Need] = field(default_factory=list)
    backend: ModelBackend | None = None

    # Of the engine.
    cache_tokens: int | None = None
    sequences: int | None = None  # the largest batch that fits, at the load's mean length
    preemptions: int = 0
    snapshots: int = 0  # that the pool has room for
    recomputed: int = 0  # tokens of the sessions' histories
    warmup: Warmup | None = None

    @property
    def is_complete(self) -> bool:
        return len(self.last_token) == len(self.load.lengths)

    def note_peak(self) -> None:
        """For a loop that sizes no pool. Its passes take what is neither weights nor cache."""
        memory = self.memory
        memory.passes = self.card.peak - memory.weights - memory.kv_cache
        if self.card.peak > memory.total:
            self.shortage = f"a batch needs {self.card.peak / 1e9:.1f} GB"
