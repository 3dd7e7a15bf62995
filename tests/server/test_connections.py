"""Connections that say nothing, or too little, or are too many."""

import contextlib
import resource
import socket

import pytest
import transformers

from optimum_gen_hpu import Engine
from optimum_gen_hpu.server import connections, limits
from tests.server.support import MARKS, PATIENCE_S, TEXT, serve_here, wait_for
from tests.support.models import load

pytestmark = MARKS
CAP = 8
HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
NO_BODY_YET = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\nExpect: 100-continue\r\n\r\n"


@pytest.fixture
def small(checkpoint, device, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", CAP)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    engine = Engine(load(checkpoint).to(device), tokenizer, max_batch_size=1, max_model_len=64)
    with serve_here(engine, tokenizer, len(tokenizer)) as client:
        yield client


@pytest.fixture
def connect(small):
    with contextlib.ExitStack() as stack:

        def connect(data=b""):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", small.port), PATIENCE_S))
            connection.sendall(data)
            return connection

        yield connect


def is_closed_in_the_end(connection):
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(4096):
            pass
    return True


def test_idle_connections_make_way_oldest_first_and_a_busy_one_stays(small, connect, caplog, monkeypatch):
    monkeypatch.setattr(limits, "HEADER_TIMEOUT_S", 10 * PATIENCE_S)
    busy = connect(NO_BODY_YET)
    assert busy.recv(100).startswith(b"HTTP/1.1 100")
    idle = [connect() for _ in range(5 * CAP)]
    assert small.call("/health")[0] == 200
    assert small.text(max_tokens=1).usage.completion_tokens == 1
    assert all(map(is_closed_in_the_end, idle[:-CAP]))
    idle[-1].sendall(HEALTH)
    assert idle[-1].recv(100).startswith(b"HTTP/1.1 200")
    busy.sendall(b"{}")
    assert busy.recv(100).startswith(b"HTTP/1.1 400")
    assert [f"cap of {CAP} connections" in message for message in caplog.messages] == [True]


def test_requests_cannot_take_the_place_of_health(small, connect):
    stalled = []
    answers = []
    for _ in range(2 * CAP):
        stalled.append(connect(NO_BODY_YET))
        answers.append(stalled[-1].recv(12)[-3:])
    assert answers == [b"100"] * (CAP // 2) + [b"503"] * (2 * CAP - CAP // 2)
    assert small.call("/health")[0] == 200
    assert small.call(TEXT, {"prompt": "a"})[1]["error"]["code"] == "too_many_connections"
    stalled[0].close()
    wait_for(lambda: small.call("/v1/models")[0] == 200)


def test_headers_have_a_time_limit_and_a_running_request_has_none(connect, monkeypatch):
    reused = connect(HEALTH)
    assert reused.recv(100).startswith(b"HTTP/1.1 200")
    busy = connect(NO_BODY_YET)
    assert busy.recv(100).startswith(b"HTTP/1.1 100")
    monkeypatch.setattr(limits, "HEADER_TIMEOUT_S", 0.01)
    busy.sendall(b"{")
    reused.sendall(HEALTH[:20])
    assert all(map(is_closed_in_the_end, [reused, connect(), connect(HEALTH[:20])]))
    busy.sendall(b"}")
    assert busy.recv(100).startswith(b"HTTP/1.1 400")


def test_the_cap_follows_the_open_file_limit_which_is_raised_where_allowed(monkeypatch):
    files = [1024, 1024]
    monkeypatch.setattr(resource, "getrlimit", lambda _: tuple(files))
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: files.__setitem__(slice(None), new))
    connections.raise_open_file_limit()
    assert 512 < connections.connection_cap() < 1024 - 4 * connections.ACCEPT_BATCH
    files[1] = 2**20
    connections.raise_open_file_limit()
    assert connections.connection_cap() == limits.MAX_CONNECTIONS
