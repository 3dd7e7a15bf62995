"""One model of each kind against stock, and in the slow run every architecture."""

import random

import peft
import pytest
import torch

import optimum_gen_hpu
from optimum_gen_hpu import Engine, emulator
from optimum_gen_hpu.models.moe.layouts import find_moe_layers
from tests.support import sweep
from tests.support.models import load
from tests.support.prompts import generate, random_prompts, verified
from tests.support.traffic import assert_equal_solo_runs, greedy, random_traffic

pytestmark = [pytest.mark.classes("transformers"), pytest.mark.depends_on("mode", "stack", slow=True)]

IS_V5 = sweep.STACK == "5"
KINDS = ["qwen3_moe", "gpt_oss", "deepseek_v2", "deepseek_v3", "mamba", "lfm2", "granitemoehybrid"]
KINDS += ["marian", "mvp"]  # they take their positions from the cache's length
if IS_V5:
    KINDS += ["llama4_text", "gemma4_text", "qwen3_5_text", "minimax_m3_vl_text"]
else:
    KINDS += ["qwen2_moe", "granitemoe"]
NAMED = [
    *KINDS,
    "gemma3",
    "mixtral",
    "mamba2",
    *(
        ["gemma4", "llama4", "qwen3_5", "qwen3_next", "deepseek_v32", "deepseek_v4", "glm_moe_dsa", "qwen4"]
        if IS_V5
        else []
    ),
]
HYBRID = "qwen3_5_text" if IS_V5 else "bamba"
FULL = {"max_new_tokens": 6, "eos_token_id": None}


@pytest.mark.depends_on("stack")
@pytest.mark.slow_except("qwen3_moe", "deepseek_v3", "granitemoehybrid", "gemma4_text", "marian")
@pytest.mark.parametrize("family", KINDS)
def test_one_model_of_each_kind_equals_stock(family, stock, caplog):
    assert sweep.examine(family, stock, thorough=False) == sweep.read_table()[family]
    assert "your code" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("family", sweep.FAMILIES)
def test_no_architecture_is_admitted_and_wrong(family, stock):
    result = sweep.examine(family, stock)
    assert result == sweep.read_table().get(family, result)  # a newer transformers has more


@pytest.mark.depends_on("stack")
def test_the_table_has_the_named_families_and_enough_others():
    captured = {family for family, result in sweep.read_table().items() if result.startswith("Captured")}
    assert captured >= set(NAMED) and len(captured) >= (165 if IS_V5 else 50)


@pytest.mark.stack("5")  # 4.55 has no Dory
def test_loops_that_share_one_cache_are_delegated(tiny, stock):
    model, prompts = tiny("dory", recurrent_kv_cache_mode="last_loop"), random_prompts(9)
    assert generate(model, prompts, **FULL) == stock.solo(model, prompts, **FULL)
    assert "last loop" in model.generation_stats.delegated


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3"])
def test_only_the_latent_is_cached(family, tiny):
    engine = Engine(tiny(family), max_batch_size=1, max_model_len=128)
    assert engine.stats.cache_bytes == 128 * 2 * (8 + 8) * 4  # two layers of a latent and a rotated key


@pytest.mark.stack("5")  # 4.55 has no Gemma 4
def test_layers_that_share_keys_and_values_store_none(tiny):
    engine = Engine(tiny("gemma4_text"), max_batch_size=1, max_model_len=128)
    assert engine.stats.cache_bytes == 128 * 2 * 2 * (8 + 16) * 4  # the first two of four layers


