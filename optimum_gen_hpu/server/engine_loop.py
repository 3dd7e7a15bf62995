"""The one thread that calls the engine, and what the event loop hands to it. It never waits for a client."""

import asyncio
import contextlib
import functools
import itertools
import queue
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from optimum_gen_hpu.engine.engine import Engine
from optimum_gen_hpu.engine.open_request import NO_ALLOWED_TOKEN
from optimum_gen_hpu.engine.outputs import Completion, Delta, RequestOutput
from optimum_gen_hpu.errors import logger
from optimum_gen_hpu.params import MAX_STOP_IDS, SamplingParams
from optimum_gen_hpu.text.formats.parser import ReplyParser
from optimum_gen_hpu.text.formats.parts import Wanted
from optimum_gen_hpu.text.grammars.matcher import DEAD_END, FAILURE
from optimum_gen_hpu.text.prompts import Prompt

from . import limits
from .errors import ApiError, invalid
from .metrics import Metrics

_IDLE_WAIT_S = 0.1  # new work ends the wait at once; this only lets the caller check for shutdown
_WORK_PER_STEP = 2**18  # of one submission, in tokens; adding so many takes some tens of milliseconds
_TOKENS_PER_RULE = 40  # adding a bias or a banned word takes as long as adding so many tokens
_CUT_OFF = ("error", "abort")


class EncodedPrompt(NamedTuple):
    token_ids: list[int]
    params: SamplingParams
    wanted: Wanted
    media: Mapping[str, object] | None = None  # the processor's other outputs
    make_parser: Callable[[], ReplyParser] | None = None  # None if a reply is plain text
    offsets: list[int] | None = None  # of the tokens in the prompt's text, for an echo
    lacks_images: bool = False  # the ids have only the images' placeholders so far

    @property
    def rules(self) -> int:
        """The number of biases and bans. A bad word has two spellings."""
        return len(self.params.logit_bias or ()) + 2 * len(self.params.bad_words or ())

    @property
    def for_engine(self) -> Prompt:
        return self.token_ids if self.media is None else {"input_ids": self.token_ids, **self.media}


class Submission:
    """One HTTP request's share of the engine.

    The engine's thread only reads its fields. It has the event loop call `accept`, `push` and `end`.
    """

    def __init__(self, stream: bool, arrived: float, on_end: Callable[["Submission"], None]) -> None:
        """`on_end` is called once, as soon as the submission needs no more of the engine."""
        self.stream = stream
        self.arrived = arrived
        self._on_end: Callable[[Submission], None] | None = on_end
        self.loop = asyncio.get_running_loop()
        self.prompts: list[EncodedPrompt] = []
        self.outputs: dict[int, RequestOutput] = {}  # by the prompt's position
        self.queued = 0.0
        self.ended = 0.0
        self._unsent: list[tuple[int, Delta]] = []
        self._error: ApiError | None = None
        self._changed = asyncio.Event()

    @property
    def complete(self) -> bool:
        return 0 < len(self.outputs) == len(self.prompts)

    def accept(self, queued: float) -> None:
        self.queued = queued
        # The vision tower has read the pixel tensors, which are far larger than its results.
        self.prompts = [prompt._replace(media=None) for prompt in self.prompts]
        self._changed.set()

    def push(self, position: int, delta: Delta) -> None:
        if self.ended:
            return
        if self.stream:
            self._unsent.append((position, delta))
        if delta.output is not None:
            self.outputs[position] = delta.output
        if self.complete:
            self.end()
        elif len(self._unsent) > limits.MAX_UNSENT_TOKENS:
            self._unsent.clear()
            message = f"The client fell more than {limits.MAX_UNSENT_TOKENS} tokens behind the stream."
            self.end(ApiError(408, message, code="slow_reader"))
        self._changed.set()

    def end(self, error: ApiError | None = None) -> None:
        if (on_end := self._on_end) is not None:
            self._on_end = None  # break the cycle, so that the request is freed without a collection
            self.ended = time.perf_counter()
            self._error = error
            on_end(self)
            self._changed.set()

    async def accepted(self) -> None:
        await self._until(lambda: self.queued)

    async def finished(self) -> None:
        await self._until(lambda: self.complete)

    async def deltas(self) -> AsyncIterator[list[tuple[int, Delta]]]:
        """Yields the deltas that have come since the last yield, each with its prompt's position."""
        while self._unsent or not self.complete:
            await self._until(lambda: self._unsent)
            unsent, self._unsent = self._unsent, []
            yield unsent

    async def _until(self, ready: Callable[[], object]) -> None:
        while not ready():
            if self._error is not None:
                raise self._error
            self._changed.clear()
            await self._changed.wait()


