"""One request for new text, from its body's arrival to its last byte or its client's leaving."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

import pydantic_core
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from optimum_gen_hpu.text.formats.parts import Json
from optimum_gen_hpu.text.reader import TextReader

from . import limits
from .body import RequestBody, TextBody, parse
from .conversation import Conversation
from .engine_loop import EncodedPrompt, EngineLoop, Submission
from .errors import ApiError
from .intake import Intake
from .metrics import Metrics
from .replies import Reply
from .request_log import RECORD, RequestRecord

# What clients send when their user names no model. The last two are huggingface_hub's, now and earlier.
_NO_MODEL = ("", "dummy", "tgi")
_SMALL_BODY_BYTES = 2**16
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]

T = TypeVar("T", bound=RequestBody)


@dataclass(frozen=True)
class ServedModel:
    """The loaded model, and the parts of the server that every request to it shares."""

    name: str
    adapters: Sequence[str]
    fingerprint: str
    max_sequence_len: int
    takes_images: bool
    reader: TextReader
    metrics: Metrics
    intake: Intake
    engine_loop: EngineLoop
    admission: limits.AdmissionLimit
    # A small file can become a hundred megabytes of pixel tensors, so most requests wait here as files.
    images_in_processor: asyncio.Semaphore
    images_in_engine: asyncio.Semaphore
    aliases: Sequence[str] = ()  # other names for `name`

    @property
    def names(self) -> list[str]:
        """What a request's `model` may be."""
        return [self.name, *self.aliases, *self.adapters]

    def resolve(self, name: str) -> str:
        if name not in (*self.names, *_NO_MODEL):
            names = ", ".join(f"`{known}`" for known in self.names)
            message = f"The model `{name[:200]}` does not exist here. This server has {names}."
            raise ApiError(404, message, "model", "model_not_found")
        return name if name in self.adapters else self.name


async def served_model(request: Request) -> ServedModel:
    """An early request waits, since its client may take an open port for a server that is ready."""
    served: Future[ServedModel] = request.app.state.served
    return served.result() if served.done() else await asyncio.wrap_future(served)


async def checked_body(request: Request, served: ServedModel, kind: type[T], fields: Json) -> T:
    # Megabytes of small objects take a second to check, and streams would stutter meanwhile.
    is_small = int(request.headers.get("content-length", _SMALL_BODY_BYTES)) < _SMALL_BODY_BYTES
    body = parse(kind, fields) if is_small else await asyncio.to_thread(parse, kind, fields)
    record: RequestRecord = request.scope[RECORD]
    record.note_body(body)
    record.note(model=served.resolve(body.model))
    return body


async def complete(
    request: Request, body_type: type[TextBody | Conversation], reply_type: type[Reply]
) -> Response:
    """Answers a request for new text, in the protocol of the two classes."""
    served = await served_model(request)
    arrived = time.perf_counter()
    takes_images = served.takes_images and issubclass(body_type, Conversation)
    body = await checked_body(request, served, body_type, await limits.read_object(request, takes_images))
    served.engine_loop.check()
    return Exchange(served, body, reply_type, arrived)


class Exchange(Response):
    """Starlette's own responses notice a disconnect only while they stream. This one always does."""

    def __init__(
        self, served: ServedModel, body: TextBody | Conversation, reply_type: type[Reply], arrived: float
    ) -> None:
        super().__init__()
        self._served = served
        self._body = body
        self._reply_type = reply_type
        self._sequences = body.prompt_count * body.n
        self._places = contextlib.ExitStack()  # held for as long as the request needs the engine
        self._submission = Submission(body.stream, arrived, self._release)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._places.enter_context(self._served.admission.holding(self._sequences))
        record: RequestRecord = scope[RECORD]
        answer = asyncio.ensure_future(self._answer(scope, receive, send))
        gone = asyncio.ensure_future(_disconnect(receive))
        try:
            await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                with contextlib.suppress(asyncio.TimeoutError):  # the client has stopped reading
                    answer.result()
            elif not self._submission.ended:
                record.note(finish_reason="abort")
        finally:
            answer.cancel()
            gone.cancel()
            # End it with an error, because before Python 3.12 wait_for can swallow the cancellation.
            self._submission.end(ApiError(499, "The client has gone."))
            record.note_answer(self._submission)
            self._submission.prompts = []  # free them now, since the engine's thread may be busy for long

    def _release(self, submission: Submission) -> None:
        self._places.close()
        self._served.engine_loop.cancel(submission)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        served, body, submission = self._served, self._body, self._submission
        prompts = await served.intake.encode(body, scope[limits.CHARGE])
        if isinstance(body, Conversation) and prompts[0].lacks_images:
            await self._submit_with_images(body, prompts[0])
        else:
            submission.prompts = prompts
            await self._submit()
        model = served.resolve(body.model)
        reply = self._reply_type(body, submission, served.reader, model, served.fingerprint)
        if submission.stream:
            await self._stream(reply, send, scope[RECORD])
            return
        await submission.finished()
        # With log-probabilities, a long answer takes long enough to write that streams would stutter.
        content = await asyncio.to_thread(lambda: pydantic_core.to_json(reply.whole()))
        await Response(content, media_type="application/json")(scope, receive, send)

    async def _submit(self) -> None:
        self._served.engine_loop.submit(self._submission)
        await self._submission.accepted()  # until here a refusal can still have its own status

    async def _submit_with_images(self, body: Conversation, checked: EncodedPrompt) -> None:
        served = self._served
        served.metrics.held_back += self._sequences
        try:
            await served.images_in_engine.acquire()
            self._places.callback(served.images_in_engine.release)
            async with served.images_in_processor:
                served.engine_loop.check()
                self._submission.prompts = [await served.intake.process_images(body, checked)]
                await self._submit()
        finally:
            served.metrics.held_back -= self._sequences

    async def _stream(self, reply: Reply, send: Send, record: RequestRecord) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await _write(send, reply.events(reply.opening()))
        try:
            async for deltas in self._submission.deltas():
                chunks = (chunk for pair in deltas for chunk in reply.chunks(*pair))
                is_long = any(delta.prompt_logprobs for _, delta in deltas)  # so it is slow to write
                events = await asyncio.to_thread(reply.events, chunks) if is_long else reply.events(chunks)
                await _write(send, events)
            last = reply.closing()
        except ApiError as error:
            record.note(finish_reason="error", error=error.code or error.status)
            last = reply.failure(error)
        await _write(send, reply.events(last, is_last=True), more=False)


async def _write(send: Send, data: bytes, more: bool = True) -> None:
    if data:
        message = {"type": "http.response.body", "body": data, "more_body": more}
        await asyncio.wait_for(send(message), limits.CLIENT_TIMEOUT_S)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
