"""Serves open requests from the host loop, and keeps their answers true to one version of the weights."""

import contextlib
import dataclasses
import functools
from collections import Counter, abc
from collections.abc import Hashable, Iterator

import numpy as np

from optimum_gen_hpu.execution.drafts.speculation import Speculation
from optimum_gen_hpu.execution.loop import HostLoop, Runner, SamplerSettings
from optimum_gen_hpu.execution.plans import Prefill
from optimum_gen_hpu.execution.results import Prefilled, Sampled
from optimum_gen_hpu.execution.runner import Launch, ModelRunner
from optimum_gen_hpu.models.lora.bank import LoraRows
from optimum_gen_hpu.models.verified import VerifiedModel
from optimum_gen_hpu.sampling.hooks import Hooks, run_processors
from optimum_gen_hpu.text.reader import TextReader

from .controls import VARIANTS
from .open_request import INVALID_SCORES, OpenRequest, processor_group
from .outputs import Delta
from .requests import Request
from .scheduler import Scheduler
from .sequence import Sequence
from .sizes import EngineSizes

_NEW_WEIGHTS = "The model's weights changed while this request was open."
# A finished answer is held back until a comparison of all weights confirms that they did not change under it.
# That costs about one step, so it waits so many steps, unless the engine goes idle or a user's code can run.
_CONFIRMING_STEPS = 32


class _WeightsChanged(Exception):
    pass


