"""Windows, recurrent layers, shared prefixes and the host's memory, against unpatched transformers."""

import math
import os
import random

import pytest
import torch

from optimum_gen_hpu import Engine, SamplingParams, emulator
from tests.support import agents, loras
from tests.support.graphs import step_shapes
from tests.support.prompts import random_prompts
from tests.support.traffic import assert_accounted_for, assert_equal_solo_runs, greedy

pytestmark = [pytest.mark.classes("transformers"), pytest.mark.depends_on("mode", "stack", slow=True)]

HYBRID = "qwen3_5_text" if agents.IS_V5 else "bamba"
FULL = {"max_new_tokens": 6, "eos_token_id": None}
SIX = greedy(6, ignore_eos=True)


@pytest.fixture
def small_tiles():
    with agents.small_tiles():
        yield


@pytest.mark.depends_on("stack")
@pytest.mark.slow_except(agents.FAMILIES[0])
@pytest.mark.parametrize("family", agents.FAMILIES)
@pytest.mark.usefixtures("restless_drafts", "small_tiles")
def test_agents_in_a_tiny_pool_equal_solo_runs(family, tiny, stock, strict):
    model = tiny(family, **agents.changes(family))
    served, seen = agents.run(agents.engine_for(model), random.Random(family))
    assert_equal_solo_runs(served, model, stock)
    assert seen == agents.expected(family)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "drafter"), [(HYBRID, HYBRID), ("gemma3_text", "llama"), ("mistral", "mamba")]
)
@pytest.mark.usefixtures("restless_drafts", "small_tiles")
def test_agents_with_a_draft_model_equal_solo_runs(family, drafter, tiny, stock):
    model = tiny(family, **agents.changes(family))
    engine = agents.engine_for(model, draft_model=tiny(drafter), num_assistant_tokens=agents.DRAFTS)
    served, seen = agents.run(engine, random.Random(family))
    assert_equal_solo_runs(served, model, stock)
    assert {"drafts", "Reload of pages", "preemptions"} <= seen


@pytest.mark.slow
@pytest.mark.parametrize(("family", "drafter"), [("gemma3_text", None), (HYBRID, None), (HYBRID, "llama")])
@pytest.mark.usefixtures("restless_drafts")
def test_steps_in_a_larger_bucket_of_rows_equal_solo_runs(family, drafter, tiny, stock, monkeypatch):
    monkeypatch.setattr("optimum_gen_hpu.execution.step_shapes._serves", lambda shape, _: shape.rows == 4)
    model = tiny(family, **agents.changes(family))
    engine = agents.engine_for(model, **({"draft_model": tiny(drafter)} if drafter else {}))
    runner, rows = engine._core.runner, set()
    step = runner.step
    monkeypatch.setattr(
        runner, "step", lambda plan, launch: rows.add((len(plan.rows), plan.shape.rows)) or step(plan, launch)
    )
    served, _ = agents.run(engine, random.Random(family), ticks=50)
    assert_equal_solo_runs(served, model, stock)
    assert (2, 4) in rows


@pytest.mark.slow
@pytest.mark.emulator
@pytest.mark.parametrize("family", [agents.FAMILIES[0], "gemma3_text"][: 1 + agents.IS_V5])
@pytest.mark.usefixtures("restless_drafts", "small_tiles")
def test_agents_compile_nothing_after_warm_up(family, tiny, strict):
    engine = agents.engine_for(tiny(family, **agents.changes(family)))
    engine.warmup(progress=False)
    before = emulator.counters()
    _, seen = agents.run(engine, random.Random(family))
    used = emulator.counters() - before
    assert (used.captures, used.compilations) == (0, 0) and seen == agents.expected(family)


@pytest.mark.usefixtures("restless_drafts")
def test_a_recurrent_draft_model_keeps_up_with_what_is_accepted(tiny, stock):
    model, prompts = tiny(HYBRID), random_prompts(20, 7)
    engine = Engine(model, max_batch_size=2, draft_model=tiny(HYBRID), num_assistant_tokens=3)
    outputs = engine.generate(prompts, greedy(40, ignore_eos=True))
    assert [output.token_ids for output in outputs] == stock.solo(
        model, prompts, **FULL | {"max_new_tokens": 40}
    )
    assert engine.stats.accepted_draft_tokens > 0.8 * engine.stats.draft_tokens > 0  # it is the same model


