"""Times `optimum-gen-hpu serve` over loopback, with every request streaming at once."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from optimum_gen_hpu.tools.bench.spec import Measurement

from .contender import SLOTS, Contender, Ids, Measure

_HOST = "127.0.0.1"
_KEY = "bench"  # given as a flag, it overrides any key in the environment


def served(contender: Contender, prompts: Ids, lengths: list[int]) -> Measure:
    process = contender.cleanup.enter_context(
        _server(contender, max(map(len, prompts)) + max(lengths), prompts)
    )
    port = _port(process)

    def run() -> Measurement:
        before = _captures(port)
        started = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as clients:
            usages = list(clients.map(partial(_complete, port), prompts, lengths))
        total = time.perf_counter() - started
        if [usage["completion_tokens"] for usage in usages] != lengths:
            raise RuntimeError("it did not produce the number of tokens that was asked for")
        return {
            "tokens/s": sum(lengths) / total,
            "cached tokens": sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages),
            "server captures": _captures(port) - before,
        }

    return run


@contextlib.contextmanager
def _server(contender: Contender, length: int, prompts: Ids) -> Iterator["subprocess.Popen[str]"]:
    """The server gets no warm-up, which would capture many graphs that this load never uses."""
    flags = {"host": _HOST, "port": 0, "api_key": _KEY, "served_model_name": "model"}
    flags.update(device=contender.device, execution_mode=contender.execution_mode)
    flags.update(max_batch_size=SLOTS, max_model_len=length, max_queue_size=len(prompts))
    command = [sys.executable, "-m", "optimum_gen_hpu.cli", "serve", contender.checkpoint, "--no-warmup"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    command += [f"--{name}" for name in ("bf16", "use_flash_attention") if getattr(contender, name)]
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, errors="replace"
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def _port(process: "subprocess.Popen[str]") -> int:
    assert process.stderr is not None
    line = ""
    for line in process.stderr:
        sys.stderr.write(line)
        if found := re.match(rf"Serving .* at http://{_HOST}:(\d+)/", line):
            # A full pipe would stall the server.
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
            return int(found[1])
    raise RuntimeError(f"the server did not start: {line}")


def _complete(port: int, prompt: list[int], length: int) -> dict[str, Any]:
    """Stream one completion, and return its usage."""
    body = {"model": "model", "prompt": prompt, "max_tokens": length, "ignore_eos": True, "stream": True}
    body.update(temperature=0, repetition_penalty=1, stream_options={"include_usage": True})
    events = re.findall(r"^data: (\{.*)", _request(port, "POST", "/v1/completions", body), re.MULTILINE)
    return dict(json.loads(events[-1])["usage"])


def _captures(port: int) -> float:
    return float(re.findall(r"^\w+_graph_captures_total (.*)", _request(port, "GET", "/metrics"), re.M)[0])


def _request(port: int, method: str, path: str, body: object = None) -> str:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {_KEY}"}
    with contextlib.closing(http.client.HTTPConnection(_HOST, port)) as connection:
        connection.request(method, path, None if body is None else json.dumps(body), headers)
        response = connection.getresponse()
        text = response.read().decode()
    if response.status != 200:
        raise RuntimeError(f"the server answered {response.status}: {text}")
    return text
