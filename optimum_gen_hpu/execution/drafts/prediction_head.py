"""Drafts from the checkpoint's own prediction head, whose layer lies in the model's cache.

The model's hidden states are not kept, so the head could never catch up. It stores its keys and values after
every pass, and backing off spares the rest of it.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from optimum_gen_hpu.execution.plans import Sampling, Shape, Step, StepRow
from optimum_gen_hpu.execution.runner import Launch, ModelRunner

from .draft_model import pick_draft, weight_bytes
from .speculation import Proposal, Proposer


class HeadDrafts(Proposer):
    """`step` launches a plan on every rank. The model checks drafts in steps of the `checking` shapes."""

    counts = (1,)

    def __init__(
        self, runner: ModelRunner, step: Callable[[Step, Launch], None], checking: Sequence[Shape] = ()
    ) -> None:
        assert runner.backend.prediction_head is not None
        self.draft_cost = weight_bytes(runner.backend.prediction_head) / weight_bytes(runner.backend)
        self._runner = runner
        self._step = step
        self._checking = checking

    def propose(self, proposal: Proposal, launch: Launch) -> list[bool]:
        step = proposal.step
        has_draft = step.shape.width > 1
        if has_draft:
            self._predict(
                [row._replace(first=max(row.first - 1, 0)) for row in step.rows], step.shape, launch
            )
            self._pick(proposal.sampling, launch)
        return [has_draft] * len(step.rows)

    def note_draws(self, rows: Iterable[StepRow], sampling: Sampling, launch: Launch) -> None:
        self._step(Step(list(rows), Shape(sampling.rows, sampling.width, drafts=1), head="store"), launch)

    def warmup_passes(self, samplings: Sequence[Sampling], launch: Launch) -> Iterator[Callable[[], object]]:
        for sampling in {sampling.rows: sampling for sampling in samplings}.values():
            for width in (2, 1):
                yield functools.partial(self.note_draws, [], sampling._replace(width=width), launch)
        for shape in self._checking:
            yield functools.partial(self._predict, [], shape, launch)
        for sampling in samplings:
            yield functools.partial(self._pick, sampling, launch)

    def _predict(self, rows: Sequence[StepRow], checking: Shape, launch: Launch) -> None:
        self._step(Step(rows, checking._replace(width=1), head="predict"), launch)

    def _pick(self, sampling: Sampling, launch: Launch) -> None:
        pick_draft(self._runner, self._runner, sampling, 0, launch)
