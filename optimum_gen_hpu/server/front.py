"""The HTTP side, on a thread of its own. It can answer probes while the model loads and warms up."""

import asyncio
import contextlib
import hashlib
import hmac
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import pydantic_core
import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from optimum_gen_hpu.errors import logger
from optimum_gen_hpu.runtime.process import block_sigpipe
from optimum_gen_hpu.text.reader import TextReader

from . import limits
from .body import Body, TextBody, parse
from .connections import ACCEPT_BATCH, Connection, Connections, HttpServer, connection_cap
from .errors import ApiError
from .exchange import Backend, Exchange
from .limits import CHARGE, MemoryBudget
from .metrics import CONTENT_TYPE, Metrics
from .protocols.chat_completions import ChatBody, ChatReply
from .protocols.completions import TextReply
from .protocols.responses import NOTHING_IS_STORED, ResponsesBody, ResponsesReply
from .protocols.tokenize import Detokenize, TokenizeChat, TokenizeText
from .replies import Reply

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


_PROBES = ("/health", "/ready", "/live")


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        api_key: str | None,
        metrics: Metrics,
        connections: Connections,
        memory: MemoryBudget,
    ) -> None:
        self._app = app
        self._metrics = metrics
        self._connections = connections
        self._memory = memory
        self._requests = 0
        self._digest = None if api_key is None else _digest(api_key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def counting(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                if scope["path"] not in _PROBES:  # a 503 is an answer to a probe, and no failure
                    self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        try:
            self._check_key(scope)
            with self._counted(scope), self._memory.account() as charge:
                await self._app({**scope, CHARGE: charge}, receive, counting)
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = error if isinstance(error, ApiError) else _unexpected(error)
            if not started:
                await error_response(failure)(scope, receive, counting)

    @contextlib.contextmanager
    def _counted(self, scope: Scope) -> Iterator[None]:
        """Requests may not fill all connections, or a probe could not get one."""
        if self._requests >= self._connections.max_requests and scope["path"] not in _PROBES:
            self._connections.warn_once()
            message = f"The server has {self._requests} requests open, which is its limit. Try again."
            raise ApiError(503, message, code="too_many_connections")
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    def _check_key(self, scope: Scope) -> None:
        if self._digest is None or scope["path"] in _PROBES:
            return
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if not hmac.compare_digest(_digest(key.strip()), self._digest) or scheme.lower() != b"bearer":
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")


def error_response(error: ApiError) -> JSONResponse:
    return JSONResponse(error.body(), error.status, error.headers())


def _digest(key: bytes) -> bytes:
    """Digests have one length, so the comparison does not give away the key's."""
    return hashlib.sha256(key).digest()


def _unexpected(error: Exception) -> ApiError:
    """The exception's message may quote a prompt, so only its type and its frames are logged."""
    name = type(error).__name__
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s:\n%s", name, frames)
    return ApiError(500, f"The server failed with {name}. Its log says where.")


GRACE_S = 2  # for error responses to go out
# Longer than clients and load balancers keep an idle connection, so that they are the ones to close it.
_KEEP_ALIVE_S = 75


class Front:
    def __init__(self, emulated: bool, api_key: str | None, allowed_origins: Sequence[str] = ()) -> None:
        self.startup = Startup()
        memory = MemoryBudget()
        self.metrics = Metrics(emulated, memory)
        self.connections = Connections(connection_cap())
        app = create_app(self.startup, self.metrics, emulated)
        app.add_middleware(
            Guard, api_key=api_key, metrics=self.metrics, connections=self.connections, memory=memory
        )
        if allowed_origins:
            # Outside the guard: a browser's preflight has no key, and a page must be able to read errors.
            app.add_middleware(
                CORSMiddleware,
                allow_origins=allowed_origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["Retry-After"],
            )
        config = uvicorn.Config(
            app,
            http=Connection.counted_in(self.connections),
            backlog=ACCEPT_BATCH,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,  # a query string may hold a key
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        self._http = HttpServer(config)
        self._thread: threading.Thread | None = None

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, listener: socket.socket) -> None:
        """Only the first call counts."""
        block_sigpipe()  # the thread that writes to clients inherits this, whichever thread ran `init`
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._http.run, args=([listener],), name="http", daemon=True
            )
            self._thread.start()

    def stop(self) -> None:
        """Take no more connections, and end when the open requests have."""
        self._http.should_exit = True

    def give_up(self) -> None:
        """The model will not come."""
        if not self.startup.served.done():
            self.startup.served.set_exception(
                ApiError(503, "The server failed to start. Its log has the cause.")
            )
        self.stop()
        if self._thread is not None:
            self._thread.join(GRACE_S)
