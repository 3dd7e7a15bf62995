"""A CPU stand-in for `habana_frameworks`, Intel Gaudi's PyTorch bridge. See docs/emulator.md."""

from .habana.modules import install
from .machine.counts import Work
from .machine.emulated_device import Counters, counters
from .machine.refusals import EmulationError
from .observing.observer import measure, strict

__all__ = ["Counters", "EmulationError", "Work", "counters", "install", "measure", "strict"]
