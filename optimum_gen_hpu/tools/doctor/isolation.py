"""Keeps an object in a child process. A native crash or a hang then costs one call, not the report."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from optimum_gen_hpu.errors import first_line

_SECONDS_TO_EXIT = 30


class ChildLost(RuntimeError):
    """The child crashed or hung. The next call starts another."""


class Isolated:
    def __init__(self, build: Callable[[], object], timeout: float) -> None:
        self._build = build
        self._timeout = timeout
        self._process: BaseProcess | None = None

    def __enter__(self) -> "Isolated":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._stop(patience=_SECONDS_TO_EXIT if kind is None else 0)

    def call(self, method: str, *args: object) -> Any:
        """Call a method of the object. An error in the child is raised here as a RuntimeError."""
        if self._process is None:
            self._start()
        try:
            self._connection.send((method, args))
            if not self._connection.poll(self._timeout):
                self._stop(patience=0)
                raise ChildLost(f"no answer in {self._timeout:g} seconds")
            result, error = self._connection.recv()
        except (EOFError, OSError):
            raise ChildLost(_describe_end(self._stop(patience=_SECONDS_TO_EXIT))) from None
        if error is not None:
            raise RuntimeError(error)
        return result

    def _start(self) -> None:
        # Not fork: the child must load the bridge and acquire the card for itself.
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._build, theirs))
        self._process.start()
        theirs.close()

    def _stop(self, patience: float) -> int:
        process, self._process = self._process, None
        if process is None:
            return 0
        self._connection.close()
        process.join(patience)
        process.kill()
        process.join()
        return process.exitcode or 0


def _describe_end(status: int) -> str:
    how = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
    return f"the process ended with {how}"


def _serve(build: Callable[[], object], connection: Connection) -> None:
    # Whatever a library prints must stay out of the JSON report. Ctrl-C is the parent's to handle.
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    target = None
    while True:
        try:
            method, args = connection.recv()
        except EOFError:
            return
        try:
            target = target or build()
            connection.send((getattr(target, method)(*args), None))
        except Exception as error:
            connection.send((None, first_line(error) or type(error).__name__))
