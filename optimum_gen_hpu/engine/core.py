"""One engine step: launch new work, then read the results of the work before it."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..decoding.finish import Finish
from ..decoding.plans import Prefill
from ..decoding.queue import Pending, Prefilled, ResultQueue, Sampled
from ..runtime import PassCounters
from .outputs import Delta
from .runner import Runner
from .sample import INVALID_SCORES, Request, Sample
from .scheduler import Scheduler


class _WeightsChanged(Exception):
    pass


def _stop_if(has_changed: bool) -> None:
    if has_changed:
        raise _WeightsChanged


class Core:
    def __init__(self, scheduler: Scheduler[Sample], runner: Runner, counters: PassCounters) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.deltas: list[Delta] = []  # for the caller to take
        self._results = ResultQueue(counters)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running)

    def step(self, comparison: Pending[bool] | None = None) -> bool:
        """False if the `comparison` of the weights finds them changed. No later result is then taken."""
        with self._failing_running_on_error():
            if comparison is not None:
                self._results.push(comparison, _stop_if)
            try:
                self._launch_and_read()
            except _WeightsChanged:
                self._results.clear()
                return False
        return True

    def start_over(self, requests: Sequence[Request], error: str, keeps_unbegun: bool) -> None:
        """After a change of the model. `requests` are all the open ones, in order of arrival."""
        with self._failing_running_on_error():
            self._read(leave=0)  # these were launched before the change
        self.scheduler.reset()
        for request in requests:
            samples = list(request.samples)
            has_begun = request.completions or request.media or any(sample.token_ids for sample in samples)
            for sample in samples:
                self.scheduler.end(sample)
                if sample.index not in request.completions and (has_begun or not keeps_unbegun):
                    self.deltas.append(sample.close("error", error))
            if keeps_unbegun and not has_begun:
                request.samples = [sample.anew() for sample in samples]
                for sample in request.samples:
                    self.scheduler.add(sample)

    def settle(self) -> bool:
        """Whether no request is left. If so, what aborted ones hold is freed now."""
        if self.scheduler.waiting or not self._all_ended():
            return False
        with self._failing_running_on_error():
            self._read(leave=0)
        return True

    def abort(self, sample: Sample) -> None:
        if not sample.ended:
            self._deliver(sample, sample.close("abort"))

    def _launch_and_read(self) -> None:
        scheduler = self.scheduler
        if not scheduler.grow():
            self._read(leave=0)  # a sequence that has just finished may spare us a preemption
            scheduler.preempt_until_grown()
        was_decoding = any(sample.is_decoding for sample in scheduler.running.values())
        prefills = scheduler.next_prefills()
        self.runner.copy_blocks(scheduler.pool.take_copies())
        for prefill in prefills:
            self._prefill(prefill)

        has_first_tokens = any(prefill.is_last for prefill in prefills)
        # With nobody to keep waiting, a first token goes out before the next one is begun.
        steps = self._decode() if was_decoding else 0
        if steps:
            self._read(leave=steps)
        elif prefills and not has_first_tokens:
            self._read(leave=1)
        else:
            self._read(leave=0)
        if self._all_ended():
            self._read(leave=0)  # only surplus work is left, and it holds slots and blocks

    def _prefill(self, plan: Prefill) -> None:
        samples = [self.scheduler.running[chunk.slot] for chunk in plan.chunks]
        for sample in samples:
            sample.started = sample.started or time.perf_counter()
        self._results.push(
            self.runner.prefill(plan, samples), functools.partial(self._take_check, plan, samples)
        )
        if plan.is_last:
            self._results.push(
                self.runner.first_tokens(plan, samples), functools.partial(self._take, samples)
            )

    def _decode(self) -> int:
        """Returns how many steps it launched."""
        scheduler = self.scheduler
        decoding = [sample.request.params for sample in scheduler.running.values() if sample.is_decoding]
        single = any(params.logits_processors or params.enable_latency_breakdown for params in decoding)
        if single:
            self._read(leave=0)  # a processor must see its newest token
        speculation = self.runner.speculation
        drafts = speculation.next_count(len(decoding)) if speculation and not single else 0
        steps = scheduler.next_steps(drafts)
        self.runner.copy_blocks(scheduler.pool.take_copies())
        for step in steps:
            samples = [scheduler.running[row.slot] for row in step.rows]
            judge = self.runner.propose(step, samples)
            # A mask needs its row's newest token, which the host reads while the forward pass runs.
            tokens = self.runner.step(step, samples, functools.partial(self._results.read, is_busy=True))
            self._results.push(tokens, functools.partial(self._take, samples, judge=judge))
        return len(steps)

    def _read(self, leave: int) -> None:
        self._results.read(leave)
        self.scheduler.retire()

    def _take_check(self, plan: Prefill, samples: Sequence[Sample], result: Prefilled) -> None:
        for row, (chunk, sample) in enumerate(zip(plan.chunks, samples, strict=True)):
            self.scheduler.answer_chunk(sample, chunk.start + len(chunk.tokens), result.finite[row])
            if sample.ended:
                continue
            if not result.finite[row] or (chunk.targets and np.isnan(result.scores[row].logprobs).any()):
                self._deliver(sample, sample.close("error", INVALID_SCORES))
                continue
            if chunk.targets:
                sample.take_scores(result.scores[row])
            if not sample.max_tokens and sample.verified == sample.prefill_end:
                self._deliver(sample, sample.close("length"))

    def _take(
        self, samples: Sequence[Sample], result: Sampled, judge: Callable[[Sampled], None] | None = None
    ) -> None:
        if judge is not None:
            judge(result)
        for sample, tokens in zip(samples, result.tokens, strict=False):
            valid = all(token.finish != Finish.INVALID for token in tokens)
            self.scheduler.answer_draw(sample, [token.id for token in tokens], valid)
            for token in tokens:
                if not sample.ended:
                    self._deliver(sample, sample.push(token, result.stage_seconds))

    def _deliver(self, sample: Sample, delta: Delta) -> None:
        self.deltas.append(delta)
        if delta.finish_reason is not None:
            self.scheduler.end(sample)

    def _all_ended(self) -> bool:
        return all(sample.ended for sample in self.scheduler.running.values())

    @contextlib.contextmanager
    def _failing_running_on_error(self) -> Iterator[None]:
        """Nobody knows then how far the device got. Waiting requests have lost nothing, and stay."""
        try:
            yield
        except BaseException as error:
            self._results.clear()
            cause = f"The engine step was interrupted by {type(error).__name__}."
            for sample in self.scheduler.running.values():
                if sample.index not in sample.request.completions:
                    self.deltas.append(sample.close("error", cause))
            self.scheduler.reset()
            raise
