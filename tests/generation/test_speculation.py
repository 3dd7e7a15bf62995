"""Prompt lookup takes fewer steps to the same tokens, and the latency breakdown changes none."""

import pytest
import torch

import optimum_gen_hpu
from optimum_gen_hpu import Engine, SamplingParams, emulator
from optimum_gen_hpu.sampling.history import draft_tokens
from tests.support.models import load
from tests.support.processors import Streamer
from tests.support.prompts import generate, random_prompts

# Three favoured tokens make the text repeat itself, but not always, so drafts both pass and fail.
BIASES = dict.fromkeys((5, 6, 7), 9.0)
REPETITIVE = {"sequence_bias": [[[token], bias] for token, bias in BIASES.items()], "max_new_tokens": 40}
PROMPTS = random_prompts(9, 3)


def test_a_draft_follows_the_longest_and_then_the_latest_match(device):
    history = torch.tensor([[1, 2, 7, 8, 2, 9, 1, 2, 0, 0], [2, 5, 6, 2, 7, 8, 3, 2, 0, 0]]).to(device)
    assert draft_tokens(history, torch.tensor([[8], [8]]).to(device), 2, 4).tolist() == [[7, 8], [7, 8]]


@pytest.mark.slow_except("gemma2", "t5")
@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom", "t5"])
def test_greedy_tokens_equal_stock_in_fewer_steps(family, tiny, stock, strict):
    model, streamer = tiny(family), Streamer()
    options = {
        **REPETITIVE,
        "repetition_penalty": 1.2,
        "bad_words_ids": [[5, 6, 7]],
        "forced_eos_token_id": 2,
    }
    rows = generate(model, PROMPTS, prompt_lookup_num_tokens=4, streamer=streamer, **options)
    assert rows == stock.solo(model, PROMPTS, **options)
    assert [list(row) for row in zip(*streamer.chunks[1:], strict=True)] == rows
    stats = model.generation_stats
    assert stats.decode_steps < 36 and stats.blocking_syncs <= 3 and stats.graph_captures == 2
    assert 0 < stats.accepted_draft_tokens < stats.draft_tokens


def test_seeded_samples_and_logprobs_equal_plain_decoding(tiny):
    model, ids = tiny(), torch.tensor(PROMPTS[:1])
    options = {**REPETITIVE, "do_sample": True, "top_k": 2, "seed": 1, "frequency_penalty": 0.1}
    options.update(num_return_sequences=3, logprobs=1, return_dict_in_generate=True)
    plain, drafted = (model.generate(ids, **options, prompt_lookup_num_tokens=count) for count in (0, 3))
    assert drafted.sequences.tolist() == plain.sequences.tolist() and model.generation_stats.decode_steps < 36
    torch.testing.assert_close(drafted.token_logprobs, plain.token_logprobs, atol=1e-4, rtol=0)


@pytest.mark.emulator
def test_a_call_that_never_drafted_has_warmed_up_one_that_does(tiny):
    model, options = tiny(), {"prompt_lookup_num_tokens": 4, "max_new_tokens": 20}
    generate(model, PROMPTS, sequence_bias=[[[5], 0.1]], **options)
    assert not model.generation_stats.draft_tokens
    before = emulator.counters()
    generate(model, PROMPTS, sequence_bias=[[[5], 30.0]], **options)
    assert model.generation_stats.draft_tokens and (emulator.counters() - before).compilations == 0


@pytest.mark.usefixtures("restless_drafts")
def test_drafts_stop_short_of_the_last_position(stock, device):
    model = optimum_gen_hpu.enable(load(stock.tiny("gpt2"), attn_implementation="eager").to(device))
    prompts = random_prompts(360)
    assert generate(model, prompts, prompt_lookup_num_tokens=6, **REPETITIVE) == stock.solo(
        model, prompts, **REPETITIVE
    )


@pytest.mark.emulator
@pytest.mark.classes("transformers")
def test_the_engine_drafts_too_and_warms_that_up(tiny, stock):
    model = tiny()
    engine = Engine(model, max_batch_size=2, max_model_len=50, prompt_lookup_num_tokens=4)
    engine.warmup(progress=False)
    before = emulator.counters()
    outputs = engine.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=40, logit_bias=BIASES))
    assert [output.token_ids for output in outputs] == stock.solo(model, PROMPTS, **REPETITIVE)
    assert (emulator.counters() - before).captures == 0
    assert 0 < engine.stats.graph_replays < 36


def counts(breakdown):
    return {stage: len(seconds) for stage, seconds in breakdown.items() if seconds and min(seconds) > 0}


def test_the_latency_breakdown_times_the_stages_that_run(tiny):
    model = tiny()
    options = {
        "do_sample": True,
        "seed": 2,
        "repetition_penalty": 1.3,
        "max_new_tokens": 6,
        "ignore_eos": True,
    }
    plain = generate(model, PROMPTS, **options)
    assert model.generation_stats.latency_breakdown is None
    assert generate(model, PROMPTS, enable_latency_breakdown=True, **options) == plain
    assert counts(model.generation_stats.latency_breakdown) == {
        "penaltyTime": 6,
        "sampleTime": 6,
        "totalTime": 6,
    }


@pytest.mark.classes("transformers")
def test_the_engine_syncs_per_stage_only_while_a_request_asks(tiny):
    engine, settings = Engine(tiny()), {"seed": 2, "max_tokens": 6, "logit_bias": BIASES}
    timed, other = engine.generate(
        PROMPTS, [SamplingParams(enable_latency_breakdown=on, **settings) for on in (True, False)]
    )
    assert counts(timed.latency_breakdown) == {"logitBiasTime": 6, "sampleTime": 6, "totalTime": 6}
    before = engine.stats.blocking_syncs
    plain = engine.generate(PROMPTS, SamplingParams(**settings))
    assert [output.token_ids for output in plain] == [timed.token_ids, other.token_ids]
    assert other.latency_breakdown is None and engine.stats.blocking_syncs - before == 2
