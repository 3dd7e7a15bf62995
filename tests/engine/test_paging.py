"""The engine on a pool that is far too small, against unpatched transformers."""

import dataclasses
import math
import random

import pytest

from optimum_gen_hpu import Engine, SamplingParams, emulator
from optimum_gen_hpu.cache.allocator import Allocator
from optimum_gen_hpu.engine.memory import USABLE_SHARE, pass_bytes
from optimum_gen_hpu.models.backends.select import make_backend
from tests.support import heads
from tests.support.models import DECODERS, load
from tests.support.prompts import random_prompts
from tests.support.spying import spy
from tests.support.traffic import (
    assert_accounted_for,
    assert_equal_solo_runs,
    drain,
    greedy,
    random_traffic,
    small_engine,
)

pytestmark = [pytest.mark.classes("transformers"), pytest.mark.depends_on("mode", "stack", slow=True)]


@pytest.mark.slow_except("gemma2")
@pytest.mark.parametrize(
    ("family", "block_size", "drafts"),
    [("gemma2", 3, 2), ("bloom", 5, 3)],
)
@pytest.mark.usefixtures("restless_drafts")
def test_random_traffic_in_a_tiny_pool_equals_solo_runs(family, block_size, drafts, tiny, stock):
    run_in_a_tiny_pool(tiny(family), family, block_size, stock, prompt_lookup_num_tokens=drafts)


@pytest.mark.stack("5")
@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "mellum"])
@pytest.mark.usefixtures("restless_drafts")
def test_a_prediction_head_drafts_as_in_transformers_under_random_traffic(family, stock, device):
    """If one text alone differs, look for two experts that its router scores the same, to seven digits."""
    path = heads.checkpoint(stock, family)
    with heads.watching_drafts() as seen:
        run_in_a_tiny_pool(load(path).to(device), 0, 4, stock, use_mtp=True, kv_offload_bytes=2**15)
    heads.assert_drafts_as_stock(seen, path, stock, at_least=100)


