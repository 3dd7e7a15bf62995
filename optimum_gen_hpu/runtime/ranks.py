"""The processes that torchrun has started for one model: joining them, their messages, and failure.

Tensors travel between the cards. Messages travel between the hosts, so they never wait for a card.
"""

import atexit
import contextlib
import importlib
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist

from optimum_gen_hpu.errors import first_line, logger

from .device import Runtime
from .process import LAZY_COLLECTIVES, check_launched, failure_status, rank_timeout

_INTERVAL_S = 0.5


class Heartbeat:
    """A thread on each rank meets the others again and again. `group`'s timeout bounds a silence."""

    def __init__(self, group: dist.ProcessGroup, on_loss: Callable[[RuntimeError], None]) -> None:
        self.on_stop: Callable[[], None] | None = None
        self._wants_stop = False
        self._on_loss = on_loss
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._beat, args=(group,), name="heartbeat", daemon=True)
        self._thread.start()

    def ask_to_stop(self) -> None:
        """From now on, each beat calls `on_stop` on every rank. Safe in a signal handler."""
        self._wants_stop = True

    def leave(self) -> None:
        """Tell the others that this rank has finished, so that they do not take its exit for a failure."""
        self._leaving.set()
        self._thread.join()

    def _beat(self, group: dist.ProcessGroup) -> None:
        while True:
            flags = np.array([self._leaving.is_set(), self._wants_stop], np.int32)
            try:
                dist.all_reduce(torch.from_numpy(flags), dist.ReduceOp.MAX, group)
            except RuntimeError as error:
                self._on_loss(error)
                return
            is_leaving, wants_stop = flags
            if is_leaving:
                return
            if wants_stop and self.on_stop is not None:
                self.on_stop()
            self._leaving.wait(_INTERVAL_S)


# An idle server sends nothing, and a large model loads for hours. The heartbeat bounds what must be bounded.
_FOREVER = timedelta(days=3650)
# After a failure, a process gets so long to tell its clients. Its main thread may be stuck on the card.
_EXIT_AFTER_S = 5
_JOINING_TIMEOUTS = 5  # for imports, and for a script's own start
_TENSOR = "$tensor"
_joined: "Ranks | None" = None


class RankLost(RuntimeError):
    """The ranks are out of step for good."""


def encode(message: object) -> bytes:
    """A line of JSON, then any tensors in the safetensors format. Unlike a pickle, it cannot run code."""
    tensors: dict[str, torch.Tensor] = {}

    def set_aside(value: torch.Tensor | np.generic) -> object:
        if isinstance(value, np.generic):
            return value.item()
        name = str(len(tensors))
        tensors[name] = value.clone(memory_format=torch.contiguous_format)
        return {_TENSOR: name}

    line = json.dumps(message, default=set_aside, separators=(",", ":")).encode()
    return line + b"\n" + (safetensors.torch.save(tensors) if tensors else b"")


def decode(data: bytes) -> Any:
    line, _, rest = data.partition(b"\n")
    tensors = safetensors.torch.load(rest) if rest else {}
    return json.loads(line, object_hook=lambda found: tensors[found[_TENSOR]] if _TENSOR in found else found)


