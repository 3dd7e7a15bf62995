"""`serve` and `batch` under torchrun. The server runs as two nodes on loopback, with one rank each."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import openai
import pytest
import transformers

from tests.server.support import KEY, MARKS, NAME, PATIENCE_S, Process, save_checkpoint, serve, wait_for
from tests.support.launching import environment, free_port, launch, torchrun

pytestmark = [*MARKS, pytest.mark.emulator]

COMMAND = ("-m", "optimum_gen_hpu.cli")
SHARED = ("--device", "cpu", "--parallel_strategy", "tp")
ENDLESS = {"max_tokens": 380, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("served"))


def greedy_text(stock, checkpoint, prompt, count):
    """Less a last character that the length may have cut."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    (tokens,) = stock.solo(checkpoint, [tokenizer.encode(prompt)], max_new_tokens=count, do_sample=False)
    return tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")


def worker_of(node):
    (pid,) = Path(f"/proc/{node.pid}/task/{node.pid}/children").read_text().split()
    return int(pid)


@contextlib.contextmanager
def two_nodes(checkpoint, folder, *flags, **variables):
    """Yields a client of the first, and both launchers."""
    words = [*COMMAND, "serve", checkpoint, *SHARED, "--port", 0, "--served_model_name", NAME, *flags]
    options = {"env": environment(OPTIMUM_GEN_HPU_API_KEY=KEY, **variables), "stderr": subprocess.STDOUT}
    port, nodes = free_port(), []
    try:
        for node in range(2):
            with (folder / f"node-{node}.log").open("w") as log:
                nodes.append(
                    subprocess.Popen(
                        torchrun(1, *words, port=port, node=node, nodes=2), stdout=log, **options
                    )
                )
        yield Process(nodes[0], folder / "node-0.log"), nodes
    finally:
        for node in nodes:
            with contextlib.suppress(OSError, ValueError):
                os.kill(worker_of(node), signal.SIGKILL)
            node.kill()
            node.wait()


def test_two_nodes_serve_and_a_sigterm_to_the_second_drains(checkpoint, tmp_path, stock):
    with two_nodes(checkpoint, tmp_path, "--max_batch_size", 2, "--max_model_len", 64) as (server, nodes):
        text = server.text(temperature=0, max_tokens=9).choices[0].text
        assert text.rstrip("\ufffd") == greedy_text(stock, checkpoint, "Hello", 9)
        whole = server.chat(seed=1, max_tokens=9).choices[0].message.content
        chunks = server.chat(seed=1, max_tokens=9, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole

        stream = server.text(n=12, max_tokens=50, stream=True, extra_body={"ignore_eos": True})
        workers = [f"/proc/{worker_of(node)}" for node in nodes]
        nodes[1].terminate()
        assert [reason for chunk in stream if (reason := chunk.choices[0].finish_reason)] == ["length"] * 12
        # The first launcher goes on waiting for the second, but both ranks exit.
        wait_for(lambda: not any(map(os.path.exists, workers)))
        assert "Stopped." in server.log.read_text()
        logs = [(tmp_path / f"node-{node}.log").read_text() for node in range(2)]
        assert "All ranks exit" not in "".join(logs) and "Serving" not in logs[1]


@pytest.mark.parametrize("how", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)])
def test_a_lost_rank_fails_requests_and_health_and_ends_the_other(how, checkpoint, tmp_path):
    """A stopped process stands for a host that is gone, and leaves rank 0 waiting inside a collective."""
    with two_nodes(checkpoint, tmp_path, "--no-warmup", OPTIMUM_GEN_HPU_RANK_TIMEOUT="15") as (server, nodes):
        waiting = server.send(
            "/v1/completions", {"prompt": "Hi", "n": 64, "max_tokens": 380, "ignore_eos": True}
        )
        wait_for(lambda: server.metric("running_requests"))
        stream = server.text(stream=True, **ENDLESS)
        os.kill(worker_of(nodes[1]), how)
        with pytest.raises(openai.APIError, match=r"[Rr]ank"):
            list(stream)
        assert server.call("/health")[0] == waiting.getresponse().status == 503
        assert nodes[0].wait(PATIENCE_S) != 0
        assert "All ranks exit" in server.log.read_text()


@pytest.mark.slow
def test_an_idle_rank_exits_when_rank_0_is_lost(checkpoint, tmp_path):
    with two_nodes(checkpoint, tmp_path, "--no-warmup") as (_, nodes):
        os.kill(worker_of(nodes[0]), signal.SIGKILL)
        assert nodes[1].wait(PATIENCE_S) != 0


@pytest.mark.slow
def test_batch_writes_once_and_a_finished_run_needs_no_rank(checkpoint, tmp_path, stock):
    prompts, output = tmp_path / "prompts.txt", tmp_path / "out.jsonl"
    prompts.write_text("Hello\nGood day\n")
    words = [*COMMAND, "batch", prompts, "-o", output, "--model", checkpoint, *SHARED, "--temperature", 0]
    for again in ((), ("--resume",)):
        done = launch(2, *words, *again)
        assert done.returncode == 0, done.stderr
        records = sorted(map(json.loads, output.read_text().splitlines()), key=lambda record: record["line"])
        texts = [record["outputs"][0]["text"].rstrip("\ufffd") for record in records]
        assert texts == [greedy_text(stock, checkpoint, prompt, 16) for prompt in ("Hello", "Good day")]


