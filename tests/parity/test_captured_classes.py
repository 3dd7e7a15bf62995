"""optimum-habana's classes with experts, latents, recurrent states or a vision tower run in the step."""

import pytest
import torch

import optimum_gen_hpu
from optimum_gen_hpu.models.backends import select
from tests.support.models import load
from tests.support.prompts import generate, random_prompts
from tests.support.scripts import INPUTS, SCRIPTS, script

pytestmark = [pytest.mark.classes("gaudi"), pytest.mark.emulator, pytest.mark.usefixtures("says_hpu")]

COMMON = ["qwen3_moe", "gpt_oss", "deepseek_v2", "deepseek_v3", "gemma3", "mamba", "llava", "qwen2_5_vl"]
OTHERS = [
    "qwen2_moe",
    "falcon_mamba",
    "gptj",
    "codegen",
    "xglm",
    "persimmon",
    "idefics2",
    "llava_next",
    "qwen2_vl",
]
FULL = {"max_new_tokens": 8, "eos_token_id": None}


@pytest.mark.slow_except("qwen3_moe", "deepseek_v3", "mamba", "llava")
@pytest.mark.parametrize(
    "family", [*COMMON, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
def test_text_is_captured_and_equals_stock(family, wrapped, stock):
    model, prompts = optimum_gen_hpu.enable(wrapped(family)), random_prompts(11, 3)
    assert generate(model, prompts, **FULL) == stock.solo(model, prompts, **FULL)
    assert (model.generation_stats.delegated, model.generation_stats.graph_replays) == (None, 6)


def test_gemma_3s_wrapper_takes_text_as_it_did_without_us(wrapped):
    expected, _ = script(wrapped("gemma3"), ignore_eos=True)
    model = optimum_gen_hpu.enable(wrapped("gemma3"))
    assert script(model, ignore_eos=True)[0] == expected and model.generation_stats.delegated is None


def test_experts_in_an_hpu_graph_replay_and_wait_as_seldom_as_without_us(wrapped, monkeypatch):
    options = {"max_new_tokens": 16, "ignore_eos": True}
    expected, without = script(wrapped("qwen3_moe"), **options)
    monkeypatch.setattr(select, "_passed", {})
    model = optimum_gen_hpu.enable(wrapped("qwen3_moe"))
    _, first = script(model, **options)
    assert model.generation_stats.graph_replays == without.replays == 14
    rows, later = script(model, **options)
    print(f"without: {without}\nfirst call: {first}\nsecond call: {later}")
    assert rows == expected and later.blocking_syncs <= without.blocking_syncs
    # Verification waits for the device a few times, and never once for each layer or token.
    assert first.blocking_syncs <= later.blocking_syncs + 16


@pytest.mark.slow_except("qwen3_moe")
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe"])
@pytest.mark.parametrize("name", ["kernels", "kept-cache", "dynamic"])
def test_a_working_script_still_works(family, name, wrapped):
    options = SCRIPTS[name] | {"ignore_eos": True}
    assert (
        script(optimum_gen_hpu.enable(wrapped(family)), **options)[0] == script(wrapped(family), **options)[0]
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2_moe", {"use_flash_attention": True}),
        ("qwen3_moe", {"stopping_criteria": [lambda ids, scores, token_idx, **_: ids[:, 0] == 200]}),
    ],
)
def test_a_call_that_only_its_loop_takes_stays_there(family, options, wrapped, stock, caplog):
    model = optimum_gen_hpu.enable(wrapped(family))
    assert script(model, ignore_eos=True, **options)[0] == stock.generate(model, **INPUTS, **FULL).tolist()
    assert "runs in optimum-habana's own loop" in caplog.text


@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 2, "prefill_chunk_size": 4}])
@pytest.mark.usefixtures("restless_drafts")
def test_a_subclass_keeps_its_own_forward_pass(options, stock, device):
    model, prompts = load(stock.tiny("llama")).to(device), random_prompts(7)
    scale = torch.linspace(-1, 1, 96).to(device)

    class Own(type(model)):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = output.logits * scale
            return output

    model.__class__ = Own
    same = [lambda ids, scores: scores * torch.linspace(-1, 1, 96)]
    expected = stock.solo(model, prompts, logits_processor=same, **FULL)
    assert generate(optimum_gen_hpu.enable(model), prompts, **FULL, **options) == expected
    assert model.generation_stats.delegated is None


def negating(method):
    return lambda *args: -method(*args)


def on_the_module(model):
    mlp = model.model.layers[1].mlp
    mlp.pre_mlp_forward = negating(mlp.pre_mlp_forward)


def in_a_subclass(model):
    mlp = model.model.layers[1].mlp
    mlp.__class__ = type("Own", (type(mlp),), {"pre_mlp_forward": negating(type(mlp).pre_mlp_forward)})


def with_another_norm(model):
    norm = torch.nn.LayerNorm(model.config.hidden_size, device=model.device)
    norm.bias.data.fill_(1)
    model.model.norm = norm


@pytest.mark.parametrize(
    ("family", "change", "is_captured"),
    [
        ("llama", on_the_module, True),
        ("llama", in_a_subclass, True),
        ("llama", with_another_norm, True),
        ("qwen3_moe", with_another_norm, False),
    ],
)
def test_a_change_outside_a_forward_method_is_kept(family, change, is_captured, stock, device):
    model = load(stock.tiny(family)).to(device)
    change(model)
    expected, _ = script(model, ignore_eos=True)
    assert expected != stock.generate(model, **INPUTS, **FULL).tolist()
    assert script(optimum_gen_hpu.enable(model), ignore_eos=True)[0] == expected
    assert (model.generation_stats.delegated is None) == is_captured
