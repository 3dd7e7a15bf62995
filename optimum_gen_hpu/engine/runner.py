"""Launches on the device what the scheduler decided."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping

from ..decoding.buckets import all_buckets
from ..decoding.decoder import Decoder, Plan, Result
from ..decoding.hooks import Hooks
from ..decoding.row import Row, Variant
from ..decoding.shapes import Chunk, Shape
from ..models.adapter import Adapter, ModelOptions
from ..params import LONGEST_MATCH
from ..runtime import Counters
from ..runtime.device import Runtime
from .processors import hooks_for
from .rows import FULL, VARIANTS
from .sample import Sample
from .scheduler import Prefill, Scheduler

_BYPASS = {"bypass_hpu_graphs": True}


class Runner:
    def __init__(
        self,
        runtime: Runtime,
        adapter: Adapter,
        scheduler: Scheduler[Sample],
        counters: Counters,
        options: ModelOptions,
        capture: bool,
        sample_in_graph: bool,
    ) -> None:
        self._runtime, self._scheduler, self._buckets = runtime, scheduler, scheduler.buckets
        self._base_plan = Plan(FULL, options, sample_in_graph, counters=counters)
        self._step_kwargs = {"bypass_hpu_graphs": not capture}
        self.decoder = Decoder(runtime, adapter, len(scheduler.slots.all), scheduler.capacity)

    def prefill(self, prefill: Prefill, finishing: Mapping[int, Sample]) -> Result:
        """`finishing` holds the samples whose last chunk this is, by row of the pass."""
        for source, target, count in prefill.copies:
            self.decoder.copy_prefix(source, target, count, self._buckets.length(count))
        rows = {row: sample.row for row, sample in finishing.items()}
        return self._prefill(prefill.chunks, prefill.shape, rows, hooks_for(finishing, self._runtime))

    def step(self, samples: Mapping[int, Sample], shape: Shape) -> Result:
        variant = VARIANTS[max(sample.rank for sample in samples.values())]
        return self._step(shape, variant, hooks_for(samples, self._runtime))

    def warmup_passes(self) -> Iterator[Callable[[], object]]:
        """Every shape that the scheduler can ask for, largest first. No row is active, so none changes."""
        decoder = self.decoder
        lengths = all_buckets(self._buckets.length, decoder.capacity)[::-1]
        batches = all_buckets(self._buckets.rows, decoder.slots)[::-1]
        for rows, length, variant in itertools.product(batches, lengths, VARIANTS):
            for width in {1, min(1 + self._scheduler.drafts, length)}:
                yield functools.partial(self._step, Shape(rows, length, width), variant, None)
            # For processors and the latency breakdown: the forward pass alone, then each sampler.
            if variant is FULL or length == lengths[0]:
                yield functools.partial(self._step, Shape(rows, length), variant, Hooks())
            if length == lengths[0]:
                yield functools.partial(self._step, Shape(rows, length), variant, Hooks(timed=True))
        for rows, width in self._scheduler.prefill_sizes():
            for length in [*(length for length in lengths if length > width), width]:
                yield functools.partial(self._prefill, [], Shape(rows, length, width), {}, None)
        for length in lengths:
            yield functools.partial(decoder.copy_prefix, 0, 0, 0, length)
        yield functools.partial(decoder.release, 0)

    def _prefill(
        self, chunks: list[Chunk], shape: Shape, rows: dict[int, Row], hooks: Hooks | None
    ) -> Result:
        slots = [chunks[i].slot if i in rows else None for i in range(shape.rows)]
        self.decoder.insert(slots, [rows.get(i) for i in range(shape.rows)], FULL)
        return self.decoder.prefill(chunks, shape, self._plan(FULL, hooks), _BYPASS)

    def _step(self, shape: Shape, variant: Variant, hooks: Hooks | None) -> Result:
        return self.decoder.step(shape, self._plan(variant, hooks), self._step_kwargs)

    def _plan(self, variant: Variant, hooks: Hooks | None) -> Plan:
        variant = dataclasses.replace(variant, longest_match=self._scheduler.drafts and LONGEST_MATCH)
        return dataclasses.replace(self._base_plan, variant=variant, hooks=hooks)