@pytest.mark.depends_on("stack")
@pytest.mark.parametrize(
    ("family", "target"), [("deepseek_v3", "kv_b_proj"), *([] if IS_V5 else [("qwen3_moe", "up_proj")])]
)
def test_an_adapter_on_a_weight_that_we_would_read_directly_is_applied(family, target, stock, device):
    def adapted(path):
        torch.manual_seed(0)
        return peft.get_peft_model(
            load(path), peft.LoraConfig(target_modules=[target], init_lora_weights=False)
        ).eval()

    path, (prompt,) = stock.tiny(family), random_prompts(9)

    def own_tokens():
        return (
            adapted(path)
            .generate(input_ids=torch.tensor([prompt]), max_new_tokens=6, eos_token_id=None)[:, 9:]
            .tolist()
        )

    expected = stock.run(own_tokens)
    model = optimum_gen_hpu.enable(adapted(path).to(device))
    assert generate(model, [prompt], **FULL) == expected != stock.solo(path, [prompt], **FULL)
    assert model.generation_stats.delegated is None


@pytest.mark.parametrize(
    "family",
    [HYBRID, *(pytest.param(name, marks=pytest.mark.slow) for name in ["granitemoehybrid", "lfm2", "mamba"])],
)
@pytest.mark.usefixtures("restless_drafts")
def test_recurrent_states_survive_random_traffic(family, tiny, stock):
    model = tiny(family)
    sizes = {"max_model_len": 72, "block_size": 4, "prefill_chunk_size": 24}
    one_sequence = Engine(model, max_batch_size=1, **sizes)._core.sizes
    pool = one_sequence.blocks * one_sequence.page_bytes or None
    engine = Engine(model, max_batch_size=4, kv_cache_bytes=pool, prompt_lookup_num_tokens=3, **sizes)
    served = random_traffic(engine, random.Random(1), ticks=80, stems=(8, 17))
    assert_equal_solo_runs(served, model, stock)
    assert engine.stats.preemptions > 0 or pool is None
    assert engine.stats.draft_tokens > 0


@pytest.mark.depends_on("stack")
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("lfm2", {"conv_bias": True, "conv_L_cache": 4}),
        ("mamba2", {"n_groups": 2, "use_bias": True, "use_conv_bias": False}),
        ("granitemoehybrid", {"position_embedding_type": "rope", "attention_multiplier": 0.2}),
        ("granitemoehybrid", {"layer_types": ["attention"] * 4}),
    ],
)
def test_recurrent_layers_with_other_settings_equal_stock(family, changes, tiny, stock):
    model, prompts = tiny(family, **changes), random_prompts(21, 5)
    assert generate(model, prompts, prefill_chunk_size=8, **FULL) == stock.solo(model, prompts, **FULL)
    assert model.generation_stats.delegated is None


@pytest.mark.depends_on("stack")
def test_a_limit_on_the_time_step_is_captured_where_stock_always_applies_it(tiny, stock):
    """transformers 5 leaves it out of its steps, so a preempted sequence would come back changed."""
    model, prompts = tiny("mamba2", time_step_limit=(0.02, 0.3)), random_prompts(21)
    options = FULL if IS_V5 else FULL | {"prefill_chunk_size": 8}
    assert generate(model, prompts, **options) == stock.solo(model, prompts, **FULL)
    refusal = "its logits on our cache differ from those of its own forward pass"
    assert model.generation_stats.delegated == (refusal if IS_V5 else None)


MIXERS = [
    ("lfm2", "model.layers.0.conv", "slow_forward", "conv"),
    ("bamba", "model.layers.0.mamba", "torch_forward", "conv1d"),
    ("mamba", "backbone.layers.1.mixer", "slow_forward", "conv1d"),
    ("mamba2", "backbone.layers.1.mixer", "torch_forward", "conv1d"),
]


@pytest.mark.stack("4.55")  # on 5, the layers run their own code
@pytest.mark.usefixtures("as_hub_code")
@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize(("family", "path", "method", "conv"), MIXERS)
def test_a_users_code_in_a_recurrent_layer_is_never_passed_over(
    family, path, method, conv, on_class, tiny, monkeypatch
):
    model = verified(tiny(family).to(torch.bfloat16))  # 16 bits could hide a layer that forgets its state
    mixer = model.get_submodule(path)
    own, widths = getattr(type(mixer), method), []

    def patched(module, states, *args):
        if module is mixer:
            widths.append(states.shape[1])
        return own(module, states, *args)

    if on_class:
        monkeypatch.setattr(type(mixer), method, patched)
    else:
        setattr(mixer, method, patched.__get__(mixer))
    generate(model, random_prompts(11), **FULL)
    assert widths[-6:] == [11, 1, 1, 1, 1, 1] and model.generation_stats.delegated
    if family.startswith("mamba") and not on_class:  # the other layers still keep their states
        assert "`backbone.layers.1` has been changed" in model.generation_stats.delegated