@pytest.mark.slow_except(16)
@pytest.mark.parametrize("group", [2, 16])
def test_groups_of_rows_share_prefixes_inside_a_common_one(group, tiny, stock):
    model, (common, *tasks) = tiny(num_hidden_layers=1), random_prompts(16, *[64] * (128 // group))
    engine = Engine(model, max_batch_size=128, max_model_len=96, block_size=16, prefill_chunk_size=8192)
    prompts = [[*common, *task, ending + 3] for task in tasks for ending in range(group)]
    outputs = engine.generate(prompts, SIX)
    assert [output.token_ids for output in outputs[::7]] == stock.solo(model, prompts[::7], **FULL)
    assert any(len(shape.tiers) == 2 for shape in step_shapes(engine))


def test_a_window_lets_a_long_sequence_into_a_small_pool(tiny, stock):
    model, prompts = tiny("mistral"), random_prompts(390)
    per_token = 2 * 2 * 2 * 8 * 4
    engine = Engine(model, block_size=8, prefill_chunk_size=32, kv_cache_bytes=48 * per_token)
    assert engine.max_sequence_len == 400
    (first,) = engine.generate(prompts, SIX)
    (second,) = engine.generate(prompts[0] + first.token_ids, greedy(4, ignore_eos=True))
    assert [first.token_ids + second.token_ids] == stock.solo(model, prompts, **FULL | {"max_new_tokens": 10})
    assert second.cached_tokens == 395


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_the_default_pool_of_a_model_with_windows_remembers_more_chats_than_rows(family, tiny):
    engine = Engine(tiny(family), max_batch_size=2, max_model_len=400, block_size=8, prefill_chunk_size=32)
    prompts = random_prompts(*[30] * 12)
    firsts = engine.generate(prompts, SIX)
    later = engine.generate([[*first.prompt_token_ids, *first.token_ids, 5] for first in firsts], SIX)
    assert [output.cached_tokens for output in later] == [35] * 12


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_a_hybrids_sessions_resume_from_snapshots(is_rewritten, tiny, stock):
    model = tiny(HYBRID)
    engine = Engine(model, max_batch_size=2, max_model_len=400)
    chats, again = random_prompts(50, 50), []
    for turn in range(4):
        prompts = [chat + more for chat, more in zip(chats, random_prompts(40, 33, seed=turn), strict=True)]
        outputs = engine.generate(prompts, SIX)
        again.append(
            max(len(chat) - output.cached_tokens for chat, output in zip(chats, outputs, strict=True))
        )
        chats = [p[: len(p) - 2 * is_rewritten] + o.token_ids for p, o in zip(prompts, outputs, strict=True)]
    assert [output.token_ids for output in outputs] == stock.solo(model, prompts, **FULL)
    # Only a turn's rewritten end shows that the next one's will be rewritten too.
    assert again[2:] == ([16 - 2 + 6] if is_rewritten else [1]) * 2


def offloading_engine(model, **settings):
    """Its pool holds one of the conversations below."""
    sizes = Engine(model, max_batch_size=1, max_model_len=48, block_size=8, **settings)._core.sizes
    pool = sizes.blocks * sizes.page_bytes
    return Engine(
        model,
        max_batch_size=1,
        max_model_len=48,
        block_size=8,
        kv_cache_bytes=pool,
        kv_offload_bytes=9 * pool,
        **settings,
    )


def cached_after_eviction(engine, first, then=None, between=lambda: None):
    prompt, other = random_prompts(40, 40)
    before = engine.generate([prompt, other], [first, SIX])[0]
    assert engine.stats.offloaded_bytes > 0
    between()
    (after,) = engine.generate(prompt, then or first)
    return after.cached_tokens, after.token_ids == before.token_ids


@pytest.mark.parametrize(
    ("family", "dtype", "cache_dtype"),
    [("llama", torch.float32, "auto"), ("gemma2", torch.bfloat16, "auto"), ("gemma2", torch.float32, "fp8")],
)
def test_a_prefix_comes_back_from_the_host(family, dtype, cache_dtype, tiny):
    engine = offloading_engine(tiny(family).to(dtype), kv_cache_dtype=cache_dtype, prefill_chunk_size=8)
    assert cached_after_eviction(engine, SIX) == (39, True)
    assert_accounted_for(engine)


def test_salts_and_adapters_keep_prefixes_apart_on_the_host(tiny, stock, tmp_path):
    loras.prepare(
        stock, stock.tiny("llama"), tmp_path, {"small": loras.VARIED["small"]}, [[5]], max_new_tokens=1
    )
    engine = offloading_engine(tiny())
    engine.load_adapter("small", tmp_path / "small")
    salted, adapted = (
        greedy(6, ignore_eos=True, **own) for own in ({"cache_salt": "a"}, {"adapter": "small"})
    )
    for first, then, cached in [
        (salted, SIX, 0),
        (SIX, adapted, 0),
        (salted, salted, 39),
        (adapted, adapted, 39),
    ]:
        engine.reset_prefix_cache()
        assert cached_after_eviction(engine, first, then)[0] == cached


def test_changed_weights_empty_the_host(tiny):
    model = tiny()
    engine = offloading_engine(model)
    weight = model.model.layers[0].self_attn.v_proj.weight
    assert cached_after_eviction(engine, SIX, between=lambda: weight.data.neg_()) == (0, False)
    assert_accounted_for(engine)


def test_a_nan_reaches_no_snapshot_and_no_copy_on_the_host(tiny, stock):
    model, (stem, tail, *others) = tiny(HYBRID), random_prompts(40, 30, 100, 100)
    expected = stock.solo(model, [stem + tail], suppress_tokens=[1], **FULL)
    model.get_input_embeddings().weight.data[1] = math.nan
    engine, params = agents.engine_for(model), greedy(6, ignore_eos=True, logit_bias={1: -math.inf})
    others = [[max(token, 2) for token in prompt] for prompt in others]  # they push the rest to the host
    for _ in range(2):
        spoilt, clean, *_ = engine.generate([[*stem, 1, *tail], stem + tail, *others], params)
        assert spoilt.finish_reason == "error" and [clean.token_ids] == expected
    runner, pool = engine._core.runner, engine._core.scheduler.pool
    engine._core.loop.run_copies(engine._core)
    kept = [
        tensor
        for block in pool.host.evictable
        for key in block.host_keys
        for tensor in runner.copier.on_host.get(key)
    ]
    assert any(block.is_snapshot for block in pool.host.evictable) and clean.cached_tokens >= len(stem)
    kept += runner.cache.states.read_lines(torch.tensor(list(pool.snapshots.owners), device=model.device))
    assert all(tensor.isfinite().all() for tensor in kept)
    assert_accounted_for(engine)


def test_a_draft_models_keys_count_towards_a_recurrent_models_pool(tiny):
    engine = Engine(
        tiny("mamba"), draft_model=tiny(), max_batch_size=2, max_model_len=256, kv_cache_bytes=10**6
    )
    sizes = engine._core.sizes
    assert (
        sizes.snapshots
        and engine._core.runner.draft.bytes + sizes.snapshots * sizes.state_bytes < 1.1 * 10**6
    )


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (-1, "`kv_offload_bytes` must be an integer"),
        (40, "less than one block or snapshot"),
        (10**15, "that the host has"),
    ],
)
def test_a_bad_size_for_the_host_is_named(value, message, tiny):
    with pytest.raises(ValueError, match=message):
        Engine(tiny(), kv_offload_bytes=value)


