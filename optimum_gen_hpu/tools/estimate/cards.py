"""The cards' published limits, the constants that turn counted work into time, and the card's stand-in.

Importing this does not import torch. docs/estimate.md has the method.
"""

import os
from dataclasses import dataclass

from optimum_gen_hpu.runtime import init

CARDS_IN_A_SERVER = 8

# These are assumed. The published baselines all use one card, and none waits for its host.
COLLECTIVE_SECONDS = 30e-6  # beyond a collective's bytes
HOST_OP_SECONDS = 20e-6  # to issue one op outside a graph
HOST_REPLAY_SECONDS = 200e-6  # to plan a pass and replay its graph
# To schedule, read and detokenize one new token. `make modelled` measures it, on its own CPU.
HOST_TOKEN_SECONDS = 55e-6


@dataclass(frozen=True)
class CardSpec:
    title: str

    # From Intel's talk on Gaudi 3's architecture, August 2024.
    memory: int  # bytes
    bandwidth: float  # bytes a second
    matrix_rate: float  # FLOPs a second, in bfloat16
    fp8_rate: float
    link_bandwidth: float  # bytes a second, one way, of the 3 ports in 24 that go to each other card
    host_bandwidth: float  # bytes a second, one way, of its 16 lanes of PCIe

    # Fitted to half of optimum-habana's published baselines by `make calibrate`, and used for every loop.
    memory_efficiency: float
    matrix_efficiency: float
    kernel_seconds: float  # beyond a kernel's bytes or FLOPs


CARDS = {
    "gaudi2": CardSpec("Gaudi 2", 96 * 10**9, 2.46e12, 432e12, 865e12, 37.5e9, 32e9, 0.985, 0.724, 3.11e-6),
    "gaudi3": CardSpec("Gaudi 3", 128 * 10**9, 3.67e12, 1835e12, 1835e12, 75e9, 64e9, 0.858, 0.571, 3.31e-6),
}


def start_emulator() -> None:
    """Call it before torch is imported. Lazy mode is the one that is modelled, whatever this host runs in."""
    os.environ["PT_HPU_LAZY_MODE"] = "1"
    init("cpu", "lazy")
