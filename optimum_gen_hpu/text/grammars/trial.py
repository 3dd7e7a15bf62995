"""Tries each new grammar in a process of its own, whose time and memory are limited.

A schema of 4 KB can make llguidance take all the memory there is, and a thread can neither be stopped nor
survive an overflow of its stack. That process runs this file as a script, so it imports nothing of ours.
"""

import atexit
import functools
import json
import os
import resource
import signal
import subprocess
import sys
import threading

import llguidance
from llguidance import LLMatcher, LLParserLimits

GRAMMARS_KEPT = 128
# The library's own limits on items would stop an object at 500 optional properties. A verbose error would
# quote the reply so far.
LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=200_000, verbose_errors=False)
MAX_SECONDS = 5  # of CPU time
MAX_BYTES = 2**30
# llguidance follows a chain of references by recursion, and a usual stack overflows at a few thousand.
# This one takes memory only as far as it is used.
STACK_BYTES = 2**28

_idle: list[subprocess.Popen[str]] = []
os.register_at_fork(after_in_child=_idle.clear)


@functools.lru_cache(GRAMMARS_KEPT)
def danger_in(serialized: str) -> str | None:
    """Why this process must not compile the grammar. One that is merely invalid is no danger."""
    process = _take_process()
    assert process.stdin is not None and process.stdout is not None
    print(json.dumps(serialized), file=process.stdin, flush=True)
    if answer := process.stdout.readline():
        _idle.append(process)
        return json.loads(answer)
    _end(process)
    if process.returncode == -signal.SIGPROF:
        return f"compiling it takes more than the limit of {MAX_SECONDS} seconds."
    return f"compiling it takes more memory than the limit of {MAX_BYTES // 2**30} GiB."


def panic_cause(error: BaseException) -> str:
    """Describes a panic in Rust, and raises any other error again. A panic's class cannot be imported."""
    if type(error).__name__ != "PanicException":
        raise error
    return f"it is malformed in a way that llguidance fails on: {str(error)[:200]}"


def _take_process() -> subprocess.Popen[str]:
    while True:
        try:
            process = _idle.pop()
        except IndexError:
            return _start_process()
        if process.poll() is None:
            return process
        _end(process)


def _start_process() -> subprocess.Popen[str]:
    process = subprocess.Popen(
        [sys.executable, "-S", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # a panic quotes the schema
        text=True,
        env=os.environ | {"PYTHONPATH": os.path.dirname(llguidance.__path__[0]), "RUST_BACKTRACE": "0"},
        start_new_session=True,  # so that Ctrl-C does not reach it
    )
    assert process.stdout is not None
    if not process.stdout.readline():
        _end(process)
        raise RuntimeError(f"The process that tries grammars did not start: {sys.executable} -S {__file__}")
    return process


def _end(process: subprocess.Popen[str]) -> None:
    process.kill()
    process.communicate()


@atexit.register
def _end_idle() -> None:
    while _idle:
        _end(_idle.pop())


def _answer_requests() -> None:
    print("ready", flush=True)
    for line in sys.stdin:
        danger = None
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # the signal ends the process
        try:
            LLMatcher.validate_grammar(json.loads(line), limits=LIMITS)
        except BaseException as error:
            danger = panic_cause(error)
        print(json.dumps(danger), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES + STACK_BYTES,) * 2)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    threading.stack_size(STACK_BYTES)
    worker = threading.Thread(target=_answer_requests)
    worker.start()
    worker.join()