def test_a_hosts_ranks_share_its_memory(tiny, monkeypatch):
    half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    Engine(tiny(), kv_offload_bytes=half).close()
    with pytest.raises(ValueError, match=f"more than the {half} that the host has for each card"):
        Engine(tiny(), kv_offload_bytes=half + 1)


def test_snapshots_come_out_of_the_pools_bytes(tiny, caplog):
    model = tiny(HYBRID)

    def sizes(pool):
        engine = Engine(model, max_model_len=64, block_size=8, kv_cache_bytes=pool)
        own = engine._core.sizes
        assert engine.stats.cache_bytes - (1 + own.slots) * own.state_bytes <= pool
        return own

    roomy = sizes(10**7)
    assert 1 / 9 < roomy.snapshots * roomy.state_bytes / 10**7 <= 1 / 4
    tight = sizes(8 * roomy.page_bytes)
    assert (tight.snapshots, tight.max_length) == (0, 64) and "no room for a snapshot" in caplog.text


def test_histories_take_memory_as_they_grow(tiny, stock, monkeypatch):
    monkeypatch.setattr("optimum_gen_hpu.sampling.history_table._PIECE", 8)
    monkeypatch.setattr("optimum_gen_hpu.sampling.history_table._FIRST_ROOM", 16)
    model, prompts = tiny(), random_prompts(5, 30, 9)
    engine = Engine(model, max_batch_size=64)
    outputs = engine.generate(prompts, greedy(60, ignore_eos=True, repetition_penalty=1.5))
    expected = stock.solo(model, prompts, **FULL | {"max_new_tokens": 60}, repetition_penalty=1.5)
    assert [output.token_ids for output in outputs] == expected
    histories = engine._core.runner.state.histories
    assert histories.version > 1 and len(histories._tokens) < 4 * (5 + 30 + 9 + 3 * 60)


@pytest.mark.emulator
def test_a_long_row_without_penalties_does_not_widen_the_samplers_reads(tiny):
    engine = Engine(tiny(num_hidden_layers=1, max_position_embeddings=2**16), max_model_len=2**16)
    settings = [
        greedy(9, ignore_eos=True),
        SamplingParams(max_tokens=9, ignore_eos=True, repetition_penalty=1.2),
    ]
    engine.generate(random_prompts(4200, 5), settings)
    assert {getattr(key, "history_width", 0) for key in engine._core.runner.other_graphs._graphs} == {0, 4098}
