"""Counts of device work. Unlike timings, they are the same on a card and on the emulator."""

from dataclasses import dataclass, field


@dataclass
class PassCounters:
    """The first three say how each forward pass ran."""

    graph_captures: int = 0
    graph_replays: int = 0
    bypassed_calls: int = 0
    blocking_syncs: int = 0
    other_captures: int = field(default=0, kw_only=True)  # of the sampler, and of the copying of blocks