@pytest.mark.parametrize("is_warm", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_short_run_of_random_traffic_equals_solo_runs(is_warm, tiny, stock, strict):
    """It has few shapes, so that eager mode can afford it too."""
    model = tiny(num_hidden_layers=1)
    engine = small_engine(model, 7, 8, max_batch_size=2, max_model_len=56, prefill_chunk_size=32)
    if is_warm:
        engine.warmup(progress=False)
    served = random_traffic(engine, random.Random(0), ticks=40, stems=(3, 4, 5))
    assert_equal_solo_runs(served, model, stock)
    assert engine.stats.preemptions > 0
    assert_accounted_for(engine)


@pytest.mark.slow
@pytest.mark.usefixtures("restless_drafts")
def test_random_traffic_in_a_tiny_pool_equals_solo_runs_after_warm_up(tiny, stock):
    run_in_a_tiny_pool(tiny("gemma2"), "gemma2", 8, stock, is_warm=True, prompt_lookup_num_tokens=1)


@pytest.mark.slow
@pytest.mark.parametrize("family", DECODERS)
def test_every_family_under_random_traffic_in_a_tiny_pool(family, tiny, stock):
    rng = random.Random(family)
    block_size, drafts = rng.choice([1, 2, 7, 16]), rng.choice([0, 1, 5])
    run_in_a_tiny_pool(tiny(family), family, block_size, stock, prompt_lookup_num_tokens=drafts)


def run_in_a_tiny_pool(model, seed, block_size, stock, is_warm=False, **settings):
    # The smallest pool has room for a chunk beside a window. With a long chunk, no row would be preempted.
    has_windows = any(shape.window for shape in make_backend(model).cache_shapes)
    engine = small_engine(
        model,
        -(-96 // block_size),
        block_size,
        max_batch_size=5,
        max_model_len=96,
        prefill_chunk_size=8 if has_windows else 40,
        **settings,
    )
    if is_warm:
        engine.warmup(progress=False)
    rng, served = random.Random(seed), []
    for _ in range(6):  # with windows, one round may preempt no row, or reuse no prefix
        served += random_traffic(engine, rng, ticks=130, stems=(17, 30, 44))
        if is_covered := engine.stats.preemptions and any(output.cached_tokens for *_, output in served):
            break
    assert_equal_solo_runs(served, model, stock)
    assert is_covered
    assert any(params.n > 1 for _, params, _ in served)
    assert "abort" in {output.finish_reason for *_, output in served}
    assert_accounted_for(engine)


@pytest.mark.slow_except(3)
@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.usefixtures("restless_drafts")
def test_preemption_changes_no_seeded_token_logprob_or_processor_call(drafts, tiny):
    model, prompts, seen = tiny(), random_prompts(9, 12, 7, 10), []
    params = SamplingParams(
        n=2, seed=5, max_tokens=40, min_tokens=40, top_k=9, frequency_penalty=0.7, logprobs=1
    )
    recording = greedy(30, logits_processors=[lambda output, scores: seen.append(len(output)) or scores])
    settings = [params] * 3 + [dataclasses.replace(recording, ignore_eos=True)]
    roomy = Engine(model).generate(prompts, settings)
    engine = small_engine(model, 24, 4, prompt_lookup_num_tokens=drafts)
    for tight, expected in zip(engine.generate(prompts, settings), roomy, strict=True):
        for sample, alone in zip(tight.outputs, expected.outputs, strict=True):
            assert sample.token_ids == alone.token_ids
            logprobs = [entry.logprob for entry in alone.logprobs or ()]
            assert [entry.logprob for entry in sample.logprobs or ()] == pytest.approx(logprobs, abs=1e-4)
    assert engine.stats.preemptions > 4 and seen == [*range(30)] * 2


@pytest.mark.slow
@pytest.mark.emulator
@pytest.mark.parametrize(
    ("family", "drafts"),
    [
        ("gemma3_text", 2),
        pytest.param("smollm3", 0, marks=pytest.mark.slow),
        pytest.param("bloom", 2, marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("restless_drafts")
def test_nothing_is_compiled_after_warm_up_whatever_the_pool_does(family, drafts, tiny, strict):
    model = tiny(family, **({"num_hidden_layers": 6} if family == "smollm3" else {}))
    engine = small_engine(
        model,
        12,
        8,
        max_batch_size=3,
        max_model_len=96,
        prefill_chunk_size=64,
        prompt_lookup_num_tokens=drafts,
    )
    engine.warmup(progress=False)
    before = emulator.counters()
    random_traffic(engine, random.Random(3), ticks=50, stems=(17, 44))
    engine.generate(random_prompts(20, 20, 20), SamplingParams(max_tokens=20, ignore_eos=True))
    used = emulator.counters() - before
    assert (used.captures, used.compilations) == (0, 0) and engine.stats.preemptions > 0


def test_samples_share_their_prompt(tiny):
    engine = small_engine(tiny(), 25 + 8 * 2, 4)
    (output,) = engine.generate(random_prompts(101), SamplingParams(n=8, max_tokens=6, seed=0))
    assert [sample.cached_tokens for sample in output.outputs] == [0] + [100] * 7
    assert engine.stats.preemptions == 0


@pytest.mark.parametrize("block_size", [4, 128])
@pytest.mark.parametrize("shared", [16, 37])
def test_a_prefix_of_sixteen_tokens_is_reused_at_any_block_size(shared, block_size, tiny, stock):
    model, (first, ending) = tiny(), random_prompts(60, 5)
    engine = Engine(model, max_batch_size=1, max_model_len=100, block_size=block_size)
    engine.generate(first, greedy())
    (output,) = engine.generate(first[:shared] + ending, greedy())
    assert output.cached_tokens == shared
    assert [output.token_ids] == stock.solo(model, [output.prompt_token_ids], max_new_tokens=8)


@pytest.mark.slow_except("mistral")
@pytest.mark.parametrize("family", ["llama", "mistral", "bloom"])
@pytest.mark.parametrize("where", ["prompt", "output"])
@pytest.mark.usefixtures("restless_drafts")
def test_nan_reaches_no_neighbour_no_sharer_and_no_later_owner(where, family, tiny, stock):
    """Under Mistral's window, a NaN early in a prompt never shows in the logits."""
    model, (stem, tail, *others) = tiny(family), random_prompts(22, 40, 5, 30)
    prompts = [*others, [*stem, 4, 5]]
    options = {"max_new_tokens": 14, "suppress_tokens": [1]}
    expected = stock.solo(model, prompts, **options)
    model.get_input_embeddings().weight.data[1] = math.nan
    engine = small_engine(model, 30, 4, prefill_chunk_size=32, prompt_lookup_num_tokens=2)
    clean = greedy(14, logit_bias={1: -math.inf})
    failing = {"prompt": ([*stem, 1, *tail], clean), "output": (stem, greedy(14, logit_bias={1: 1e4}))}[where]
    for _ in range(2):
        names = [engine.add_request(*failing), *(engine.add_request(prompt, clean) for prompt in prompts)]
        outputs = drain(engine)
        assert outputs[names[0]].finish_reason == "error"
        assert [outputs[name].token_ids for name in names[1:]] == expected
    assert_accounted_for(engine)


def test_a_request_that_could_never_fit_is_refused_when_added(tiny, caplog):
    engine = small_engine(tiny(), 5, 8)
    assert engine.max_sequence_len == 41 and "41 tokens at most" in caplog.text
    with pytest.raises(ValueError, match="the 41 that the whole KV cache holds"):
        engine.add_request([5] * 30, greedy(12))
    outputs = engine.generate([[5] * 30] * 2, [greedy(size, ignore_eos=True) for size in (11, None)])
    assert [output.completion_tokens for output in outputs] == [11, 11]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"kv_cache_bytes": 100}, ValueError, "less than one block"),
        ({"kv_cache_bytes": 0.5}, ValueError, "`kv_cache_bytes` must be an integer"),
        ({"kv_cache_bytes": 2**50}, MemoryError, "GiB is free"),
        ({"block_size": 0}, ValueError, "`block_size` must be an integer"),
        ({"prefill_chunk_size": 0}, ValueError, "`prefill_chunk_size` must be an integer"),
    ],
)
def test_a_bad_pool_is_named(settings, error, message, tiny):
    with pytest.raises(error, match=message):
        Engine(tiny(), **settings)


def test_the_default_pool_is_capped_by_free_memory(tiny, runtime, monkeypatch):
    model = tiny(num_hidden_layers=40)
    engine = Engine(model, max_batch_size=16)
    wanted, passes = engine.stats, pass_bytes(make_backend(model), engine._core.scheduler.sizes)
    monkeypatch.setattr(runtime, "free_memory", lambda: int((passes + wanted.cache_bytes / 2) / USABLE_SHARE))
    capped = Engine(model, max_batch_size=16).stats
    assert wanted.total_blocks == 16 * 4 and 0 < capped.cache_bytes < 0.9 * wanted.cache_bytes


@pytest.mark.depends_on("mode")
def test_the_pool_leaves_room_for_graphs_only_if_they_keep_memory(tiny, runtime, monkeypatch):
    model = tiny(num_hidden_layers=40)
    uncaptured = {"max_batch_size": 16, "hpu_graphs": False, "torch_compile": False}
    plain = Engine(model, **uncaptured)
    needed = pass_bytes(make_backend(model), plain._core.sizes) + 0.9 * plain.stats.cache_bytes
    monkeypatch.setattr(runtime, "free_memory", lambda: int(needed / USABLE_SHARE))
    without = Engine(model, **uncaptured).stats.total_blocks
    captured = Engine(model, max_batch_size=16).stats.total_blocks
    assert captured < without if runtime.mode == "lazy" else captured == without


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
def test_an_overflow_in_any_keys_or_values_reaches_no_later_request(layer, projection, tiny, stock):
    model, later, fed = tiny(), [[7] * 150], []
    expected = stock.solo(model, later, max_new_tokens=4, suppress_tokens=[95])
    model.model.embed_tokens.register_forward_pre_hook(spy(lambda _, args: fed.append(args[0])))
    getattr(model.model.layers[layer].self_attn, projection).register_forward_hook(
        spy(lambda _, args, states: states.masked_fill(fed[-1][:, :, None] == 95, math.inf))
    )
    engine = Engine(model, max_batch_size=1, max_model_len=256, prefill_chunk_size=64)
    params = greedy(4, logit_bias={95: -math.inf})
    assert engine.generate([5] * 120 + [95] + [6] * 100, params)[0].finish_reason == "error"
    assert [engine.generate(later, params)[0].token_ids] == expected


@pytest.mark.usefixtures("restless_drafts")
def test_there_may_be_more_drafts_than_positions(tiny, stock):
    model = tiny()
    outputs = Engine(model, max_model_len=16, prompt_lookup_num_tokens=20).generate([4, 5], greedy())
    assert [outputs[0].token_ids] == stock.solo(model, [[4, 5]], max_new_tokens=8)


def test_an_interrupt_while_an_aborted_request_is_cleared_away_loses_no_block(tiny, stock, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    model = tiny()
    engine = Engine(model, max_batch_size=1)
    name = engine.add_request([5, 6], greedy(50, ignore_eos=True))
    engine.step(), engine.step(), engine.abort(name)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("optimum_gen_hpu.runtime.device.Readback.wait", interrupt)
        engine.add_request([7], greedy())
    assert engine.stats.running == 0
    assert [engine.generate([7], greedy())[0].token_ids] == stock.solo(model, [[7]], max_new_tokens=8)
    assert_accounted_for(engine)


@pytest.mark.slow_except("llama")
@pytest.mark.parametrize(("family", "has_draft_model"), [("qwen3", False), ("llama", True)])
@pytest.mark.usefixtures("restless_drafts")
def test_blocks_that_move_change_no_token(family, has_draft_model, tiny, stock, monkeypatch):
    moved, swap = [], Allocator._swap
    monkeypatch.setattr(
        Allocator, "_swap", lambda *args: moved.append(args[2] in args[0].free) or swap(*args)
    )
    model = tiny(family)
    engine = Engine(
        model,
        max_batch_size=4,
        max_model_len=96,
        block_size=2,
        draft_model=tiny() if has_draft_model else None,
    )
    assert_equal_solo_runs(random_traffic(engine, random.Random(1), ticks=50, stems=(17, 44)), model, stock)
    engine.reset_prefix_cache()  # the pages that were used last are now handed out first
    assert_equal_solo_runs(random_traffic(engine, random.Random(1), ticks=12, stems=(17, 44)), model, stock)
    assert set(moved) == {True, False}  # into free pages, and into those of other blocks
    assert_accounted_for(engine)


def test_a_request_on_an_fp8_cache_gets_the_same_tokens_alone_and_in_a_batch(tiny):
    engine, prompts = Engine(tiny(), kv_cache_dtype="fp8"), random_prompts(9, 14, 11, 7)
    params = greedy(30, ignore_eos=True)
    alone = [engine.generate(prompt, params)[0].token_ids for prompt in prompts]
    engine.reset_prefix_cache()
    assert [output.token_ids for output in engine.generate(prompts, params)] == alone
