"""Rewrites a captured program to replay faster on a CPU. It runs after all the checks of a capture."""

import os

from optimum_gen_hpu.emulator.program.ir import Program

from .products import choose_kernels
from .rewrites import drop_dead_ops, merge_duplicates, prebuild_scalars, share_heads

SWITCH = "OPTIMUM_GEN_HPU_REPLAY_TUNING"
_PASSES = (merge_duplicates, share_heads, drop_dead_ops, prebuild_scalars, choose_kernels)


def tune(program: Program) -> Program:
    """Return an equivalent program. The one given is not modified."""
    if os.environ.get(SWITCH) == "0" or program.on_meta:
        return program
    for rewrite in _PASSES:
        program = rewrite(program)
    return program
