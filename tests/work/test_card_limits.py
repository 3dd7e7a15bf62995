"""What cards are reported to hold beside the cache, and the forms that their hot paths have precedent for."""

import pytest
import torch

from optimum_gen_hpu import Engine, SamplingParams, emulator
from optimum_gen_hpu.attention import functions, paged
from optimum_gen_hpu.attention.functions import WORKSPACE_BYTES
from optimum_gen_hpu.emulator.machine import streams
from optimum_gen_hpu.emulator.machine.emulated_device import device
from optimum_gen_hpu.emulator.observing import reported_forms
from optimum_gen_hpu.engine.memory import USABLE_SHARE, fit_pool, graph_allowance, pass_bytes
from optimum_gen_hpu.execution.plans import Prefill, Shape
from optimum_gen_hpu.models.backends.select import make_backend
from optimum_gen_hpu.runtime import bridge
from tests.support.counting import UNCAPTURED, figure
from tests.support.prompts import generate, random_prompts
from tests.support.real_sizes import HEADS, KV_BYTES, llama_8b
from tests.support.simulation import make_sizes
from tests.support.traffic import greedy

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers")]

GIB = 2**30
CONTEXT = 2**17


@pytest.fixture
def ops(monkeypatch):
    """Each device op that the emulator observes: its name, its operands and its results."""
    seen, check = [], reported_forms.check
    monkeypatch.setattr(
        reported_forms,
        "check",
        lambda op, info, *rest: seen.append((info.name, *rest)) or check(op, info, *rest),
    )
    return seen


@pytest.mark.parametrize("drafts", [0, 2])
def test_steps_and_cut_offs_have_no_scatter_and_no_rank_above_four(drafts, tiny, ops, strict):
    engine = Engine(tiny("qwen3_moe"), max_batch_size=2, block_size=4, prompt_lookup_num_tokens=drafts)
    ops.clear()
    engine.generate(random_prompts(9, 5), SamplingParams(top_k=9, top_p=0.9, max_tokens=3, ignore_eos=True))
    names = {name for name, *_ in ops}
    assert {"index_reduce", "hpu::mixture_of_experts"} <= names
    assert not names & {"scatter_add", "scatter_reduce", "sin", "cos"}
    assert max(result.dim() for *_, results in ops for result in results) == 4


def test_no_recipe_of_a_prefill_at_128k_outgrows_the_workspace(weightless, ops, monkeypatch):
    runner = weightless(llama_8b(), make_sizes(16, CONTEXT, 2048, 128, blocks=1024).cache_size)
    flush, recipes = device.flush, []

    def end_recipe():
        calls = [operands for name, operands, _ in ops if name == "hpu::fused_sdpa"]
        recipes.append(sum(4 * call["q"].shape[:3].numel() * call["k"].shape[2] for call in calls))
        ops.clear()
        flush()

    monkeypatch.setattr(device, "flush", end_recipe)
    with emulator.measure():
        before = emulator.counters()
        runner.prefill(Prefill([], Shape(1, 2048, CONTEXT), is_last=True), UNCAPTURED)
    assert sum(recipes) == 2 * 4 * HEADS * 2048 * CONTEXT and max(recipes) == WORKSPACE_BYTES
    assert (emulator.counters() - before).compilations < 12  # the 16 tiles share one


def test_tiles_in_recipes_of_their_own_give_the_same_tokens(tiny, stock, strict, monkeypatch):
    monkeypatch.setattr(functions, "WORKSPACE_BYTES", 20_000)
    prompts = random_prompts(150, 70)
    for family in ("llama", "mistral", "gemma2"):
        model = tiny(family)
        found = generate(model, prompts, max_new_tokens=3, prefill_chunk_size=50)
        assert found == stock.solo(model, prompts, max_new_tokens=3)


@pytest.mark.parametrize(("width", "waits"), [(32, 0), (2048, 7)])
def test_the_host_stays_two_large_layers_ahead_at_most(width, waits, weightless, monkeypatch):
    runner = weightless(llama_8b(layers=8), make_sizes(1, 2048, 2048, 128).cache_size)
    synchronize, waited = streams.Event.synchronize, []
    monkeypatch.setattr(streams.Event, "synchronize", lambda event: waited.append(synchronize(event)))
    monkeypatch.setattr(runner.backend, "repeated_layers", {})
    with emulator.measure():
        before = emulator.counters()
        runner.prefill(Prefill([], Shape(1, width), is_last=False), UNCAPTURED)
    assert len(waited) == waits and (emulator.counters() - before).blocking_syncs == 0


@pytest.mark.usefixtures("weightless")
def test_the_pool_leaves_room_for_workspace_graphs_and_layers_at_128k():
    model = llama_8b(layers=32)
    backend = make_backend(model)
    free = int(94.6 * GIB) - sum(weight.nbytes for weight in model.parameters())
    sizes = fit_pool(backend, make_sizes(16, CONTEXT, 2048, 128), None, free)
    figure("tokens in the pool", sizes.blocks * 128)
    left = USABLE_SHARE * free - sizes.blocks * 128 * 32 * KV_BYTES
    largest_graph = sizes.blocks * 32 * 20 * 2**10
    layer = backend.layer_bytes(2048) + CONTEXT * KV_BYTES
    assert sizes.max_length == CONTEXT and left >= pass_bytes(backend, sizes)
    assert figure("GiB beside it", left / GIB) * GIB > WORKSPACE_BYTES + 2 * largest_graph + 2 * layer
    assert (
        2 * largest_graph < graph_allowance(backend, sizes, free, None) < left - WORKSPACE_BYTES - 2 * layer
    )


def test_graphs_that_keep_more_than_their_room_are_dropped(tiny, stock, runtime, monkeypatch, caplog):
    if runtime.mode != "lazy":
        pytest.skip("compiled regions keep nothing")
    model = tiny()
    engine = Engine(model, max_batch_size=4, block_size=4)
    graphs = engine._core.runner.graphs
    each = int(graphs.byte_limit / 2.5)
    monkeypatch.setattr(bridge.hpu, "memory_allocated", lambda: each * emulator.counters().captures)
    for rows in (4, 2, 1, 4):
        prompts = random_prompts(*[9] * rows, seed=rows)
        outputs = engine.generate(prompts, greedy(3, ignore_eos=True))
        assert [output.token_ids for output in outputs] == stock.solo(
            model, prompts, max_new_tokens=3, eos_token_id=None
        )
    assert (engine.stats.graph_captures, engine.stats.graphs_held) == (4, 2)
    assert caplog.text.count("some are dropped") == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("part", [0, 1])
def test_what_is_not_finite_in_a_block_reaches_its_row_and_no_other(part, poison, dtype):
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(3, 4, 2, 8, generator=generator).abs().to(dtype)
    cache = torch.randn(2, 6, 2, 4, 8, generator=generator).to(dtype)
    owners = torch.tensor([0, 1, 0, 2, 3, 1])  # the fifth block is padding
    members = (owners == torch.arange(3)[:, None]).float()
    blocks = paged.BlockList(slice(6), owners, owners.clamp(max=2), torch.ones(6, 2, 4) > 0, members)

    def attend():
        stored = [functions.Stored.plain(states) for states in cache]
        return paged.attend_to_blocks(query, stored, blocks, functions.Scoring(0.3, fused=False))

    clean = attend()
    cache[part, 4:] = poison
    found = attend()
    assert torch.equal(found[[0, 2]], clean[[0, 2]]) and clean.isfinite().all() and found[1].isnan().all()
