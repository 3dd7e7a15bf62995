"""What starting does to a process's signals and threads."""

import os
import signal
import subprocess
import sys

import joblib
import pytest
import torch

from optimum_gen_hpu.runtime import process

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers")]

# A child inherits the test process's mask.
_FRESH = "import os, signal, sys; signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGPIPE})\n"
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "LOCAL_WORLD_SIZE")
# Intel's runtime installs a handler when it loads, and then fails every call once that has run.
_HANG_UP = """
import socket
class Card:
    def find_spec(self, name, *_):
        if name == "torch":
            signal.signal(signal.SIGPIPE, lambda *_: print("the card is dead"))
            print("blocked:", signal.SIGPIPE in signal.pthread_sigmask(signal.SIG_BLOCK, ()))
            sys.meta_path.remove(self)
sys.meta_path.insert(0, Card())
import optimum_gen_hpu
optimum_gen_hpu.init("cpu")
ours, clients = socket.socketpair()
clients.close()
try:
    ours.send(b"token")
except BrokenPipeError:
    print("EPIPE")
"""


def run(code, stdout=subprocess.PIPE):
    environment = {name: value for name, value in os.environ.items() if name not in _THREAD_SETTINGS}
    command = [sys.executable, "-c", _FRESH + code]
    return subprocess.run(command, env=environment, stdout=stdout, stderr=subprocess.PIPE, text=True)


def run_without_reader(code):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        return run(code, pipe)


def test_a_hang_up_fails_the_write_and_never_reaches_the_handler():
    assert run(_HANG_UP).stdout == "blocked: True\nEPIPE\n"


def test_a_command_blocks_sigpipe_before_its_imports_and_still_ends_quietly_without_a_reader():
    done = run_without_reader("""
import types
from optimum_gen_hpu.cli import main
assert not {"torch", "numpy"} & set(sys.modules)
def command(name):
    assert signal.SIGPIPE in signal.pthread_sigmask(signal.SIG_BLOCK, ())
    return types.SimpleNamespace(add_arguments=lambda parser: None, execute=print)
main._command = command
sys.exit(main.main(["doctor"]))
""")
    assert (done.returncode, done.stderr) == (141, "")


def test_a_script_that_wants_to_die_of_sigpipe_still_does():
    done = run_without_reader("""
from optimum_gen_hpu.runtime.process import block_sigpipe
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
block_sigpipe()
print("token", flush=True)
""")
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, "")


def test_init_fits_torchs_threads_to_the_cpus_that_the_process_may_use():
    done = run("""
import torch, optimum_gen_hpu
torch.set_num_threads(8)  # as on a host with more cores than this process gets
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
optimum_gen_hpu.init("cpu")
print(torch.get_num_threads())
""")
    assert done.stdout == "1\n"


@pytest.mark.parametrize(
    ("before", "variables", "after"),
    [
        (160, {}, 32),
        (160, {"LOCAL_WORLD_SIZE": "8"}, 4),
        (160, {"LOCAL_WORLD_SIZE": "64"}, 1),
        (160, {"LOCAL_WORLD_SIZE": "0"}, 32),
        (160, {"OMP_NUM_THREADS": "160"}, 160),
        (160, {"MKL_NUM_THREADS": "160"}, 160),
        (2, {}, 2),
    ],
)
def test_ranks_share_a_quota_and_a_users_count_stands(before, variables, after, monkeypatch):
    counts = [before]
    for name in _THREAD_SETTINGS:
        monkeypatch.setenv(name, variables.get(name, ""))
    monkeypatch.setattr(joblib, "cpu_count", lambda: 32)
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    process.limit_torch_threads()
    assert counts[-1] == after
