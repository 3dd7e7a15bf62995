"""The bridge's memory API. The figures describe this process and this machine, or a weightless card."""

import os
import resource
import sys
from pathlib import Path

from .thread_state import thread

_PAGE = os.sysconf("SC_PAGE_SIZE")
_UNTRACKED = (
    "NumAllocs",
    "NumFrees",
    "ActiveAllocs",
    "MaxAllocSize",
    "TotalSystemAllocs",
    "TotalSystemFrees",
    "TotalActiveAllocs",
)


def _process_peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class _Peak:
    """The system's own peak cannot be reset, so after a reset it counts only once it has risen."""

    at_reset = 0
    seen = 0


def memory_reserved(device: object = None) -> int:
    if thread.weightless is not None:
        return thread.weightless.memory
    total = os.sysconf("SC_PHYS_PAGES") * _PAGE
    try:
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return total


max_memory_reserved = memory_reserved


def memory_allocated(device: object = None) -> int:
    if thread.weightless is not None:
        return thread.weightless.allocated
    try:
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * _PAGE
    except OSError:
        resident = _process_peak()
    _Peak.seen = max(_Peak.seen, resident)
    return resident


def max_memory_allocated(device: object = None) -> int:
    peak = _process_peak()
    return max(memory_allocated(), _Peak.seen, peak if peak > _Peak.at_reset else 0)


def reset_peak_memory_stats(device: object = None) -> None:
    _Peak.at_reset = _process_peak()
    _Peak.seen = 0


def mem_get_info(device: object = None) -> tuple[int, int]:
    limit = memory_reserved()
    return max(limit - memory_allocated(), 0), limit


def memory_stats(device: object = None) -> dict[str, int]:
    tracked = {"Limit": memory_reserved(), "InUse": memory_allocated(), "MaxInUse": max_memory_allocated()}
    return tracked | dict.fromkeys(_UNTRACKED, 0)


def memory_summary(device: object = None) -> str:
    rows = (f"{name}: {value}" for name, value in memory_stats().items())
    return "\n".join(["Memory of the emulating process, in bytes", *rows])
