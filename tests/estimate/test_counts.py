"""An estimate counts what the real loops do."""

import copy
import json
import os
import subprocess
import sys

import pytest
import torch
import transformers

from optimum_gen_hpu import Engine, emulator, enable, quantize
from optimum_gen_hpu.emulator.weightless.fusion import Fusion
from optimum_gen_hpu.engine.engine import PrivateEngine
from optimum_gen_hpu.tools.estimate.loads import Lengths, Load, draw_lengths
from optimum_gen_hpu.tools.estimate.timeline import STEP
from optimum_gen_hpu.tools.loading import installed_version
from tests.support.graphs import prefill_shapes, step_shapes
from tests.support.traffic import greedy

pytestmark = pytest.mark.classes("transformers")

FAMILIES = {
    "llama": {},
    "gemma2": {"sliding_window": 16, "head_dim": 64},
    "mixtral": {"num_local_experts": 4},
}


def real_model(config):
    return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).to(torch.bfloat16).eval()


def unfused(run, field):
    recipes = (recipe for work in run.timeline.launches for recipe in work.recipes)
    return sum(
        getattr(kernel, field) for recipe in recipes for kernel in recipe.kernels[Fusion.NONE].elements()
    )


@pytest.mark.slow_except("gemma2", "mixtral")
@pytest.mark.parametrize(("family", "quantization"), [*((name, None) for name in FAMILIES), ("llama", "fp8")])
def test_the_engines_flops_and_bytes_are_the_emulators(family, quantization, small, estimate):
    """The emulator's run has real weights and every layer. Its int64 has 64 bits, and moves a little more."""
    config = small(family, **FAMILIES[family])
    result, run = estimate(config, 3, quantization=quantization)
    model = quantize(real_model(config), quantization) if quantization else real_model(config)
    engine = PrivateEngine(
        model, max_batch_size=3, max_model_len=46
    )  # the estimate is of the server's engine
    prompts = [run.load.prompt(request, 1024) for request in range(3)]
    engine.generate(prompts, greedy(6, ignore_eos=True))
    engine.reset_prefix_cache()
    with emulator.measure() as work:
        engine.generate(prompts, greedy(6, ignore_eos=True))
    assert unfused(run, "flops") == work.matrix_flops
    assert unfused(run, "bytes") == pytest.approx(work.bytes_moved, rel=0.02)
    assert result.memory_bytes.kv_cache == engine.stats.cache_bytes
    assert result.memory_bytes.weights == pytest.approx(sum(p.nbytes for p in model.parameters()), rel=1e-3)


def test_generates_flops_are_the_emulators(small, estimate):
    _, run = estimate(small(), 3, loop="generate")
    model = enable(real_model(small()))
    options = {"input_ids": torch.ones(3, 40, dtype=torch.long), "max_new_tokens": 6, "ignore_eos": True}
    model.generate(**options)
    with emulator.measure() as work:
        model.generate(**options)
    assert unfused(run, "flops") == work.matrix_flops


def test_the_warm_up_is_the_engines(small, estimate):
    config = small(num_hidden_layers=3, hidden_size=40, intermediate_size=24, vocab_size=77)
    warmup = estimate(config, 2, with_warmup=True)[0].warmup
    engine = Engine(real_model(config), max_batch_size=2, max_model_len=46)
    before = emulator.counters()
    with emulator.strict():
        engine.warmup(progress=False)
    assert (warmup.step_graphs, warmup.prefill_graphs, warmup.other_graphs) == (
        len(step_shapes(engine)),
        len(prefill_shapes(engine)),
        engine.stats.other_graphs_held,
    )
    # It leaves out the small recipes of log-probabilities and of the latency breakdown.
    assert 0.5 < warmup.recipes / (emulator.counters() - before).compilations <= 1


def test_a_ragged_load_gets_each_of_its_tokens_in_order(small, estimate):
    load = Load(
        draw_lengths(Lengths(60, 12), 1, 20, 600, shared=30), 4, 600, shared_tokens=30, sampler="penalties"
    )
    result, run = estimate(small(), load, block_size=8)
    assert all(run.sent[n] < run.first_token[n] <= run.last_token[n] for n in range(20))
    fed = sum(need.tokens for need in run.needs if need.work.stage == STEP)
    assert load.new_tokens - 20 <= fed <= load.new_tokens  # a step may follow a request's last token
    prefilled = sum(need.tokens for need in run.needs) - fed
    assert prefilled <= sum(lengths.prompt for lengths in load.lengths) - 19 * 30
    low, high = result.ranges["tokens_per_s"]
    assert low < result.tokens_per_s < high < result.limit_tokens_per_s
    assert sum(share.share for share in result.profile) == pytest.approx(1, abs=0.02)


@pytest.mark.slow_except("llama")
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_4_bit_checkpoint_has_a_quarter_of_the_layers_bytes(family, small, estimate):
    def layer_bytes(**config):
        results = (estimate(small(family, num_hidden_layers=count, **config))[0] for count in (2, 1))
        more, fewer = (result.memory_bytes.weights for result in results)
        return more - fewer

    awq = {"quant_method": "awq", "bits": 4, "group_size": 128}
    assert 0.25 < layer_bytes(quantization_config=awq) / layer_bytes() < 0.27
    assert 0.5 < layer_bytes(quantization_config={"quant_method": "fp8"}) / layer_bytes() < 0.52


def test_two_cards_each_hold_half_and_pay_for_collectives(small, estimate):
    one, two = (estimate(small(), cards=cards)[0] for cards in (1, 2))
    assert two.memory_bytes.weights == pytest.approx(one.memory_bytes.weights / 2, rel=0.01)
    assert two.memory_bytes.kv_cache == one.memory_bytes.kv_cache / 2
    assert ["collectives" in {share.use for share in each.profile} for each in (one, two)] == [False, True]
    assert (len(one.caveats), len(two.caveats)) == (0, 1) and not torch.distributed.is_initialized()


def test_a_model_without_keys_and_values_is_estimated(estimate):
    config = transformers.MambaConfig(hidden_size=64, num_hidden_layers=3, vocab_size=128)
    result, _ = estimate(config, 2)
    assert result.fits and result.kv_cache_tokens is None and result.tokens_per_s < result.limit_tokens_per_s


@pytest.mark.skipif(installed_version("optimum-habana") is None, reason="needs optimum-habana")
def test_optimum_habanas_loop_is_priced_whatever_the_hosts_mode(small, estimate, tmp_path):
    """In a process of its own, since optimum-habana patches transformers."""
    small().save_pretrained(tmp_path)
    flags = ["--input_tokens", "40", "--output_tokens", "6", "--loop", "optimum-habana", "--json"]
    words = [sys.executable, "-m", "optimum_gen_hpu.cli", "estimate", tmp_path, *flags]
    done = subprocess.run(words, capture_output=True, check=True, env=os.environ | {"PT_HPU_LAZY_MODE": "0"})
    theirs, (ours, _) = json.loads(done.stdout), estimate(small(), loop="generate")
    assert 0.5 < theirs["tokens_per_s"] / ours.tokens_per_s < 2
    assert theirs["memory_bytes"]["kv_cache"] == (40 + 6) * 5 * 2 * 128 * 2
