"""What is captured, compiled and waited for."""

import random

import pytest
import torch

from optimum_gen_hpu import emulator
from optimum_gen_hpu.generation import session
from tests.support.processors import Streamer
from tests.support.prompts import batch, generate, random_prompts, verified
from tests.support.spying import spy

FULL = {"ignore_eos": True}


def everything(rng):
    return {
        "do_sample": True,
        "temperature": rng.uniform(0.3, 2),
        "top_k": rng.choice([0, 3, 70]),
        "top_p": rng.choice([1.0, 0.5]),
        "min_p": rng.choice([0.0, 0.1]),
        "repetition_penalty": rng.uniform(1.1, 2),
        "no_repeat_ngram_size": rng.randint(2, 5),
        "bad_words_ids": random_prompts(*range(1, rng.randint(2, 6))),
        "min_new_tokens": rng.randint(2, 4),
        "eos_token_id": list(range(rng.randint(1, 5))),
        "max_new_tokens": rng.randint(4, 12),
        "return_dict_in_generate": True,
        "logprobs": rng.randint(0, 5),
    }


@pytest.mark.depends_on("classes")
@pytest.mark.emulator
@pytest.mark.parametrize("family", ["gpt2", "llama", "bart"])
def test_after_warm_up_new_prompts_and_values_capture_and_compile_nothing(family, tiny, strict):
    model, rng = tiny(family), random.Random(0)
    generate(model, random_prompts(9, 9, 9), **everything(rng))
    before = emulator.counters()
    for seed in range(4):
        lengths = [rng.randint(1, 32) for _ in range(rng.randint(3, 4))]
        generate(model, random_prompts(*lengths, seed=seed), **everything(rng))
    used = emulator.counters() - before
    assert (used.captures, used.compilations) == (0, 0) and used.replays > 0


@pytest.mark.slow_except("llama", "t5")
@pytest.mark.emulator
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("options", [{}, {"sample_in_graph": False}, everything(random.Random(1))])
def test_a_call_blocks_three_times_at_most(family, options, tiny, strict):
    model, inputs = tiny(family), batch(random_prompts(5, 8))
    options = {**options, **FULL, **{name: tensor.to(model.device) for name, tensor in inputs.items()}}
    model.generate(**{**options, "max_new_tokens": 4})
    before = emulator.counters()
    model.generate(**{**options, "max_new_tokens": 25}, streamer=Streamer())
    assert (emulator.counters() - before).blocking_syncs <= model.generation_stats.blocking_syncs == 3


def test_an_early_stop_wastes_one_step_and_streams_nothing_of_it(tiny):
    model, prompts, streamer = tiny(), random_prompts(6), Streamer()
    (text,) = generate(model, prompts, max_new_tokens=6, **FULL)
    end = text.index(text[4]) + 1
    assert generate(model, prompts, max_new_tokens=60, eos_token_id=[text[4]], streamer=streamer) == [
        text[:end]
    ]
    assert end > 1 and model.generation_stats.decode_steps == end
    assert streamer.chunks == [prompts, *([token] for token in text[:end])] and streamer.ended


@pytest.mark.parametrize("rows", [1, 3])
def test_prefill_bypasses_capture_on_every_call(rows, tiny):
    model = tiny()
    for captures in (1, 0):
        generate(model, random_prompts(*[5] * rows), max_new_tokens=4, **FULL)
        stats = model.generation_stats
        assert (stats.bypassed_calls, stats.graph_captures, stats.graph_replays) == (
            1,
            captures,
            3 - captures,
        )


def test_without_the_limit_prefill_is_captured_per_prompt_bucket(tiny):
    model, captures = tiny(), []
    for length in (5, 30, 40, 7):
        generate(model, random_prompts(length), max_new_tokens=1, limit_hpu_graphs=False)
        captures.append(model.generation_stats.graph_captures)
    assert captures == [1, 0, 1, 0]


@pytest.mark.depends_on("classes")
def test_the_policys_answer_is_what_reaches_the_wrapper(tiny, monkeypatch):
    from habana_frameworks.torch import hpu

    model, reached, wrap = tiny(), [], hpu.wrap_in_hpu_graph_func
    answers = [{}, {"bypass_hpu_graphs": True}, {"bypass_hpu_graphs": False}]

    def spying_wrap(body):
        wrapped = wrap(body)
        return lambda *args, **kwargs: reached.append(kwargs) or wrapped(*args, **kwargs)

    monkeypatch.setattr(hpu, "wrap_in_hpu_graph_func", spying_wrap)
    to_give = iter([{"bypass_hpu_graphs": True}, *answers])
    model._get_hpu_graphs_kwargs = lambda _: next(to_give)
    verified(model)
    reached.clear()
    generate(model, random_prompts(5), max_new_tokens=3, **FULL)
    assert reached[::2] == reached[1::2] == answers  # each forward pass, then its sampler
    assert (model.generation_stats.graph_captures, model.generation_stats.bypassed_calls) == (2, 1)


@pytest.mark.slow_except("llama", "opt")
@pytest.mark.parametrize("family", ["gpt2", "opt", "llama", "bloom", "gemma2"])
def test_prefill_runs_over_the_prompt_bucket_and_projects_one_position(family, tiny):
    model, fed, projected = tiny(family), [], []
    model.get_input_embeddings().register_forward_pre_hook(spy(lambda _, args: fed.append(args[0].shape[1])))
    model.get_output_embeddings().register_forward_pre_hook(
        spy(lambda _, args: projected.append(args[0].shape[1]))
    )
    verified(model)
    projected.clear()
    generate(model, random_prompts(40, 3), max_new_tokens=90, **FULL)
    assert (max(fed), max(projected)) == (64, 1)
    generate(model, random_prompts(40, 3), max_new_tokens=1, trim_logits=False)
    assert max(projected) == 64


