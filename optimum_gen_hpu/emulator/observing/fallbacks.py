"""Counts fallbacks to the CPU where nothing else observes ops, so that the metric is as a card's."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch._ops import OpOverload

from optimum_gen_hpu.emulator.machine.emulated_device import device
from optimum_gen_hpu.emulator.machine.thread_state import EmulatorMode, thread
from optimum_gen_hpu.emulator.program.op_info import describe

from .op_checks import has_kernel


class _FallbackCounter(EmulatorMode):
    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info = describe(op)
        if not (info.free or info.composite or op.namespace == "c10d" or has_kernel(op, info)):
            device.count_fallback(str(op))
        return op(*args, **(kwargs or {}))


def counting_fallbacks() -> AbstractContextManager[object]:
    """It refuses nothing, and takes every tensor for the device's."""
    return nullcontext() if thread.observed else _FallbackCounter()
