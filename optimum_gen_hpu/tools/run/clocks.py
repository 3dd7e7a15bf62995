"""Observers that time the parent class's loops, which report no latencies."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import TextStreamer

    from optimum_gen_hpu.runtime.device import Runtime


class StepClock:
    """A logits processor, for loops that choose one token per step."""

    def __init__(self, runtime: Runtime, ticks: list[float]) -> None:
        self._runtime = runtime
        self._ticks = ticks

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not self._ticks:
            self._runtime.synchronize()
        self._ticks.append(time.perf_counter())
        return scores


class TokenClock:
    """A streamer, for assisted decoding, where a processor would also see drafts that are thrown away."""

    def __init__(self, ticks: list[float], streamer: TextStreamer | None) -> None:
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


def latencies(stats: Any, ticks: list[float], started: float) -> tuple[float | None, float | None]:
    """Seconds to the first token and per later token; None where they are unknown."""
    if not ticks or not stats.delegated:
        return stats.time_to_first_token_s, stats.time_per_output_token_s
    return ticks[0] - started, (ticks[-1] - ticks[0]) / max(len(ticks) - 1, 1)
