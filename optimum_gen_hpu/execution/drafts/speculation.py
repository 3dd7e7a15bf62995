"""Joins a proposer to the backoff, for `generate()` and the engine alike."""

import functools
from collections.abc import Callable, Sequence

from optimum_gen_hpu.execution.results import Sampled
from optimum_gen_hpu.execution.runner import Launch
from optimum_gen_hpu.runtime import PassCounters

from .backoff import Backoff
from .proposer import Proposal, Proposer


class Speculation:
    def __init__(self, proposer: Proposer, counters: PassCounters, backoff: Backoff | None = None) -> None:
        self.proposer = proposer
        self._counters = counters
        self._backoff = backoff or Backoff(proposer.counts, proposer.draft_cost)

    def next_count(self, rows: int) -> int:
        """The drafts that the next step should check, for each of so many running rows."""
        return self._backoff.next_count(rows)

    def propose(self, proposal: Proposal, launch: Launch) -> Callable[[Sampled], None]:
        """Returns the function that must be given the step's result."""
        drafted = self.proposer.propose(proposal, launch)
        return functools.partial(self._take, drafted, proposal.step.shape.width - 1)

    def _take(self, drafted: Sequence[bool], count: int, result: Sampled) -> None:
        rows = [
            tokens
            for tokens, has_drafts in zip(result.tokens, drafted, strict=False)
            if has_drafts and tokens
        ]
        if not rows:
            return
        # A step without drafts still says whether the first one would have been right.
        judged = [token.was_drafted for tokens in rows for token in tokens[: count or 1]]
        self._backoff.take(sum(judged), len(judged), len(rows))
        if count:
            self._counters.draft_tokens += count * len(rows)
            self._counters.accepted_draft_tokens += sum(judged)
