"""Runs passes for their counts alone."""

import dataclasses

import torch

from optimum_gen_hpu import emulator
from optimum_gen_hpu.emulator.machine.thread_state import EmulatorMode
from optimum_gen_hpu.execution.plans import Step
from optimum_gen_hpu.execution.runner import Launch
from optimum_gen_hpu.models.backends.base import ModelOptions
from optimum_gen_hpu.runtime.graphs import CapturePolicy
from optimum_gen_hpu.sampling.rows import Variant

UNCAPTURED = Launch(CapturePolicy(captures=False))


def figure(name, value):
    print(f"{name}: {value:.4g}")
    return value


def step_work(runner, shape, **options):
    runner.insert({}, Variant(drafts=shape.width - 1), padding=1)
    runner.logits_buffer(shape.rows * shape.width)
    launch = dataclasses.replace(UNCAPTURED, model_options=ModelOptions(**options))
    with emulator.measure() as work:
        runner.step(Step([], shape._replace(drafts=shape.width - 1)), launch)
    return work


class Dispatched(EmulatorMode):
    """Notes each op that reaches the dispatcher, with its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    @property
    def names(self):
        return {name for name, *_ in self.calls}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op.overloadpacket.__name__.rstrip("_"), args, kwargs or {}))
        # Strict mode would take this call for the user's, and `from_numpy`'s result for the device's.
        with torch._C.DisableTorchFunction():
            return op(*args, **(kwargs or {}))
