"""What /metrics reports. A scrape reads the last step's counts and never waits for the engine."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from optimum_gen_hpu.engine.engine import EngineStats
from optimum_gen_hpu.engine.outputs import RequestOutput

from .limits import MemoryBudget

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "optimum_gen_hpu"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self, emulated: bool, memory: MemoryBudget) -> None:
        self.stats = EngineStats()
        self.held_back = 0  # sequences that wait for their images to be processed
        self.is_ready = False
        self._emulated = emulated
        self._memory = memory
        self._registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": _PREFIX, "registry": self._registry}
        timed = {**ours, "buckets": _SECONDS}
        self.first_token = Histogram("time_to_first_token_seconds", "From a request's arrival.", **timed)
        self.per_token = Histogram("time_per_output_token_seconds", "Since the previous token.", **timed)
        self.responses = Counter("responses", "HTTP responses begun, without probes.", ["status"], **ours)
        self._finished = Counter("finished_samples", "Sequences that have ended.", ["reason"], **ours)
        self._steps = Counter("steps", "Engine steps.", **ours)
        self._generated = Counter("generated_tokens", "New tokens.", **ours)
        self._prompt = Counter("prompt_tokens", "Prompt tokens of finished requests.", **ours)
        self._hits = Counter("prefix_hits", "Prompts that reused a cached prefix.", **ours)
        self._reused = Counter("prefix_hit_tokens", "Prompt tokens reused.", **ours)
        self._registry.register(self)

    def count_step(self, tokens: int, stats: EngineStats) -> None:
        self.stats = stats
        self._generated.inc(tokens)
        self._steps.inc()

    def count_finished(self, output: RequestOutput) -> None:
        for sequence in output.outputs:
            self._finished.labels(sequence.finish_reason).inc()
        # Later sequences always reuse the first one's prompt, which says nothing about the cache.
        first = output.outputs[0]
        if first.completion_tokens or first.finish_reason == "length":  # otherwise the request never ran
            self._prompt.inc(first.prompt_tokens)
            self._hits.inc(first.cached_tokens > 0)
            self._reused.inc(first.cached_tokens)

    def collect(self) -> Iterator[Metric]:
        stats = self.stats
        captures = stats.graph_captures + stats.other_captures
        waiting = stats.waiting + self.held_back
        usage = stats.used_blocks / (stats.total_blocks or 1)
        for kind, name, meaning, value in (
            (GaugeMetricFamily, "queue_length", "Sequences that wait for a slot.", waiting),
            (GaugeMetricFamily, "request_bytes", "What open requests may hold.", self._memory.held),
            (GaugeMetricFamily, "running_requests", "Sequences that hold a slot.", stats.running),
            (GaugeMetricFamily, "kv_blocks", "Blocks in the KV cache.", stats.total_blocks),
            (GaugeMetricFamily, "kv_blocks_used", "Blocks in use.", stats.used_blocks),
            (GaugeMetricFamily, "kv_blocks_cached", "Blocks that only hold a prefix.", stats.cached_blocks),
            (
                GaugeMetricFamily,
                "kv_offloaded_bytes",
                "Prefixes in the host's memory.",
                stats.offloaded_bytes,
            ),
            (GaugeMetricFamily, "kv_cache_usage_ratio", "The share of blocks that are used.", usage),
            (CounterMetricFamily, "preemptions", "Sequences preempted.", stats.preemptions),
            (GaugeMetricFamily, "ready", "1 from the end of warm-up until the engine stops.", self.is_ready),
            (GaugeMetricFamily, "emulated", "1 if times come from the CPU emulator.", self._emulated),
            (CounterMetricFamily, "graph_captures", "Graphs captured, with warm-up.", captures),
            (CounterMetricFamily, "graph_replays", "Graphs replayed.", stats.graph_replays),
            (CounterMetricFamily, "blocking_syncs", "Waits that idled the device.", stats.blocking_syncs),
            (CounterMetricFamily, "draft_tokens", "Drafts that steps have checked.", stats.draft_tokens),
            (CounterMetricFamily, "accepted_draft_tokens", "Drafts kept.", stats.accepted_draft_tokens),
        ):
            yield kind(f"{_PREFIX}_{name}", meaning, value)

    def render(self) -> bytes:
        return generate_latest(self._registry)