class StallWatch:
    """Notices an engine that has work and finishes no step. A hung card raises nothing, so only a clock can.

    It takes no lock, so it answers while the engine's thread is stuck.
    """

    def __init__(self, limit_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._limit_s = limit_s
        self._clock = clock
        self._working_since: float | None = None

    def restart(self, has_work: bool) -> None:
        """The engine's thread calls this between steps and when work arrives."""
        self._working_since = self._clock() if has_work else None

    def check(self) -> None:
        since = self._working_since
        if since is not None and (waited := self._clock() - since) > self._limit_s:
            message = (
                f"The engine has had work for {waited:.0f} seconds without finishing a step, and the limit "
                f"is {self._limit_s:g}. The card may hang, or a new shape may still be compiling."
            )
            raise ApiError(503, message, code="stalled")


@dataclass
class _InFlight:
    """One request in the engine."""

    submission: Submission
    position: int
    prompt: EncodedPrompt
    latest: dict[int, float] = field(default_factory=dict)  # when each sequence's last delta came


class EngineLoop:
    """Only the engine's thread may call `run_once` and `close`. Any thread may use the rest."""

    def __init__(self, engine: Engine, metrics: Metrics, vocab_size: int, stall: StallWatch) -> None:
        self.stall = stall
        self._engine = engine
        self._vocab_size = vocab_size
        self._metrics = metrics
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._ids = map(str, itertools.count())
        self._in_flight: dict[str, _InFlight] = {}
        self._submissions: dict[Submission, list[str]] = {}
        self._open: set[Submission] = set()  # with those that are still in `_commands`
        self._callbacks: list[Callable[[], None]] = []
        self._call_on_event_loop: Callable[..., object] | None = None
        self._refusal: str | None = None  # why no request can run any more
        self.died = False
        metrics.stats = engine.stats
        metrics.is_ready = True

    def check(self) -> None:
        """Raises ApiError once the engine has died or closed."""
        if self._refusal is not None:
            raise ApiError(503, self._refusal)

    def submit(self, submission: Submission) -> None:
        self._open.add(submission)
        self._commands.put(functools.partial(self._add, submission))

    def cancel(self, submission: Submission) -> None:
        """A finished submission must be cancelled too, so that it is forgotten."""
        self._open.discard(submission)
        self._commands.put(functools.partial(self._remove, submission))

    def abandon(self, reason: str) -> None:
        """Like `close`, for when the engine has died and its thread may be stuck waiting for the device."""
        self.died = True
        self._refusal = self._refusal or reason
        for submission in self._open.copy():
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
                submission.loop.call_soon_threadsafe(submission.end, ApiError(503, reason))

    def run_once(self) -> None:
        """Take in new requests and cancellations, then run one step."""
        try:
            self._run_commands(wait=not self._busy())
            self._flush_callbacks()
            if self._busy():
                self._step()
        except Exception as error:
            if not self.died:
                logger.exception("The engine has died. Restart the server.")
            self.died = True
            self.close(f"The engine has died of {type(error).__name__}. The server's log has the cause.")
        self._flush_callbacks()

    def close(self, reason: str) -> None:
        """Fail every request, now and from now on. The engine is not touched again."""
        self._refusal = self._refusal or reason
        self._metrics.is_ready = False
        for submission in self._submissions:
            self._refuse(submission)
        self._submissions.clear()
        self._in_flight.clear()
        self._metrics.stats.waiting = 0
        self._metrics.stats.running = 0
        self._flush_callbacks()

    def _busy(self) -> bool:
        return self._refusal is None and self._engine.has_unfinished_requests()

    def _run_commands(self, wait: bool) -> None:
        self.stall.restart(has_work=not wait)
        if wait:
            try:
                command = self._commands.get(timeout=_IDLE_WAIT_S)
            except queue.Empty:
                return
            self.stall.restart(has_work=True)
            command()
        # Run only the commands that are here now, so that a flood cannot hold up the step.
        for _ in range(self._commands.qsize()):
            self._commands.get()()

    def _add(self, submission: Submission) -> None:
        self._call_on_event_loop = submission.loop.call_soon_threadsafe
        if self._refusal is not None:
            self._refuse(submission)
            return
        self._submissions[submission] = []
        queued = time.perf_counter()
        self._add_prompts(submission, 0, group=object())
        if submission in self._submissions:
            self._callbacks.append(functools.partial(submission.accept, queued))

    def _add_prompts(self, submission: Submission, start: int, group: object) -> None:
        """The prompts share one turn in the engine. Any that would hold up the step are added after it."""
        if submission not in self._submissions:
            return
        work = 0
        for position, prompt in enumerate(submission.prompts[start:], start):
            if work >= _WORK_PER_STEP:
                self._commands.put(functools.partial(self._add_prompts, submission, position, group))
                return
            work += len(prompt.token_ids) + _TOKENS_PER_RULE * prompt.rules
            request_id = next(self._ids)
            try:
                self._engine.add_request(prompt.for_engine, prompt.params, request_id, group=group)
            except ValueError as error:
                self._fail(submission, invalid(error))
                return
            self._in_flight[request_id] = _InFlight(submission, position, prompt._replace(media=None))
            self._submissions[submission].append(request_id)

    def _remove(self, submission: Submission) -> None:
        for request_id in self._submissions.pop(submission, ()):
            if self._in_flight.pop(request_id, None):
                self._engine.abort(request_id)

    def _step(self) -> None:
        deltas = self._engine.step()
        now = time.perf_counter()
        prompt_tokens = 0
        for delta in deltas:
            if delta.output is not None:
                self._metrics.count_finished(delta.output)
            request = self._in_flight.get(delta.request_id)
            if request is None:
                continue
            if delta.finish_reason not in _CUT_OFF:
                if not request.latest:
                    prompt_tokens += len(request.prompt.token_ids)
                self._record_latency(request, delta, now)
            self._route(request, delta)
        new_tokens = sum(len(delta.token_ids) for delta in deltas)
        self._metrics.count_step(prompt_tokens, new_tokens, self._engine.stats)

    def _record_latency(self, request: _InFlight, delta: Delta, now: float) -> None:
        arrived = request.submission.arrived
        if delta.token_ids and delta.index in request.latest:
            self._metrics.per_token.observe(now - request.latest[delta.index])
        elif delta.token_ids:
            self._metrics.first_token.observe(now - arrived)
        request.latest[delta.index] = now
        sequences = delta.output.outputs if delta.output else []
        if sequences and not any(sequence.finish_reason in _CUT_OFF for sequence in sequences):
            latencies = [request.latest[sequence.index] - arrived for sequence in sequences]
            self._metrics.observe_answer(sequences, latencies)

    def _route(self, request: _InFlight, delta: Delta) -> None:
        if delta.output is not None:
            del self._in_flight[delta.request_id]
            failed = [completion for completion in delta.output.outputs if completion.error]
            if failed:
                self._fail(request.submission, failure(request.prompt, failed[0], self._vocab_size))
                return
        if delta.finish_reason in _CUT_OFF:
            self._engine.abort(delta.request_id)  # the cause comes with the request's last delta
        elif request.submission.stream or delta.output is not None:
            self._callbacks.append(functools.partial(request.submission.push, request.position, delta))

    def _fail(self, submission: Submission, error: ApiError) -> None:
        self._callbacks.append(functools.partial(submission.end, error))
        self._remove(submission)

    def _refuse(self, submission: Submission) -> None:
        self._callbacks.append(functools.partial(submission.end, ApiError(503, str(self._refusal))))

    def _flush_callbacks(self) -> None:
        """The event loop is woken once for a whole step, since each waking takes the GIL from this thread."""
        callbacks, self._callbacks = self._callbacks, []
        if callbacks and self._call_on_event_loop is not None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
                self._call_on_event_loop(_run_callbacks, callbacks)


def failure(prompt: EncodedPrompt, completion: Completion, vocab_size: int) -> ApiError:
    """Blames the client if its settings can have banned every token. Otherwise the scores were NaN."""
    params = prompt.params
    if str(completion.error).startswith((FAILURE, NO_ALLOWED_TOKEN)):
        return ApiError(400, str(completion.error))
    is_early = completion.completion_tokens < params.min_tokens
    if params.structured_outputs and (is_early or params.bad_words or params.no_repeat_ngram_size):
        return ApiError(400, DEAD_END)
    unused = vocab_size - len({*prompt.token_ids, *completion.token_ids})
    banned_early = MAX_STOP_IDS if is_early else 0
    if params.no_repeat_ngram_size and unused <= banned_early:
        return invalid(ValueError("`no_repeat_ngram_size` has banned every token."))
    return ApiError(500, f"Generation failed: {completion.error}")


def _run_callbacks(callbacks: list[Callable[[], None]]) -> None:
    for call in callbacks:
        call()
