"""The cards' published limits, the constants that turn counted work into time, and the card's stand-in.

Importing this does not import torch. docs/estimate.md has the method.
"""

import os
from dataclasses import dataclass

from optimum_gen_hpu.runtime import init

CARDS_IN_A_SERVER = 8
MOST_CARDS = 64

# These follow from others' measurements on a Gaudi 2, and we use them for both cards.
# docs/estimate.md credits each.
GATHER_EFFICIENCY = 0.64  # the share of the bandwidth that gathers and scatters reach
SMALL_GATHER_EFFICIENCY = 0.15  # with pieces of less than `SMALL_PIECE` bytes
SMALL_PIECE = 256
EXPERT_MATRIX_SECONDS = 2.2e-6  # for each weight that the op for experts is given, used or not
COLLECTIVE_SECONDS = 20e-6  # beyond a collective's bytes
HOST_REGION_SECONDS = 56e-6  # to call a compiled region, beyond its launches
HOST_EAGER_OP_SECONDS = 170e-6  # for an op that is not compiled

# These are assumed.
HOST_LAZY_OP_SECONDS = 20e-6  # to record an op outside a graph
HOST_PLAN_SECONDS = 200e-6  # to plan a captured pass, and upload its inputs
# To schedule, read and detokenize one new token. `make modelled` measures it, on its own CPU.
HOST_TOKEN_SECONDS = 55e-6


@dataclass(frozen=True)
class CardSpec:
    title: str

    # Published limits.
    memory: int  # bytes
    bandwidth: float  # bytes a second
    matrix_rate: float  # FLOPs a second, in bfloat16
    fp8_rate: float
    vector_rate: float  # additions a second in bfloat16, which is half of the FLOPs
    link_bandwidth: float  # bytes a second, one way, of the 3 ports in 24 that go to each other card
    host_bandwidth: float  # bytes a second, one way, of its 16 lanes of PCIe

    # Fitted to half of optimum-habana's published baselines by `make calibrate`, and used for every loop.
    memory_efficiency: float
    matrix_efficiency: float
    kernel_seconds: float  # beyond a kernel's bytes or FLOPs
    launch_seconds: float  # of the host, for each recipe and each collective


CARDS = {
    "gaudi2": CardSpec(
        "Gaudi 2",
        memory=96 * 10**9,
        bandwidth=2.46e12,
        matrix_rate=432e12,
        fp8_rate=865e12,
        vector_rate=5.5e12,
        link_bandwidth=37.5e9,
        host_bandwidth=32e9,
        memory_efficiency=0.851,
        matrix_efficiency=0.952,
        kernel_seconds=1.16e-6,
        launch_seconds=48.9e-6,
    ),
    "gaudi3": CardSpec(
        "Gaudi 3",
        memory=128 * 10**9,
        bandwidth=3.67e12,
        matrix_rate=1835e12,
        fp8_rate=1835e12,
        vector_rate=14.35e12,
        link_bandwidth=75e9,
        host_bandwidth=64e9,
        memory_efficiency=0.796,
        matrix_efficiency=0.677,
        kernel_seconds=1.04e-6,
        launch_seconds=63.3e-6,
    ),
}


def start_emulator(mode: str) -> None:
    """Call it before torch is imported. The mode is the one to be modelled, whatever this host runs in."""
    os.environ["PT_HPU_LAZY_MODE"] = str(int(mode == "lazy"))
    init("cpu", mode)
