import argparse
import json
import subprocess
import sys

import pytest
import transformers

from optimum_gen_hpu.tools.bench import report
from optimum_gen_hpu.tools.bench.estimates import estimate_for
from optimum_gen_hpu.tools.bench.results import summarize
from optimum_gen_hpu.tools.bench.spec import Entry, EntryOutcome, Scenario
from tests.support.models import CONFIGS

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers")]


@pytest.fixture
def folder(tmp_path):
    """It holds a config and nothing else."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3, "num_attention_heads": 4}
    transformers.LlamaConfig(**sizes, max_position_embeddings=512).save_pretrained(tmp_path)
    return tmp_path


def test_the_text_and_the_json_agree_and_say_that_they_are_modelled(folder, command):
    load = "--card", "gaudi3", "--batch_size", 2, "--input_tokens", 20, "--output_tokens", 4
    found = json.loads(command("estimate", folder, *load, "--json").out)
    assert found["fits"] is True and found["modelled"] is True
    assert found["memory_bytes"]["total"] == 128 * 10**9
    assert found["warmup"]["step_graphs"] == 2 + 2  # without and with shared blocks
    text = command("estimate", folder / "config.json", *load).out
    assert "It fits." in text and "Nothing here was measured on a card." in text
    printed = next(line for line in text.splitlines() if "throughput" in line).split()[1]
    assert float(printed.replace(",", "")) == pytest.approx(found["tokens_per_s"], rel=0.005)


def test_what_does_not_fit_names_the_cheapest_change(folder, command):
    load = "--input_tokens", 400, "--output_tokens", 2, "--kv_cache_bytes", "1MB"
    assert "It would without --kv_cache_bytes." in command("estimate", folder, *load).out
    sizes = {"hidden_size": 2**14, "intermediate_size": 2**19, "num_hidden_layers": 2}  # 107 GB
    transformers.LlamaConfig(**sizes).save_pretrained(folder)
    load = "--input_tokens", 8, "--output_tokens", 2
    assert "GB. It would with --quantization fp8." in command("estimate", folder, *load).out
    assert json.loads(command("estimate", folder, *load, "--json").out)["fits_with"] == {
        "quantization": "fp8"
    }
    heads = {"hidden_size": 3 * 2**13, "num_attention_heads": 96, "intermediate_size": 3 * 2**19}
    transformers.LlamaConfig(**sizes | heads).save_pretrained(folder)
    assert "It would with --cards 3 --quantization fp8." in command("estimate", folder, *load).out


def test_an_engine_in_eager_mode_compiles_the_prefill_that_generate_runs_op_by_op(folder):
    """Each in a process of its own, since a process has one mode."""

    def first_token(loop):
        words = [sys.executable, "-m", "optimum_gen_hpu.cli", "estimate", folder, "--loop", loop, "--json"]
        done = subprocess.run([*words, "--execution_mode", "eager"], capture_output=True, check=True)
        return json.loads(done.stdout)["first_token_s"]

    assert 3 * first_token("engine") < first_token("generate")


def test_sessions_that_outgrow_the_pool_are_computed_again_unless_the_host_keeps_them(folder, command):
    load = "--sessions", 8, "--turns", 3, "--batch_size", 1, "--input_tokens", 200, "--output_tokens", 2
    pool = "--message_tokens", 20, "--block_size", 16, "--kv_cache_bytes", 3 * 2 * 256 * 2 * 500
    alone = json.loads(command("estimate", folder, *load, *pool, "--json").out)
    assert alone["kv_cache_tokens"] == 496 and alone["history_recomputed"] == 1
    text = command("estimate", folder, *load, *pool, "--kv_offload_bytes", "1GB").out
    assert "history, 0.0% is computed again" in text


def test_cards_share_a_weight_that_has_an_entry_for_each_head(tmp_path, command):
    """gpt-oss's sinks."""
    transformers.AutoConfig.for_model("gpt_oss", **CONFIGS["gpt_oss"]).save_pretrained(tmp_path)
    load = "--batch_size", 1, "--input_tokens", 8, "--output_tokens", 2, "--json"
    one, two = (json.loads(command("estimate", tmp_path, *load, "--cards", n).out) for n in (1, 2))
    assert two["memory_bytes"]["weights"] == pytest.approx(one["memory_bytes"]["weights"] / 2, rel=0.02)


