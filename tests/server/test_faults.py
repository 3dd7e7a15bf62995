"""Disconnects, overload and failures. The server runs in this process, so that tests can hold its steps."""

import contextlib
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import transformers

from optimum_gen_hpu import Engine
from optimum_gen_hpu.server import intake, limits
from optimum_gen_hpu.server.engine_loop import EngineLoop, StallWatch
from optimum_gen_hpu.server.front import Front
from optimum_gen_hpu.server.intake import Intake
from optimum_gen_hpu.server.service import Service
from tests.server.support import CHAT, MARKS, NAME, PATIENCE_S, TEXT, Client, events, outcome, token, wait_for
from tests.support.models import load
from tests.support.signals import sigpipe_masks

pytestmark = MARKS

LONG = {"prompt": "a", "max_tokens": 390, "ignore_eos": True}


class Held(Client):
    """A server with one slot and two places in the queue, whose engine steps only when allowed to."""

    def __init__(self, model, tokenizer, listener, pool):
        super().__init__(listener.getsockname()[1])
        self.engine = Engine(model, tokenizer, max_batch_size=1, max_model_len=400)
        self._step, self.engine.step = self.engine.step, self._held_step
        self._permits, self.steps, self.failure = threading.Semaphore(0), 0, None
        self.now, self.begun = 0, 0
        options = {"name": NAME, "vocab_size": len(tokenizer), "defaults": {}, "max_queue_size": 2}
        options["stall"] = StallWatch(180, lambda: self.now)
        self.service = Service(self.engine, tokenizer, Front(emulated=True, api_key=None), **options)
        self.running = pool.submit(self.service.run, listener)

    def allow(self, steps=10_000):
        self._permits.release(steps)

    def _held_step(self):
        self.begun += 1
        assert self._permits.acquire(timeout=PATIENCE_S)
        if self.failure:
            raise self.failure
        deltas = self._step()
        self.steps += 1
        return deltas


@pytest.fixture
def model(checkpoint, device):
    return load(checkpoint).to(device)


