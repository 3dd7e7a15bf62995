"""`--tensor_parallel_size N`: start this command again on N ranks, through torchrun, and wait for them.

After a signal torchrun would kill the ranks within 30 seconds, whatever their drain, and report a failure.
It takes signals only on the main thread, so it runs on another, and this one passes them on.
"""

import argparse
import contextlib
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.runtime import process

_LAUNCHER_VARIABLE = "OPTIMUM_GEN_HPU_LAUNCHER"  # its process id
_CARDS_IN_A_HOST = 8
_LOOPBACK = "127.0.0.1"


def is_needed(args: argparse.Namespace) -> bool:
    return (getattr(args, "tensor_parallel_size", None) or 1) > 1 and not process.is_launched()


def run_ranks(count: int, words: Sequence[str]) -> None:
    """Run the command of these words on each rank. Raises SystemExit unless all of them succeed."""
    if count > _CARDS_IN_A_HOST:
        raise UsageError(
            f"--tensor_parallel_size {count} needs several hosts: start this command on each with torchrun "
            "--nnodes (docs/several-cards.md)"
        )
    os.environ[_LAUNCHER_VARIABLE] = str(os.getpid())
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # the plans hold prompts, and need not leave this host
    os.environ.setdefault(
        "OMP_NUM_THREADS", str(max(process.cpu_share() // count, 1))
    )  # torchrun would set 1
    logging.disable(logging.ERROR)  # a rank says why it fails, and torchrun would bury that
    passed_on: set[int] = set()

    def pass_on(number: int, _: object) -> None:
        passed_on.add(number)
        _signal_ranks(number)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, pass_on)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(_torchrun, count, words)
        while not running.done():  # a wait without an end would miss a signal that another thread took
            time.sleep(0.1)
    if failures := running.result():
        raise SystemExit(_status(failures, passed_on))


def _status(failures: Mapping[int, int], passed_on: set[int]) -> int:
    """That of the rank which caused the failure. The others exit with 1, or torchrun terminates them."""
    if ended_by := passed_on & {
        -status for status in failures.values()
    }:  # before there was anything to drain
        return 128 + min(ended_by)
    rank = min(failures, key=lambda rank: (failures[rank] == -signal.SIGTERM, failures[rank] == 1, rank))
    if failures[rank] > 0:
        return failures[rank]
    print(f"Rank {rank} was ended by {signal.Signals(-failures[rank]).name}.", file=sys.stderr)
    return 128 - failures[rank]


def exit_with_launcher() -> None:
    """A rank has a session of its own, and would keep its card after the launcher had been killed."""
    launcher = os.environ.pop(_LAUNCHER_VARIABLE, None)

    def watch() -> None:
        while str(os.getppid()) == launcher:
            time.sleep(1)
        os._exit(1)

    if launcher:
        threading.Thread(target=watch, name="launcher", daemon=True).start()


def _torchrun(count: int, words: Sequence[str]) -> Mapping[int, int]:
    """Returns the status of each rank that has failed, which is negative for a signal."""
    # torch would load Intel's bridge here, and some releases of that replace our handlers of signals.
    with mock.patch.dict(os.environ, TORCH_DEVICE_BACKEND_AUTOLOAD="0"):
        from torch.distributed import run
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    with socket.create_server((_LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    flags = (
        f"--nnodes 1 --node_rank 0 --nproc_per_node {count} --master_addr {_LOOPBACK} --master_port {port}"
    )
    args = run.parse_args([*flags.split(), "-m", "optimum_gen_hpu.cli"])
    args.training_script_args = list(words)  # its parser would take some for abbreviations of its own flags
    try:
        run.run(args)
    except ChildFailedError as error:
        return {rank: failure.exitcode for rank, failure in error.failures.items()}
    return {}


def _signal_ranks(number: int) -> None:
    ranks = _children()
    if not ranks:
        os._exit(128 + number)
    for pid in ranks:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def _children() -> list[int]:
    children = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):  # it has just exited
            if b"\nPPid:\t%d\n" % os.getpid() in status.read_bytes():
                children.append(int(status.parent.name))
    return children
