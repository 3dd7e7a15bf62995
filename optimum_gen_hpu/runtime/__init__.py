"""The device: the only code that talks to `habana_frameworks`, real or emulated."""

from .counters import PassCounters
from .start import current, init

__all__ = ["PassCounters", "current", "init"]
