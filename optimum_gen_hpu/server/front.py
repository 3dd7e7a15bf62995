"""The HTTP side, on a thread of its own. It can answer probes while the model loads and warms up."""

import socket
import threading
from collections.abc import Sequence

import uvicorn
from starlette.middleware.cors import CORSMiddleware

from optimum_gen_hpu.runtime.process import block_sigpipe

from .app import Startup, create_app
from .connections import ACCEPT_BATCH, Connection, Connections, HttpServer, connection_cap
from .errors import ApiError
from .guard import Guard
from .limits import MemoryBudget
from .metrics import Metrics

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
