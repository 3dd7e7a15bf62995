"""One engine step: launch new work, then read the results of the work before it."""

import time
from collections import deque
from collections.abc import Mapping

from ..decoding.decoder import Result, Token
from ..decoding.step import Finish
from .outputs import Delta
from .runner import Runner
from .sample import Sample
from .scheduler import Scheduler


class Core:
    def __init__(self, scheduler: Scheduler[Sample], runner: Runner) -> None:
        self.scheduler, self.runner = scheduler, runner
        self.deltas: list[Delta] = []  # for the caller to take
        # Each result travels with the owners that its rows had at launch.
        self._in_flight: deque[tuple[Result, Mapping[int, Sample]]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running)

    def step(self) -> None:
        try:
            self._launch_and_read()
        except BaseException as error:
            self._fail_running(f"The engine step was interrupted by {type(error).__name__}.")
            raise

    def settle(self) -> bool:
        """Whether no request is left. If so, the slots of aborted ones are freed now."""
        if self.scheduler.waiting or not all(sample.ended for sample in self.scheduler.running.values()):
            return False
        self._read(leave=0)
        self._free_slots()
        return True

    def abort(self, sample: Sample) -> None:
        if not sample.ended:
            self._deliver(sample, sample.close("abort"), still_active=True)

    def _launch_and_read(self) -> None:
        was_decoding = any(sample.launched and not sample.ended for sample in self.scheduler.running.values())
        # With nobody to keep waiting, a first token goes out before the next one is begun.
        stepped = (not self._prefill() or was_decoding) and self._decode()
        self._read(leave=int(stepped))
        if all(sample.ended for sample in self.scheduler.running.values()):
            self._read(leave=0)  # only a surplus step is left, and it holds slots
        self._free_slots()

    def _prefill(self) -> bool:
        prefill = self.scheduler.next_prefill()
        if prefill is None:
            return False
        samples = [self.scheduler.running[chunk.slot] for chunk in prefill.chunks]
        for sample in samples:
            sample.admitted = sample.admitted or time.perf_counter()
        finishing = {row: sample for row, sample in enumerate(samples) if sample.launched}
        result = self.runner.prefill(prefill, finishing)
        if finishing:
            self._in_flight.append((result, finishing))
        return True

    def _decode(self) -> bool:
        decoding = [s.request.params for s in self.scheduler.running.values() if s.launched and not s.ended]
        if any(params.logits_processors for params in decoding):
            self._read(leave=0)  # a processor must see its newest token
        single = any(params.logits_processors or params.enable_latency_breakdown for params in decoding)
        step = self.scheduler.next_step(with_drafts=not single)
        if step is not None:
            self._in_flight.append((self.runner.step(*step), step[0]))
        return step is not None

    def _read(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            result, samples = self._in_flight.popleft()
            tokens = result.wait()
            for row, sample in samples.items():
                self._take(sample, tokens[row], result.stage_seconds)

    def _take(self, sample: Sample, tokens: list[Token], stage_seconds: dict[str, float]) -> None:
        valid = all(token.finish != Finish.INVALID for token in tokens)
        self.scheduler.answer(sample, [token.id for token in tokens], valid)
        for token in tokens:
            if not sample.ended:
                self._deliver(sample, sample.push(token, stage_seconds), still_active=not token.finish)

    def _deliver(self, sample: Sample, delta: Delta, still_active: bool) -> None:
        self.deltas.append(delta)
        if delta.finish_reason is not None:
            self.scheduler.end(sample)
            if still_active and sample.slot is not None and sample.launched:
                self.runner.decoder.release(sample.slot.index)

    def _free_slots(self) -> None:
        for slot in self.scheduler.free_slots():
            self.runner.decoder.erase(slot)

    def _fail_running(self, error: str) -> None:
        """Nobody knows how far the device got. Waiting requests have lost nothing, and stay."""
        self._in_flight.clear()
        self.scheduler.slots.forget()
        for sample in self.scheduler.running.values():
            sample.tainted, sample.answered, sample.ended = True, sample.launched, True
            if sample.index not in sample.request.completions:
                self.deltas.append(sample.close("error", error))
        for slot in self.scheduler.running:
            self.runner.decoder.release(slot)
        self._free_slots()