class Ranks:
    def __init__(self, timeout_s: float) -> None:
        self.rank = dist.get_rank()
        self.count = dist.get_world_size()
        self.is_leading = False  # the others wait for this rank's messages, until `dismiss`
        self.failure: str | None = None
        self.on_failure: Callable[[str], None] | None = None  # called from any thread
        self._lock = threading.Lock()
        self._timeout_s = timeout_s
        self._messages = dist.new_group(backend="gloo", timeout=_FOREVER)
        beats = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_s))
        self.heartbeat = Heartbeat(beats, self._lose)
        atexit.register(self._exit)

    def send(self, message: object) -> None:
        """From rank 0 to all the others: what JSON can hold, with host tensors anywhere in it."""
        data = np.frombuffer(bytearray(encode(message)), np.uint8)
        self._broadcast(np.array([len(data)], np.int64))
        self._broadcast(data)

    def receive(self) -> Any:
        """Tuples arrive as lists."""
        size = self._broadcast(np.zeros(1, np.int64))
        return decode(self._broadcast(np.zeros(size[0], np.uint8)).tobytes())

    def dismiss(self) -> None:
        if self.is_leading and self.failure is None:
            self.send(None)
        self.is_leading = False

    def least(self, value: int) -> int:
        """Every rank must call it."""
        values = np.array([value], np.int64)
        with self._talking():
            dist.all_reduce(torch.from_numpy(values), dist.ReduceOp.MIN, self._messages)
        return int(values[0])

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Frame work that every rank does. If one rank breaks it off, the others would wait for ever."""
        try:
            yield
        except BaseException as error:
            self._fail(f"Rank {self.rank} broke off work that the ranks share, with {type(error).__name__}.")
            raise

    def _broadcast(self, values: np.ndarray) -> np.ndarray:
        with self._talking():
            dist.broadcast(torch.from_numpy(values), 0, self._messages)
        return values

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        if self.failure is not None:
            raise RankLost(self.failure)
        try:
            yield
        except RuntimeError as error:
            self._lose(error)
            raise RankLost(self.failure) from error

    def _lose(self, error: RuntimeError) -> None:
        logger.debug("optimum-gen-hpu: %s", first_line(error))
        self._fail(
            f"Rank {self.rank} has lost another rank: it was stopped, has failed as its own log says, "
            f"or has been silent for {self._timeout_s:g} seconds."
        )

    def _fail(self, reason: str) -> None:
        with self._lock:
            if self.failure is not None:
                return
            self.failure = reason
        logger.error("optimum-gen-hpu: %s All ranks exit.", reason)
        timer = threading.Timer(_EXIT_AFTER_S, os._exit, [1])
        timer.daemon = True
        timer.start()
        if self.on_failure is not None:
            self.on_failure(reason)

    def _exit(self) -> None:
        if failure_status():  # leaving without a word makes the others give up too
            self._fail(f"Rank {self.rank} has failed.")
        with contextlib.suppress(RankLost):
            self.dismiss()
        if self.failure is None:
            self.heartbeat.leave()
        if self.failure is not None:
            # Python's own exit would wait for, or abort in, a thread that is inside a collective.
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(failure_status() or 1)
        if dist.is_initialized():
            dist.destroy_process_group()
        # Only this ends gloo's threads. One that frees a tensor while Python exits aborts the process.
        del self._messages


def join(runtime: Runtime) -> Ranks:
    """Every process must call it. Later calls return the same ranks."""
    global _joined
    if _joined is None:
        timeout_s = rank_timeout()
        if runtime.mode == "lazy" and os.environ.get(LAZY_COLLECTIVES, "").lower() not in ("1", "true"):
            check_launched()
            raise RuntimeError(f"In lazy mode, tensor parallelism needs {LAZY_COLLECTIVES}=true at start-up.")
        if not dist.is_initialized():
            check_launched()
            importlib.import_module("habana_frameworks.torch.distributed.hccl")  # it registers the back end
            with _all_present(_JOINING_TIMEOUTS * timeout_s):
                dist.init_process_group("gloo" if runtime.emulated else "hccl")
        _joined = Ranks(timeout_s)
    return _joined


@contextlib.contextmanager
def _all_present(timeout_s: float) -> Iterator[None]:
    """No heartbeat runs yet, and a rank that has failed on its way here would never come."""
    timeout = timedelta(seconds=timeout_s)
    store, rank, count = next(dist.rendezvous("env://", timeout=timeout))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    keys = [f"optimum_gen_hpu/{attempt}/{number}" for number in range(count)]
    store.set(keys[rank], "")
    logger.info("Waiting for %d ranks", count)
    try:
        store.wait(keys, timeout)
    except RuntimeError:
        missing = ", ".join(str(number) for number, key in enumerate(keys) if not store.check([key]))
        raise RankLost(f"Rank {missing} did not join within {timeout_s:g} seconds. See its log.") from None
    yield  # without torchrun, rank 0's store must outlast the others' waiting


def joined() -> Ranks:
    """For code that has a sharded model."""
    if _joined is None:
        raise RuntimeError("This model is one rank's share. Load it with load_model() under torchrun.")
    return _joined
