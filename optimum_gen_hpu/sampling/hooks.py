"""Python that runs inside the sampler. With any of it, only the forward pass is captured."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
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


class Processor(NamedTuple):
    name: str
    call: Callable[[Tensor], object]  # of the [rows, V] scores of its group


class ProcessorGroup(NamedTuple):
    """Rows that are shown to the same processors, as one batch."""

    rows: Sequence[int]
    processors: Sequence[Processor]
    on_error: Callable[[Exception], None] | None = None  # without it, an error ends the pass


def run_processors(groups: Sequence[ProcessorGroup], runtime: Runtime, scores: Tensor) -> Tensor:
    """Processors may write in place, so they get copies. The logits are still needed afterwards."""
    scores = scores.clone()
    for group in groups:
        index = runtime.upload(np.array(group.rows, np.int64))
        try:
            processed = _run_in_turn(group.processors, scores.index_select(0, index))
            scores.index_copy_(0, index, processed.to(runtime.device, torch.float32))
        except Exception as error:
            if group.on_error is None:
                raise
            group.on_error(error)
    return scores


def _run_in_turn(processors: Sequence[Processor], scores: Tensor) -> Tensor:
    shape = scores.shape
    for processor in processors:
        result = processor.call(scores)
        if not isinstance(result, Tensor) or result.shape != shape:
            raise ValueError(f"{processor.name} must return scores of the shape that it got.")
        scores = result
    return scores


def name_of(processor: object) -> str:
    return getattr(processor, "__name__", type(processor).__name__)
