"""The HTTP side, on a thread of its own. It can answer probes while the model loads and warms up."""

import contextlib
import hashlib
import hmac
import socket
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from optimum_gen_hpu.errors import logger
from optimum_gen_hpu.runtime.process import block_sigpipe
from optimum_gen_hpu.text.formats.parts import Json

from .connections import (
    ACCEPT_BATCH,
    Connection,
    Connections,
    HttpServer,
    connection_cap,
    raise_open_file_limit,
)
from .errors import ApiError
from .exchange import ServedModel, served_model
from .limits import CHARGE, MemoryBudget
from .metrics import CONTENT_TYPE, Metrics
from .protocols import ROUTERS, messages
from .request_log import ID_HEADER, IGNORED_HEADER, RECORD, IgnoredFieldLog, RequestRecord

GRACE_S = 2  # for error responses to go out
# Longer than clients and load balancers keep an idle connection, so that they are the ones to close it.
_KEEP_ALIVE_S = 75
_PROBES = ("/health", "/ready", "/live")
_UNLOGGED = (*_PROBES, "/metrics")
_PATHS = {getattr(route, "path", None) for router in ROUTERS for route in router.routes} | {"/v1/models"}


class Front:
    """The routes exist before the model does. `Service` sets `served` once the model is ready."""

    def __init__(self, emulated: bool, api_key: str | None, allowed_origins: Sequence[str] = ()) -> None:
        self.emulated = emulated
        self.stage = "loading the model"
        self.served: Future[ServedModel] = Future()
        self.served.set_running_or_notify_cancel()  # so that no request that waits for it can cancel it
        memory = MemoryBudget()
        self.metrics = Metrics(emulated, memory)
        self.connections = Connections(connection_cap())
        self._created = int(time.time())
        app = self._create_app()
        app.add_middleware(
            Guard, api_key=api_key, metrics=self.metrics, connections=self.connections, memory=memory
        )
        if allowed_origins:
            # This is outside the guard, since a preflight has no key and a page must be able to read errors.
            app.add_middleware(
                CORSMiddleware,
                allow_origins=allowed_origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["Retry-After", ID_HEADER, IGNORED_HEADER],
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
        """Starts the thread, unless it has been started."""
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
        """Fails the requests that wait for a model which will not come, and stops."""
        if not self.served.done():
            self.served.set_exception(ApiError(503, "The server failed to start. Its log has the cause."))
        self.stop()
        if self._thread is not None:
            self._thread.join(GRACE_S)

    def _create_app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
        app.state.served = self.served
        for router in ROUTERS:
            app.include_router(router)
        app.get("/v1/models")(self._models)
        app.get("/v1/models/{name:path}")(self._model)
        app.api_route("/health", methods=["GET", "HEAD"])(self._health)
        app.api_route("/ready", methods=["GET", "HEAD"])(self._health)
        app.api_route("/live", methods=["GET", "HEAD"])(self._live)
        app.get("/metrics")(self._scrape)
        return app

    async def _models(self, request: Request) -> Json:
        names = (await served_model(request)).names
        return {"object": "list", "data": [await self._model(request, name) for name in names]}

    async def _model(self, request: Request, name: str) -> Json:
        served = await served_model(request)
        name = name if name in served.names else served.resolve(name)
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "optimum-gen-hpu"}
        if name in served.adapters:
            card["parent"] = served.name
        return card | {"max_model_len": served.max_sequence_len}

    async def _health(self) -> Json:
        if not self.served.done():
            raise ApiError(503, f"The server is starting: {self.stage}.", code="starting")
        answer = await self._live()
        self.served.result().engine_loop.stall.check()
        return answer

    async def _live(self) -> Json:
        """A stall does not count here: it may clear, and a restart costs a whole warm-up."""
        if not self.served.done():
            return {"status": "starting", "stage": self.stage, "emulated": self.emulated}
        self.served.result().engine_loop.check()
        return {"status": "ok", "emulated": self.emulated}

    async def _scrape(self) -> Response:
        return Response(self.metrics.render(), media_type=CONTENT_TYPE)


def listen(
    listener: socket.socket, emulated: bool, api_key: str | None, allowed_origins: Sequence[str]
) -> Front:
    """Starts a front on a bound socket, with as many connections as the process may have."""
    raise_open_file_limit()
    front = Front(emulated, api_key, allowed_origins)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # for a quick restart
    listener.listen()
    front.start(listener)
    return front


class Guard:
    """Every request passes through this. It checks the key, counts and logs, and answers for errors."""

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
        self._ignored_fields = IgnoredFieldLog()
        self._digest = None if api_key is None else _digest(api_key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False
        record = RequestRecord(Headers(scope=scope).get(ID_HEADER, ""))
        scope = {**scope, RECORD: record}

        async def counting(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                record.status = message["status"]
                headers = MutableHeaders(scope=message)
                headers.update(record.headers())
                if scope["path"].startswith(messages.PATH):
                    headers["request-id"] = record.id  # where Anthropic's clients look
                if scope["path"] not in _PROBES:  # a 503 is an answer to a probe, and no failure
                    self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        try:
            self._check_key(scope)
            with self._counted(scope), self._memory.account() as charge:
                scope[CHARGE] = charge
                await self._app(scope, receive, counting)
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = error if isinstance(error, ApiError) else _unexpected(error)
            record.note(error=failure.code)
            if not started:
                await _error_response(failure, scope)(scope, receive, counting)
        finally:
            if scope["path"] not in _UNLOGGED:
                self._ignored_fields.note(record.ignored_fields)
                record.log(scope["method"], _route(scope))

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
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        keys = [token] if scheme.lower() == b"bearer" else []
        keys += [headers[b"x-api-key"]] if b"x-api-key" in headers else []
        if not any(hmac.compare_digest(_digest(key.strip()), self._digest) for key in keys):
            message = (
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            )
            raise ApiError(401, message, code="invalid_api_key")


def _route(scope: Scope) -> str:
    """A path that is not one of ours is the client's text, and may hold anything."""
    return scope["path"] if scope["path"] in _PATHS else getattr(scope.get("route"), "path", "unknown")


async def _no_route(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
    response = _error_response(ApiError(error.status_code, message), request.scope)
    response.headers.update(error.headers or {})
    return response


def _error_response(error: ApiError, scope: Scope) -> JSONResponse:
    body = messages.error_body(error) if scope["path"].startswith(messages.PATH) else error.body()
    return JSONResponse(body, error.status, error.headers())


def _digest(key: bytes) -> bytes:
    """Digests have one length, so the comparison does not give away the key's."""
    return hashlib.sha256(key).digest()


def _unexpected(error: Exception) -> ApiError:
    """The exception's message may quote a prompt, so only its type and its frames are logged."""
    name = type(error).__name__
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s:\n%s", name, frames)
    return ApiError(500, f"The server failed with {name}. Its log says where.")
