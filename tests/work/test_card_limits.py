"""What cards are reported to hold beside the cache, and the forms that their hot paths have precedent for."""

import random

import numpy as np
import pytest
import torch

from optimum_gen_hpu import Engine, SamplingParams, emulator
from optimum_gen_hpu.attention import functions, paged
from optimum_gen_hpu.attention.functions import WORKSPACE_BYTES
from optimum_gen_hpu.cache.layout import LayerShape
from optimum_gen_hpu.emulator.machine import streams
from optimum_gen_hpu.emulator.machine.emulated_device import device
from optimum_gen_hpu.emulator.observing import reported_forms
from optimum_gen_hpu.engine.memory import USABLE_SHARE, fit_pool, graph_allowance, pass_bytes
from optimum_gen_hpu.errors import Notices
from optimum_gen_hpu.execution.plans import Chunk, Prefill, Shape, Step, Tier
from optimum_gen_hpu.execution.prefill_shapes import tile_plan
from optimum_gen_hpu.models.backends.select import make_backend
from optimum_gen_hpu.runtime import bridge, kernels
from tests.support.counting import UNCAPTURED, Dispatched, figure
from tests.support.prompts import generate, random_prompts
from tests.support.real_sizes import HEADS, KV_BYTES, later_chunk, llama_8b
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


def test_a_step_with_shared_blocks_has_no_rank_above_four(tiny, ops, strict):
    runner = Engine(tiny("qwen3_moe"), max_batch_size=4, block_size=4)._core.runner
    ops.clear()
    runner.step(Step([], Shape(4, blocks=8, in_place=True, tiers=(Tier(2, 4), Tier(2, 2)))), UNCAPTURED)
    assert "hpu::sdpa_recomp_fwd" in {name for name, *_ in ops}
    assert max(result.dim() for *_, results in ops for result in results) == 4


def test_no_recipe_of_a_prefill_at_128k_outgrows_the_workspace(weightless, ops, monkeypatch):
    sizes = make_sizes(16, CONTEXT, 2048, 128, blocks=1024)
    runner = weightless(llama_8b(), sizes.cache_size)
    flush, recipes = device.flush, []

    def end_recipe():
        calls = [operands for name, operands, _ in ops if "sdpa" in name]
        recipes.append(sum(4 * call["q"].shape[:-1].numel() * call["k"].shape[-2] for call in calls))
        ops.clear()
        flush()

    monkeypatch.setattr(device, "flush", end_recipe)
    with emulator.measure():
        runner.prefill(later_chunk(sizes, 2048, CONTEXT), UNCAPTURED)
    assert 1 <= sum(recipes) / (2 * 4 * HEADS * 2048 * CONTEXT) < 1.02 and max(recipes) == WORKSPACE_BYTES


@pytest.mark.parametrize("width", [2048, 100])
def test_a_chunks_recipes_and_memory_do_not_follow_its_context(width, weightless):
    sizes = make_sizes(16, CONTEXT, 2048, 128, blocks=1024)
    runner = weightless(llama_8b(), sizes.cache_size)

    runner.logits_buffer(1)

    def run(plan):
        with emulator.measure() as work:
            before = emulator.counters()
            runner.prefill(plan, UNCAPTURED)
            return (emulator.counters() - before).compilations, work

    compiled, _ = run(Prefill([], later_chunk(sizes, width, CONTEXT).shape.compiled, is_last=True))
    later = [run(later_chunk(sizes, width, context)) for context in (2500, 11_111, 50_000, 100_000, CONTEXT)]
    assert compiled and [compilations for compilations, _ in later] == [0] * 5
    peaks = [work.peak_temporaries for _, work in later]
    assert figure("MB at 100,000 tokens", peaks[3] / 1e6) * 1e6 <= 1.001 * peaks[2] >= peaks[4]


def test_warm_up_at_128k_has_few_prefill_shapes_with_little_padding():
    shapes = make_sizes(16, CONTEXT, 2048, 128).prefill_shapes
    assert figure("prefill shapes", len(list(shapes.all_shapes()))) <= 80
    rng, ratios = random.Random(0), []
    for _ in range(2000):
        start, count = int(CONTEXT ** rng.uniform(0.6, 1)), rng.randint(256, 2048)
        shape = shapes.shape([Chunk(0, [], [0] * count, start)])
        keys = sum(run.keys * run.tiles for run in tile_plan(shape, None, CONTEXT).runs) + shape.width
        ratios.append((shape.width / count, keys / (start + count)))
    tokens, keys = np.mean(ratios, 0)
    assert figure("tokens against need", tokens) * figure("keys against need", keys) <= 1.25


