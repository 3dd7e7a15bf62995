"""Counts of device work. Unlike timings, they are the same on a card and on the emulator."""

from dataclasses import dataclass, field


@dataclass
class PassCounters:
    """Each forward pass counts once: as a capture, a replay, or a call that bypassed the graphs."""

    graph_captures: int = 0
    graph_replays: int = 0
    bypassed_calls: int = 0
    blocking_syncs: int = 0
    other_captures: int = field(default=0, kw_only=True)  # of the sampler, block copies and proposers
    draft_tokens: int = field(default=0, kw_only=True)  # that steps have checked
    accepted_draft_tokens: int = field(default=0, kw_only=True)

    @property
    def acceptance_rate(self) -> float | None:
        """The share of the checked drafts that were accepted; None before the first."""
        return self.accepted_draft_tokens / self.draft_tokens if self.draft_tokens else None