@pytest.fixture
def held(model, checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        # Accepted sockets inherit this, so that a stream soon fills what the kernel holds.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
        server = Held(model, tokenizer, listener, pool)
        yield server
        server.service.stop(0)
        server.allow()


@pytest.fixture
def told(monkeypatch):
    """The submissions that the event loop has handed to the device thread, and taken back."""
    submissions = {"submit": [], "cancel": []}
    for name, seen in submissions.items():
        method = getattr(EngineLoop, name)

        def spy(device, submission, method=method, seen=seen):
            method(device, submission)
            seen.append(submission)

        monkeypatch.setattr(EngineLoop, name, spy)
    return submissions


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_slot_within_two_steps(held, told, stream):
    connection = held.send(TEXT, {**LONG, "stream": stream})
    held.allow(3)
    wait_for(lambda: held.steps == 3)
    assert held.engine.stats.running == 1
    connection.close()
    wait_for(lambda: told["cancel"])
    held.allow()
    wait_for(held.is_idle)
    assert held.steps <= 3 + 2


def test_health_fails_while_no_step_finishes_and_recovers_with_the_next(held):
    held.now = 1000
    assert held.call("/health")[0] == 200
    connection = held.send(TEXT, {**LONG, "max_tokens": 8})
    wait_for(lambda: held.begun == 1)
    held.now += 180
    assert held.call("/health")[0] == 200
    held.now += 1
    status, body = held.call("/health")
    assert (status, body["error"]["code"]) == (503, "stalled")
    assert "181 seconds without finishing a step" in body["error"]["message"]
    assert (held.call("/ready")[0], held.call("/live")[0]) == (503, 200)
    held.allow(1)
    wait_for(lambda: held.begun == 2)
    assert held.call("/health")[0] == 200
    held.allow()
    assert outcome(connection)[0] == 200
    wait_for(lambda: held.service._engine_loop.stall._working_since is None)
    held.now += 1000
    assert held.call("/health")[0] == 200


def test_a_stall_outlasts_the_clients_that_gave_up(held, told):
    connection = held.send(TEXT, LONG)
    wait_for(lambda: held.begun == 1)
    connection.close()
    wait_for(lambda: told["cancel"])
    held.now += 181
    assert held.call("/health")[0] == 503


def test_the_http_thread_blocks_sigpipe_whichever_thread_starts_it(model, checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    unblocked = {"initializer": signal.pthread_sigmask, "initargs": (signal.SIG_UNBLOCK, {signal.SIGPIPE})}
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1, **unblocked) as pool:
        server = Held(model, tokenizer, listener, pool)
        try:
            assert server.call("/health")[0] == 200
            assert sigpipe_masks(os.getpid())[server.service._front._thread.native_id]
        finally:
            server.service.stop(0)


def test_a_full_queue_refuses_until_a_waiting_client_leaves(held, told):
    staying, leaving = held.send(TEXT, {"prompt": "a", "n": 2}), held.send(TEXT, LONG)
    wait_for(lambda: len(told["submit"]) == 2)
    with pytest.raises(openai.RateLimitError) as caught:
        held.text()
    assert (caught.value.code, caught.value.response.headers["retry-after"]) == ("queue_full", "1")
    assert held.call("/health")[0] == 200
    leaving.close()
    wait_for(lambda: told["cancel"])
    later = held.send(TEXT, {"prompt": "a"})
    wait_for(lambda: len(told["submit"]) == 3)
    held.allow()
    assert outcome(staying)[0] == outcome(later)[0] == 200


def test_a_refused_request_gives_its_places_back(held):
    for bad in ({"prompt": "a" * 400}, {"prompt": "a", "logit_bias": {"9999": 1}}):
        assert held.call(TEXT, {**bad, "n": 3})[0] == 400
    held.allow()
    assert len(held.text(n=3, max_tokens=1).choices) == 3


def test_a_reader_that_stalls_is_cut_off_and_holds_nobody_up(held, told, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNSENT_TOKENS", 50)
    held.allow()
    stalled = held.send(TEXT, {**LONG, "logprobs": 20, "stream": True})
    wait_for(lambda: told["submit"])
    assert held.text(max_tokens=1).usage.completion_tokens == 1
    *chunks, last = events(outcome(stalled)[1])
    assert last["error"]["code"] == "slow_reader" and 0 < len(chunks) < 390 - 50


def test_a_body_that_never_arrives_times_out(held, monkeypatch):
    monkeypatch.setattr(limits, "CLIENT_TIMEOUT_S", 0.01)
    with socket.create_connection(("127.0.0.1", held.port), PATIENCE_S) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_a_sequence_that_fails_is_an_error_for_its_request_only(held, model):
    model.get_input_embeddings().weight.data[token(ord("!"))] = float("nan")
    held.allow()
    with pytest.raises(openai.InternalServerError, match="NaN"):
        held.text("!", n=2)
    with pytest.raises(openai.APIError, match="NaN"):
        list(held.text("!", n=2, stream=True))
    assert held.text(max_tokens=1).usage.completion_tokens == 1


def test_a_request_that_bans_every_token_is_the_clients_error(held, model):
    held.allow()
    prompt = list(range(1, model.config.vocab_size))
    status, reply = held.call(TEXT, {"prompt": prompt, "no_repeat_ngram_size": 1})
    assert (status, reply["error"]["param"]) == (400, "no_repeat_ngram_size")


def test_when_the_engine_dies_everyone_is_told(held, told):
    stream, waiting = held.text(stream=True), held.send(TEXT, LONG)
    wait_for(lambda: len(told["submit"]) == 2)
    held.failure = RuntimeError("the device is lost")
    held.allow()
    with pytest.raises(openai.APIError, match="engine has died"):
        list(stream)
    for status, reply in (outcome(waiting), held.call("/health"), held.call(TEXT, LONG)):
        assert (status, reply["error"]["type"]) == (503, "server_error")
    held.service.stop(0)
    assert "engine died" in str(held.running.exception(PATIENCE_S))


def test_a_request_that_outlasts_the_drain_gets_an_error(held):
    with contextlib.closing(held.text(max_tokens=390, stream=True)) as stream:
        held.service.stop(0)
        held.allow()
        with pytest.raises(openai.APIError, match="shut down"):
            list(stream)
    assert held.running.exception(PATIENCE_S) is None


@pytest.mark.parametrize(
    ("path", "body"),
    [(TEXT, {"prompt": "a" * 500}), (CHAT, {"messages": [{"role": "user", "content": "a" * 50}] * 10})],
)
def test_a_short_prompt_does_not_wait_while_a_long_one_is_tokenized(held, monkeypatch, path, body):
    began = threading.Event()
    answered = threading.Event()
    method = "_encode_text" if path == TEXT else "_encode_chat"
    encode = getattr(Intake, method)

    def slow(self, body, prompt, thread):
        if prompt != "short":
            began.set()
            answered.wait(2 * PATIENCE_S)
        return encode(self, body, prompt, thread)

    monkeypatch.setattr(intake, "_LONG_PROMPT", 100)
    monkeypatch.setattr(Intake, method, slow)
    held.allow()
    long = held.send(path, body)
    try:
        assert began.wait(PATIENCE_S)
        assert held.call(TEXT, {"prompt": "short", "max_tokens": 1})[0] == 200
    finally:
        answered.set()
    assert outcome(long)[1]["error"]["code"] == "context_length_exceeded"


def test_a_bug_gives_a_500_and_logs_no_prompt(held, monkeypatch, caplog):
    monkeypatch.setattr(Intake, "_encode_text", lambda self, body, prompt, thread: {}[prompt])
    status, reply = held.call(TEXT, {"prompt": "private"})
    assert (status, reply["error"]["type"]) == (500, "server_error")
    assert "KeyError" in caplog.text and "private" not in caplog.text
