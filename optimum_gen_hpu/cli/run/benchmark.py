"""Warm-up and timed calls of `generate`."""

import argparse
import logging
import time
from dataclasses import dataclass
from typing import Any

from optimum_gen_hpu.cli.loading import Loaded
from optimum_gen_hpu.cli.run.options import generate_options
from optimum_gen_hpu.cli.run.prompts import check_prompts, choose_prompts, encode

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Call:
    """One call. Latencies are in seconds; the first and the last include tokenizing."""

    texts: list[str]
    stats: Any
    first_token_s: float
    rest_token_s: float
    end_to_end_s: float


@dataclass(frozen=True)
class Result:
    prompts: list[str]
    warmup_calls: list[Call]
    warmup_s: float
    timed_calls: list[Call]
    timed_s: float
    requested_tokens: int


class _StepClock:
    """A logits processor that times the steps of the parent class's loops, which report no latencies."""

    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime
        self.ticks: list[float] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if not self.ticks:
            self._runtime.synchronize()
        self.ticks.append(time.perf_counter())
        return scores


class Benchmark:
    def __init__(self, args: argparse.Namespace, loaded: Loaded) -> None:
        self._args = args
        self._loaded = loaded
        self._prompts = choose_prompts(args)
        check_prompts(args, loaded.tokenizer, self._prompts)
        self._options = generate_options(args, loaded)
        if args.stop_strings:
            self._options["tokenizer"] = loaded.tokenizer
        self._parent_loop = args.num_beams > 1 or bool(args.penalty_alpha) or not args.use_kv_cache

    def run(self) -> Result:
        args = self._args
        started = self._now()
        warmup = []
        for number in range(1, args.warmup + 1):
            print(f"Warming up iteration {number}/{args.warmup}", flush=True)
            warmup.append(self._call(stream=False))
        warm = self._now()
        last = args.n_iterations - 1
        timed = [self._call(stream=args.stream and index == last) for index in range(args.n_iterations)]
        return Result(
            prompts=self._prompts,
            warmup_calls=warmup,
            warmup_s=warm - started,
            timed_calls=timed,
            timed_s=self._now() - warm,
            requested_tokens=args.n_iterations * args.batch_size * args.max_new_tokens,
        )

    def _now(self) -> float:
        self._loaded.runtime.synchronize()
        return time.perf_counter()

    def _call(self, stream: bool) -> Call:
        model, tokenizer = self._loaded.model, self._loaded.tokenizer
        clock = _StepClock(self._loaded.runtime)
        observers = self._observers(clock, stream)
        started = time.perf_counter()
        inputs = encode(self._args, tokenizer, self._prompts)
        encoded = time.perf_counter()
        ids = model.generate(**inputs, **self._options, **observers, return_dict_in_generate=False).cpu()
        ended = time.perf_counter()
        first, rest = _latencies(model.generation_stats, clock.ticks, encoded)
        call = Call(
            texts=tokenizer.batch_decode(ids, skip_special_tokens=True),
            stats=model.generation_stats,
            first_token_s=0.0 if first is None else encoded - started + first,
            rest_token_s=rest or 0.0,
            end_to_end_s=ended - started,
        )
        logger.info("Time to first token = %.3fms", call.first_token_s * 1000)
        logger.info("Time to rest of tokens = %.3fms", call.rest_token_s * 1000)
        logger.info("End to end latency = %.3fms", call.end_to_end_s * 1000)
        return call

    def _observers(self, clock: _StepClock, stream: bool) -> dict[str, Any]:
        from transformers import LogitsProcessorList, TextStreamer

        observers = {}
        # Only there: in our own loop, a processor would move sampling out of the graph.
        if self._parent_loop:
            observers["logits_processor"] = LogitsProcessorList([clock])
        if stream:
            tokenizer = self._loaded.tokenizer
            observers["streamer"] = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        return observers


def _latencies(stats: Any, ticks: list[float], started: float) -> tuple[float | None, float | None]:
    """Seconds to the first token and per later token; None where they are unknown."""
    if not ticks:
        return stats.time_to_first_token_s, stats.time_per_output_token_s
    return ticks[0] - started, (ticks[-1] - ticks[0]) / max(len(ticks) - 1, 1)