class Core:
    """The host loop's caller. `plans_to` is `runner` itself, or something that passes its plans on."""

    def __init__(
        self,
        sizes: EngineSizes,
        runner: ModelRunner,
        plans_to: Runner,
        step_launch: Launch,
        speculation: Speculation | None,
        reader: TextReader,
        watched: VerifiedModel | None,
    ) -> None:
        self.sizes = sizes
        self.runner = runner
        self.step_launch = step_launch
        self.variants = [dataclasses.replace(variant, drafts=sizes.drafts) for variant in VARIANTS]
        self.scheduler = Scheduler(sizes)
        self.loop = HostLoop(
            plans_to, self.scheduler, step_launch.counters, speculation, runner.backend.windows_read
        )
        self.watched = watched  # None if nobody else can reach the model
        self.deltas: list[Delta] = []  # for the engine to take
        self._reader = reader
        self._open: dict[str, OpenRequest] = {}  # by id
        self._has_arrivals = False  # since all of the weights were last compared
        self._compares_each_step = False  # a user's code may write to the weights between steps
        self._unconfirmed: list[Delta] = []  # the last deltas of the answers that are held back
        self._steps_unconfirmed = 0

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running or self._unconfirmed)

    def add(self, request: Request, group: Hashable = None, is_streamed: bool = False) -> None:
        """A streamed request's caller gets each delta, and may touch the model in between."""
        self._has_arrivals = True
        lets_user_code_run = is_streamed or bool(request.params.logits_processors)
        self._compares_each_step = (self._compares_each_step and self.busy) or lets_user_code_run
        self._queue(request, group)

    def step(self) -> None:
        with self._failing_running_on_error(), self._starting_over_on_new_weights():
            if self.watched is None:
                self._turn()
            elif self._is_unchanged(self.watched):
                # transformers' own passes may store things on the model, as Qwen2-VL's do.
                runs_own_passes = self.runner.backend.needs.exact_passes
                with self.watched.own_changes() if runs_own_passes else contextlib.nullcontext():
                    self._turn()

    def look_at_weights(self) -> None:
        """Compare all weights now. It waits for the card."""
        with self._failing_running_on_error(), self._starting_over_on_new_weights():
            if self.watched is not None:
                self._compare_weights(self.watched, is_whole=True)
                self.loop.read()

    def settle(self) -> bool:
        """Whether no request is left. If so, what aborted ones hold is freed now."""
        if self.scheduler.waiting or not self._all_ended():
            return False
        with self._failing_running_on_error(), self._starting_over_on_new_weights():
            self._drain()
        return True

    def forget_prefixes(self) -> None:
        """It must be idle."""
        self.scheduler.pool.forget()
        with self._failing_running_on_error():
            self.loop.run_copies(self)  # which frees the host's memory

    def abort(self, request: Request) -> None:
        opened = self._open.get(request.id)
        if opened is not None and opened.request is request:
            for sequence in list(opened.unfinished):
                self._close(sequence, "abort")

    # What the host loop asks of its caller

    def launch(self, is_prefill: bool) -> Launch:
        return self.step_launch

    def lora_rows(self, sequences: abc.Sequence[Sequence]) -> LoraRows | None:
        """Without any LoRA, it is the model's plain pass."""
        bank = self.runner.lora_bank
        if bank is None or not any(sequence.lora for sequence in sequences):
            return None
        return bank.rows([[sequence.lora] for sequence in sequences])

    def sampler_settings(self, sequences: abc.Sequence[Sequence]) -> SamplerSettings:
        runtime = self.runner.runtime
        level, logprobs, timed, groups = 0, False, False, []
        for row, sequence in enumerate(sequences):
            if sequence.ended:
                continue
            opened = self._open[sequence.request_id]
            params = opened.request.params
            level = max(level, opened.sampler_level)
            logprobs = logprobs or params.logprobs is not None
            timed = timed or params.enable_latency_breakdown
            if params.logits_processors:
                groups.append(processor_group(row, opened.request, opened.unfinished[sequence], runtime))
        process = functools.partial(run_processors, groups, runtime) if groups else None
        hooks = Hooks(before_truncation=process, timed=timed) if groups or timed else None
        return SamplerSettings(self.variants[level], logprobs, hooks=hooks)

    def take_prefill(self, plan: Prefill, sequences: abc.Sequence[Sequence], result: Prefilled) -> None:
        for row, (chunk, sequence) in enumerate(zip(plan.chunks, sequences, strict=True)):
            if sequence.ended:
                continue
            if not result.finite[row] or (chunk.scored and np.isnan(result.scores[row].logprobs).any()):
                self._close(sequence, "error", INVALID_SCORES)
                continue
            if chunk.scored:
                self._open[sequence.request_id].take_scores(result.scores[row])
            if not sequence.max_tokens and sequence.stored == sequence.prefill_end:
                self._close(sequence, "length")

    def take_tokens(self, sequences: abc.Sequence[Sequence], result: Sampled) -> None:
        for sequence, tokens in zip(sequences, result.tokens, strict=False):
            for token in tokens:
                if not sequence.ended:
                    opened = self._open[sequence.request_id]
                    self._deliver(sequence, opened.push(sequence, token, result.stage_seconds))

    # Requests

    def _queue(self, request: Request, group: Hashable) -> None:
        # A user's code that needs transformers' own passes must see no surplus step.
        runs_ahead = not self.runner.backend.needs.exact_passes
        opened = self._open[request.id] = OpenRequest(request, group, self._reader, runs_ahead)
        for sequence in opened.unfinished:
            self.scheduler.add(sequence, group)

    def _turn(self) -> None:
        self.loop.turn(self)
        if self._all_ended():
            self._drain()  # only surplus work is left, and it holds slots and blocks

    def _close(self, sequence: Sequence, reason: str, error: str | None = None) -> None:
        self._deliver(sequence, self._open[sequence.request_id].close(sequence, reason, error))

    def _deliver(self, sequence: Sequence, delta: Delta) -> None:
        is_answer = delta.output is not None and delta.finish_reason in ("stop", "length")
        (self._unconfirmed if is_answer and self.watched else self.deltas).append(delta)
        if delta.output is not None:
            del self._open[sequence.request_id]
        if delta.finish_reason is not None:
            self.scheduler.end(sequence)

    def _all_ended(self) -> bool:
        return all(sequence.ended for sequence in self.scheduler.running.values())

    @contextlib.contextmanager
    def _failing_running_on_error(self) -> Iterator[None]:
        """Nobody knows then how far the device got. Waiting requests have lost nothing, and stay."""
        try:
            yield
        except BaseException as error:
            self.loop.results.clear()
            cause = f"The engine step was interrupted by {type(error).__name__}."
            running = list(self.scheduler.running.values())
            self.scheduler.reset()
            for sequence in running:
                opened = self._open.get(sequence.request_id)
                if opened is not None and sequence in opened.unfinished:
                    self._close(sequence, "error", cause)
            raise

    # Changes to the model

    def _is_unchanged(self, watched: VerifiedModel) -> bool:
        """As far as the host can tell. The card's verdict comes before the results of this step."""
        # Autocast acts on a prefill, and not on a replay.
        if changed := watched.in_structure(is_quick=not self.scheduler.has_prefills):
            self.loop.read()  # these were launched before the change
            self._release_answers()
            self._start_over(f"`{changed}` changed while this request was open.", keeps_unbegun=False)
            return False
        if watched.was_written():
            self.loop.read()
            self._release_answers()
            self._take_new_weights(watched)
        only_reads = not self.scheduler.has_prefills and not any(
            sequence.needs_step for sequence in self.scheduler.running.values()
        )
        self._steps_unconfirmed += bool(self._unconfirmed)
        is_due = self._steps_unconfirmed > (0 if self._compares_each_step else _CONFIRMING_STEPS)
        is_whole = self._has_arrivals or only_reads or is_due
        if is_whole or self._compares_each_step:
            self._compare_weights(watched, is_whole)
        return True

    def _compare_weights(self, watched: VerifiedModel, is_whole: bool) -> None:
        def judge(has_changed: bool) -> None:
            if has_changed:
                raise _WeightsChanged
            if is_whole:
                self._release_answers()

        if is_whole:
            self._has_arrivals, self._steps_unconfirmed = False, 0
        self.loop.results.push(watched.compare_weights(is_whole), judge)

    @contextlib.contextmanager
    def _starting_over_on_new_weights(self) -> Iterator[None]:
        try:
            yield
        except _WeightsChanged:
            assert self.watched is not None
            self.loop.results.clear()
            self._take_new_weights(self.watched)

    def _take_new_weights(self, watched: VerifiedModel) -> None:
        self._release_answers(_NEW_WEIGHTS)
        # New tables need new graphs, which the next request to the idle engine makes.
        self._start_over(_NEW_WEIGHTS, keeps_unbegun=not watched.in_tables())
        watched.accept_weights()

    def _release_answers(self, error: str | None = None) -> None:
        """Those that were held back. With an `error`, they become failures."""
        for delta in self._unconfirmed:
            assert delta.output is not None
            for ended in delta.output.outputs if error else ():
                delta.finish_reason = ended.finish_reason = "error"
                ended.error = error
        self.deltas += self._unconfirmed
        self._unconfirmed = []

    def _drain(self) -> None:
        if self._unconfirmed and self.watched is not None:
            self._compare_weights(self.watched, is_whole=True)
        self.loop.read()

    def _start_over(self, error: str, keeps_unbegun: bool) -> None:
        """With an empty pool. A request that has no token yet can be answered by the new weights alone."""
        scheduler = self.scheduler
        unfinished = [*scheduler.running.values(), *scheduler.waiting.in_turns(Counter())]
        requests = dict.fromkeys(self._open[each.request_id] for each in unfinished if not each.ended)
        scheduler.reset()
        for opened in requests:
            is_kept = keeps_unbegun and not opened.has_begun
            for sequence in list(opened.unfinished):
                if is_kept:
                    scheduler.end(sequence)
                else:
                    self._close(sequence, "error", error)
            if is_kept:
                self._queue(opened.request, opened.group)