def test_tiles_in_recipes_of_their_own_give_the_same_tokens(tiny, stock, strict, monkeypatch):
    monkeypatch.setattr(functions, "WORKSPACE_BYTES", 20_000)
    prompts = random_prompts(150, 70)
    for family in ("llama", "mistral", "gemma2"):
        model = tiny(family)
        found = generate(model, prompts, max_new_tokens=3, prefill_chunk_size=50)
        assert found == stock.solo(model, prompts, max_new_tokens=3)


@pytest.mark.parametrize("most", [8, 100, 200, 1000])
def test_a_gather_stays_within_its_limit_even_if_one_line_exceeds_it(most, monkeypatch):
    monkeypatch.setattr(kernels, "LARGEST_GATHER_BYTES", most)
    source, index = torch.arange(7 * 30.0).view(7, 2, 5, 3), torch.tensor([6, 0, 3, 3, 1])
    with Dispatched() as ops:
        taken = kernels.take_lines(source, index)
    assert torch.equal(taken, source[index])
    sizes = [args[0][0].nbytes * len(args[2]) for name, args, _ in ops.calls if name == "index_select"]
    assert max(sizes) <= most and sum(sizes) == taken.nbytes


@pytest.mark.depends_on("mode", slow=True)
@pytest.mark.parametrize("family", ["llama", "granitemoehybrid"])
def test_gathers_in_parts_give_the_same_tokens(family, tiny, stock, strict, monkeypatch):
    monkeypatch.setattr(kernels, "LARGEST_GATHER_BYTES", 2000)
    model, prompts = tiny(family), random_prompts(37, 20, 5)
    engine = Engine(model, max_batch_size=2, max_model_len=64, block_size=32, prefill_chunk_size=16)
    found = [output.token_ids for output in engine.generate(prompts, greedy(4, ignore_eos=True))]
    assert found == stock.solo(model, prompts, max_new_tokens=4, eos_token_id=None)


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
    sizes = fit_pool(backend, make_sizes(16, CONTEXT, 2048, 128).for_model(backend, Notices()), None, free)
    figure("tokens in the pool", sizes.blocks * 128)
    left = USABLE_SHARE * free - sizes.blocks * 128 * 32 * KV_BYTES
    largest_graph = sizes.blocks * 32 * 20 * 2**10
    layer = backend.layer_bytes(2048) + 2**15 * KV_BYTES  # with the largest tile
    assert sizes.max_length == CONTEXT and left >= pass_bytes(backend, sizes)
    assert figure("GiB beside it", left / GIB) * GIB > WORKSPACE_BYTES + 2 * largest_graph + 2 * layer
    assert (
        2 * largest_graph < graph_allowance(backend, sizes, free, None) < left - WORKSPACE_BYTES - 2 * layer
    )


def test_graphs_that_keep_more_than_their_room_are_dropped(tiny, stock, runtime, monkeypatch, caplog):
    if runtime.mode != "lazy":
        pytest.skip("compiled regions keep nothing")
    monkeypatch.setattr("optimum_gen_hpu.engine.memory._MOST_CAPTURED_TOKENS", 0)  # so only steps count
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
@pytest.mark.parametrize(("room", "fused"), [(1, False), (2, False), (2, True), (3, False), (3, True)])
def test_what_is_not_finite_in_a_block_reaches_its_row_and_no_other(room, fused, part, poison, dtype):
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(3, 4, 2, 8, generator=generator).abs().to(dtype)
    cache = torch.randn(2, 6, 2, 4, 8, generator=generator).to(dtype)
    owners = torch.tensor([0, 1, 0, 2, 3, 1])  # the fifth block is padding
    readers = torch.full((6, room + 1), 3).scatter(1, owners[:, None] * (room == 3), owners[:, None])[
        :, :room
    ]
    blocks = paged.BlockList(slice(6), torch.zeros(6, dtype=torch.long), readers)
    readers = paged.Readers.of(blocks, torch.full((3, 2), 9), torch.arange(4), LayerShape(2, 8, 8, dtype))

    def attend():
        scoring = functions.Scoring(0.3, fused, fuses_partials=fused)
        found = paged.attend_to_blocks(
            query, readers, lambda i: functions.Stored.plain(cache[i]), False, scoring
        )
        return paged.combine_blocks([found], None)

    clean = attend()
    cache[part, 4:] = poison
    found = attend()
    assert (
        torch.equal(found[[0, 2]], clean[[0, 2]]) and clean.isfinite().all() and not found[1].isfinite().any()
    )
