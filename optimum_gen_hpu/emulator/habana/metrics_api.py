"""The bridge's metrics API."""

import datetime
import enum
import itertools
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from torch._ops import OpOverload

from optimum_gen_hpu.emulator.machine.emulated_device import device, variable_is_on
from optimum_gen_hpu.emulator.machine.thread_state import Args, EmulatorMode, Kwargs, thread
from optimum_gen_hpu.emulator.observing.op_checks import has_kernel
from optimum_gen_hpu.emulator.program.ir import describe

Statistics = dict[str, object]


def _compilations(times: Counter[str]) -> Statistics:
    average = times.total() / len(times) if times else 0
    statistics: Statistics = {"TotalNumber": len(times), "TotalTime": times.total(), "AvgTime": average}
    if variable_is_on("PT_HPU_METRICS_GC_DETAILS"):
        statistics["recipe"] = list(times.items())
    return statistics


def _fallbacks(ops: Counter[str]) -> Statistics:
    return {"TotalNumber": ops.total(), "FallbackOps": dict(ops)}


def _defragmentations() -> Statistics:
    """The emulated card's memory is never defragmented."""
    return {"TotalNumber": 0, "TotalSuccessful": 0, "AvgTime": 0, "MaxTime": 0}


def _lookups(hits: Counter[str], times: Counter[str]) -> Statistics:
    # No recipe is ever evicted, so each one is missed once.
    misses = dict.fromkeys(times, 1)
    return {"TotalHit": hits.total(), "RecipeHit": dict(hits), "TotalMiss": len(misses), "RecipeMiss": misses}


class _Kind(NamedTuple):
    # The device's running totals. `describe` gets what each one has gained.
    sources: tuple[Counter[str], ...]
    describe: Callable[..., Statistics]


_KINDS = {
    "graph_compilation": _Kind((device.recipe_times,), _compilations),
    "cpu_fallback": _Kind((device.fallbacks,), _fallbacks),
    "memory_defragmentation": _Kind((), _defragmentations),
    "recipe_cache": _Kind((device.recipe_hits, device.recipe_times), _lookups),
}


class MetricNotFound(Exception):
    pass


class MetricDumpFormat(str, enum.Enum):
    json = "json"
    text = "text"


class Metric:
    def __init__(self, name: str) -> None:
        self._name = name
        self._kind = _KINDS[name]
        self._totals: list[Counter[str]] = [Counter() for _ in self._kind.sources]
        self._started_at: list[Counter[str]] | None = self._now()

    def name(self) -> str:
        return self._name

    def _now(self) -> list[Counter[str]]:
        return [source.copy() for source in self._kind.sources]

    def _counts(self) -> list[Counter[str]]:
        if self._started_at is None:
            return self._totals
        spans = zip(self._totals, self._now(), self._started_at, strict=True)
        return [total + (now - then) for total, now, then in spans]

    def start(self) -> None:
        self._totals = self._counts()
        self._started_at = self._now()

    def stop(self) -> None:
        self._totals = self._counts()
        self._started_at = None

    def reset(self) -> None:
        self._totals = [Counter() for _ in self._kind.sources]
        if self._started_at is not None:
            self._started_at = self._now()

    def stats(self) -> list[tuple[str, object]]:
        return list(self._kind.describe(*self._counts()).items())


_GLOBAL = {name: Metric(name) for name in _KINDS}


def _exists(name: str) -> bool:
    # Read on each call, since a script sets the variable after the emulator has been installed.
    return name in _KINDS and (name != "recipe_cache" or variable_is_on("PT_HPU_ENABLE_CACHE_METRICS"))


def metric_global(name: str) -> Metric | None:
    return _GLOBAL[name] if _exists(name) else None


@contextmanager
def metric_localcontext(name: str) -> Iterator[Metric]:
    if not _exists(name):
        hint = " unless PT_HPU_ENABLE_CACHE_METRICS=1" if name in _KINDS else ""
        raise MetricNotFound(f"there is no metric named {name!r}{hint}")
    metric = Metric(name)
    try:
        with _FallbackCounter() if name == "cpu_fallback" and not thread.observed else nullcontext():
            yield metric
    finally:
        metric.stop()


def metrics_dump(file_name: str | os.PathLike[str], format: str = MetricDumpFormat.json) -> None:
    """Write the global metrics, in the bridge's layout."""
    metrics = [_GLOBAL[name] for name in _KINDS if _exists(name)]
    render = _as_json if MetricDumpFormat(format) is MetricDumpFormat.json else _as_text
    with _new_file(Path(file_name)) as file:
        file.write(render(metrics, datetime.datetime.now()))


def _as_json(metrics: list[Metric], now: datetime.datetime) -> str:
    about = {"triggered_by": "user", "generated_on": now.isoformat()}
    entries = [{"metric_name": m.name(), **about, "statistics": dict(m.stats())} for m in metrics]
    return json.dumps(entries) + "\n"


def _as_text(metrics: list[Metric], now: datetime.datetime) -> str:
    lines = []
    for metric in metrics:
        lines += [
            f"Metric name: {metric.name()}",
            "Triggered by: user",
            f"Generated on: {now}",
            "Statistics:",
        ]
        lines += [f"\t{key}: {value}" for key, value in metric.stats()]
        lines.append("")
    return "\n".join(lines) + "\n"


def _new_file(path: Path) -> TextIO:
    """The bridge puts the rank in the name, and numbers the file sooner than overwrite one."""
    rank = os.environ.get("RANK", os.environ.get("OMPI_COMM_WORLD_RANK"))
    if rank is not None:
        path = path.with_stem(f"{path.stem}-rank{rank}")
    path.parent.mkdir(parents=True, exist_ok=True)
    names = itertools.chain([path], (Path(f"{path}.{number}") for number in itertools.count(1)))
    return next(name for name in names if not name.exists()).open("x")


class _FallbackCounter(EmulatorMode):
    """Counts fallbacks to the CPU where nothing else observes ops, so that the metric is as a card's.

    It refuses nothing, and takes every tensor for the device's.
    """

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        info = describe(op)
        if not (info.free or info.composite or op.namespace == "c10d" or has_kernel(op, info)):
            device.count_fallback(str(op))
        return op(*args, **(kwargs or {}))
