"""Python that runs inside the sampler. With any of it, only the forward pass is captured."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.device import Runtime

from .rows import Row

# WebLLM's names.
PROCESSORS = "logitProcessorTime"
BIAS = "logitBiasTime"
PENALTY = "penaltyTime"
SAMPLE = "sampleTime"
TOTAL = "totalTime"
GRAMMAR = "grammarBitmaskTime"
STAGES = (PROCESSORS, BIAS, PENALTY, SAMPLE, TOTAL, GRAMMAR)


class StageTimer:
    """Waits for the device around each stage, or it would time the launches and not the work."""

    def __init__(self, runtime: Runtime, counters: PassCounters) -> None:
        self._runtime = runtime
        self._counters = counters
        self.seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        started = self._drain()
        yield
        self.seconds[name] = self.seconds.get(name, 0.0) + self._drain() - started
        self._counters.blocking_syncs += 1

    def _drain(self) -> float:
        self._runtime.synchronize()
        return time.perf_counter()


class Breakdown:
    """Seconds per token for each stage that these rows use. The lists of the other stages stay empty."""

    def __init__(self, rows: list[Row], processors: bool, grammar: bool) -> None:
        penalties = any(row.penalized or row.ngram_size for row in rows)
        self._unused = {
            PROCESSORS: not processors,
            BIAS: not any(r.rules for r in rows),
            PENALTY: not penalties,
            GRAMMAR: not grammar,
        }
        self.stages: dict[str, list[float]] = {name: [] for name in STAGES}

    def add(self, seconds: dict[str, float]) -> None:
        for name, value in seconds.items():
            if not self._unused.get(name):
                self.stages[name].append(value)


Change = Callable[[Tensor], Tensor]  # of [B, V] scores


@dataclass(frozen=True)
class Hooks:
    first: Change | None = None
    before_truncation: Change | None = None
    last: Change | None = None
    timed: bool = False

    def keeping_autocast(self, device: torch.device) -> "Hooks":
        """The sampler turns it off, but a user's processor may run a model that needs it."""
        if not torch.is_autocast_enabled(device.type):
            return self
        autocast = torch.autocast(device.type, torch.get_autocast_dtype(device.type))

        def keep(change: Change | None) -> Change | None:
            return change and (lambda scores: autocast(change)(scores).float())

        return Hooks(keep(self.first), keep(self.before_truncation), keep(self.last), self.timed)
