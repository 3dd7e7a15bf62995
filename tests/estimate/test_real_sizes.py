"""What fits, the modelled targets that are met, and the check against published figures."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import silu

from optimum_gen_hpu.emulator.weightless.card import weightless_card
from optimum_gen_hpu.emulator.weightless.fusion import Fusion, Role
from optimum_gen_hpu.models.moe import forms
from optimum_gen_hpu.models.moe.experts import StackedExperts, gated
from optimum_gen_hpu.models.parallel import experts as sharing
from optimum_gen_hpu.runtime.experts import Routing
from optimum_gen_hpu.tools.estimate.cards import CARDS
from optimum_gen_hpu.tools.estimate.loads import Lengths, Load, draw_lengths
from optimum_gen_hpu.tools.estimate.remedies import cheapest_fit
from optimum_gen_hpu.tools.estimate.setup import Setup, count_work
from optimum_gen_hpu.tools.estimate.timeline import CACHE, SAMPLER, STEP, Prices
from optimum_gen_hpu.tools.loading import installed_version
from scripts.estimates.shapes import config_of
from tests.support.counting import figure

pytestmark = pytest.mark.classes("transformers")

ROOT = Path(__file__).parents[2]
LLAMA_8B_BYTES = 2 * 8_030_261_248


def kernels(run, *stages, fusion=Fusion.NONE):
    recipes = (recipe for work in run.timeline.launches if work.stage in stages for recipe in work.recipes)
    return [kernel for recipe in recipes for kernel in recipe.kernels[fusion].elements()]


def test_one_row_is_a_little_slower_than_reading_the_weights(estimate):
    result, _ = estimate(config_of("Llama-3.1-8B"))
    assert result.fits and result.memory_bytes.weights == pytest.approx(LLAMA_8B_BYTES, rel=1e-6)
    reading = (LLAMA_8B_BYTES - 2 * 128256 * 4096) / 2.46e12
    assert reading < result.per_token_s < 1.4 * reading and result.bounds["per_token_s"] == "memory bandwidth"


def test_what_does_not_fit_says_why(estimate):
    too_large, _ = estimate(config_of("Llama-3.1-70B"))
    assert (too_large.fits, too_large.tokens_per_s, too_large.shortage) == (
        False,
        None,
        "the weights take 141.1 GB",
    )
    too_much, _ = estimate(config_of("Llama-2-7B"), kv_cache_bytes=500 * 10**9)
    assert not too_much.fits and "`kv_cache_bytes` of 500.0 GB" in too_much.shortage
    too_many, _ = estimate(config_of("Llama-2-7B"), 40, lengths=(4000, 2))
    assert not too_many.fits and too_many.tokens_per_s and "some of the 40 wait" in too_many.shortage
    assert too_many.sequences_that_fit == pytest.approx(
        too_many.memory_bytes.kv_cache / (4096 * 2**19), abs=1
    )
    too_long, _ = estimate(config_of("Llama-3.1-70B"), lengths=(130_000, 2), quantization="fp8")
    assert (
        not too_long.fits and too_long.tokens_per_s is None and "one request has 130,002" in too_long.shortage
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "rows", "lengths", "settings", "change"),
    [
        ("Llama-3.1-70B", 1, (8, 2), {}, {"quantization": "fp8"}),
        ("Llama-2-7B", 40, (4000, 2), {}, {"kv_cache_dtype": "fp8"}),
        ("Llama-2-7B", 1, (8, 2), {"kv_cache_bytes": 500 * 10**9}, {"kv_cache_bytes": None}),
        ("Llama-3.1-70B", 4, (130_000, 2), {"quantization": "fp8"}, {"cards": 4}),
        ("Llama-3.1-70B", 4, (130_000, 2), {"loop": "generate"}, None),
    ],
)
def test_the_cheapest_change_that_fits_is_found(model, rows, lengths, settings, change):
    setup = Setup(config_of(model), **settings)
    run = count_work(setup, Load([Lengths(*lengths)] * rows, rows, sum(lengths)), only_sizes=True)
    assert run.shortage and cheapest_fit(setup, run) == change


@pytest.mark.slow
def test_the_largest_batch_that_is_said_to_fit_does_and_the_next_does_not(estimate):
    def at(rows):
        return estimate(config_of("Llama-3.1-8B"), rows, lengths=(1000, 2))[0]

    most = at(1).sequences_that_fit
    largest = at(most)
    assert (largest.fits, largest.preemptions, at(most + 1).fits) == (True, 0, False)
    assert largest.kv_cache_tokens >= most * 1024


def test_a_prompt_alone_still_reads_the_weights(estimate):
    result, _ = estimate(config_of("Llama-3.1-8B"), lengths=(16, 1))
    assert result.per_token_s is None and result.tokens_per_s < result.limit_tokens_per_s < 2.46e12 / 15e9


def test_chats_read_their_keys_and_values_in_place_behind_a_system_prompt(estimate):
    load = Load(draw_lengths(Lengths(900, 30), 1, 96, 8192, shared=600), 32, 8192, shared_tokens=600)
    _, run = estimate(config_of("Llama-3.1-8B"), load)
    live = sum(need.pairs[None] for need in run.needs if need.work.stage == STEP) * 2**17
    copies = [kernel for kernel in kernels(run, STEP) if kernel.role is Role.COPY] + kernels(run, CACHE)
    assert sum(kernel.bytes for kernel in copies) < 0.5 * live  # gathering would move twice that


def test_a_large_even_batch_is_hardly_padded(estimate):
    _, run = estimate(config_of("Llama-3.1-8B"), 128, lengths=(300, 1), loop="generate")
    assert sum(need.shape.rows * need.shape.width for need in run.needs) == 128 * 304


def test_the_full_samplers_share_of_a_step_of_128_rows(estimate):
    _, run = estimate(
        config_of("Llama-3.1-8B"), Load([Lengths(300, 180)] * 128, 128, 480, sampler="penalties")
    )
    seconds = run.timeline.play(Prices(CARDS["gaudi2"])).seconds
    sampler, forward = (sum(seconds[stage].values()) for stage in (SAMPLER, STEP))
    share = sampler / (sampler + forward)
    assert share < 0.172  # what docs/performance.md states
    if share >= 0.1:
        pytest.xfail(f"{share:.1%} misses the target of a tenth: the search for cut-offs has no scatter")


def test_a_layer_rounds_each_of_its_inputs_to_fp8_once(small, estimate):
    def kernels_of_a_step(layers, quantization):
        _, run = estimate(small(num_hidden_layers=layers), lengths=(4, 2), quantization=quantization)
        return len(kernels(run, STEP, fusion=Fusion.ELEMENTWISE))

    wide, narrow = (kernels_of_a_step(2, kind) - kernels_of_a_step(1, kind) for kind in (None, "fp8"))
    # Seven projections have four inputs. A norm's takes a cast, and the others a maximum and a scale too.
    assert narrow - wide <= 2 * 1 + 2 * 3


@pytest.mark.parametrize(
    ("count", "chosen", "hidden", "inner"),
    [(128, 8, 2048, 768), (512, 10, 2048, 512), (256, 8, 7168, 256), (32, 4, 2880, 2880)],
)
def test_experts_take_about_the_form_that_is_modelled_to_be_fastest(count, chosen, hidden, inner):
    def seconds(form, tokens):
        with weightless_card(10**12) as card, torch.device("meta"):
            weights = torch.empty(tokens, chosen, dtype=torch.bfloat16)
            stacks = weights.new_empty(count, 2 * inner, hidden), weights.new_empty(count, hidden, inner)
            routing = Routing(weights.new_empty(tokens, hidden), weights.long(), weights)
            card.start(stacks)
            mixed = form(StackedExperts(*stacks, gated(silu), "silu"), routing)  # noqa: F841
            return sum(Prices(CARDS["gaudi2"]).seconds(card.take_recipes()).values())

    choice, op = (functools.partial(forms.mix, use_kernel=True, may_skip_kernel=may) for may in (True, False))
    for tokens in (1, 2, 4, 8, 16, 64, 256, 2048):
        best = min(seconds(form, tokens) for form in (op, forms.mix_densely, forms.mix_in_tiles))
        assert figure(f"time against the best form's, {tokens} tokens", seconds(choice, tokens) / best) < 1.25


@pytest.mark.depends_on("stack")
@pytest.mark.slow_except("plain")
@pytest.mark.parametrize("packing", [None, {"quant_method": "gptq", "bits": 4}], ids=["plain", "gptq"])
def test_a_step_does_not_grow_with_the_experts_that_it_leaves_out(packing, small, estimate):
    def step_seconds(count):
        config = small("qwen3_moe", num_hidden_layers=1, num_experts=count, quantization_config=packing)
        step = next(
            work for work in estimate(config, lengths=(4, 2))[1].timeline.launches if work.stage == STEP
        )
        return sum(Prices(CARDS["gaudi2"]).seconds(step.recipes).values())

    assert step_seconds(80) < 1.01 * step_seconds(40)


@pytest.mark.slow
def test_gpt_oss_120b_fits_a_gaudi_2_with_four_sequences_of_32k(estimate):
    found, _ = estimate(config_of("gpt-oss-120b"), 4, lengths=(32_766, 2))
    assert found.fits and found.preemptions == 0 and found.kv_cache_tokens >= 4 * 2**15
    assert 65 < figure("GB of weights", found.memory_bytes.weights / 1e9) < 66


@pytest.mark.slow
@pytest.mark.stack("5")
@pytest.mark.parametrize("model", ["Qwen3-30B-A3B", "gpt-oss-120b"])
def test_ranks_hold_experts_in_the_layout_that_is_modelled_to_be_faster(model, estimate, monkeypatch):
    def rate():
        return estimate(config_of(model, num_hidden_layers=3), 8, lengths=(2048, 64), cards=8)[0].tokens_per_s

    chosen, favours = rate(), sharing.favours_whole_experts
    monkeypatch.setattr(sharing, "favours_whole_experts", lambda *args: not favours(*args))
    assert figure("the rate against the other layout's", chosen / rate()) > 1.02


@pytest.mark.slow
@pytest.mark.depends_on("stack", slow=True)
def test_a_step_of_qwen3_30b_moves_little_more_than_its_active_weights_and_their_copy(estimate):
    _, run = estimate(config_of("Qwen3-30B-A3B"), lengths=(300, 2))
    active = 2 * (3.3e9 - 151_936 * 2048)
    chosen = 2 * 48 * 8 * 3 * 2048 * 768  # written and read again
    moved = sum(kernel.bytes for kernel in kernels(run, STEP, SAMPLER))
    assert 1 < figure("bytes against the active weights", (moved - 2 * chosen) / active) < 1.2


@pytest.mark.slow
@pytest.mark.skipif(installed_version("optimum-habana") is None, reason="needs optimum-habana")
def test_the_constants_and_the_documented_errors_are_what_calibration_gives():
    script = [sys.executable, ROOT / "scripts/estimates/calibrate.py"]
    lines = subprocess.run(script, capture_output=True, text=True, check=True).stdout.splitlines()
    constants = [line.split(": fitted ")[1].split(", in use ") for line in lines if ": fitted " in line]
    assert len(constants) == 8
    assert all(float(fitted) == pytest.approx(float(used), rel=0.01) for fitted, used in constants)
    (held_out,) = (line for line in lines if line.startswith("Held out"))
    median, worst = map(float, re.findall(r"\d+\.\d+", held_out))
    assert median < 15 and worst < 2
    rows = [line for line in lines if line.startswith("| ") and "%" in line]
    assert len(rows) == 27 and set(rows) <= set((ROOT / "docs/estimate.md").read_text().splitlines())
