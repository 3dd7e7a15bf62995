"""The flags for quantization."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

from optimum_gen_hpu.cli.main import main
from tests.support import loras, mxfp4, rounding

pytestmark = pytest.mark.depends_on("mode", slow=True)

CHECKPOINTS = Path(__file__).with_name("checkpoints")
GPTQ, AWQ = "--load_quantized_model_with_autogptq", "--load_quantized_model_with_autoawq"


@pytest.fixture
def run(tmp_path, classes, runtime, capsys):
    """The new text of one prompt, or the line that refuses it."""

    def run(model, prompt, *flags):
        words = ["run", "--model_name_or_path", model, "--prompt", prompt, "--max_new_tokens", 8]
        words += ["--warmup", 0, "--n_iterations", 1, "--model_classes", classes, "--output_dir", tmp_path]
        if main(list(map(str, [*words, "--execution_mode", runtime.mode, *flags]))):
            return capsys.readouterr().err.splitlines()[-1]
        results = json.loads((tmp_path / "results.json").read_text())
        assert results["graph_replays"] > 0
        return results["output"][0][0].removeprefix(prompt)

    return run


def with_a_word_for_each_id(source, folder):
    shutil.copytree(source, folder)
    core = Tokenizer(models.WordLevel({f"w{number}": number for number in range(96)}, "w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="w0").save_pretrained(folder)
    return folder


def words(ids):
    return " ".join(f"w{number}" for number in ids if number)


@pytest.mark.parametrize(("name", "flag", "other"), [("gptq", GPTQ, AWQ), ("awq", AWQ, GPTQ)])
def test_optimum_habanas_flags_for_4_bits(name, flag, other, run, tmp_path):
    model = with_a_word_for_each_id(CHECKPOINTS / name, tmp_path / "model")
    expected = load_file(model / "expected.safetensors")
    prompt = words(expected["prompt"])
    assert run(model, prompt, flag).strip() == run(model, prompt).strip() == words(expected["tokens"])
    assert f"{other}: the config of {model} says {name!r}" in run(model, prompt, other)
    assert "4 bits already" in run(model, prompt, "--quantization", "fp8")


@pytest.mark.slow
def test_run_in_mxfp4(run, stock, tmp_path):
    packed, plain = mxfp4.write(stock, tmp_path)
    (expected,) = stock.solo(plain, [[5, 9, 33, 8]], max_new_tokens=8, eos_token_id=None)
    model = with_a_word_for_each_id(packed, tmp_path / "model")
    assert run(model, words([5, 9, 33, 8])).strip() == words(expected)
    assert run(model, words([5, 9, 33, 8]), "--bf16", "--quantization", "fp8").startswith(" w")


def test_run_in_fp8(run, stock, tmp_path, monkeypatch):
    model, prompt = with_a_word_for_each_id(stock.tiny("llama"), tmp_path / "model"), [5, 9, 33, 8]
    (expected,) = stock.run(rounding.solo, str(model), [prompt], max_new_tokens=8, eos_token_id=None)
    assert "has no quantization_config" in run(model, words(prompt), GPTQ)
    monkeypatch.setenv("QUANT_CONFIG", "maxabs_quant.json")
    flags = ["--quantization", "fp8"]
    assert run(model, words(prompt), *flags).strip() == words(expected)
    assert run(model, words(prompt), *flags, "--kv_cache_dtype", "fp8").split()[0] == f"w{expected[0]}"
    stock.run(loras.save_loras, str(model), str(tmp_path), {"wide": loras.VARIED["wide"]})
    assert run(model, words(prompt), *flags, "--peft_model", tmp_path / "wide").startswith(" w")


@pytest.mark.classes("transformers")
def test_batch_records_the_flags_and_resumes_only_with_them(stock, tmp_path, capsys):
    model = with_a_word_for_each_id(stock.tiny("llama"), tmp_path / "model")
    (tmp_path / "in.txt").write_text("w5 w9 w33 w8\n")
    output = tmp_path / "out.jsonl"
    base = list(map(str, ["batch", tmp_path / "in.txt", "-o", output, "--model", model, "--temperature", 0]))
    assert main([*base, "--quantization", "fp8"]) == 0
    (expected,) = stock.run(rounding.solo, str(model), [[5, 9, 33, 8]], max_new_tokens=16)
    assert json.loads(output.read_text())["outputs"][0]["token_ids"] == expected
    assert main([*base, "--resume"]) == 2 and "quantization" in capsys.readouterr().err.splitlines()[-1]
