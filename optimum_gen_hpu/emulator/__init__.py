"""A CPU stand-in for `habana_frameworks`, Intel Gaudi's PyTorch bridge. See docs/emulator.md."""

from .device import Counters, counters
from .errors import EmulationError
from .meter import Work
from .modules import install
from .observer import measure, strict

__all__ = ["Counters", "EmulationError", "Work", "counters", "install", "measure", "strict"]
