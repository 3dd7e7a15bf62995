"""The running server: HTTP on a thread of its own, the device on the caller's, and the drain."""

from __future__ import annotations

import math
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import uvicorn

from ..engine.engine import Engine
from ..text.reader import TextReader
from .app import ServedModel, create_app
from .connections import ACCEPT_BATCH, Connection, Connections, HttpServer, connection_cap
from .engine_loop import EngineLoop
from .exchange import Backend
from .intake import Intake
from .limits import AdmissionLimit
from .metrics import Metrics

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_GRACE_S = 2  # after the drain, for error responses to go out
# Longer than clients and load balancers keep an idle connection, so that they are the ones to close it.
_KEEP_ALIVE_S = 75


class Service:
    def __init__(
        self,
        engine: Engine,
        tokenizer: PreTrainedTokenizerBase,
        *,
        name: str,
        vocab_size: int,
        emulated: bool,
        defaults: Mapping[str, Any],
        max_queue_size: int,
        api_key: str | None,
        adapters: Sequence[str] = (),
    ) -> None:
        """`adapters` are the names of those that the engine has loaded."""
        metrics = Metrics(emulated)
        self._engine_loop = EngineLoop(engine, metrics, vocab_size)
        self._intake = Intake(tokenizer, vocab_size, engine.max_sequence_len, defaults, adapters)
        served = ServedModel(name, engine.max_sequence_len, emulated, TextReader(tokenizer), adapters)
        backend = Backend(
            AdmissionLimit(engine.max_batch_size + max_queue_size), self._intake, self._engine_loop
        )
        self.connections = Connections(connection_cap())
        config = uvicorn.Config(
            create_app(served, backend, metrics, api_key, self.connections),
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
        self._deadline = math.inf

    def run(self, listener: socket.socket) -> None:
        """Serve until `stop`. The calling thread is the only one on the device."""
        http = threading.Thread(target=self._http.run, args=([listener],), name="http", daemon=True)
        http.start()
        try:
            while http.is_alive() and time.monotonic() < self._deadline + _GRACE_S:
                if time.monotonic() >= self._deadline:
                    self._engine_loop.close("The server shut down before this request finished.")
                self._engine_loop.run_once()
        finally:
            self._intake.close()
        if self._engine_loop.died:
            raise RuntimeError("the engine died while serving; the cause is logged above")
        if self._deadline == math.inf:
            raise RuntimeError("the HTTP server stopped by itself")

    def abandon(self, reason: str) -> None:
        """Fail every request and `/health`, and end soon after. For any thread, since ours may be stuck."""
        self._engine_loop.abandon(reason)
        self._deadline = min(self._deadline, time.monotonic())

    def stop(self, drain_s: float) -> None:
        """Take no more connections, and give open requests so long to finish. Safe in a signal handler."""
        self._deadline = min(self._deadline, time.monotonic() + drain_s)
        self._http.should_exit = True
