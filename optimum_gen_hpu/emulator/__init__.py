"""A CPU stand-in for `habana_frameworks`, Intel Gaudi's PyTorch bridge. See docs/emulator.md."""

from .device import Counters, counters
from .errors import EmulationError
from .modules import install
from .observer import strict

__all__ = ["Counters", "EmulationError", "counters", "install", "strict"]
