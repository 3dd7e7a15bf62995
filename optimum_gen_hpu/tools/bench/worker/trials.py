"""The trials that a worker holds for the current scenario."""

import gc
from collections.abc import Callable
from typing import Any

from optimum_gen_hpu.tools.bench.spec import HABANA, Measurement

from . import (
    admission,
    continuous,
    conversations,
    counts,
    eager_warmup,
    engine_timing,
    generate_timing,
    served,
)
from .contender import Contender, Measure

_WARM: dict[str, Callable[..., Measure]] = {
    "generate": generate_timing.generate,
    "continuous": continuous.continuous,
    "floor": generate_timing.floor,
    "engine": engine_timing.engine,
    "chat_in_engine": conversations.in_engine,
    "chat_in_manager": conversations.in_manager,
    "chat_with_caches": conversations.with_caches,
    "chat_from_scratch": conversations.from_scratch,
    "beam_search": generate_timing.beam_search,
    "served": served.served,
    "prefix": engine_timing.prefix,
    "host_time": engine_timing.host_time,
}
_AS_THEY_ARE: dict[str, Callable[..., Measure]] = {
    "capture": generate_timing.capture,
    "syncs": counts.syncs,
    "ops": counts.ops,
    "lm_head": counts.lm_head,
    "recompilations": counts.recompilations,
    "prefill_memory": counts.prefill_memory,
    "admission": admission.admission,
    "eager_warmup": eager_warmup.eager_warmup,
}
_ATTEMPTS = 3


class Trials:
    def __init__(self, contender: Contender) -> None:
        self._contender = contender
        self._runs: dict[str, Measure] = {}

    def ready(self) -> None:
        """The answer shows that the worker has finished its imports."""

    def prepare(self, label: str, trial: str, arguments: dict[str, Any]) -> None:
        if trial in _AS_THEY_ARE:
            self._runs[label] = _AS_THEY_ARE[trial](self._contender, **arguments)
            return
        run = _WARM[trial](self._contender, **arguments)
        if self._contender.device == "cpu":
            self._runs[label] = lambda: self._without_capture(run)
        else:
            # A card compiles each new shape, so only whole calls warm it.
            run()
            run()
            self._runs[label] = run

    def run(self, label: str) -> Measurement:
        return self._runs[label]()

    def forget(self) -> None:
        self._runs.clear()
        self._contender.cleanup.close()
        if self._contender.name == HABANA:
            # Its graphs would go on reading a KV cache that the next scenario replaces.
            self._contender.network.clear_cache()
        gc.collect()

    def _without_capture(self, run: Measure) -> Measurement:
        """A call that captured a graph was still warming up, whoever made it."""
        for _ in range(_ATTEMPTS):
            before = self._contender.captures()
            sample = run()
            if self._contender.captures() == before and not sample.get("server captures"):
                return sample
        raise RuntimeError(f"it still captured graphs in call {_ATTEMPTS}")
