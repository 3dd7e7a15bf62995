"""What /metrics reports. A scrape reads the last step's counts and never waits for the engine."""

import time
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from optimum_gen_hpu.engine.outputs import Completion, EngineStats, RequestOutput

from .limits import MemoryBudget

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "optimum_gen_hpu"
# The metrics that are reported again after `vllm:`. Where vLLM has renamed one, both its names are in use:
# its own dashboards read the first, and production-stack reads the second.
_VLLM_NAMES = {
    "queue_length": ["num_requests_waiting"],
    "running_requests": ["num_requests_running"],
    "kv_cache_usage_ratio": ["kv_cache_usage_perc", "gpu_cache_usage_perc"],
    "preemptions": ["num_preemptions"],
    "prompt_tokens": ["prompt_tokens"],
    "generated_tokens": ["generation_tokens"],
    "step_tokens": ["iteration_tokens_total"],
    "prefix_query_tokens": ["prefix_cache_queries", "gpu_prefix_cache_queries"],
    "prefix_hit_tokens": ["prefix_cache_hits", "gpu_prefix_cache_hits"],
    "draft_tokens": ["spec_decode_num_draft_tokens"],
    "accepted_draft_tokens": ["spec_decode_num_accepted_tokens"],
    "finished_samples": ["request_success"],
    "time_to_first_token_seconds": ["time_to_first_token_seconds"],
    "time_per_output_token_seconds": ["inter_token_latency_seconds", "time_per_output_token_seconds"],
    "e2e_request_latency_seconds": ["e2e_request_latency_seconds"],
    "request_queue_time_seconds": ["request_queue_time_seconds"],
    "request_prefill_time_seconds": ["request_prefill_time_seconds"],
    "request_decode_time_seconds": ["request_decode_time_seconds"],
    "request_time_per_output_token_seconds": ["request_time_per_output_token_seconds"],
    "request_prompt_tokens": ["request_prompt_tokens"],
    "request_generation_tokens": ["request_generation_tokens"],
    "request_max_generation_tokens": ["request_max_num_generation_tokens"],
}
_VLLM_LABELS = {"reason": "finished_reason"}
# These are vLLM's bounds, because alerts name them, and a sum over servers of both kinds needs the same ones.
_FIRST_TOKEN_S = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_TOKEN_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_REQUEST_S = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_STEP_TOKENS = (1, *(2**power for power in range(3, 15)))
_LENGTHS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


