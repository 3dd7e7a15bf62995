"""Runs passes for their counts alone."""

from optimum_gen_hpu import emulator
from optimum_gen_hpu.decoding.decoder import Launch
from optimum_gen_hpu.decoding.plans import Step
from optimum_gen_hpu.decoding.variant import Variant
from optimum_gen_hpu.runtime import PassCounters

UNCAPTURED = Launch({"bypass_hpu_graphs": True}, PassCounters())


def figure(name, value):
    print(f"{name}: {value:.4g}")
    return value


def step_work(decoder, shape):
    decoder.insert({}, Variant(drafts=shape.width - 1), padding=1)
    decoder.logits_buffer(shape.rows * shape.width)
    with emulator.measure() as work:
        decoder.step(Step([], shape._replace(drafts=shape.width - 1)), UNCAPTURED)
    return work
