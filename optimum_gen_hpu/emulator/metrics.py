"""The bridge's metrics API."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .device import counters

# Nothing is really compiled or defragmented, and a fallback raises, so only one figure ever moves.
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
        self._total = 0
        self._started_at: int | None = counters().compilations

    def name(self) -> str:
        return self._name

    def _count(self) -> int:
        return self._total + (0 if self._started_at is None else counters().compilations - self._started_at)

    def start(self) -> None:
        self._total, self._started_at = self._count(), counters().compilations

    def stop(self) -> None:
        self._total, self._started_at = self._count(), None

    def reset(self) -> None:
        self._total -= self._count()

    def stats(self) -> list[tuple[str, Any]]:
        moving = {"TotalNumber": self._count()} if self._name == "graph_compilation" else {}
        return list((_AT_REST[self._name] | moving).items())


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
