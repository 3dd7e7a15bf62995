"""What a grammar adds to a step of Llama-3.1-8B's shape. `pytest -rP` prints the figures of the docs."""

import dataclasses

import pytest
import torch
import transformers

from optimum_gen_hpu import emulator
from optimum_gen_hpu.engine.controls import GREEDY, SAMPLING
from optimum_gen_hpu.execution.plans import CacheSize, Sampling, Shape
from tests.support.counting import UNCAPTURED, figure, step_work

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers")]


def test_a_grammar_costs_its_neighbours_little(weightless):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    config = transformers.LlamaConfig(num_hidden_layers=32, **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16).eval()
    runner = weightless(model, CacheSize(256, 1024, 1024, 128))

    def sampler_bytes(rows, variant):
        runner.insert({}, variant, padding=1)
        runner.sample(Sampling([], rows, 1, variant, 0), UNCAPTURED)  # it makes the buffers
        with emulator.measure() as work:
            runner.sample(Sampling([], rows, 1, variant, 0), UNCAPTURED)
        return work.bytes_moved

    for rows in (1, 32, 256):
        forward = step_work(runner, Shape(rows, blocks=4 * rows)).bytes_moved
        unmasked = dataclasses.replace(SAMPLING, masked=False)
        greedy, drawn, masked = (forward + sampler_bytes(rows, kind) for kind in (GREEDY, unmasked, SAMPLING))
        assert 1 < figure(f"{rows} rows: a greedy step's bytes beside a grammar", masked / greedy) <= 1.1
        assert 1 < figure(f"{rows} rows: the mask in a step that draws", masked / drawn) <= 1.01