def test_many_sizes_share_a_cache_and_a_graph_per_batch_bucket(tiny):
    model, rng, sizes = tiny("gpt2"), random.Random(0), set()
    for _ in range(30):
        lengths = [rng.randint(1, 60) for _ in range(rng.randint(1, 8))]
        generate(model, random_prompts(*lengths), max_new_tokens=rng.randint(5, 40), **FULL)
        sizes.add(model.generation_stats.cache_bytes)
    assert (model.generation_stats.graphs_held, len(sizes)) == (4, 1)


def test_the_last_token_takes_no_cache_column(tiny, stock):
    model, prompts = tiny(), random_prompts(250, 253)
    options = {"max_new_tokens": 4, "repetition_penalty": 1.5}
    assert generate(model, prompts, **options) == stock.solo(model, prompts, **options)
    assert model.generation_stats.cache_bytes == 8 * 256 * 2 * 2 * 16 * 4


def test_a_larger_call_does_not_undo_an_earlier_warm_up(tiny):
    model, captures = tiny(), []
    for rows in (1, 12, 1, 12):
        generate(model, random_prompts(*[4] * rows), max_new_tokens=3, **FULL)
        captures.append(model.generation_stats.graph_captures)
    assert captures == [1, 1, 0, 0]


def test_idle_caches_and_graphs_are_bounded(tiny, monkeypatch):
    monkeypatch.setattr(session, "IDLE_MEMORY_SHARE", 0)
    monkeypatch.setattr(session, "GRAPHS_PER_CACHE", 2)
    model = tiny()
    for rows in (1, 12, 24, 1, 2, 4):
        generate(model, random_prompts(*[4] * rows), max_new_tokens=2, **FULL)
    one_cache = 24 * 128 * 2 * 2 * 16 * 4
    assert (model.generation_stats.graphs_held, model.generation_stats.cache_bytes) == (2, one_cache)


def test_memory_can_be_freed(tiny):
    model, prompts = tiny(), random_prompts(4)
    expected = generate(model, prompts, max_new_tokens=3, **FULL)
    model.free_generation_cache()
    clearing = {"clear_hpu_graphs_cache": True, "limit_hpu_graphs": True, "bucket_internal": True}
    assert generate(model, prompts, max_new_tokens=3, **FULL, **clearing) == expected
    stats = model.generation_stats
    assert (stats.graph_captures, stats.graphs_held, stats.cache_bytes) == (1, 0, 0)


@pytest.mark.depends_on("classes")
@pytest.mark.parametrize("tensor_cache", [True, False])
def test_a_model_that_is_already_wrapped_works(tensor_cache, tiny, stock, monkeypatch):
    from habana_frameworks.torch.hpu import wrap_in_hpu_graph

    monkeypatch.setenv("PT_HPUGRAPH_DISABLE_TENSOR_CACHE", str(int(not tensor_cache)))
    model = wrap_in_hpu_graph(tiny())
    for seed, options in enumerate(
        [{}, {"limit_hpu_graphs": False}, {"limit_hpu_graphs": False}, {"num_beams": 2}]
    ):
        prompts = random_prompts(6, seed=seed)
        expected = stock.solo(model, prompts, max_new_tokens=6, num_beams=options.get("num_beams", 1))
        assert (
            generate(model, prompts, max_new_tokens=6, lazy_mode=True, hpu_graphs=True, **options) == expected
        )


def test_changed_weights_are_noticed(tiny):
    model, prompts = tiny(), random_prompts(6)
    head, outputs = model.get_output_embeddings(), []
    changes = [
        lambda: None,
        lambda: head.weight.data.copy_(head.weight.roll(1, 0)),
        lambda: setattr(head.weight, "data", head.weight.roll(1, 0)),
        lambda: setattr(head, "weight", torch.nn.Parameter(head.weight.roll(1, 0))),
        lambda: head.register_forward_hook(lambda _, args, logits: logits.roll(1, -1)),
    ]
    for change in changes:
        change()
        outputs.append(generate(model, prompts, max_new_tokens=5, **FULL))
        assert outputs[-1] == generate(model, prompts, max_new_tokens=5, hpu_graphs=False, **FULL)
    assert len({str(output) for output in outputs}) == len(changes)


def test_a_seed_depends_on_neither_slot_nor_batch_nor_graphs(tiny):
    model, prompts = tiny(), random_prompts(4, 20, 9)
    options = {"do_sample": True, "top_p": 0.95, "max_new_tokens": 12}
    alone = [generate(model, [prompt], seed=seed, **options)[0] for seed, prompt in enumerate(prompts)]
    for settings in ({}, {"hpu_graphs": False}, {"sample_in_graph": False}, {"bucket_size": 8}):
        assert generate(model, prompts[::-1], seed=[2, 1, 0], **options, **settings) == alone[::-1]
    shared = generate(model, prompts, seed=1, num_return_sequences=2, **options)
    assert shared[2] == alone[1] and shared[3] != alone[1] and shared[0] != alone[0]