class Metrics:
    def __init__(self, emulated: bool, memory: MemoryBudget) -> None:
        self.stats = EngineStats()
        self.held_back = 0  # sequences that wait for their images to be processed
        self.is_ready = False
        self._emulated = emulated
        self._memory = memory
        self._model_labels: dict[str, str] = {}
        self._block_size = 0
        self._adapters: Sequence[str] = ()
        self._recorded = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace=_PREFIX, registry=self._recorded)

        def histogram(name: str, meaning: str, bounds: Sequence[float]) -> Histogram:
            return Histogram(name, meaning, namespace=_PREFIX, registry=self._recorded, buckets=bounds)

        self.responses = counter("responses", "HTTP responses begun, without probes.", "status")
        self._finished = counter("finished_samples", "Sequences that have ended.", "reason")
        self._steps = counter("steps", "Engine steps.")
        self._generated = counter("generated_tokens", "New tokens.")
        self._prompt = counter("prompt_tokens", "Tokens of the prompts that have been prefilled.")
        self._hits = counter("prefix_hits", "Prompts that reused a cached prefix.")
        self._queried = counter("prefix_query_tokens", "Prompt tokens of finished requests.")
        self._reused = counter("prefix_hit_tokens", "Prompt tokens that finished requests reused.")
        self._step_tokens = histogram("step_tokens", "Prompt tokens and new tokens of a step.", _STEP_TOKENS)
        self.first_token = histogram("time_to_first_token_seconds", "From arrival.", _FIRST_TOKEN_S)
        self.per_token = histogram("time_per_output_token_seconds", "Since the previous token.", _TOKEN_S)
        self._e2e = histogram("e2e_request_latency_seconds", "From arrival to the last token.", _REQUEST_S)
        self._queue = histogram("request_queue_time_seconds", "The wait for a slot.", _REQUEST_S)
        self._prefill = histogram("request_prefill_time_seconds", "From a slot to a token.", _REQUEST_S)
        self._decode = histogram("request_decode_time_seconds", "After the first token.", _REQUEST_S)
        self._pace = histogram("request_time_per_output_token_seconds", "A sequence's mean.", _TOKEN_S)
        self._prompt_length = histogram("request_prompt_tokens", "A sequence's prompt.", _LENGTHS)
        self._length = histogram("request_generation_tokens", "A sequence's new tokens.", _LENGTHS)
        self._longest = histogram("request_max_generation_tokens", "Of a prompt's longest answer.", _LENGTHS)
        for reason in ("stop", "length", "abort", "error"):
            self._finished.labels(reason)  # a rate misses the first event of a series that did not begin at 0

    def describe_model(self, name: str, block_size: int, adapters: Sequence[str]) -> None:
        """vLLM's names carry the model's, so they are reported from now on."""
        self._block_size = block_size
        self._adapters = adapters
        self._model_labels = {"engine": "0", "model_name": name}

    def count_step(self, prompt_tokens: int, new_tokens: int, stats: EngineStats) -> None:
        """A prompt counts whole, in the step that ends its prefill."""
        self.stats = stats
        self._prompt.inc(prompt_tokens)
        self._generated.inc(new_tokens)
        self._steps.inc()
        if prompt_tokens or new_tokens:
            self._step_tokens.observe(prompt_tokens + new_tokens)

    def count_finished(self, output: RequestOutput) -> None:
        for sequence in output.outputs:
            self._finished.labels(sequence.finish_reason).inc()
        # Later sequences always reuse the first one's prompt, which says nothing about the cache.
        first = output.outputs[0]
        if first.completion_tokens or first.finish_reason == "length":  # otherwise the request never ran
            self._queried.inc(first.prompt_tokens)
            self._hits.inc(first.cached_tokens > 0)
            self._reused.inc(first.cached_tokens)

    def observe_answer(self, sequences: Sequence[Completion], latencies_s: Sequence[float]) -> None:
        """For the sequences of a prompt that was answered. One that was cut off would flatter the times."""
        self._longest.observe(max(sequence.completion_tokens for sequence in sequences))
        for sequence, latency_s in zip(sequences, latencies_s, strict=True):
            queue_s = sequence.queue_time_s or 0
            self._e2e.observe(latency_s)
            self._queue.observe(queue_s)
            self._prompt_length.observe(sequence.prompt_tokens)
            self._length.observe(sequence.completion_tokens)
            if sequence.time_to_first_token_s is not None:
                self._prefill.observe(sequence.time_to_first_token_s - queue_s)
                self._decode.observe(
                    (sequence.time_per_output_token_s or 0) * (sequence.completion_tokens - 1)
                )
            if sequence.time_per_output_token_s is not None:
                self._pace.observe(sequence.time_per_output_token_s)

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        ours = [*self._recorded.collect(), *self._state()]
        yield from ours
        if self._model_labels:
            for metric in ours:
                for name in _VLLM_NAMES.get(metric.name.removeprefix(f"{_PREFIX}_"), ()):
                    yield self._renamed(metric, f"vllm:{name}")
            yield from self._routers_info()

    def _state(self) -> Iterator[Metric]:
        stats = self.stats
        captures = stats.graph_captures + stats.other_captures
        usage = stats.used_blocks / (stats.total_blocks or 1)
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, value in (
            (gauge, "queue_length", "Sequences that wait for a slot.", stats.waiting + self.held_back),
            (gauge, "request_bytes", "What open requests may hold.", self._memory.held),
            (gauge, "running_requests", "Sequences that hold a slot.", stats.running),
            (gauge, "kv_blocks", "Blocks in the KV cache.", stats.total_blocks),
            (gauge, "kv_blocks_used", "Blocks in use.", stats.used_blocks),
            (gauge, "kv_blocks_cached", "Blocks that only hold a prefix.", stats.cached_blocks),
            (gauge, "kv_offloaded_bytes", "Prefixes in the host's memory.", stats.offloaded_bytes),
            (gauge, "kv_cache_usage_ratio", "The share of blocks that are used.", usage),
            (counter, "preemptions", "Sequences preempted.", stats.preemptions),
            (gauge, "ready", "1 from the end of warm-up until the engine stops.", self.is_ready),
            (gauge, "emulated", "1 if times come from the CPU emulator.", self._emulated),
            (counter, "graph_captures", "Graphs captured, with warm-up.", captures),
            (counter, "graph_replays", "Graphs replayed.", stats.graph_replays),
            (counter, "blocking_syncs", "Waits that idled the device.", stats.blocking_syncs),
            (counter, "draft_tokens", "Drafts that steps have checked.", stats.draft_tokens),
            (counter, "accepted_draft_tokens", "Drafts kept.", stats.accepted_draft_tokens),
        ):
            yield kind(f"{_PREFIX}_{name}", meaning, value)

    def _renamed(self, metric: Metric, name: str) -> Metric:
        renamed = Metric(name, metric.documentation, metric.type)
        for sample in metric.samples:
            labels = {_VLLM_LABELS.get(label, label): value for label, value in sample.labels.items()}
            suffix = sample.name.removeprefix(metric.name)
            renamed.add_sample(name + suffix, self._model_labels | labels, sample.value)
        return renamed

    def _routers_info(self) -> Iterator[Metric]:
        """The Gateway API's endpoint picker reads these two by their labels."""
        cache = Metric("vllm:cache_config_info", "The size of the KV cache.", "gauge")
        sizes = {"block_size": str(self._block_size), "num_gpu_blocks": str(self.stats.total_blocks)}
        cache.add_sample(cache.name, self._model_labels | sizes, 1)
        yield cache
        if self._adapters:
            loras = Metric("vllm:lora_requests_info", "The loaded LoRAs, at this time.", "gauge")
            labels = {
                "max_lora": str(len(self._adapters)),
                "running_lora_adapters": ",".join(self._adapters),
                "waiting_lora_adapters": "",  # all stay on the device
            }
            loras.add_sample(loras.name, self._model_labels | labels, time.time())
            yield loras
