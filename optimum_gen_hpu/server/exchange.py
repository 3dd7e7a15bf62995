"""One completion request, from its place in the queue to its last byte or its client's leaving."""

import asyncio
import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass

import pydantic_core
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from . import limits
from .device import Device
from .errors import ApiError
from .intake import Intake
from .job import Job
from .protocol import Body
from .replies import Json, Reply

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


@dataclass(frozen=True)
class Backend:
    places: limits.Places
    intake: Intake
    device: Device


class Exchange(Response):
    """Starlette's own responses notice a disconnect only while they stream, and not in the queue."""

    def __init__(self, backend: Backend, body: Body, reply: Reply, arrived: float) -> None:
        super().__init__()
        self._backend, self._request, self._reply = backend, body, reply
        self._samples = len(body.prompts()) * body.n
        self._job = Job(body.stream, arrived, self._release)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._backend.places.take(self._samples)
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
            self._job.end(ApiError(499, "The client has gone."))

    def _release(self, job: Job) -> None:
        self._backend.places.give_back(self._samples)
        self._backend.device.cancel(job)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._job
        job.orders = await self._backend.intake.orders(self._request)
        self._backend.device.submit(job)
        if job.stream:
            await job.accepted()  # until here a refusal can still have its own status
            await self._stream(send)
            return
        await job.finished()
        # With log-probabilities, a long answer takes long enough to write that streams would stutter.
        body = await asyncio.to_thread(lambda: pydantic_core.to_json(self._reply.whole(job)))
        await Response(body, media_type="application/json")(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        job, reply = self._job, self._reply
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await _write(send, _events(reply.opening()))
        try:
            async for deltas in job.deltas():
                await _write(send, _events(chunk for pair in deltas for chunk in reply.chunks(*pair)))
            last = _events(reply.closing(job))
        except ApiError as error:
            last = _events([error.body()])
        await _write(send, last + b"data: [DONE]\n\n", more=False)


async def _write(send: Send, data: bytes, more: bool = True) -> None:
    if data:
        message = {"type": "http.response.body", "body": data, "more_body": more}
        await asyncio.wait_for(send(message), limits.CLIENT_TIMEOUT_S)


def _events(chunks: Iterable[Json]) -> bytes:
    # In ASCII, because some clients also end a line at U+2028 or U+0085.
    return b"".join(b"data: %s\n\n" % json.dumps(chunk, separators=(",", ":")).encode() for chunk in chunks)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
