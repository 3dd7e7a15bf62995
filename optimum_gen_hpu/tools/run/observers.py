"""What a run passes to `generate()` in order to watch it: clocks, a printer and a profiler."""

from __future__ import annotations

import argparse
import logging
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor
    from torch.profiler import profile as Profile

    from optimum_gen_hpu.generation.stats import GenerationStats
    from optimum_gen_hpu.runtime.device import Runtime
    from optimum_gen_hpu.text.reader import TextReader, TextStream


logger = logging.getLogger(__name__)


class StepClock:
    """A logits processor that times a parent's loop, which reports no latencies, at one token per step."""

    def __init__(self, runtime: Runtime, ticks: list[float]) -> None:
        self._runtime = runtime
        self._ticks = ticks

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not self._ticks:
            self._runtime.synchronize()
        self._ticks.append(time.perf_counter())
        return scores


class TokenClock:
    """A streamer that times assisted decoding, where a processor would also see the rejected drafts."""

    def __init__(self, ticks: list[float], streamer: TextPrinter | None) -> None:
        self._ticks = ticks
        self._streamer = streamer
        self._past_prompt = False

    def put(self, ids: Tensor) -> None:
        if self._past_prompt:
            self._ticks.extend([time.perf_counter()] * ids.shape[-1])
        self._past_prompt = True
        if self._streamer is not None:
            self._streamer.put(ids)

    def end(self) -> None:
        if self._streamer is not None:
            self._streamer.end()


def latencies(
    stats: GenerationStats, ticks: list[float], started: float
) -> tuple[float | None, float | None]:
    """Seconds to the first token and per later token; None where they are unknown."""
    if not ticks or not stats.delegated:
        return stats.time_to_first_token_s, stats.time_per_output_token_s
    return ticks[0] - started, (ticks[-1] - ticks[0]) / max(len(ticks) - 1, 1)


class TextPrinter:
    """Prints one row's new text. transformers' `TextStreamer` is quadratic, and prints half characters."""

    def __init__(self, reader: TextReader) -> None:
        self._reader = reader
        self._stream: TextStream | None = None

    def put(self, ids: Tensor) -> None:
        """The first call brings the prompt, which is not printed."""
        from optimum_gen_hpu.text.reader import TextStream

        if self._stream is None:
            if ids.dim() > 1 and len(ids) > 1:
                raise ValueError("Streaming prints one row only.")
            self._stream = TextStream(self._reader, [])
        else:
            print("".join(map(self._stream.push, ids.flatten().tolist())), end="", flush=True)

    def end(self) -> None:
        print("" if self._stream is None else self._stream.close(), flush=True)
        self._stream = None


class ProfilerSteps:
    """What `generate` takes as its profiler. The trace spans several calls, so none starts or stops it."""

    def __init__(self, profile: Profile) -> None:
        self.step = profile.step

    def start(self) -> None:
        pass

    def stop(self) -> None:
        pass


@contextmanager
def tracing(args: argparse.Namespace, folder: str | None, emulated: bool) -> Iterator[ProfilerSteps | None]:
    """Record one torch.profiler trace of the timed calls in `folder`, if that is given."""
    if folder is None:
        yield None
        return
    from torch import profiler

    kinds = profiler.ProfilerActivity
    skipped = args.profiling_warmup_steps
    recorded = args.profiling_steps
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Profiler won't be using warmup")  # which is the flag's default
        schedule = profiler.schedule(wait=0, warmup=skipped, active=recorded, repeat=1)
    with profiler.profile(
        activities=[kinds.CPU] if emulated else [kinds.CPU, kinds.HPU],
        schedule=schedule,
        on_trace_ready=profiler.tensorboard_trace_handler(folder),
        record_shapes=args.profiling_record_shapes,
    ) as profile:
        yield ProfilerSteps(profile)
    if profile.step_num > args.profiling_warmup_steps:
        logger.info("The trace is in %s. The times reported include profiling.", folder)
    else:
        logger.warning("No step was traced: --profiling_warmup_steps covers all %d", profile.step_num)
