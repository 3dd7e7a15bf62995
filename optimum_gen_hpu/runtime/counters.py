"""Counts of device work. Unlike timings, they are the same on a card and on the emulator."""

from dataclasses import dataclass


@dataclass
class Counters:
    graph_captures: int = 0
    graph_replays: int = 0
    bypassed_calls: int = 0
    blocking_syncs: int = 0
