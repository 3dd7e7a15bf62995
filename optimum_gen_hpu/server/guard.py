"""What every request passes through: the key check, the counts, and the last resort."""

import contextlib
import hashlib
import hmac
import traceback
from collections.abc import Iterator

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from optimum_gen_hpu.errors import logger

from .connections import Connections
from .errors import ApiError
from .limits import CHARGE, MemoryBudget
from .metrics import Metrics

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
