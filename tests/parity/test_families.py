"""The most common families against unpatched transformers, token for token and logit for logit."""

import re
from pathlib import Path

import pytest
import torch

import optimum_gen_hpu
from optimum_gen_hpu.compat.gaudi_backend import GaudiBackend
from optimum_gen_hpu.models.backends.select import make_backend
from tests.support.models import DECODERS, load
from tests.support.prompts import batch, generate, random_prompts

PROMPTS = random_prompts(11, 3, 18)
FULL = {"max_new_tokens": 10, "eos_token_id": None}
LOGITS = {"return_dict_in_generate": True, "output_logits": True}
TEXT_FAMILIES = [*DECODERS, "bart", "t5"]

LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [2.0, 4.0, 6.0, 8.0]}
VARIANTS = {
    "falcon-alibi": ("falcon", {"alibi": True, "multi_query": False, "parallel_attn": False}),
    "falcon-grouped": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon-40b": (
        "falcon",
        {"new_decoder_architecture": True, "num_kv_heads": 8, "num_attention_heads": 16},
    ),
    "phi-grouped": ("phi", {"num_key_value_heads": 2}),
    "mixtral-no-window": ("mixtral", {"sliding_window": None}),
    "gpt_bigcode-multihead": ("gpt_bigcode", {"multi_query": False}),
    "opt-projected": ("opt", {"word_embed_proj_dim": 16, "do_layer_norm_before": False}),
    "t5-gated": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "rope-linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "rope-dynamic": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    "rope-yarn": ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}),
    "rope-llama3": ("llama", {"rope_scaling": {**LLAMA3, "original_max_position_embeddings": 16}}),
    "rope-long": ("phi3", {"rope_scaling": LONGROPE, "original_max_position_embeddings": 40}),
}


def assert_equals_stock(model, stock):
    inputs = batch(PROMPTS, side="right" if model.config.is_encoder_decoder else "left")
    output = model.generate(**inputs, **FULL, **LOGITS)
    stats = model.generation_stats
    assert (stats.delegated, stats.graph_captures, stats.graph_replays) == (None, 1, 8)
    logits = torch.stack(output.logits, 1).cpu()
    for row, prompt in enumerate(PROMPTS):
        expected = stock.generate(model, **batch([prompt]), **FULL, **LOGITS)
        torch.testing.assert_close(logits[row], torch.cat(expected["logits"]), atol=2e-4, rtol=1e-4)
        assert output.sequences[row, -10:].tolist() == expected["sequences"][0, -10:].tolist()


@pytest.mark.depends_on("stack", "classes")
@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_family_equals_stock(family, tiny, stock, strict):
    assert_equals_stock(tiny(family), stock)


@pytest.mark.slow_except(
    "falcon-alibi", "falcon-grouped", "t5-gated", "rope-dynamic", "rope-yarn", "rope-long"
)
@pytest.mark.parametrize("name", VARIANTS)
def test_variant_equals_stock(name, tiny, stock, strict):
    family, config = VARIANTS[name]
    assert_equals_stock(tiny(family, **config), stock)


@pytest.mark.parametrize("family", ["gpt2", "llama", "opt", "falcon", "gpt_bigcode", "gpt_neox"])
def test_eager_attention_equals_stock(family, stock, device):
    model = load(stock.tiny(family), attn_implementation="eager").to(device)
    assert_equals_stock(optimum_gen_hpu.enable(model), stock)


@pytest.mark.slow_except("llama", "gemma2", "mixtral", "gpt2", "bloom", "t5")
@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_family_captures_prefill_and_runs_in_bfloat16(family, tiny, capture):
    model = tiny(family).to(torch.bfloat16)
    uncaptured = generate(model, PROMPTS, **{capture: False}, **FULL)
    generate(model, random_prompts(5, 9, 2), limit_hpu_graphs=False, **FULL)
    assert generate(model, PROMPTS, limit_hpu_graphs=False, **FULL) == uncaptured
    assert (model.generation_stats.graph_captures, model.generation_stats.graph_replays) == (0, 10)


@pytest.mark.classes("transformers")
@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_tiny_models_depend_on_context_and_order(family, stock):
    """Otherwise the tests above could pass with a wrong cache or wrong positions."""
    a, b, *rest = PROMPTS[0][-5:]
    first, changed, swapped = (
        stock.generate(stock.tiny(family), **batch([prompt]), **FULL, **LOGITS)["logits"][0]
        for prompt in ([a, b, *rest], [a + 1, b, *rest], [b, a, *rest])
    )
    assert (first - changed).abs().max() > 2e-3
    assert (first - swapped).abs().max() > 2e-3


def test_a_refused_family_goes_to_the_parent_and_says_why_once(tiny, stock, caplog):
    model = tiny("gpt_neo")
    for _ in range(2):
        assert generate(model, PROMPTS[:1], **FULL) == stock.solo(model, PROMPTS[:1], **FULL)
    assert "`window_size=6`" in model.generation_stats.delegated
    assert caplog.text.count("`window_size=6`") == 1


def test_rope_that_switches_frequencies_goes_to_the_parent_past_the_switch(tiny, stock):
    family, config = VARIANTS["rope-long"]
    model, long, short = tiny(family, **config), random_prompts(45), PROMPTS[:1]
    assert generate(model, long, **FULL) == stock.solo(model, long, **FULL)
    assert "rotary frequencies" in model.generation_stats.delegated
    assert generate(model, short, **FULL) == stock.solo(model, short, **FULL)
    assert model.generation_stats.delegated is None


@pytest.mark.slow
@pytest.mark.classes("gaudi")
def test_the_documented_classes_run_their_own_forward_pass(tiny, runtime):
    text = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()
    documented = re.findall(r"`(\w+)`", re.search(r"own forward pass runs for (.*?), with", text, re.S)[1])
    with runtime.launch():
        found = [name for name in DECODERS if isinstance(make_backend(tiny(name)), GaudiBackend)]
    assert found == documented
