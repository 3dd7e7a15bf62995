"""Notices that another rank is gone. A card that waits in a collective would never notice by itself."""

import threading
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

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
