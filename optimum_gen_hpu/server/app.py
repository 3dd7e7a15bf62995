"""The routes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ..text.reader import TextReader
from .connections import Connections
from .errors import ApiError
from .exchange import Backend, Exchange
from .guard import Guard, error_response
from .limits import read_object
from .metrics import CONTENT_TYPE, Metrics
from .protocol import Body, ChatBody, TextBody, parse
from .replies import ChatReply, Reply, TextReply


@dataclass(frozen=True)
class ServedModel:
    name: str
    max_sequence_len: int
    emulated: bool
    reader: TextReader
    adapters: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        """What a request's `model` may be."""
        return [self.name, *self.adapters]


def create_app(
    served: ServedModel, backend: Backend, metrics: Metrics, api_key: str | None, connections: Connections
) -> FastAPI:
    routes = _Routes(served, backend, metrics)
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
    app.add_middleware(Guard, api_key=api_key, metrics=metrics, connections=connections)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.text)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.api_route("/health", methods=["GET", "HEAD"])(routes.health)
    app.get("/metrics")(routes.metrics)
    return app


class _Routes:
    def __init__(self, served: ServedModel, backend: Backend, metrics: Metrics) -> None:
        self._served = served
        self._backend = backend
        self._metrics = metrics
        self._created = int(time.time())
        self._fingerprint = "optimum-gen-hpu-emulated" if served.emulated else "optimum-gen-hpu"

    async def chat(self, request: Request) -> Response:
        return await self._complete(request, ChatBody, ChatReply)

    async def text(self, request: Request) -> Response:
        return await self._complete(request, TextBody, TextReply)

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self.model(name) for name in self._served.names]}

    async def model(self, name: str) -> dict[str, Any]:
        self._check_model(name)
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "optimum-gen-hpu"}
        if name in self._served.adapters:
            card["parent"] = self._served.name
        return card | {"max_model_len": self._served.max_sequence_len}

    async def health(self) -> dict[str, Any]:
        self._check_engine()
        return {"status": "ok", "emulated": self._served.emulated}

    async def metrics(self) -> Response:
        return Response(self._metrics.render(), media_type=CONTENT_TYPE)

    async def _complete(self, request: Request, kind: type[Body], reply: type[Reply]) -> Response:
        arrived = time.perf_counter()
        body = parse(kind, await read_object(request))
        self._check_model(body.model)
        self._check_engine()
        identity = {"model": body.model, "system_fingerprint": self._fingerprint}
        return Exchange(self._backend, body, reply(body, self._served.reader, identity), arrived)

    def _check_model(self, name: str) -> None:
        if name not in self._served.names:
            names = ", ".join(f"`{known}`" for known in self._served.names)
            message = f"The model `{name[:200]}` does not exist here. This server has {names}."
            raise ApiError(404, message, "model", "model_not_found")

    def _check_engine(self) -> None:
        if (refusal := self._backend.engine_loop.refusal) is not None:
            raise ApiError(503, refusal)


async def _no_route(request: Request, error: Any) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
    response = error_response(ApiError(error.status_code, message))
    response.headers.update(error.headers or {})
    return response
