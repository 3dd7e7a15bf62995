"""What LoRAs add to a step of Llama-3.1-8B. `pytest -rP` prints the figures of docs/performance.md."""

import pytest
import torch
import transformers

from optimum_gen_hpu import emulator
from optimum_gen_hpu.engine.lora import DEFAULT_CAPACITY
from optimum_gen_hpu.execution.plans import CacheSize, Shape, Step
from optimum_gen_hpu.models.lora.bank import LoraBank, LoraRows, bytes_per_line
from optimum_gen_hpu.models.lora.layers import find_targets
from tests.support.counting import UNCAPTURED, figure, step_work

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers")]


@pytest.mark.parametrize("layers", [2, pytest.param(32, marks=pytest.mark.slow)])
def test_a_step_pays_for_the_lines_that_it_reads_and_not_for_its_rows(layers, weightless):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    config = transformers.LlamaConfig(num_hidden_layers=layers, **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16).eval()
    runner = weightless(model, CacheSize(32, 1024, 256, 128))
    targets = find_targets(runner.backend)
    line = figure("bytes for each unit of rank", bytes_per_line(targets))
    for rows in (1, 32):
        shape = Shape(rows, blocks=4 * rows)
        plain = step_work(runner, shape)
        for capacity in (16, DEFAULT_CAPACITY, 4096):
            bank = runner.lora_bank = LoraBank(targets, capacity, torch.device("meta"))
            read = bank.read_sizes[0]
            with emulator.measure() as work:
                runner.step(Step([], shape, loras=LoraRows([], read)), UNCAPTURED)
            figure(f"{rows} rows, capacity {capacity}: FLOPs", work.matrix_flops / plain.matrix_flops)
            figure(f"{rows} rows, capacity {capacity}: bytes", work.bytes_moved / plain.bytes_moved)
            assert read <= DEFAULT_CAPACITY
            assert work.matrix_flops - plain.matrix_flops == rows * read * line  # two of each for a weight
            weights = read * line * (1 if read == capacity else 3)
            assert work.bytes_moved - plain.bytes_moved <= weights + 5 * rows * line
