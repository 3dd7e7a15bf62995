"""What a source of drafts does, the one that needs no model, and their link to the backoff."""

import abc
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from optimum_gen_hpu.cache.copies import Copy
from optimum_gen_hpu.execution.plans import Prefill, Sampling, Step, StepRow
from optimum_gen_hpu.execution.results import Sampled
from optimum_gen_hpu.execution.runner import Launch, ModelRunner
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.sampling.history import draft_tokens
from optimum_gen_hpu.sampling.rows import Variant
from optimum_gen_hpu.sampling.state import State

from .backoff import Backoff


class Proposal(NamedTuple):
    """The step that is about to be launched, with its sampler. It checks `step.shape.width - 1` drafts."""

    step: Step
    sampling: Sampling
    known_tokens: Mapping[int, Sequence[int]]  # by slot: the prompt, and the new tokens that were read


class Proposer(abc.ABC):
    """Fills the slots' table of drafts. Wrong drafts cost time, and never change a token."""

    counts: Sequence[int]  # the numbers of drafts that a step may check, ascending
    draft_cost: float  # of one draft, in steps of the model

    @abc.abstractmethod
    def propose(self, proposal: Proposal, launch: Launch) -> list[bool]:
        """It is called before every step. Returns, by row, whether the drafts are to be judged."""

    @abc.abstractmethod
    def warmup_passes(self, samplings: Sequence[Sampling], launch: Launch) -> Iterator[Callable[[], object]]:
        """Every shape that it can run before steps with these samplers."""

    def note_prefill(self, plan: Prefill) -> None:  # noqa: B027
        """The model's cache gets these chunks."""

    def note_draws(self, rows: Iterable[StepRow], sampling: Sampling, launch: Launch) -> None:  # noqa: B027
        """The sampler has just been launched, after a pass that fed these rows."""

    def copy_blocks(self, copy: Copy, launch: Launch) -> None:  # noqa: B027
        """The model's cache gets this copy."""


class PromptLookup(Proposer):
    draft_cost = 0.0

    def __init__(self, runner: ModelRunner, count: int, longest_match: int) -> None:
        self.counts = [count]
        self._runner = runner
        self._longest_match = longest_match

    def propose(self, proposal: Proposal, launch: Launch) -> list[bool]:
        self._look_up(proposal.sampling, launch)
        return [True] * len(proposal.step.rows)

    def warmup_passes(self, samplings: Sequence[Sampling], launch: Launch) -> Iterator[Callable[[], object]]:
        for sampling in {(sampling.rows, sampling.longest): sampling for sampling in samplings}.values():
            yield functools.partial(self._look_up, sampling, launch)

    def _look_up(self, sampling: Sampling, launch: Launch) -> None:
        runner = self._runner
        slots = np.full(sampling.rows, runner.state.spare_slot, np.int64)
        slots[: len(sampling.draws)] = [draw.slot for draw in sampling.draws]
        settings = self.counts[0], self._longest_match, runner.state.histories.bucket(sampling.longest)
        body = functools.partial(_look_up, runner.state, *settings)
        with runner.runtime.launch():
            runner.run_sampler(("lookup", sampling.rows, *settings), body, [slots], launch)


def _look_up(
    state: State, count: int, longest_match: int, history_width: int, slots: Tensor
) -> dict[str, Tensor]:
    drafts = draft_tokens(
        state.histories.read(slots, history_width), state.progress(slots).length, count, longest_match
    )
    state.write("drafts", slots, drafts, Variant(drafts=count))
    return {"drafts": drafts}


class Speculation:
    """Joins a proposer to the backoff. `runner` is that of the model which checks the drafts."""

    def __init__(
        self, runner: ModelRunner, proposer: Proposer, counters: PassCounters, backoff: Backoff | None = None
    ) -> None:
        self.runner = runner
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
