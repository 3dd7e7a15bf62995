"""The worker processes, one per contender. They speak JSON Lines, and only one works at a time."""

import argparse
import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import cast

from optimum_gen_hpu.tools.loading import uses_card

from .spec import PEERS, About, Entry, Measurement

_SHARED = ("execution_mode", "bf16", "use_flash_attention", "threads")


class Unavailable(RuntimeError):
    """Why a contender has no result."""


class WorkerProcess:
    def __init__(self, python: str, settings: dict[str, object], log: Path, timeout: float) -> None:
        self._log = log
        self._timeout = timeout
        self._about: About = {}
        self._failure: str | None = None
        threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(settings["threads"]))
        with log.open("a") as errors:
            self._process = subprocess.Popen(
                [python, "-m", "optimum_gen_hpu.tools.bench.worker", json.dumps(settings)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env={**os.environ, **threads},
                text=True,
                start_new_session=True,  # so that its children end with it
            )

    def about(self) -> About:
        """Waits until the model is loaded."""
        if not self._about:
            try:
                self._about = cast(About, self._receive())
            except Unavailable as error:
                self._failure = str(error)
                raise
        return self._about

    def ask(self, **request: object) -> Measurement:
        self.about()
        with contextlib.suppress(OSError, ValueError):  # if it has ended, `_receive` says so
            print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._receive()

    def close(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()

    def _receive(self) -> Measurement:
        if self._failure:
            raise Unavailable(self._failure)
        assert self._process.stdout is not None
        answered = select.select([self._process.stdout], [], [], self._timeout)[0]
        line = self._process.stdout.readline() if answered else ""
        if not line:
            self.close()
            what = "ended" if answered else f"gave no answer in {self._timeout:g} s"
            self._failure = f"its process {what}; see logs/{self._log.name}"
            raise Unavailable(self._failure)
        reply: Measurement = json.loads(line)
        if "error" in reply:
            raise Unavailable(reply["error"])
        return reply


class WorkerPool:
    def __init__(self, args: argparse.Namespace, model: str) -> None:
        self._args = args
        self._model = model
        self._workers: dict[tuple[str, str], WorkerProcess] = {}
        # A process holds its card until it exits, so there the contenders cannot wait side by side.
        self.one_at_a_time = uses_card(args.device)

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()

    def start(self, entries: Iterable[Entry]) -> None:
        """Load every model at once, and wait, so that no loading overlaps a measurement."""
        if self.one_at_a_time:
            return
        for entry in entries:
            with contextlib.suppress(Unavailable):
                self.get(entry)
        for worker in self._workers.values():
            with contextlib.suppress(Unavailable):
                worker.ask(do="ready")

    def get(self, entry: Entry) -> WorkerProcess:
        on_card = uses_card(self._args.device) and not entry.needs_emulator
        key = (entry.worker, "hpu" if on_card else "cpu")
        if key not in self._workers:
            python = self._python(entry.worker)
            if self.one_at_a_time:
                self.close()
            self._workers[key] = self._spawn(python, *key)
        return self._workers[key]

    def forget_trials(self, entries: Iterable[Entry]) -> None:
        names = {entry.worker for entry in entries}
        for (name, _), worker in self._workers.items():
            if name in names:
                with contextlib.suppress(Unavailable):
                    worker.ask(do="forget")

    def _python(self, name: str) -> str:
        if name in PEERS and self._args.peers is not None and name not in self._args.peers:
            raise Unavailable("left out by --peers")
        latest = self._args.latest_python if name.startswith("transformers-5") else None
        return latest or sys.executable

    def _spawn(self, python: str, name: str, device: str) -> WorkerProcess:
        settings = {key: getattr(self._args, key) for key in _SHARED}
        settings.update(name=name, device=device, checkpoint=self._model)
        logs = self._args.output_dir / "logs"
        logs.mkdir(parents=True, exist_ok=True)
        stem = re.sub(r"[^\w.-]", "_", f"{Path(self._model).name}-{name}")
        return WorkerProcess(python, settings, logs / f"{stem}.log", self._args.timeout)
