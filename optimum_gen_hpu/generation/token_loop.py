"""The loop of greedy search and sampling, with or without drafts."""

import functools
from collections.abc import Callable, Sequence

import torch

from optimum_gen_hpu.execution.drafts.speculation import Proposal
from optimum_gen_hpu.execution.plans import Shape, Step, StepRow
from optimum_gen_hpu.execution.results import Sampled
from optimum_gen_hpu.execution.runner import Draw, Launch, Sampling
from optimum_gen_hpu.models.backends.own_passes import OwnPassesBackend
from optimum_gen_hpu.runtime.device import Readback
from optimum_gen_hpu.sampling.masks import Constrained, masks_for

from .collector import Collector
from .static_call import Loop


class TokenLoop(Loop[Collector]):
    _collector_class = Collector

    @functools.cached_property
    def _shapes_seen(self) -> set[Shape]:
        return set()

    def _sample_first(self, launch: Launch) -> None:
        self._sample(self._sampling(width=1, in_flight=0), launch)

    def _step(self) -> None:
        self._stats.decode_steps += 1
        in_flight = len(self._results)
        launch = self._launch()
        speculation = self._speculation
        if speculation is None:
            step, sampling = self._plan(in_flight, drafts=0)
            judge = None
        else:
            drafts = speculation.next_count(self._collector.running)
            step, sampling = self._plan(in_flight, drafts)
            self._rehearse_others(step, speculation.proposer.counts, in_flight, launch)
            judge = speculation.propose(Proposal(step, sampling, self._collector.token_ids), launch)
        fed_drafts = None
        if self._variant.masked and sampling.width > 1:
            fed_drafts = self._runner.start_reading_drafts(self._variant.drafts)
        if isinstance(self._runner.backend, OwnPassesBackend):
            self._runner.backend.next_tokens = torch.from_numpy(self._collector.new_ids()[:, -1:].copy())
        self._runner.step(step, launch)
        if self._variant.masked:
            self._results.read(is_busy=True)  # a mask needs its row's newest token
        self._sample(sampling, launch, judge, fed_drafts)

    def _plan(self, in_flight: int, drafts: int) -> tuple[Step, Sampling]:
        rows = [self._step_row(slot, in_flight, drafts) for slot in range(len(self._request.rows))]
        return Step(rows, self._layout.step_shape(rows, 1 + drafts)), self._sampling(1 + drafts, in_flight)

    def _rehearse_others(self, step: Step, counts: Sequence[int], in_flight: int, launch: Launch) -> None:
        """The text decides how many drafts a step checks, and a call with other text must not capture."""
        if step.shape not in self._shapes_seen:
            self._shapes_seen.add(step.shape)
            for drafts in sorted({0, *counts} - {step.shape.width - 1}):
                self._runner.rehearse(*self._plan(in_flight, drafts), launch)

    def _step_row(self, slot: int, in_flight: int, drafts: int) -> StepRow:
        if self._collector.has_finished(slot):
            return StepRow(slot, (), 0, 0)
        prompt = self._request.rows[slot].positions
        first = prompt + self._collector.generated(slot) + in_flight - 1
        last = first + in_flight * self._variant.drafts + drafts
        end = prompt + self._request.max_new_tokens - 2
        return StepRow(slot, self._layout.blocks[slot], min(first, end), min(last, end))

    def _sampling(self, width: int, in_flight: int) -> Sampling:
        request = self._request
        draws = [Draw(slot, self._collector.generated(slot) + in_flight) for slot in range(len(request.rows))]
        ahead = in_flight * (1 + self._variant.drafts) + width
        longest = request.longest_prompt + self._collector.most_tokens + ahead + 1
        logprobs = request.options.logprobs is not None
        return Sampling(draws, self._rows, width, self._variant, longest, logprobs, request.kept)

    def _sample(
        self,
        plan: Sampling,
        launch: Launch,
        judge: Callable[[Sampled], None] | None = None,
        drafts: Readback | None = None,
    ) -> None:
        request = self._request
        hooks = request.outside.hooks(timed=request.options.enable_latency_breakdown)
        constrained = [
            Constrained(row, row, matcher)
            for row, matcher in enumerate(request.matchers)
            if not self._collector.has_finished(row)
        ]
        masks = masks_for(constrained, plan.rows, plan.width, self._runner.backend.logits_size, drafts)
        self._results.push(
            self._runner.sample(plan, launch, hooks, masks), functools.partial(self._take, judge)
        )

    def _take(self, judge: Callable[[Sampled], None] | None, result: Sampled) -> None:
        if judge is not None:
            judge(result)
        for slot in self._collector.take(result):
            self._runner.release(slot)
