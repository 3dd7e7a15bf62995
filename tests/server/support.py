"""A tiny checkpoint that speaks bytes, and the ways that tests talk to a server."""

import contextlib
import functools
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pydantic
import pytest
import transformers
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from optimum_gen_hpu.server.front import Front
from optimum_gen_hpu.server.service import Service
from tests.support.models import save_tiny

NAME, KEY, LENGTH = "tiny", "key-for-tests", 64
CHAT, TEXT, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
CHECKPOINT_DEFAULTS = {"temperature": 0.7, "top_k": 50}
PATIENCE_S = 120  # only so that a broken server fails a test instead of hanging it
# The client warns at each use of the older endpoint.
MARKS = [
    pytest.mark.classes("transformers"),
    pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning"),
]
_SPECIAL = ["<pad>", "<bos>", "<eos>"]
_TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}<eos>{% endfor %}>"


def token(byte):
    return len(_SPECIAL) + byte


def favour(text, bias=100):
    return {str(token(byte)): bias for byte in text.encode()}


def save_checkpoint(folder):
    pieces = _SPECIAL + [letter for _, letter in sorted(bytes_to_unicode().items())]
    save_tiny(folder, "llama", {"vocab_size": len(pieces), "num_hidden_layers": 1})
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    config = {"eos_token_id": 2, "do_sample": True, **CHECKPOINT_DEFAULTS}
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


class Client:
    """The official clients, and plain HTTP for what those would not send."""

    def __init__(self, port):
        self.port = port
        self.options = {"base_url": f"http://127.0.0.1:{port}/v1", "max_retries": 0, "timeout": PATIENCE_S}
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(api_key=KEY, http_client=direct, **self.options)

    @functools.cached_property
    def anthropic(self):
        options = self.options | {"base_url": f"http://127.0.0.1:{self.port}"}
        return anthropic.Anthropic(
            api_key=KEY, http_client=anthropic.DefaultHttpxClient(trust_env=False), **options
        )

    def chat(self, messages=HELLO, **options):
        return self.openai.chat.completions.create(model=NAME, messages=messages, **options)

    def text(self, prompt="Hello", **options):
        return self.openai.completions.create(model=NAME, prompt=prompt, **options)

    def send(self, path, body=None, key=KEY, headers=None):
        """Returns the connection, with the response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        data = json.dumps({"model": NAME, **body}) if isinstance(body, dict) else body
        headers = ({"Authorization": f"Bearer {key}"} if key else {}) | (headers or {})
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def respond(self, **options):
        return self.openai.responses.create(model=NAME, **options)

    def call(self, path, body=None, key=KEY):
        return outcome(self.send(path, body, key))

    def header(self, name, *request, **options):
        """The status of the response, and that header of it."""
        with (
            contextlib.closing(self.send(*request, **options)) as connection,
            connection.getresponse() as response,
        ):
            response.read()
            return response.status, response.getheader(name)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if (s.name, s.labels) == (f"optimum_gen_hpu_{name}", labels))

    def is_idle(self):
        return self.metric("running_requests") == self.metric("queue_length") == 0


def outcome(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
    is_json = response.getheader("content-type") == "application/json"
    return response.status, json.loads(text) if is_json else text


def events(text):
    *chunks, done, end = text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


class Process(Client):
    def __init__(self, process, log, announcement=r"Serving tiny at http://127\.0\.0\.1:(\d+)/v1"):
        self.process, self.log = process, log
        super().__init__(int(wait_for(lambda: self._announced(announcement))[1]))

    def _announced(self, announcement):
        assert self.process.poll() is None, self.log.read_text()
        return re.search(announcement, self.log.read_text())


@contextlib.contextmanager
def serve(checkpoint, log, *flags, **waiting):
    # On the emulator everywhere, since the test process holds the card.
    words = [sys.executable, "-m", "optimum_gen_hpu.cli", "serve", checkpoint, "--device", "cpu"]
    words += ["--port", 0, "--served_model_name", NAME, "--max_model_len", LENGTH, *flags]
    environment = {**os.environ, "OPTIMUM_GEN_HPU_API_KEY": KEY, "OMP_NUM_THREADS": "1"}
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, words)), stdout=file, stderr=file, env=environment)
    try:
        yield Process(process, log, **waiting)
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def serve_here(engine, tokenizer, vocab_size, adapters=(), api_key=None, **more):
    """A server in this process, where a test can reach its engine and change its limits."""
    options = {"defaults": {}, "max_queue_size": 8, "adapters": adapters, **more}
    service = Service(engine, tokenizer, Front(True, api_key), name=NAME, vocab_size=vocab_size, **options)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        client = Client(listener.getsockname()[1])
        running = pool.submit(service.run, listener)
        try:
            yield client
        finally:
            service.stop(0)
        running.result(PATIENCE_S)


def strictly(kind, reply):
    """The client builds its objects without checking them. This checks, and wants no field to be missing."""
    return pydantic.TypeAdapter(kind).validate_json(json.dumps(reply), strict=True)
