"""The loop of the one thread that calls the engine. It never waits for a client."""

import contextlib
import functools
import itertools
import queue
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ..engine.engine import Engine
from ..engine.outputs import Delta
from ..notices import logger
from .errors import ApiError, invalid
from .job import Job
from .metrics import Metrics

_IDLE_WAIT_S = 0.1  # new work ends the wait at once; this only lets the caller check for shutdown


@dataclass
class _Entry:
    """One request in the engine."""

    job: Job
    position: int
    latest: dict[int, float] = field(default_factory=dict)  # when each sample's last token came


class Device:
    """`submit` and `cancel` may be called from any thread, and the rest from the owner only."""

    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self._engine, self._metrics = engine, metrics
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._ids = map(str, itertools.count())
        self._entries: dict[str, _Entry] = {}
        self._jobs: dict[Job, list[str]] = {}
        self._mail: list[Callable[[], None]] = []
        self._post: Callable[..., object] | None = None
        self.refusal: str | None = None  # why no request can run any more
        self.died = False
        metrics.stats = engine.stats

    def submit(self, job: Job) -> None:
        self._commands.put(functools.partial(self._add, job))

    def cancel(self, job: Job) -> None:
        """Also for a job that has finished, so that it is forgotten."""
        self._commands.put(functools.partial(self._remove, job))

    def turn(self) -> None:
        """Take in new requests and cancellations, then run one step."""
        try:
            self._run_commands(wait=not self._busy())
            self._send_mail()
            if self._busy():
                self._step()
        except Exception as error:
            logger.exception("The engine has died. Restart the server.")
            self.died = True
            self.close(f"The engine has died of {type(error).__name__}. The server's log has the cause.")
        self._send_mail()

    def close(self, reason: str) -> None:
        """Fail every request, now and from now on. The engine is not touched again."""
        self.refusal = self.refusal or reason
        for job in self._jobs:
            self._refuse(job)
        self._jobs.clear()
        self._entries.clear()
        self._metrics.stats.waiting = self._metrics.stats.running = 0
        self._send_mail()

    def _busy(self) -> bool:
        return self.refusal is None and self._engine.has_unfinished_requests()

    def _run_commands(self, wait: bool) -> None:
        if wait:
            try:
                command = self._commands.get(timeout=_IDLE_WAIT_S)
            except queue.Empty:
                return
            command()
        # Only those that are here now, so that a flood cannot hold up the step.
        for _ in range(self._commands.qsize()):
            self._commands.get()()

    def _add(self, job: Job) -> None:
        self._post = job.loop.call_soon_threadsafe
        if self.refusal is not None:
            return self._refuse(job)
        self._jobs[job], queued = [], time.perf_counter()
        try:
            for position, order in enumerate(job.orders):
                name = self._engine.add_request(order.prompt, order.params, next(self._ids))
                self._entries[name] = _Entry(job, position)
                self._jobs[job].append(name)
        except ValueError as error:
            return self._fail(job, invalid(error))
        self._mail.append(functools.partial(job.accept, queued))

    def _remove(self, job: Job) -> None:
        for name in self._jobs.pop(job, ()):
            if self._entries.pop(name, None):
                self._engine.abort(name)

    def _step(self) -> None:
        deltas, now = self._engine.step(), time.perf_counter()
        for delta in deltas:
            if delta.output is not None:
                self._metrics.count_finished(delta.output)
            if entry := self._entries.get(delta.request_id):
                self._time(entry, delta, now)
                self._route(entry, delta)
        self._metrics.count_step(sum(len(delta.token_ids) for delta in deltas), self._engine.stats)

    def _time(self, entry: _Entry, delta: Delta, now: float) -> None:
        if not delta.token_ids:
            return
        if delta.index in entry.latest:
            self._metrics.per_token.observe(now - entry.latest[delta.index])
        else:
            self._metrics.first_token.observe(now - entry.job.arrived)
        entry.latest[delta.index] = now

    def _route(self, entry: _Entry, delta: Delta) -> None:
        if delta.output is not None:
            del self._entries[delta.request_id]
            if error := next((sample.error for sample in delta.output.outputs if sample.error), None):
                return self._fail(entry.job, ApiError(500, f"Generation failed: {error}"))
        if delta.finish_reason in ("error", "abort"):
            self._engine.abort(delta.request_id)  # the cause comes with the request's last delta
        elif entry.job.stream or delta.output is not None:
            self._mail.append(functools.partial(entry.job.push, entry.position, delta))

    def _fail(self, job: Job, error: ApiError) -> None:
        self._mail.append(functools.partial(job.end, error))
        self._remove(job)

    def _refuse(self, job: Job) -> None:
        self._mail.append(functools.partial(job.end, ApiError(503, str(self.refusal))))

    def _send_mail(self) -> None:
        """The event loop is woken once for a whole step, since each waking takes the GIL from this thread."""
        mail, self._mail = self._mail, []
        if mail and self._post is not None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
                self._post(_deliver, mail)


def _deliver(mail: list[Callable[[], None]]) -> None:
    for call in mail:
        call()
