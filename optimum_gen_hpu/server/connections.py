"""The listening socket, the cap on open connections, and the time limit for a request's headers.

uvicorn has no such cap or limit. Its `limit_concurrency` closes no idle connection, refuses `/health` too,
and warns at every request.
"""

import asyncio
import contextlib
import os
import resource
import socket
from collections import OrderedDict

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from optimum_gen_hpu.errors import logger

from . import limits

# asyncio opens this many connections before it shows us one, and closing takes it a few more turns.
ACCEPT_BATCH = 16
_OTHER_FILES = 8 * ACCEPT_BATCH  # for those connections, and for files that the process opens later
_SPARE_CONNECTIONS = 64  # requests cannot fill these, so a new client always gets an answer
_BACKLOG = 2048


def bind(host: str, port: int) -> socket.socket:
    """Holds the port without listening on it yet."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        try:
            listener.bind(address)
        except OSError:
            # A stopped server's connections linger. The option is a last resort, because until we listen,
            # it lets a second server bind this port too.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
    except OSError as error:
        if listener is not None:
            listener.close()
        raise OSError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def raise_open_file_limit() -> None:
    """The usual soft limit of 1,024 is there for `select`, which the server does not use."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * limits.MAX_CONNECTIONS
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # the cap then follows the old limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def connection_cap() -> int:
    """`MAX_CONNECTIONS`, or what the open-file limit leaves room for."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return limits.MAX_CONNECTIONS
    room = soft - len(os.listdir("/dev/fd"))
    return min(max(room - _OTHER_FILES, room // 2), limits.MAX_CONNECTIONS)


class Connections:
    """At the cap, a new connection takes the place of the one that has been idle for longest."""

    def __init__(self, cap: int) -> None:
        self.cap = cap
        self.max_requests = cap - min(_SPARE_CONNECTIONS, cap // 2)
        self._open: OrderedDict[Connection, None] = OrderedDict()
        self._has_warned = False

    def add(self, connection: "Connection") -> None:
        self._open[connection] = None
        if len(self._open) <= self.cap:
            return
        self.warn_once()
        # This loop ends, because the new connection is idle too.
        while (oldest := next(iter(self._open))).has_request:
            self._open.move_to_end(oldest)
        self.discard(oldest)
        oldest.transport.abort()

    def note_use(self, connection: "Connection") -> None:
        if connection in self._open:
            self._open.move_to_end(connection)

    def discard(self, connection: "Connection") -> None:
        self._open.pop(connection, None)

    def warn_once(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The server is at its cap of %d connections, so it closes idle ones and refuses requests "
                "beyond %d at once. The cap is %d where the open-file limit (ulimit -n) allows. "
                "This is said only once.",
                self.cap,
                self.max_requests,
                limits.MAX_CONNECTIONS,
            )


class Connection(H11Protocol):
    registry: Connections
    _header_timer: asyncio.TimerHandle | None = None

    @classmethod
    def counted_in(cls, connections: Connections) -> type["Connection"]:
        """uvicorn takes a class, and calls it with arguments of its own."""
        return type(cls.__name__, (cls,), {"registry": connections})

    @property
    def has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete and not self.transport.is_closing()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()
        self.registry.add(self)

    def data_received(self, data: bytes) -> None:
        """Any byte ends uvicorn's keep-alive timer, so ours runs from there until the headers are whole."""
        earlier = self.cycle
        super().data_received(data)
        if self.cycle is not earlier:
            self._stop_header_timer()
        elif not self.has_request:
            self._start_header_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self.registry.note_use(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_header_timer()
        self.registry.discard(self)
        super().connection_lost(exc)

    def _start_header_timer(self) -> None:
        if self._header_timer is None:
            self._header_timer = self.loop.call_later(limits.HEADER_TIMEOUT_S, self.transport.abort)

    def _stop_header_timer(self) -> None:
        if self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None


class HttpServer(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """asyncio uses one number for its batch of accepts and for the kernel's queue, which must be long."""
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)
