"""The emulated device: its mode, its queue of launched work and its counters.

The CPU has finished each op by the time it returns. The queue only tracks what a host that drives a
real card could know to be finished.
"""

import dataclasses
import functools
import math
import os
import threading
import time
from collections import Counter

from .counts import EventId, Ledger, dispatcher
from .refusals import refusal, user_line
from .thread_state import OpenRecipe, thread


@dataclasses.dataclass(frozen=True)
class Counters:
    """Totals for the process. Subtract two snapshots to measure the code between them."""

    captures: int = 0
    replays: int = 0
    syncs: int = 0
    blocking_syncs: int = 0
    compilations: int = 0
    ops_compiled: int = 0

    def __sub__(self, earlier: "Counters") -> "Counters":
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(earlier), strict=True)
        return Counters(*(now - then for now, then in pairs))


class EmulatedDevice:
    def __init__(self) -> None:
        self.launched = 0
        self.finished = 0
        self.totals = dataclasses.asdict(Counters())
        # Set while the emulator poses as a card.
        self.ledger: Ledger | None = None
        self.fallbacks: Counter[str] = Counter()
        # By recipe: the microseconds that the emulator spent on its first launch, and its later launches.
        self.recipe_times: Counter[str] = Counter()
        self.recipe_hits: Counter[str] = Counter()
        self._recipes: dict[int, str] = {}
        self._lock = threading.RLock()

    @functools.cached_property
    def lazy(self) -> bool:
        """The mode is fixed the first time that this is read."""
        return self.expects_lazy

    @property
    def has_mode(self) -> bool:
        return "lazy" in vars(self)

    @property
    def expects_lazy(self) -> bool:
        """Like `lazy`, without fixing the mode. As in the bridge, any value but "0" means lazy."""
        return self.lazy if self.has_mode else os.environ.get("PT_HPU_LAZY_MODE", "0") != "0"

    @property
    def tolerant_ledger(self) -> Ledger | None:
        """The ledger, if a script is to be told of what a card would get through, and not stopped."""
        return self.ledger if self.ledger is not None and self.ledger.tolerant else None

    def runs_op_by_op(self) -> bool:
        """Whether this thread is in eager mode, and outside any compiled graph.

        A weightless card compiles nothing, so it is shown the ops that a compiled graph would have.
        """
        return not self.lazy and not thread.in_compiled_graph and thread.weightless is None

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self.totals[name] += amount
            if self.ledger is not None:
                self.ledger.note(name, user_line(), amount)

    def count_compilation(self, ops: int, started: float) -> str:
        """Returns the new recipe's name. `started` is a reading of `time.perf_counter`."""
        microseconds = max(math.ceil((time.perf_counter() - started) * 1e6), 1)
        with self._lock:
            name = f"emulated_recipe_{len(self.recipe_times)}"
            self.recipe_times[name] = microseconds
        self.count("compilations")
        self.count("ops_compiled", ops)
        for meter in thread.meters:
            meter.work.ops_compiled += ops
        dispatcher.announce(EventId.CACHE_MISS, recipe_id=name)
        dispatcher.announce(EventId.GRAPH_COMPILATION, duration=microseconds, recipe=name)
        return name

    def count_hit(self, recipe: str) -> None:
        with self._lock:
            self.recipe_hits[recipe] += 1
        dispatcher.announce(EventId.CACHE_HIT, recipe_id=recipe)

    def count_fallback(self, op: str) -> None:
        with self._lock:
            self.fallbacks[op] += 1
        dispatcher.announce(EventId.CPU_FALLBACK, op_name=op)

    def launch(self) -> None:
        with self._lock:
            self.launched += 1

    def flush(self) -> None:
        """Launch this thread's accumulated ops as one recipe, which is compiled if it is new."""
        if thread.weightless is not None:
            thread.weightless.end_recipe()
        if not thread.pending_ops:
            return
        started = time.perf_counter()
        recipe = hash(tuple(thread.pending_ops))
        ops = len(thread.pending_ops)
        thread.pending_ops.clear()
        thread.recipe = OpenRecipe()
        with self._lock:
            if recipe in self._recipes:
                self.count_hit(self._recipes[recipe])
            else:
                self._recipes[recipe] = self.count_compilation(ops, started)
            self.launch()

    def finish(self, position: int) -> None:
        with self._lock:
            self.finished = max(self.finished, position)

    def wait(self, what: object, position: int | None = None) -> None:
        """The host waits for the first `position` launches, or by default for everything."""
        if thread.recorder is not None:
            raise refusal(
                what,
                "the host reads from or waits for the device during graph capture. Replay runs no "
                "Python, so what it learns now would be frozen into the graph",
            )
        with self._lock:
            if position is None:
                self.flush()
                position = self.launched
            self.count("syncs")
            if self.finished < position == self.launched:
                self.count("blocking_syncs")
            self.finish(position)


device = EmulatedDevice()


def counters() -> Counters:
    return Counters(**device.totals)


def is_lazy() -> bool:
    return device.lazy


def mark_step(device_str: str = "", sync: bool = False) -> None:
    # `sync` waits for the bridge's host threads only, never for the device.
    device.flush()
    dispatcher.announce(EventId.MARK_STEP)


def variable_is_on(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "on", "t", "true", "y", "yes")