@pytest.mark.slow
def test_mxfp4_is_offered_fp8_only_where_that_fits(tmp_path, command):
    def estimate(experts, *flags):
        shape = {"num_hidden_layers": 2, "num_local_experts": experts, "intermediate_size": 4 * 2880}
        packed = {"quantization_config": {"quant_method": "mxfp4"}}
        transformers.AutoConfig.for_model("gpt_oss", **shape, **packed).save_pretrained(tmp_path)
        return command("estimate", tmp_path, "--input_tokens", 8, "--output_tokens", 8, *flags).out

    packed, in_fp8 = (json.loads(estimate(8, "--json", *flags)) for flags in ([], ["--quantization", "fp8"]))
    assert packed["tokens_per_s"] < packed["tokens_per_s_in_fp8"] == in_fp8["tokens_per_s"]
    assert "It also fits with --quantization fp8" in estimate(8)
    text = estimate(512)
    assert "It fits." in text and "--quantization" not in text
    assert "It would without --quantization." in estimate(512, "--quantization", "fp8")


@pytest.mark.slow
@pytest.mark.stack("5")
def test_fp8_is_also_offered_where_only_the_experts_are_in_mxfp4(tmp_path, command):
    packed = {"quantization_config": {"quant_method": "fp8", "expert_dtype": "fp4"}}
    shape = {"num_hidden_layers": 2, "n_routed_experts": 16}
    transformers.AutoConfig.for_model("deepseek_v4", **shape, **packed).save_pretrained(tmp_path)
    text = command("estimate", tmp_path, "--input_tokens", 8, "--output_tokens", 8).out
    assert "It also fits with --quantization fp8" in text and "Unpacking MXFP4" in text


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--card", "h100"], "invalid choice"),
        (["--batch_size", 0], "an integer from 1"),
        (["--input_tokens", 500], "512 tokens at most, not 680"),
        (["--max_model_len", 400], "exceed --max_model_len"),
        (["--shared_tokens", 300], "less than --input_tokens"),
        (["--turns", 2], "a session grows to 960 tokens, and the context has 512"),
        (["--turns", 2, "--loop", "generate"], "--turns needs --loop engine"),
        (["--kv_offload_bytes", "0.5"], "a size such as 40GB"),
        (["--cards", 3], "num_attention_heads of 4"),
        (["--cards", 2, "--loop", "generate"], "--cards needs --loop engine"),
        (["--loop", "optimum-habana", "--quantization", "fp8"], "give both"),
        (["--loop", "optimum-habana", "--execution_mode", "eager"], "lazy mode only"),
        (["--loop", "generate", "--spread", 1, "--batch_size", 8], "Lower --spread"),
    ],
)
def test_a_bad_flag_is_named(words, cause, folder, command):
    assert cause in command("estimate", folder, *words).only_line()


def test_a_model_that_cannot_be_estimated_is_refused(tmp_path, command):
    assert f"cannot load {tmp_path}" in command("estimate", tmp_path).only_line()
    transformers.T5Config().save_pretrained(tmp_path)
    assert "encoder-decoder" in command("estimate", tmp_path).only_line()
    transformers.LlamaConfig(hidden_act="swish2").save_pretrained(tmp_path)
    assert "from this config (KeyError: 'swish2')" in command("estimate", tmp_path).only_line()
    transformers.MptConfig(n_layers=1).save_pretrained(tmp_path)
    for loop in ("engine", "generate"):
        assert "would run in a parent's loop" in command("estimate", tmp_path, "--loop", loop).only_line()


@pytest.mark.slow
def test_bench_gives_the_estimate_beside_a_cards_measurement(folder, command):
    load = {"prompts": [[1] * 20] * 2, "lengths": [4, 4]}
    scenario = Scenario("title", "ms/step", [Entry("ours", "ours", "generate", load)])

    def section(emulated, bf16=True, mode="lazy"):
        outcome = EntryOutcome([{"ms/step": 77}], {"emulated": emulated, "device": "GAUDI2", "mode": mode})
        row = summarize("name", str(folder), scenario, {"ours": outcome}, wall_s=0)
        return report.section(row | {"estimate": estimate_for(argparse.Namespace(bf16=bf16), scenario, row)})

    flags = "--loop", "generate", "--batch_size", 2, "--input_tokens", 20, "--output_tokens", 4, "--json"
    expected = report.number(1000 * json.loads(command("estimate", folder, *flags).out)["per_token_s"])
    on_card = section(emulated=False)
    assert f"modelled at {expected} ms/step" in on_card and "against 77 measured" in on_card
    in_eager_mode = section(emulated=False, mode="eager")
    assert "modelled at" in in_eager_mode and f"modelled at {expected} ms/step" not in in_eager_mode
    assert "needs --bf16" in section(emulated=False, bf16=False)
    assert "modelled" not in section(emulated=True)
