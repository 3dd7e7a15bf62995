"""This process on its host: its rank under torchrun, its signals, its threads and its memory.

Importing this does not import torch.
"""

import logging
import math
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from optimum_gen_hpu.errors import UsageError

LAZY_COLLECTIVES = "PT_HPU_ENABLE_LAZY_COLLECTIVES"
TIMEOUT_VARIABLE = "OPTIMUM_GEN_HPU_RANK_TIMEOUT"
_DEFAULT_TIMEOUT_S = 60
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_failure_status = 0


def has_several_processes() -> bool:
    return os.environ.get("WORLD_SIZE", "") not in ("", "0", "1")


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def note_failure(status: int) -> None:
    """Record a failure that a command has caught, and will exit with."""
    global _failure_status
    _failure_status = status


def failure_status() -> int:
    """The status of the error that this process is exiting with, or 0. Python keeps an uncaught one."""
    return _failure_status or int(hasattr(sys, "last_value"))


def is_launched() -> bool:
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys()


def check_launched(setting: str = "Tensor parallelism") -> None:
    if not is_launched():
        raise UsageError(f"{setting} needs a launcher: start the script with torchrun --nproc_per_node N")


def rank_timeout() -> float:
    """Seconds for which a rank may be silent before the others give it up."""
    text = os.environ.get(TIMEOUT_VARIABLE, str(_DEFAULT_TIMEOUT_S))
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 2 <= seconds <= 86400:
        raise UsageError(f"{TIMEOUT_VARIABLE} must be a number of seconds from 2 to 86400, but is {text!r}")
    return seconds


@contextmanager
def silenced() -> Iterator[None]:
    """Silence a rank after the first, which would repeat the first's every line. Errors still get through."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.disable(logging.WARNING)
    try:
        with (
            open(os.devnull, "w", encoding="utf-8") as sink,
            redirect_stdout(sink),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def block_sigpipe() -> None:
    """Block SIGPIPE in this thread and those that it starts. A write to a closed pipe still gives EPIPE.

    Ignoring the signal, as Python does, lasts only until the runtime installs its handler.
    """
    # A script that has restored the default wants to end quietly when its reader goes.
    if signal.getsignal(signal.SIGPIPE) is not signal.SIG_DFL:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})


def cpu_share() -> int:
    """The CPUs that the cgroup's quota and the affinity allow, divided among this host's ranks."""
    import joblib  # it loads numpy, whose threads must not start before SIGPIPE is blocked

    return max(joblib.cpu_count() // _ranks_on_host(), 1)


def memory_share() -> int:
    """The bytes of memory that the host has, divided among its ranks."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _ranks_on_host()


def _ranks_on_host() -> int:
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(ranks) if ranks.isdecimal() else 1, 1)


def limit_torch_threads() -> None:
    """Keep torch to this process's CPUs. By itself it counts the host's cores, whatever the quota."""
    import torch

    if not any(map(os.environ.get, _THREAD_VARIABLES)) and (share := cpu_share()) < torch.get_num_threads():
        torch.set_num_threads(share)
