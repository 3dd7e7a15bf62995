"""Starts the runtime that an estimate needs. It must come before torch is imported."""

import os

from optimum_gen_hpu.runtime import init


def start_emulator() -> None:
    """In lazy mode, which is the one that is modelled, whatever this host runs in."""
    os.environ["PT_HPU_LAZY_MODE"] = "1"
    init("cpu", "lazy")
