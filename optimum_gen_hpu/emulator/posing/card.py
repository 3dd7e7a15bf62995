"""A stretch of code in which the emulator poses as a card, so that Gaudi code runs unchanged."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from optimum_gen_hpu.emulator.habana.modules import install
from optimum_gen_hpu.emulator.machine.emulated_device import device
from optimum_gen_hpu.emulator.machine.ledger import Ledger
from optimum_gen_hpu.emulator.machine.refusals import EmulationError
from optimum_gen_hpu.emulator.machine.thread_state import thread
from optimum_gen_hpu.emulator.observing.observer import strict, with_mode

from .spelling import HpuSpelling
from .torch_patches import patched_torch, replaced


@contextmanager
def emulated_card(tolerant: bool = True) -> Iterator[Ledger]:
    """Accept "hpu" devices, observe all tensor work, and note where each counted event happens.

    `tolerant` lets through, and notes, what strict mode refuses but a card would run.
    """
    if device.ledger is not None:
        raise EmulationError("the emulator already poses as a card")
    install(defer_mode=True)
    ledger = Ledger(tolerant)
    with replaced(device, "ledger", ledger), patched_torch(), _posing(), _posing_in_new_threads():
        yield ledger


@contextmanager
def _posing() -> Iterator[None]:
    with strict(), with_mode(HpuSpelling()):
        yield


@contextmanager
def _posing_in_new_threads() -> Iterator[None]:
    """torch's modes belong to one thread."""
    scope = thread.scope
    start = threading.Thread.start

    def start_posing(new: threading.Thread) -> None:
        run = new.run

        def run_posing() -> None:
            with _posing():
                # With one scope, the threads agree on which tensors are on the host.
                thread.scope = scope
                run()

        vars(new)["run"] = run_posing
        start(new)

    with replaced(threading.Thread, "start", start_posing):
        yield
