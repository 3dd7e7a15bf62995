"""Chunked prefill and the paged cache in generate(), against unpatched transformers."""

import math
import random

import pytest
import torch

import optimum_gen_hpu
from optimum_gen_hpu import SamplingParams, emulator
from tests.support import processors
from tests.support.models import DECODERS, load
from tests.support.prompts import batch, generate, random_prompts
from tests.support.spying import spy

RAGGED = random_prompts(370, 3, 20, 9, 31, 5, 12, 2, 7)
PER_TOKEN = 2 * 2 * 16 * 4


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.slow_except("llama", "gemma2", "gpt2", "bloom")
@pytest.mark.parametrize("family", DECODERS)
def test_every_family_takes_a_prefill_chunk_size(family, tiny, stock):
    model, prompts = tiny(family), random_prompts(30, 7, 12, 25)
    rows = generate(model, prompts, max_new_tokens=5, prefill_chunk_size=12)
    assert rows == stock.solo(model, prompts, max_new_tokens=5)
    stats = model.generation_stats
    assert stats.delegated is None and stats.bypassed_calls > 2 and stats.blocking_syncs <= 3


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_a_chunk_may_end_on_the_last_position(family, tiny, stock):
    model, prompts, options = tiny(family), random_prompts(397), {"max_new_tokens": 3, "eos_token_id": None}
    assert generate(model, prompts, prefill_chunk_size=130, **options) == stock.solo(
        model, prompts, **options
    )


@pytest.mark.parametrize("family", ["llama", *slow("mistral", "gemma2")])
def test_a_prompt_of_several_default_chunks_equals_stock(family, tiny, stock):
    model, prompts = tiny(family, max_position_embeddings=5000), random_prompts(4200, 700)
    options = {"max_new_tokens": 4, "repetition_penalty": 1.3}
    assert generate(model, prompts, **options) == stock.solo(model, prompts, **options)


def test_only_the_last_chunk_runs_the_head(tiny):
    model, projected = tiny(), []
    generate(model, random_prompts(3), max_new_tokens=1, prefill_chunk_size=16)
    generate(model, random_prompts(3), max_new_tokens=1)
    model.lm_head.register_forward_pre_hook(spy(lambda _, args: projected.append(args[0].shape[:2])))
    for _ in range(2):  # the first call also finds the cache's shape
        projected.clear()
        generate(model, random_prompts(70), max_new_tokens=1, prefill_chunk_size=16)
    assert projected == [(1, 1)] and model.generation_stats.bypassed_calls == 5


def test_embeddings_are_chunked_too(tiny, stock):
    model, inputs = tiny(), batch(random_prompts(40, 9))
    inputs["inputs_embeds"] = model.get_input_embeddings().weight.detach().cpu()[inputs.pop("input_ids")]
    expected = stock.generate(model, **inputs, max_new_tokens=5).tolist()
    assert model.generate(**inputs, max_new_tokens=5, prefill_chunk_size=16).tolist() == expected


def test_an_encoder_decoder_model_says_that_it_takes_no_chunks(tiny, caplog):
    generate(tiny("t5"), random_prompts(9), max_new_tokens=2, prefill_chunk_size=4)
    assert "`prefill_chunk_size` has no effect" in caplog.text


@pytest.mark.classes("transformers")
@pytest.mark.parametrize("family", ["gemma2", *slow("llama", "mistral", "gpt2")])
@pytest.mark.parametrize(
    "settings", [{}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 100, "limit_hpu_graphs": False}]
)
@pytest.mark.usefixtures("restless_drafts")
def test_a_ragged_batch_is_paged_and_equals_stock(settings, family, tiny, stock):
    model, options = tiny(family), {"max_new_tokens": 30, "eos_token_id": [2, 11, 40]}
    assert generate(model, RAGGED, **options, **settings) == stock.solo(model, RAGGED, **options)
    stats = model.generation_stats
    assert stats.cache_bytes <= 2 * 16 * 128 * PER_TOKEN and stats.blocking_syncs <= 3
    assert len(set(stats.new_tokens)) > 1


@pytest.mark.classes("transformers")
def test_processors_scores_and_seeds_see_a_paged_batch_whole(tiny, stock):
    model, recorder = tiny(), processors.Recorder()
    options = {**batch(RAGGED), "max_new_tokens": 3, "eos_token_id": None, "return_dict_in_generate": True}
    output = model.generate(**options, output_scores=True, logits_processor=[recorder])
    expected = stock.generate(model, **options, output_scores=True)
    torch.testing.assert_close(
        torch.stack(output.scores).cpu(), torch.stack(expected["scores"]), atol=2e-4, rtol=0
    )
    assert recorder.seen == [expected["sequences"][:, :width].tolist() for width in range(370, 373)]
    sampling = {"do_sample": True, "seed": 1, "max_new_tokens": 8}
    assert generate(model, RAGGED, **sampling) == generate(model, RAGGED, **sampling, bucket_internal=False)


