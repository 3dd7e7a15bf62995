"""One engine step: launch new work, then read the results of the work before it."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from optimum_gen_hpu.execution.plans import Prefill
from optimum_gen_hpu.execution.results import Prefilled, ResultQueue, Sampled
from optimum_gen_hpu.models.verified import VerifiedModel
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.sampling.finish import Finish

from .outputs import Delta
from .runner import Runner
from .sample import INVALID_SCORES, Request, Sample
from .scheduler import Scheduler

_NEW_WEIGHTS = "The model's weights changed while this request was open."
# Unless somebody waits for it, an answer is confirmed after so many steps. That costs about one step.
_CONFIRMING_STEPS = 32


class _WeightsChanged(Exception):
    pass


class Core:
    def __init__(
        self,
        scheduler: Scheduler[Sample],
        runner: Runner,
        counters: PassCounters,
        changes: VerifiedModel | None,
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.changes = changes  # None if nobody else can reach the model
        self.deltas: list[Delta] = []  # for the caller to take
        self._results = ResultQueue(counters)
        self._has_arrivals = False  # since all of the weights were last compared
        self._is_watching = False  # each step compares the weights
        self._unconfirmed: list[Delta] = []  # requests' last ones, until all weights are seen to be unchanged
        self._steps_unconfirmed = 0

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running or self._unconfirmed)

    def add(self, request: Request) -> None:
        self._has_arrivals = True
        lets_user_code_run = request.is_streamed or bool(request.params.logits_processors)
        self._is_watching = (self._is_watching and self.busy) or lets_user_code_run
        self._queue(request)

    def step(self) -> None:
        with self._failing_running_on_error(), self._starting_over_on_new_weights():
            if self.changes is None:
                self._launch_and_read()
            elif self._is_unchanged(self.changes):
                # transformers' own passes may store things on the model, as Qwen2-VL's do.
                is_unverified = self.runner.decoder.backend.needs.exact_passes
                with self.changes.own_changes() if is_unverified else contextlib.nullcontext():
                    self._launch_and_read()

    def look_at_weights(self) -> None:
        """Compare all of them now. It waits for the card."""
        with self._failing_running_on_error(), self._starting_over_on_new_weights():
            if self.changes is not None:
                self._compare_weights(self.changes, is_whole=True)
                self._read(leave=0)

    def settle(self) -> bool:
        """Whether no request is left. If so, what aborted ones hold is freed now."""
        if self.scheduler.waiting or not self._all_ended():
            return False
        with self._failing_running_on_error(), self._starting_over_on_new_weights():
            self._drain()
        return True

    def abort(self, sample: Sample) -> None:
        if not sample.ended:
            self._deliver(sample, sample.close("abort"))

    def _queue(self, request: Request) -> None:
        for sample in request.samples:
            self.scheduler.add(sample, request.group)

    def _is_unchanged(self, changes: VerifiedModel) -> bool:
        """As far as the host can tell. The card's verdict comes before the results of this step."""
        # Autocast acts on a prefill, and not on a replay.
        if changed := changes.in_structure(is_quick=not self.scheduler.has_prefills):
            self._read(leave=0)  # these were launched before the change
            self._release()
            self._start_over(f"`{changed}` changed while this request was open.", keeps_unbegun=False)
            return False
        if changes.was_written():
            self._read(leave=0)
            self._release()
            self._take_new_weights(changes)
        only_reads = not self.scheduler.has_prefills and not any(
            sample.needs_step for sample in self.scheduler.running.values()
        )
        self._steps_unconfirmed += bool(self._unconfirmed)
        is_due = self._steps_unconfirmed > (0 if self._is_watching else _CONFIRMING_STEPS)
        is_whole = self._has_arrivals or only_reads or is_due
        if is_whole or self._is_watching:
            self._compare_weights(changes, is_whole)
        return True

    def _compare_weights(self, changes: VerifiedModel, is_whole: bool) -> None:
        def judge(has_changed: bool) -> None:
            if has_changed:
                raise _WeightsChanged
            if is_whole:
                self._release()

        if is_whole:
            self._has_arrivals, self._steps_unconfirmed = False, 0
        self._results.push(changes.compare_weights(is_whole), judge)

    @contextlib.contextmanager
    def _starting_over_on_new_weights(self) -> Iterator[None]:
        try:
            yield
        except _WeightsChanged:
            assert self.changes is not None
            self._results.clear()
            self._take_new_weights(self.changes)

    def _take_new_weights(self, changes: VerifiedModel) -> None:
        self._release(_NEW_WEIGHTS)
        # New tables need new graphs, which the next request to the idle engine makes.
        self._start_over(_NEW_WEIGHTS, keeps_unbegun=not changes.in_tables())
        changes.accept_weights()

    def _release(self, error: str | None = None) -> None:
        for delta in self._unconfirmed:
            assert delta.output is not None
            for ended in delta.output.outputs if error else ():
                delta.finish_reason = ended.finish_reason = "error"
                ended.error = error
        self.deltas += self._unconfirmed
        self._unconfirmed = []

    def _drain(self) -> None:
        if self._unconfirmed and self.changes is not None:
            self._compare_weights(self.changes, is_whole=True)
        self._read(leave=0)

    def _start_over(self, error: str, keeps_unbegun: bool) -> None:
        """With an empty pool. A request that has no token yet can be answered by the new weights alone."""
        scheduler = self.scheduler
        unfinished = [*scheduler.running.values(), *scheduler.waiting.in_turns(Counter())]
        requests = {sample.request.id: sample.request for sample in unfinished if not sample.ended}
        scheduler.reset()
        for request in requests.values():
            samples = list(request.samples)
            has_begun = request.completions or request.media or any(sample.token_ids for sample in samples)
            for sample in samples:
                scheduler.end(sample)
                if has_begun or not keeps_unbegun:
                    self.deltas.append(sample.close("error", error))
            if keeps_unbegun and not has_begun:
                request.samples = [sample.anew() for sample in samples]
                self._queue(request)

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
            self._drain()  # only surplus work is left, and it holds slots and blocks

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
        if single or self.runner.decoder.backend.needs.exact_passes:
            self._read(leave=0)  # a processor must see its newest token, and a user's code no surplus step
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
        is_answer = delta.output is not None and delta.finish_reason in ("stop", "length")
        (self._unconfirmed if is_answer and self.changes else self.deltas).append(delta)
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
