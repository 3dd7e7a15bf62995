"""What the emulator counts: the cost of work, events by source line, and the bridge's event dispatcher."""

import datetime
import enum
import os
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

_SHOWN = 10
_SECTIONS = {
    "captures": "Graph captures",
    "recompilations": "Recompilations (each compilation after a line's first)",
    "syncs": "Host syncs",
    "fallbacks": "CPU fallbacks, going by the emulator's op table",
    "float64": "float64, which a Gaudi computes as float32",
    "unreliable": "Ops that are sometimes wrong on a Gaudi",
}
Callback = Callable[[datetime.datetime, list[tuple[str, str]]], object]


class Cost(NamedTuple):
    """What one op, or one replay, asks of the device."""

    ops: int
    matrix_flops: int
    bytes_moved: int
    # The most new memory that it holds at once, results included.
    peak_bytes: int
    collectives: int = 0
    collective_bytes: int = 0


@dataclass
class Work:
    """The device work of one `measure()` block."""

    ops: int = 0
    matrix_flops: int = 0
    bytes_moved: int = 0
    peak_temporaries: int = 0
    ops_compiled: int = 0
    collectives: int = 0
    collective_bytes: int = 0


class Meter:
    """Adds up the cost of ops, and follows how much of the memory that they made is alive."""

    def __init__(self) -> None:
        self.work = Work()
        self._alive_bytes = 0
        self._sizes: dict[weakref.ref[torch.UntypedStorage], int] = {}

    def add(self, cost: Cost) -> None:
        work = self.work
        work.ops += cost.ops
        work.matrix_flops += cost.matrix_flops
        work.bytes_moved += cost.bytes_moved
        work.collectives += cost.collectives
        work.collective_bytes += cost.collective_bytes
        work.peak_temporaries = max(work.peak_temporaries, self._alive_bytes + cost.peak_bytes)

    def track(self, storage: torch.UntypedStorage) -> None:
        """Count a new storage as alive until torch frees it."""
        self._sizes[weakref.ref(storage, self._release)] = storage.nbytes()
        self._alive_bytes += storage.nbytes()

    def _release(self, storage: "weakref.ref[torch.UntypedStorage]") -> None:
        self._alive_bytes -= self._sizes.pop(storage)


class Ledger:
    """Counts events by "file:line". A kind is a field of `Counters`, or a section of the summary."""

    def __init__(self, tolerant: bool = True) -> None:
        # Whether fallbacks, float64 and unreliable ops are noted here, and not refused.
        self.tolerant = tolerant
        self._lines: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def note(self, kind: str, line: str, amount: int = 1) -> None:
        self._lines[kind][line] += amount

    def by_line(self, kind: str) -> dict[str, int]:
        """Most frequent first. "recompilations" is derived from "compilations"."""
        if kind == "recompilations":
            return {line: count - 1 for line, count in self.by_line("compilations").items() if count > 1}
        if kind not in {*_SECTIONS, "replays", "blocking_syncs", "compilations", "ops_compiled"}:
            raise ValueError(f"the emulator counts nothing named {kind!r}")
        return dict(self._lines[kind].most_common())

    def total(self, kind: str) -> int:
        return sum(self.by_line(kind).values())

    def summary(self) -> str:
        total = self.total
        lines = [
            "Emulated on the CPU: timings and memory figures say nothing about a Gaudi.",
            f"captures: {total('captures')}, replays: {total('replays')}, "
            f"compilations: {total('compilations')}, recompilations: {total('recompilations')}, "
            f"host syncs: {total('syncs')} ({total('blocking_syncs')} blocking)",
        ]
        for kind, title in _SECTIONS.items():
            lines += _section(title, self.by_line(kind))
        return "\n".join(lines)


def _section(title: str, counts: dict[str, int]) -> list[str]:
    rows = [f"{count:>8}  {_shorten(line)}" for line, count in list(counts.items())[:_SHOWN]]
    if rest := list(counts.values())[_SHOWN:]:
        rows.append(f"{sum(rest):>8}  on {len(rest)} other lines")
    return ["", f"{title}:", *rows] if rows else []


def _shorten(line: str) -> str:
    """The line, with its path relative to the folder that the file is imported from."""
    folders = [folder + os.sep for folder in sys.path if folder and line.startswith(folder + os.sep)]
    return line.removeprefix(max(folders, key=len, default=""))


class EventId(enum.Enum):
    GRAPH_COMPILATION = enum.auto()
    CPU_FALLBACK = enum.auto()
    CACHE_HIT = enum.auto()
    CACHE_MISS = enum.auto()
    MEMORY_DEFRAGMENTATION = enum.auto()
    MARK_STEP = enum.auto()


@dataclass(eq=False)
class Subscription:
    event: EventId
    callback: Callback


class EventDispatcher:
    """The bridge's dispatcher, through which a program hears of compilations, fallbacks and flushes."""

    def __init__(self) -> None:
        self._subscriptions: list[Subscription] = []

    @staticmethod
    def instance() -> "EventDispatcher":
        return dispatcher

    def subscribe(self, event: EventId, callback: Callback) -> Subscription:
        subscription = Subscription(event, callback)
        self._subscriptions.append(subscription)
        return subscription

    def unsubscribe(self, subscription: Subscription) -> None:
        self._subscriptions.remove(subscription)

    def announce(self, event: EventId, **details: object) -> None:
        # A copy, since a callback may unsubscribe.
        for subscription in self._subscriptions.copy():
            if subscription.event is event:
                pairs = [(name, str(value)) for name, value in details.items()]
                subscription.callback(datetime.datetime.now(), pairs)


dispatcher = EventDispatcher()
