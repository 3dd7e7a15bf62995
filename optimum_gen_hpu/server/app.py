"""The routes."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import pydantic_core
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from optimum_gen_hpu.text.reader import TextReader

from . import limits
from .chat_protocol import ChatBody
from .chat_reply import ChatReply
from .errors import ApiError
from .exchange import Backend, Exchange
from .fields import parse
from .guard import error_response
from .metrics import CONTENT_TYPE, Metrics
from .protocol import Body, TextBody
from .replies import Reply
from .responses_protocol import NOTHING_IS_STORED, ResponsesBody
from .responses_reply import ResponsesReply
from .text_reply import TextReply
from .tokens_protocol import Detokenize, TokenizeChat, TokenizeText

# What clients send when their user names none. The last two are huggingface_hub's, now and earlier.
_NO_MODEL = ("", "dummy", "tgi")

B = TypeVar("B", bound=Body)


@dataclass(frozen=True)
class ServedModel:
    name: str
    max_sequence_len: int
    reader: TextReader
    backend: Backend
    adapters: Sequence[str] = ()
    takes_images: bool = False

    @property
    def names(self) -> list[str]:
        """What a request's `model` may be."""
        return [self.name, *self.adapters]

    def resolve(self, name: str) -> str:
        if name not in (*self.names, *_NO_MODEL):
            names = ", ".join(f"`{known}`" for known in self.names)
            message = f"The model `{name[:200]}` does not exist here. This server has {names}."
            raise ApiError(404, message, "model", "model_not_found")
        return name if name in self.names else self.name

    def check_engine(self) -> None:
        if (refusal := self.backend.engine_loop.refusal) is not None:
            raise ApiError(503, refusal)


class Startup:
    """The routes exist before the model does."""

    def __init__(self) -> None:
        self.stage = "loading the model"
        self.served: Future[ServedModel] = Future()
        self.served.set_running_or_notify_cancel()  # so that no request that waits for it can cancel it


def create_app(startup: Startup, metrics: Metrics, emulated: bool) -> FastAPI:
    routes = _Routes(startup, metrics, emulated)
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.text)
    app.post("/v1/responses")(routes.responses)
    for path in ("/v1/responses/{rest:path}", "/v1/conversations{rest:path}"):
        app.api_route(path, methods=["GET", "POST", "DELETE"])(_nothing_stored)
    app.post("/tokenize")(routes.tokenize)
    app.post("/detokenize")(routes.detokenize)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.api_route("/health", methods=["GET", "HEAD"])(routes.health)
    app.api_route("/ready", methods=["GET", "HEAD"])(routes.health)
    app.api_route("/live", methods=["GET", "HEAD"])(routes.live)
    app.get("/metrics")(routes.metrics)
    return app


class _Routes:
    def __init__(self, startup: Startup, metrics: Metrics, emulated: bool) -> None:
        self._startup = startup
        self._metrics = metrics
        self._emulated = emulated
        self._created = int(time.time())
        self._fingerprint = "optimum-gen-hpu-emulated" if emulated else "optimum-gen-hpu"

    async def chat(self, request: Request) -> Response:
        return await self._complete(request, ChatBody, ChatReply)

    async def text(self, request: Request) -> Response:
        return await self._complete(request, TextBody, TextReply)

    async def responses(self, request: Request) -> Response:
        return await self._complete(request, ResponsesBody, ResponsesReply)

    async def tokenize(self, request: Request) -> Response:
        served = await self._served()
        fields = await limits.read_object(request, served.takes_images)
        body = parse(TokenizeChat, fields) if "messages" in fields else parse(TokenizeText, fields)
        served.resolve(body.model)
        with served.backend.admission.holding(1):
            ids, pieces = await served.backend.intake.tokenize(body)
        answer = {
            "count": len(ids),
            "max_model_len": served.max_sequence_len,
            "tokens": ids,
            "token_strs": pieces,
        }
        return Response(pydantic_core.to_json(answer), media_type="application/json")

    async def detokenize(self, request: Request) -> dict[str, str]:
        served = await self._served()
        body = parse(Detokenize, await limits.read_object(request))
        served.resolve(body.model)
        with served.backend.admission.holding(1):
            return {"prompt": await served.backend.intake.detokenize(body.tokens)}

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self.model(name) for name in (await self._served()).names]}

    async def model(self, name: str) -> dict[str, Any]:
        served = await self._served()
        name = served.resolve(name)
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "optimum-gen-hpu"}
        if name in served.adapters:
            card["parent"] = served.name
        return card | {"max_model_len": served.max_sequence_len}

    async def health(self) -> dict[str, Any]:
        if not self._startup.served.done():
            raise ApiError(503, f"The server is starting: {self._startup.stage}.", code="starting")
        answer = await self.live()
        (await self._served()).backend.engine_loop.stall.check()
        return answer

    async def live(self) -> dict[str, Any]:
        """A stall does not count here: it may clear, and a restart costs a whole warm-up."""
        if not self._startup.served.done():
            return {"status": "starting", "stage": self._startup.stage, "emulated": self._emulated}
        (await self._served()).check_engine()
        return {"status": "ok", "emulated": self._emulated}

    async def metrics(self) -> Response:
        return Response(self._metrics.render(), media_type=CONTENT_TYPE)

    async def _served(self) -> ServedModel:
        """An early request waits, since its client may take an open port for a server that is ready."""
        served = self._startup.served
        return served.result() if served.done() else await asyncio.wrap_future(served)

    async def _complete(
        self, request: Request, kind: type[B], reply: Callable[[B, TextReader, Mapping[str, str]], Reply]
    ) -> Response:
        served = await self._served()
        arrived = time.perf_counter()
        body = parse(kind, await limits.read_object(request, served.takes_images and kind is not TextBody))
        identity = {"model": served.resolve(body.model), "system_fingerprint": self._fingerprint}
        served.check_engine()
        return Exchange(served.backend, body, reply(body, served.reader, identity), arrived)


async def _nothing_stored(request: Request) -> Response:
    raise ApiError(404, f"`{request.scope['path'][:200]}` is not supported. {NOTHING_IS_STORED}")


async def _no_route(request: Request, error: Any) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
    response = error_response(ApiError(error.status_code, message))
    response.headers.update(error.headers or {})
    return response
