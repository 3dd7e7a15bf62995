"""Unmodified optimum-habana on the emulator gives the tokens of unpatched transformers."""

import importlib.metadata
import json
from pathlib import Path

import pytest
import torch
import transformers

pytestmark = [
    pytest.mark.emulator,
    pytest.mark.classes("transformers"),
    pytest.mark.skipif(
        not list(importlib.metadata.distributions(name="optimum-habana")), reason="needs optimum-habana"
    ),
    pytest.mark.stack("4.55"),
]

CASES = [
    ("gpt2", {}, False),
    ("gpt2", {"limit_hpu_graphs": True}, False),
    ("gpt2", {"limit_hpu_graphs": True}, True),
    ("llama", {}, False),
    ("llama", {"limit_hpu_graphs": True}, True),
    ("llama", {"reuse_cache": True}, False),
    ("llama", {"reuse_cache": True, "limit_hpu_graphs": True}, True),
    ("llama", {"use_flash_attention": True}, False),
    ("mistral", {}, False),
    ("mixtral", {}, False),
]
INPUTS = {"input_ids": [[5, 6, 7, 8], [0, 9, 10, 11]], "attention_mask": [[1, 1, 1, 1], [0, 1, 1, 1]]}

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
}


def save_and_generate(family, directory):
    """Return EOS ids that end the two rows at different steps, and stock transformers' tokens with them."""
    config = transformers.AutoConfig.for_model(
        family, **SIZES, initializer_range=0.5, pad_token_id=0, bos_token_id=1, eos_token_id=None
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(directory / family)
    inputs = {name: torch.tensor(values) for name, values in INPUTS.items()}
    free = model.generate(**inputs, max_new_tokens=8)
    eos = [free[0, 6].item(), free[1, 8].item()]
    return eos, model.generate(**inputs, max_new_tokens=8, eos_token_id=eos).tolist()


def last_line(process):
    return json.loads(process.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def runs(python, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    expected = {family: save_and_generate(family, directory) for family in {case[0] for case in CASES}}
    cases = [
        {
            "directory": str(directory / family),
            "inputs": INPUTS,
            "options": options
            | {"max_new_tokens": 8, "eos_token_id": expected[family][0], "ignore_eos": False},
            "disable_tensor_cache": disable_tensor_cache,
        }
        for family, options, disable_tensor_cache in CASES
    ]
    (directory / "cases.json").write_text(json.dumps(cases))
    return expected, python(Path(__file__).with_name("gaudi_generate.py"), directory / "cases.json")


@pytest.mark.parametrize("index", range(len(CASES)), ids=[str(case) for case in CASES])
def test_its_generate_loop_matches_stock_and_stops_at_eos(runs, index):
    expected, process = runs
    rows, result = expected[CASES[index][0]][1], last_line(process)["results"][index]
    assert len(rows[0]) < 12
    padded = [row + [0] * (12 - len(row)) for row in rows]
    assert result["tokens"] == [padded, padded]
    assert result["class"].startswith("Gaudi")
    assert result["captures"] == 0 < result["replays"]


def test_the_workarounds_leave_no_trace(runs):
    _, process = runs
    assert not last_line(process)["fake_torchvision"]
    assert "hl-smi" not in process.stderr and "SynapseAI" not in process.stderr + process.stdout
