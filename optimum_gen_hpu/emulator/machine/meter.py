"""Adds up the cost of device work."""

import weakref
from dataclasses import dataclass
from typing import NamedTuple

import torch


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
