"""The bridge's metrics API."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..machine.emulated_device import counters, device

# Nothing is really compiled or defragmented, so no time passes.
_AT_REST: dict[str, dict[str, Any]] = {
    "graph_compilation": {"TotalNumber": 0, "TotalTime": 0, "AvgTime": 0},
    "cpu_fallback": {"TotalNumber": 0, "FallbackOps": {}},
    "memory_defragmentation": {"TotalNumber": 0, "TotalSuccessful": 0, "AvgTime": 0, "MaxTime": 0},
}


class MetricNotFound(Exception):
    pass


class Metric:
    def __init__(self, name: str) -> None:
        self._name = name
        self._total: Counter[str] = Counter()
        self._started_at: Counter[str] | None = self._events()

    def name(self) -> str:
        return self._name

    def _events(self) -> Counter[str]:
        """The process's totals so far."""
        if self._name == "graph_compilation":
            return Counter(recipes=counters().compilations)
        return device.fallbacks.copy() if self._name == "cpu_fallback" else Counter()

    def _counts(self) -> Counter[str]:
        if self._started_at is None:
            return self._total
        return self._total + (self._events() - self._started_at)

    def start(self) -> None:
        self._total = self._counts()
        self._started_at = self._events()

    def stop(self) -> None:
        self._total = self._counts()
        self._started_at = None

    def reset(self) -> None:
        self._total = Counter()
        if self._started_at is not None:
            self._started_at = self._events()

    def stats(self) -> list[tuple[str, Any]]:
        counts = self._counts()
        moving = {"TotalNumber": counts.total(), "FallbackOps": dict(counts)}
        return [(key, moving.get(key, value)) for key, value in _AT_REST[self._name].items()]


_GLOBAL = {name: Metric(name) for name in _AT_REST}


def metric_global(name: str) -> Metric | None:
    return _GLOBAL.get(name)


@contextmanager
def metric_localcontext(name: str) -> Iterator[Metric]:
    if name not in _AT_REST:
        raise MetricNotFound(f"there is no metric named {name!r}")
    metric = Metric(name)
    try:
        yield metric
    finally:
        metric.stop()