RAISING = """
import os, sys, time
import optimum_gen_hpu

optimum_gen_hpu.init("cpu")
if (os.environ["RANK"], sys.argv[2]) == ("1", "before joining"):
    raise ValueError("A mistake")
model = optimum_gen_hpu.load_model(sys.argv[1], parallel_strategy="tp")
if os.environ["RANK"] == "1":
    raise ValueError("A mistake")
time.sleep(1000)  # as a card would wait in a collective
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("when", "said"),
    [("before joining", "Rank 1 did not join within 30 seconds"), ("later", "lost another rank")],
)
def test_a_script_that_raises_on_one_host_ends_on_the_other(when, said, checkpoint, tmp_path):
    (tmp_path / "script.py").write_text(RAISING)
    options = {"env": environment(OPTIMUM_GEN_HPU_RANK_TIMEOUT="6"), "stderr": subprocess.PIPE, "text": True}
    words, port = [tmp_path / "script.py", checkpoint, when], free_port()
    nodes = [
        subprocess.Popen(torchrun(1, *words, port=port, node=node, nodes=2), **options) for node in range(2)
    ]
    try:
        logs = [node.communicate(timeout=PATIENCE_S)[1] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert said in logs[0] and "A mistake" in logs[1] and all(node.returncode for node in nodes)


AS_ON_A_CARD = """
import sys
import torch
import optimum_gen_hpu

optimum_gen_hpu.init("hpu")
model = optimum_gen_hpu.load_model(sys.argv[1], dtype="float32", parallel_strategy="tp")
assert {str(weight.device) for weight in model.parameters()} == {"hpu:0"}
print(model.generate(torch.tensor([[5, 6]], device="hpu"), max_new_tokens=4, do_sample=False)[0, 2:].tolist())
"""


@pytest.mark.slow
def test_every_rank_calls_its_card_hpu(checkpoint, tmp_path, stock):
    """The emulator, like the bridge, knows no other index."""
    (tmp_path / "script.py").write_text(AS_ON_A_CARD)
    done = launch(2, *COMMAND, "emulate", tmp_path / "script.py", checkpoint)
    assert done.returncode == 0, done.stderr
    (expected,) = stock.solo(checkpoint, [[5, 6]], max_new_tokens=4, do_sample=False)
    assert done.stdout.count(str(expected)) == 2


def children(pid):
    return [
        int(child)
        for task in Path(f"/proc/{pid}/task").glob("*/children")
        for child in task.read_text().split()
    ]


@contextlib.contextmanager
def own_ranks(checkpoint, folder):
    """torchrun's own patience after a signal is cut to nothing, so that a drain under it would fail."""
    with (
        mock.patch.dict(os.environ, TORCH_ELASTIC_SHUTDOWN_TIMEOUT="0"),
        serve(checkpoint, folder / "log", "-tp", 2, "--no-warmup", "--max-num-seqs", 2) as server,
    ):
        yield server, children(server.process.pid)


def test_a_server_starts_its_own_ranks_and_a_sigterm_drains_them(checkpoint, tmp_path, stock):
    with own_ranks(checkpoint, tmp_path) as (server, ranks):
        text = server.text(temperature=0, max_tokens=9).choices[0].text
        assert len(ranks) == 2 and text.rstrip("\ufffd") == greedy_text(stock, checkpoint, "Hello", 9)
        stream = server.text(n=6, max_tokens=50, stream=True, extra_body={"ignore_eos": True})
        server.process.terminate()
        assert [reason for chunk in stream if (reason := chunk.choices[0].finish_reason)] == ["length"] * 6
        assert server.process.wait(PATIENCE_S) == 0
        assert server.log.read_text().endswith("Stopped.\n")


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["launcher", "rank"])
def test_own_ranks_and_their_launcher_end_together(victim, checkpoint, tmp_path):
    with own_ranks(checkpoint, tmp_path) as (server, ranks):
        os.kill(server.process.pid if victim == "launcher" else ranks[1], signal.SIGKILL)
        assert server.process.wait(PATIENCE_S) == (-9 if victim == "launcher" else 137)
        wait_for(lambda: not any(map(is_running, ranks)))


def is_running(pid):
    with contextlib.suppress(OSError):
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    return False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [([], 3, "1 completed, 1 failed"), (["--max-model-len", "1M"], 2, "is more than")],
)
def test_own_ranks_keep_batchs_status(flags, status, said, checkpoint, tmp_path):
    words = [sys.executable, *COMMAND, "batch", "-", "-o", tmp_path / "out.jsonl", "--model", checkpoint]
    words += ["--device", "cpu", "--tensor-parallel-size", "2", "--n", "1", *flags]
    lines = '{"prompt": "Hello"}\n{"prompt": "Hello", "top_p": 7}\n'
    options = {"env": environment(), "timeout": PATIENCE_S}
    done = subprocess.run(words, input=lines, capture_output=True, text=True, **options)
    assert (done.returncode, done.stderr.count(said)) == (status, 1), done.stderr
    assert "Traceback" not in done.stderr
