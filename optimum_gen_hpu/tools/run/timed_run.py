"""Warm-up and timed calls of `generate`."""

from __future__ import annotations

import argparse
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from optimum_gen_hpu.text.prompts import BatchEncoder
from optimum_gen_hpu.tools.loading import LoadedModel

from .generate_options import generate_options, leaves_the_step
from .observers import ProfilerSteps, StepClock, TextPrinter, TokenClock, latencies, tracing
from .workload import PromptBatch, Workload, check_prompts, check_room, embed, resize

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from optimum_gen_hpu.generation.stats import GenerationStats

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TimedCall:
    """One call. Latencies are in seconds; the first and the last include tokenizing."""

    prompts: list[str]
    texts: list[str]
    stats: GenerationStats
    first_token_s: float
    rest_token_s: float
    end_to_end_s: float


@dataclass(frozen=True)
class RunResult:
    shown_calls: list[TimedCall]  # whose texts are reported
    warmup_calls: list[TimedCall]
    warmup_s: float
    timed_calls: list[TimedCall]
    timed_s: float
    requested_tokens: int


class TimedRun:
    def __init__(
        self,
        args: argparse.Namespace,
        loaded: LoadedModel,
        assistant: PreTrainedModel | None,
        workload: Workload,
    ) -> None:
        from optimum_gen_hpu.text.reader import TextReader

        self._args = args
        self._loaded = loaded
        self._workload = workload
        self._reader = TextReader(loaded.tokenizer)
        self._encoder = BatchEncoder(loaded.tokenizer, args.use_chat_template)
        check_prompts(args, loaded.tokenizer, workload.prompts())
        if args.dataset_name:
            check_room(args, loaded, workload.prompts())
        self._options = generate_options(args, loaded)
        if args.stop_strings:
            self._options["tokenizer"] = loaded.tokenizer
        if assistant is not None:
            self._options["assistant_model"] = assistant

    def run(self, show_batch: Callable[[int, TimedCall], None], trace_folder: str | None) -> RunResult:
        """`show_batch` gets each of a dataset's calls as it ends, with its number."""
        started = self._now()
        warmup = [self._call(batch) for batch in self._workload.warmup]
        warmup_s = self._now() - started
        with tracing(self._args, trace_folder, self._loaded.runtime.emulated) as steps:
            started = self._now()
            timed = self._timed_calls(steps, show_batch)
            timed_s = self._now() - started
        return RunResult(
            shown_calls=timed if self._args.dataset_name else timed[-1:],
            warmup_calls=warmup,
            warmup_s=warmup_s,
            timed_calls=timed,
            timed_s=timed_s,
            requested_tokens=len(self._workload.prompts()) * self._args.max_new_tokens,
        )

    def _timed_calls(
        self, steps: ProfilerSteps | None, show_batch: Callable[[int, TimedCall], None]
    ) -> list[TimedCall]:
        args = self._args
        batches = self._workload.timed
        per_token = None if args.profile_whole_sequences else steps
        calls = []
        for number, batch in enumerate(batches, 1):
            stream = args.stream and (bool(args.dataset_name) or number == len(batches))
            calls.append(self._call(batch, stream, per_token))
            if steps is not None and per_token is None:
                steps.step()
            if args.dataset_name:
                show_batch(number, calls[-1])
        return calls

    def _now(self) -> float:
        self._loaded.runtime.synchronize()
        return time.perf_counter()

    def _call(
        self, batch: PromptBatch, stream: bool = False, profiler: ProfilerSteps | None = None
    ) -> TimedCall:
        if batch.heading:
            print(batch.heading, flush=True)
        model = self._loaded.model
        ticks: list[float] = []
        observers = self._observers(ticks, stream)
        step_times: list[float] = []
        if self._args.num_beams > 1 and "logits_processor" not in observers:
            observers["iteration_times"] = step_times  # in case the model's beams need a parent's loop
        if profiler is not None:
            observers["profiler"] = profiler
        started = time.perf_counter()
        inputs = self._inputs(batch)
        encoded = time.perf_counter()
        ids = model.generate(**inputs, **self._options, **observers, return_dict_in_generate=False).cpu()
        ended = time.perf_counter()
        ticks += [encoded + elapsed for elapsed in itertools.accumulate(step_times)]
        first, rest = latencies(model.generation_stats, ticks, encoded)
        call = TimedCall(
            prompts=batch.prompts,
            texts=[self._reader.whole(row) for row in ids.tolist()],
            stats=model.generation_stats,
            first_token_s=0.0 if first is None else encoded - started + first,
            rest_token_s=rest or 0.0,
            end_to_end_s=ended - started,
        )
        logger.info("Time to first token = %.3fms", call.first_token_s * 1000)
        logger.info("Time to rest of tokens = %.3fms", call.rest_token_s * 1000)
        logger.info("End to end latency = %.3fms", call.end_to_end_s * 1000)
        return call

    def _inputs(self, batch: PromptBatch) -> dict[str, Any]:
        inputs = self._encoder.padded(batch.prompts, self._args.max_input_tokens)
        if batch.length is not None:
            inputs = resize(inputs, batch.length)
        return embed(self._loaded, inputs) if self._args.input_embeds else inputs

    def _observers(self, ticks: list[float], stream: bool) -> dict[str, Any]:
        from transformers import LogitsProcessorList

        observers: dict[str, Any] = {}
        if stream:
            observers["streamer"] = TextPrinter(self._reader)
        if self._args.assistant_model:
            observers["streamer"] = TokenClock(ticks, observers.get("streamer"))
        # Only a parent's loop gets a processor. In ours, it would move sampling out of the graph.
        elif leaves_the_step(self._args) or _is_prompt_tuned(self._loaded.model):
            observers["logits_processor"] = LogitsProcessorList([StepClock(self._loaded.runtime, ticks)])
        return observers


def _is_prompt_tuned(model: PreTrainedModel) -> bool:
    return hasattr(model, "active_peft_config") and model.active_peft_config.is_prompt_learning