@pytest.mark.stack("4.55")  # on 5, the layers run their own code
@pytest.mark.usefixtures("as_hub_code")
@pytest.mark.parametrize(("family", "path", "method", "conv"), MIXERS)
def test_a_hook_on_a_recurrent_layers_convolution_runs(family, path, method, conv, tiny):
    model, widths = tiny(family), []
    model.get_submodule(f"{path}.{conv}").register_forward_pre_hook(lambda _, x: widths.append(x[0].shape[2]))
    generate(model, random_prompts(11), **FULL)
    assert widths[-1] == 11 and model.generation_stats.delegated


def test_a_recurrent_state_has_one_size_and_one_graph_at_any_length(tiny, stock):
    model = tiny("mamba")
    for prompts in (random_prompts(3, 9), random_prompts(250, 9)):
        assert generate(model, prompts, **FULL) == stock.solo(model, prompts, **FULL)
    assert model.generation_stats.graphs_held == 1
    assert len({Engine(model, max_model_len=length).stats.cache_bytes for length in (64, 10**5)}) == 1


def test_a_nan_in_a_recurrent_state_does_not_reach_the_slots_next_sequence(tiny, stock):
    model, prompts = tiny(HYBRID), [[5, 6, 7], [8, 9, 10, 11]]
    expected = stock.solo(model, prompts[1:], **FULL)
    model.get_input_embeddings().weight.data[6] = float("nan")
    spoilt, clean = Engine(model, max_batch_size=1).generate(prompts, greedy(6, ignore_eos=True))
    assert spoilt.finish_reason == "error" and [clean.token_ids] == expected


@pytest.mark.slow_except("qwen3_moe")
@pytest.mark.emulator
@pytest.mark.parametrize("family", ["qwen3_moe", "mamba", *(["gemma4_text"] if IS_V5 else [])])
def test_the_ops_that_are_compiled_barely_grow_with_depth(family, tiny, runtime):
    def ops_compiled(layers):
        kinds = {
            "layer_types": ["sliding_attention", "full_attention"] * (layers // 2),
            "vocab_size_per_layer_input": 200,
        }
        changes = {"num_hidden_layers": layers, "vocab_size": 96 + layers, "hidden_size": 32 + layers}
        model = verified(tiny(family, **changes, **(kinds if family == "gemma4_text" else {})))
        with emulator.measure() as work:
            generate(model, random_prompts(40, 40), max_new_tokens=2)
        return work.ops_compiled

    assert ops_compiled(16) < 1.25 * ops_compiled(8)


@pytest.mark.stack("5")  # 4.55 has no Gemma 4
def test_embeddings_are_delegated_where_the_layers_need_ids(tiny, stock):
    model, prompts = tiny("gemma4_text"), random_prompts(5)
    embeds = model.get_input_embeddings()(torch.tensor(prompts).to(model.device)).detach()
    assert model.generate(inputs_embeds=embeds, **FULL).tolist() == stock.solo(model, prompts, **FULL)
    assert "`inputs_embeds`" in model.generation_stats.delegated


def test_the_bridges_class_for_parameters_keeps_the_expert_op(tiny):
    """In lazy mode, Intel's bridge changes the class of every parameter that is read."""
    model = tiny("mixtral")
    wrapper = type("HabanaParameterWrapper", (torch.nn.Parameter,), {})
    for weight in model.parameters():
        weight.__class__ = wrapper
    assert [block.experts().kernel() is not None for block in find_moe_layers(model)] == [True, True]
