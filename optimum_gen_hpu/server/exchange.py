"""One completion request, from its place in the queue to its last byte or its client's leaving."""

import asyncio
import contextlib
from dataclasses import dataclass

import pydantic_core
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from . import limits
from .body import Body
from .engine_loop import EncodedPrompt, EngineLoop, Submission
from .errors import ApiError
from .intake import Intake
from .metrics import Metrics
from .replies import Reply

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class ImagePlaces:
    """A small file can become a hundred megabytes of pixel tensors, so most requests wait as files."""

    def __init__(self, slots: int) -> None:
        self.processed = asyncio.Semaphore(2)  # one in the processor, and one on its way to the tower
        self.in_engine = asyncio.Semaphore(2 * slots)  # so that a freed slot finds one waiting


@dataclass(frozen=True)
class Backend:
    admission: limits.AdmissionLimit
    images: ImagePlaces
    metrics: Metrics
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
        self._places = contextlib.ExitStack()  # what it holds for as long as it needs the engine
        self._submission = Submission(body.stream, arrived, self._release)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._places.enter_context(self._backend.admission.holding(self._samples))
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
            self._submission.prompts = []  # the engine's thread may be long in coming to it

    def _release(self, submission: Submission) -> None:
        self._places.close()
        self._backend.engine_loop.cancel(submission)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        submission = self._submission
        prompts = await self._backend.intake.encode(self._request, scope[limits.CHARGE])
        if prompts[0].lacks_images:
            await self._submit_with_images(prompts[0])
        else:
            submission.prompts = prompts
            await self._submit()
        if submission.stream:
            await self._stream(send)
            return
        await submission.finished()
        # With log-probabilities, a long answer takes long enough to write that streams would stutter.
        body = await asyncio.to_thread(lambda: pydantic_core.to_json(self._reply.whole(submission)))
        await Response(body, media_type="application/json")(scope, receive, send)

    async def _submit(self) -> None:
        self._backend.engine_loop.submit(self._submission)
        await self._submission.accepted()  # until here a refusal can still have its own status

    async def _submit_with_images(self, checked: EncodedPrompt) -> None:
        backend = self._backend
        backend.metrics.held_back += self._samples
        try:
            await backend.images.in_engine.acquire()
            self._places.callback(backend.images.in_engine.release)
            async with backend.images.processed:
                if (refusal := backend.engine_loop.refusal) is not None:
                    raise ApiError(503, refusal)
                self._submission.prompts = [await backend.intake.process_images(self._request, checked)]
                await self._submit()
        finally:
            backend.metrics.held_back -= self._samples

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
