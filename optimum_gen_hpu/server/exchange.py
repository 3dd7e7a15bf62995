"""One completion request, from its place in the queue to its last byte or its client's leaving."""

import asyncio
import contextlib
from dataclasses import dataclass

import pydantic_core
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from . import limits
from .engine_loop import EngineLoop
from .errors import ApiError
from .intake import Intake
from .protocol import Body
from .replies import Reply
from .submission import Submission

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


@dataclass(frozen=True)
class Backend:
    admission: limits.AdmissionLimit
    intake: Intake
    engine_loop: EngineLoop


class Exchange(Response):
    """Starlette's own responses notice a disconnect only while they stream, and not in the queue."""

    def __init__(self, backend: Backend, body: Body, reply: Reply, arrived: float) -> None:
        super().__init__()
        self._backend = backend
        self._request = body
        self._reply = reply
        self._samples = body.prompt_count * body.n
        self._submission = Submission(body.stream, arrived, self._release)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._backend.admission.acquire(self._samples)
        answer = asyncio.ensure_future(self._answer(scope, receive, send))
        gone = asyncio.ensure_future(_disconnect(receive))
        try:
            await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                with contextlib.suppress(asyncio.TimeoutError):  # the client has stopped reading
                    answer.result()
        finally:
            answer.cancel()
            gone.cancel()
            # With an error, because before Python 3.12 wait_for can swallow the cancellation.
            self._submission.end(ApiError(499, "The client has gone."))

    def _release(self, submission: Submission) -> None:
        self._backend.admission.release(self._samples)
        self._backend.engine_loop.cancel(submission)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        submission = self._submission
        submission.prompts = await self._backend.intake.encode(self._request)
        self._backend.engine_loop.submit(submission)
        if submission.stream:
            await submission.accepted()  # until here a refusal can still have its own status
            await self._stream(send)
            return
        await submission.finished()
        # With log-probabilities, a long answer takes long enough to write that streams would stutter.
        body = await asyncio.to_thread(lambda: pydantic_core.to_json(self._reply.whole(submission)))
        await Response(body, media_type="application/json")(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        submission = self._submission
        reply = self._reply
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await _write(send, reply.events(reply.opening(submission)))
        try:
            async for deltas in submission.deltas():
                chunks = (chunk for pair in deltas for chunk in reply.chunks(submission, *pair))
                is_long = any(delta.prompt_logprobs for _, delta in deltas)  # as a whole answer is
                events = await asyncio.to_thread(reply.events, chunks) if is_long else reply.events(chunks)
                await _write(send, events)
            last = reply.closing(submission)
        except ApiError as error:
            last = reply.failure(error)
        await _write(send, reply.events(last, is_last=True), more=False)


async def _write(send: Send, data: bytes, more: bool = True) -> None:
    if data:
        message = {"type": "http.response.body", "body": data, "more_body": more}
        await asyncio.wait_for(send(message), limits.CLIENT_TIMEOUT_S)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
