"""Experts, latents and recurrent states at real sizes, on meta tensors."""

import contextlib

import pytest
import torch
import transformers

from optimum_gen_hpu import emulator
from optimum_gen_hpu.engine.memory import pass_bytes
from optimum_gen_hpu.execution.plans import CacheSize, Prefill, Shape
from optimum_gen_hpu.models.backends.base import Speedup
from optimum_gen_hpu.models.moe.forms import mix
from optimum_gen_hpu.models.moe.layouts import find_moe_layers
from optimum_gen_hpu.runtime.experts import Routing
from tests.support.counting import UNCAPTURED, figure, step_work
from tests.support.real_sizes import later_chunk
from tests.support.simulation import make_sizes
from tests.support.spying import spy

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers")]

# transformers' defaults are these models' shapes.
MIXTRAL_8X7B = "mixtral", {}
QWEN3_30B = "qwen3_moe", {"head_dim": 128}
GPT_OSS_120B = "gpt_oss", {}
DEEPSEEK_V3 = "deepseek_v3", {"first_k_dense_replace": 0, "max_position_embeddings": 2**17}


def one_layer(family, changes):
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=1, **changes)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16).eval()


def expert_need(model, tokens):
    """FLOPs and bytes of the routed experts, if the routes reach as many of them as they can."""
    (block,) = find_moe_layers(model)
    count = block.experts().count
    routed = [weight for name, weight in model.named_parameters() if ".experts." in name]
    each = sum(weight.numel() for weight in routed) / count
    routes = tokens * model.config.num_experts_per_tok
    return 2 * routes * each, 2 * min(routes, count) * each


@pytest.mark.parametrize("tokens", [1, 32, 2048])
@pytest.mark.parametrize(
    "shape", [MIXTRAL_8X7B, QWEN3_30B, GPT_OSS_120B, DEEPSEEK_V3], ids=lambda shape: shape[0]
)
def test_expert_work_follows_the_experts_chosen(shape, tokens, weightless, monkeypatch):
    if shape is GPT_OSS_120B:  # on a Gaudi 2 it takes the static form, which the next test prices
        monkeypatch.setenv("OPTIMUM_GEN_HPU_EMULATED_CARD", "gaudi3")
    model = one_layer(*shape)
    runner = weightless(model, CacheSize(32, 2048))
    runner.backend.turned_off.add(Speedup.EXPERT_PRODUCTS)  # so that every size takes the op
    block, works = find_moe_layers(model)[0].module, []
    mlp = next(module for module in model.model.layers[0].children() if block in module.modules())
    measuring = contextlib.ExitStack()
    mlp.register_forward_pre_hook(spy(lambda *_: works.append(measuring.enter_context(emulator.measure()))))
    mlp.register_forward_hook(spy(lambda *_: measuring.close()))
    if tokens == 2048:
        runner.prefill(Prefill([], Shape(1, tokens), is_last=False), UNCAPTURED)
    else:
        step_work(runner, Shape(tokens, length=128))
    flops, moved = expert_need(model, tokens)
    shared = sum(weight.numel() for name, weight in mlp.named_parameters() if "shared" in name)
    assert 0.99 <= figure("FLOPs against need", works[0].matrix_flops / (flops + 2 * tokens * shared)) <= 1.2
    assert 0.99 <= figure("bytes against need", works[0].bytes_moved / (moved + 2 * shared)) <= 1.2


@pytest.mark.parametrize(
    ("tokens", "most_flops", "most_bytes"), [(1, 1.01, 3.1), (32, 32.1, 3.1), (2048, 2.1, 6.5)]
)
def test_what_the_static_form_costs(tokens, most_flops, most_bytes):
    model = one_layer(*GPT_OSS_120B)
    with emulator.measure() as work, torch.device("meta"), torch.no_grad():
        weights = torch.empty(tokens, 4, dtype=torch.bfloat16)
        routing = Routing(weights.new_empty(tokens, 2880), torch.empty(tokens, 4, dtype=torch.long), weights)
        mix(find_moe_layers(model)[0].experts(), routing, use_kernel=False)
    flops, moved = expert_need(model, tokens)
    assert figure("FLOPs against need", work.matrix_flops / flops) <= most_flops
    assert figure("bytes against need", work.bytes_moved / moved) <= most_bytes


def test_a_step_reads_only_the_latent_and_the_headroom_covers_a_long_chunk(weightless):
    model = one_layer(*DEEPSEEK_V3)
    sizes = make_sizes(32, 2**17, 2048, 128, blocks=2048, query_heads=128, has_hpu_graphs=False)
    runner = weightless(model, sizes.cache_size)
    (shape,) = runner.backend.cache_shapes
    assert figure("bytes cached for each token and layer", shape.bytes_per_token) == (512 + 64) * 2
    short, long = (step_work(runner, Shape(32, blocks=blocks)) for blocks in (512, 1024))
    flops = (long.matrix_flops - short.matrix_flops) / (512 * 128)
    needed = 2 * 128 * (576 + 512)
    # The product that adds a block's results and masses into each of the 32 rows.
    adding_up = 2 * 32 * 128 * (576 + 1) / 128
    figure("FLOPs against need", flops / needed)
    assert 1 <= (flops - adding_up) / needed <= 1.1
    moved = figure("bytes moved for each token", (long.bytes_moved - short.bytes_moved) / (512 * 128))
    assert moved < 128 * (192 + 128) * 2 / 3  # a third of what expanded keys and values hold
    with emulator.measure() as work:
        runner.prefill(later_chunk(sizes, 2048, 2**17), UNCAPTURED)
        step_work(runner, next(sizes.step_shapes.all_shapes(1)))
    assert work.peak_temporaries < pass_bytes(runner.backend, sizes)


@pytest.mark.parametrize("shape", [Shape(64, 32), Shape(1, 2048)])
def test_the_headroom_covers_mamba_2s_scan(shape, weightless):
    runner = weightless(one_layer("mamba2", {}), CacheSize(64, 2048))
    with emulator.measure() as work:
        runner.prefill(Prefill([], shape, is_last=False), UNCAPTURED)
    assert (
        figure("GiB", work.peak_temporaries / 2**30)
        < pass_bytes(runner.backend, make_sizes(64, 2048, 2048, 128, has_hpu_graphs=False)) / 2**30
    )


def test_a_recurrent_chunk_has_far_fewer_ops_than_tokens_times_a_step(weightless):
    model = one_layer("mamba", {"hidden_size": 2560})
    sizes = make_sizes(32, 2**17, 2048, 128, has_hpu_graphs=False)
    runner = weightless(model, CacheSize(32, 2**17))
    with emulator.measure() as work:
        runner.prefill(Prefill([], Shape(1, 2048), is_last=False), UNCAPTURED)
    assert figure("ops in a layer's recipe for 2,048 tokens", work.ops) < 2048
    assert work.peak_temporaries < pass_bytes(runner.backend, sizes)