@pytest.mark.emulator
def test_a_ragged_call_compiles_nothing_the_second_time_and_blocks_three_times(tiny, strict):
    model, options = tiny(), {"max_new_tokens": 6, "ignore_eos": True}
    generate(model, RAGGED, **options)
    inputs = batch(random_prompts(*[len(prompt) - 1 for prompt in RAGGED], seed=1))
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    before = emulator.counters()
    model.generate(**inputs, **options)
    used = emulator.counters() - before
    assert (used.captures, used.compilations) == (0, 0) and used.blocking_syncs <= 3


def test_nan_outside_the_window_is_an_error_and_does_not_reach_the_next_call(tiny, stock):
    model, prompts = tiny("mistral"), random_prompts(3)
    embeds = torch.ones(1, 100, 32)
    embeds[0, 5] = math.nan
    with pytest.raises(RuntimeError, match="Row 0 has no valid next token"):
        model.generate(inputs_embeds=embeds, max_new_tokens=4, prefill_chunk_size=16)
    assert generate(model, prompts, max_new_tokens=5) == stock.solo(model, prompts, max_new_tokens=5)


def test_sampler_variants_share_the_models_graph(tiny):
    model = tiny()
    for options in ({}, {"do_sample": True, "top_k": 0}, {"do_sample": True}, {"repetition_penalty": 1.2}):
        generate(model, random_prompts(5), max_new_tokens=3, ignore_eos=True, **options)
        assert model.generation_stats.other_captures == 1
    assert (model.generation_stats.graphs_held, model.generation_stats.other_graphs_held) == (1, 4)


def test_generate_and_the_engine_take_the_same_ranges(tiny):
    model, prompts = tiny(), random_prompts(5)
    best = generate(model, prompts, max_new_tokens=4)
    assert generate(model, prompts, max_new_tokens=4, do_sample=True, top_p=0.0, seed=-1) == best
    sampled = [
        generate(model, prompts, max_new_tokens=9, do_sample=True, seed=seed) for seed in (-1, 2**64 - 1)
    ]
    assert sampled[0] == sampled[1] and SamplingParams(top_p=0, seed=-1).top_p == 0


@pytest.mark.emulator
@pytest.mark.parametrize(("rows", "longest"), [(16, 380), (8, 250)])
def test_new_mixes_of_lengths_reuse_the_shapes_of_the_first(rows, longest, tiny, stock, strict):
    model, rng, compiled = tiny(num_hidden_layers=1), random.Random(0), []
    for seed in range(6):
        prompts = random_prompts(longest, *(rng.randint(1, longest) for _ in range(rows - 1)), seed=seed)
        before = emulator.counters()
        generated = generate(model, prompts, max_new_tokens=2)
        compiled.append((emulator.counters() - before).compilations)
    assert compiled[1:] == [0] * 5 and generated == stock.solo(model, prompts, max_new_tokens=2)


def test_an_even_warm_up_does_not_pad_a_very_uneven_call(tiny):
    model, fed = tiny(max_position_embeddings=2000), []
    model.get_input_embeddings().register_forward_pre_hook(spy(lambda _, args: fed.append(args[0].numel())))
    for lengths in ([1025] * 8, [1025, *[125] * 7]):
        fed.clear()
        generate(model, random_prompts(*lengths), max_new_tokens=1, bucket_internal=False)
    assert sum(fed) <= 1.3 * sum(lengths)


@pytest.mark.classes("transformers")
@pytest.mark.usefixtures("restless_drafts")
def test_drafts_may_come_and_go_over_paged_windows(tiny, stock):
    model = tiny("qwen2", sliding_window=128, max_position_embeddings=4000)
    prompts = random_prompts(3000, *[10] * 7)
    expected = stock.solo(model, prompts, max_new_tokens=4)
    for drafts in (0, 3, 0):
        assert generate(model, prompts, max_new_tokens=4, prompt_lookup_num_tokens=drafts) == expected


@pytest.mark.classes("transformers")
@pytest.mark.parametrize(("free_tokens", "cache_tokens"), [(5200, 12 * 384), (4600, 11 * 384)])
def test_a_batch_is_dense_while_that_fits_and_then_takes_only_its_blocks(
    free_tokens, cache_tokens, tiny, stock, runtime, monkeypatch
):
    model, prompts = tiny(), random_prompts(*[300] * 11)
    monkeypatch.setattr(runtime, "free_memory", lambda: free_tokens * PER_TOKEN)
    assert generate(model, prompts, max_new_tokens=3) == stock.solo(model, prompts, max_new_tokens=3)
    assert model.generation_stats.cache_bytes == cache_tokens * PER_TOKEN


@pytest.mark.classes("transformers")
def test_a_hook_on_eager_attention_sees_the_weights(stock, device):
    model, shapes = load(stock.tiny("llama"), attn_implementation="eager").to(device), []
    model.model.layers[0].self_attn.register_forward_hook(
        lambda _, args, output: shapes.append(output[1].shape)
    )
    generate(optimum_gen_hpu.enable(model), random_prompts(5), max_new_tokens=1)
    assert shapes == [(1, 4, 5, 5)]
