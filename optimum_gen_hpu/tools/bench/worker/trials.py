"""The trials that a worker holds for the current scenario."""

import gc
from collections.abc import Callable

from optimum_gen_hpu import emulator
from optimum_gen_hpu.tools.bench.spec import HABANA, Load, Measurement

from . import conversations, counts, engine_timing, generate_timing, served
from .contender import Contender, Measure

_TIMED: dict[str, Callable[..., Measure]] = {
    "generate": generate_timing.generate,
    "beam_search": generate_timing.beam_search,
    "floor": generate_timing.floor,
    "engine": engine_timing.engine,
    "continuous": engine_timing.continuous,
    "turns_in_engine": conversations.in_engine,
    "turns_in_manager": conversations.in_manager,
    "turns_with_caches": conversations.with_caches,
    "turns_from_scratch": conversations.from_scratch,
    "served": served.served,
}
# Each of these does its own warm-up.
_COUNTED: dict[str, Callable[..., Measure]] = {
    "syncs": counts.syncs,
    "ops": counts.ops,
    "lm_head": counts.lm_head,
    "prefill_memory": counts.prefill_memory,
}
_ATTEMPTS = 3


class Trials:
    """Each public method is a request that the pool can send."""

    def __init__(self, contender: Contender) -> None:
        self._contender = contender
        self._runs: dict[str, Measure] = {}

    def ready(self) -> None:
        """The answer shows that the worker has finished its imports."""

    def prepare(self, label: str, trial: str, arguments: Load) -> None:
        if trial in _COUNTED:
            self._runs[label] = _COUNTED[trial](self._contender, **arguments)
            return
        run = _TIMED[trial](self._contender, **arguments)
        if self._contender.device == "cpu":
            self._runs[label] = lambda: _without_capture(run)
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
            self._contender.model.clear_cache()
        gc.collect()


def _without_capture(run: Measure) -> Measurement:
    """On the emulator, repeat a call that captured or compiled, since it was still warming up."""
    for _ in range(_ATTEMPTS):
        before = emulator.counters()
        measurement = run()
        used = emulator.counters() - before
        if not (used.captures or used.compilations or measurement.get("server captures")):
            return measurement
    raise RuntimeError(f"it still captured graphs in call {_ATTEMPTS}")
