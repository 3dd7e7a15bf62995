"""A draft model takes fewer steps to the tokens of plain decoding, and little more where it is wrong."""

import copy
import random

import pytest
import torch
import transformers

from optimum_gen_hpu import Engine, SamplingParams, disable, emulator
from optimum_gen_hpu.execution.drafts.backoff import Backoff
from tests.support.models import GPT2, VOCAB, tokenizer
from tests.support.prompts import batch, generate, random_prompts
from tests.support.traffic import assert_equal_solo_runs, greedy, random_traffic

LONG = {"max_new_tokens": 40, "eos_token_id": None}
WIDE = {"max_position_embeddings": 1024}
in_the_engine = pytest.mark.classes("transformers")


def imitation(model, noise):
    """A copy whose LM head is a little off."""
    draft = disable(copy.deepcopy(model))
    head = draft.get_output_embeddings()
    changes = noise * torch.randn(head.weight.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    head.weight = torch.nn.Parameter(head.weight + changes.to(head.weight.device))
    return draft


@pytest.mark.slow_except("llama", "t5")
@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom", "t5", "bart"])
def test_a_perfect_assistant_has_every_draft_accepted(family, tiny, stock):
    model, prompts = tiny(family), random_prompts(9, 1, 40)
    options = {**LONG, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2}
    rows = generate(model, prompts, assistant_model=imitation(model, 0), **options)
    stats = model.generation_stats
    assert rows == stock.solo(model, prompts, **options)
    assert stats.delegated is None and stats.blocking_syncs <= 3
    # Two steps of trial, seven of five tokens, and a surplus one.
    assert stats.decode_steps <= 10 and stats.acceptance_rate > 0.85


@pytest.mark.slow_except("dense-False", "paged-True")
@pytest.mark.usefixtures("restless_drafts")
@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("lengths", [(5, 30), (900, 3, 2, 4, 5, 3, 4, 2)], ids=["dense", "paged"])
def test_an_assistant_catches_up_after_any_pause(lengths, sampled, tiny):
    model, prompts = tiny("gemma2", **WIDE), random_prompts(*lengths)
    options = {**LONG, "do_sample": sampled, "seed": 3, "top_k": 0}
    rows = generate(model, prompts, assistant_model=imitation(model, 0), num_assistant_tokens=3, **options)
    stats = model.generation_stats
    assert stats.cache_bytes < 8 * 900 * 256  # a dense cache of the eight rows would be larger
    # Only drafts past a row's end are lost.
    assert stats.draft_tokens - 3 * len(prompts) <= stats.accepted_draft_tokens > 10 * len(prompts)
    assert rows == generate(model, prompts, **options)


@pytest.mark.slow_except("paged")
@pytest.mark.usefixtures("restless_drafts")
@pytest.mark.parametrize("lengths", [(5, 30), (900, 3, 2, 4, 5, 3, 4, 2)], ids=["dense", "paged"])
def test_wrong_drafts_change_no_token(lengths, tiny, stock):
    model, prompts = tiny("mistral", **WIDE), random_prompts(*lengths)
    expected = stock.solo(model, prompts, max_new_tokens=20)
    rates = []
    for assistant in imitation(model, 0.1), tiny("bloom"), tiny("gpt2", max_position_embeddings=40):
        assert generate(model, prompts, assistant_model=assistant, max_new_tokens=20) == expected
        rates.append(model.generation_stats.acceptance_rate)
    assert 0.1 < rates[0] < 0.9 and max(rates[1:]) < 0.1


def test_short_calls_share_one_pause(tiny):
    model, assistant, drafted = tiny(), tiny("gpt2"), []
    for seed in range(4):
        generate(
            model, random_prompts(60, seed=seed), assistant_model=assistant, max_new_tokens=8, ignore_eos=True
        )
        drafted.append(model.generation_stats.draft_tokens)
    assert drafted == [2, 0, 0, 0]


@pytest.mark.emulator
def test_an_assistant_prefills_only_a_chats_new_turn(tiny):
    model, cache = tiny(**WIDE), transformers.DynamicCache()
    options = {"assistant_model": imitation(model, 0), "past_key_values": cache, "ignore_eos": True}
    (row,) = random_prompts(800)
    flops = []
    for _ in range(2):
        with emulator.measure() as work:
            row += generate(model, [row], max_new_tokens=10, **options)[0]
        flops.append(work.matrix_flops)
        assert model.generation_stats.accepted_draft_tokens > 4
    assert flops[1] < flops[0] / 5


def test_a_changed_assistant_is_noticed(tiny):
    model, prompts = tiny(), random_prompts(6)
    assistant = imitation(model, 5)
    generate(model, prompts, assistant_model=assistant, **LONG)
    assistant.lm_head.weight = model.lm_head.weight
    generate(model, prompts, assistant_model=assistant, **LONG)
    assert model.generation_stats.acceptance_rate > 0.85


@pytest.mark.slow_except("lookup")
@pytest.mark.emulator
@pytest.mark.parametrize("proposer", ["lookup", "assistant"])
def test_rejected_drafts_cost_a_tenth_at_most(proposer, tiny):
    model, prompts = tiny(num_hidden_layers=8, vocab_size=2000), random_prompts(20)
    drafts = {"prompt_lookup_num_tokens": 10}
    if proposer == "assistant":
        drafts = {"assistant_model": tiny(vocab_size=2000, num_hidden_layers=1, hidden_size=16)}
    works = []
    for options in ({}, drafts):
        for _ in range(2):
            with emulator.measure() as work:
                generate(
                    model, prompts, do_sample=True, seed=0, max_new_tokens=64, ignore_eos=True, **options
                )
        works.append(work)
    assert works[1].matrix_flops <= 1.1 * works[0].matrix_flops
    assert works[1].bytes_moved <= 1.1 * works[0].bytes_moved


@pytest.mark.parametrize(("draft_cost", "counts"), [(0.0, [10]), (0.1, [1, 4]), (0.65, [1, 4])])
def test_the_backoff_stops_and_starts_again(draft_cost, counts):
    backoff = Backoff(counts, draft_cost)

    def run(is_right, steps):
        chosen = []
        for _ in range(steps):
            chosen.append(backoff.next_count(rows=1))
            if chosen[-1] or not draft_cost:
                judged = (chosen[-1] or 1) if is_right else 1
                backoff.take(judged * is_right, judged, rows=1)
        return chosen

    assert run(True, 20)[3:] == [counts[-1]] * 17
    assert sum(run(False, 600)[10:]) <= 5
    assert run(True, 300)[-20:] == [counts[-1]] * 20


def test_an_assistant_that_the_step_cannot_use_is_left_to_transformers(tiny, stock):
    model, inputs = tiny(), batch(random_prompts(9))
    output = model.generate(**inputs, assistant_model=tiny("gpt_neo"), max_new_tokens=8)
    assert output.tolist() == stock.generate(model, **inputs, max_new_tokens=8).tolist()
    assert "`assistant_model`" in model.generation_stats.delegated
    with pytest.raises(ValueError, match="different tokenizers"):
        model.generate(**inputs, assistant_model=tiny(vocab_size=VOCAB + 1), max_new_tokens=8)


@in_the_engine
@pytest.mark.usefixtures("restless_drafts")
@pytest.mark.parametrize(
    "draft",
    [
        {"family": "gpt2", "vocab_size": VOCAB - 8, "max_position_embeddings": 60},
        pytest.param({"family": "bloom", "vocab_size": VOCAB + 8}, marks=pytest.mark.slow),
        pytest.param({"family": "mistral"}, marks=pytest.mark.slow),
    ],
)
def test_the_engine_is_exact_under_random_traffic(draft, tiny, stock):
    model = tiny()
    sizes = {"max_batch_size": 3, "max_model_len": 180, "prefill_chunk_size": 64, "block_size": 16}
    engine = Engine(model, draft_model=tiny(**draft), **sizes)
    assert_equal_solo_runs(random_traffic(engine, random.Random(0), ticks=50), model, stock)
    assert engine.stats.draft_tokens


@pytest.mark.slow
@in_the_engine
@pytest.mark.emulator
@pytest.mark.usefixtures("restless_drafts")
def test_the_engines_draft_model_follows_prefixes_and_preemption_after_one_warm_up(tiny, stock):
    model = tiny()
    sizes = {"max_batch_size": 2, "max_model_len": 64, "block_size": 8, "kv_cache_bytes": 80 * 512}
    engine = Engine(model, draft_model=imitation(model, 0), num_assistant_tokens=2, **sizes)
    engine.warmup(progress=False)
    stem, *endings = random_prompts(21, 3, 9, 1, 5)
    prompts = [stem + ending for ending in endings]
    before = emulator.counters()
    outputs = engine.generate(prompts, greedy(30, ignore_eos=True))
    used = emulator.counters() - before
    assert [out.token_ids for out in outputs] == stock.solo(
        model, prompts, max_new_tokens=30, eos_token_id=None
    )
    stats = engine.stats
    assert (used.captures, used.compilations) == (0, 0)
    assert stats.preemptions and any(output.cached_tokens for output in outputs)
    assert stats.draft_tokens - len(prompts) <= stats.accepted_draft_tokens > 30


@in_the_engine
def test_the_engine_refuses_a_draft_model_that_it_cannot_use(tiny):
    with pytest.raises(ValueError, match="`draft_model`, because it is an encoder-decoder"):
        Engine(tiny(), draft_model=tiny("t5"))
    with pytest.raises(ValueError, match="either `draft_model` or `prompt_lookup_num_tokens`"):
        Engine(tiny(), draft_model=tiny(), prompt_lookup_num_tokens=2)


@pytest.mark.slow
def test_distilgpt2_drafts_for_gpt2(real, stock, classes):
    model, draft = real(GPT2), real("distilbert/distilgpt2")
    prompts = tokenizer(GPT2)(["1, 2, 3, 4, 5, 6,", "Monday, Tuesday, Wednesday,"])["input_ids"]
    expected = stock.solo(GPT2, prompts, max_new_tokens=40)
    assert generate(model, prompts, pad=50256, assistant_model=draft, max_new_tokens=40) == expected
    assert model.generation_stats.accepted_draft_tokens
    if classes == "transformers":
        engine = Engine(model, draft_model=draft, max_model_len=64)
        outputs = engine.generate(prompts, SamplingParams(temperature=0, max_tokens=40))
        assert [output.token_ids for output in outputs] == expected and engine.stats.accepted_draft_tokens
