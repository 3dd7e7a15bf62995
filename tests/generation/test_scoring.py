"""`prompt_logprobs` against the logits of unpatched transformers' forward pass."""

import pytest
import torch

from optimum_gen_hpu import Engine, SamplingParams, emulator
from tests.support.models import DECODERS, PAD
from tests.support.prompts import batch, random_prompts

# These have code after their LM head, or their own attention.
QUICK = ["llama", "gemma2", "cohere", "opt", "bloom"]
FAMILIES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in DECODERS]
in_the_engine = pytest.mark.classes("transformers")


def scoring(**settings):
    return SamplingParams(**{"temperature": 0, "prompt_logprobs": 2, "max_tokens": 0, **settings})


def assert_scores(output, model, stock, start=1):
    prompt = output.prompt_token_ids
    expected = stock.logprobs(model, prompt[:-1])[start - 1 :]
    scored = output.prompt_logprobs[start:]
    assert output.prompt_logprobs[:start] == [None] * start
    assert [entry.token_id for entry in scored] == prompt[start:]
    own = expected.gather(1, torch.tensor(prompt[start:])[:, None])[:, 0].tolist()
    assert [entry.logprob for entry in scored] == pytest.approx(own, abs=2e-4)
    best = expected.topk(2)
    assert [list(entry.top) for entry in scored] == best.indices.tolist()
    values = [value for entry in scored for value in entry.top.values()]
    assert values == pytest.approx(best.values.flatten().tolist(), abs=2e-4)


@pytest.mark.slow_except("llama", "gemma2", "bloom")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("chunks", [{}, {"prefill_chunk_size": 64, "limit_hpu_graphs": False}])
def test_generate_scores_each_prompt_in_its_columns(family, chunks, tiny, stock):
    model = tiny(family)
    prompts = random_prompts(140, 1, 9)
    options = {"max_new_tokens": 2, "pad_token_id": PAD, "return_dict_in_generate": True, **chunks}
    output = model.generate(**batch(prompts), prompt_logprobs=3, **options)
    assert model.generation_stats.blocking_syncs <= 3
    assert output.sequences.tolist() == model.generate(**batch(prompts), **options).sequences.tolist()
    for row, prompt in enumerate(prompts):
        expected = stock.logprobs(model, prompt)[:-1]
        unscored = 140 - len(expected)
        own = expected.gather(1, torch.tensor(prompt[1:], dtype=torch.long)[:, None])[:, 0]
        close = {"atol": 2e-4, "rtol": 0}
        torch.testing.assert_close(output.prompt_token_logprobs[row, unscored:], own, **close)
        torch.testing.assert_close(output.prompt_top_logprobs[row, unscored:], expected.topk(3)[0], **close)
        assert output.prompt_top_token_ids[row, unscored:].tolist() == expected.topk(3)[1].tolist()
        assert not output.prompt_token_logprobs[row, :unscored].any()


def test_generate_scores_a_prompt_that_fills_the_models_positions(tiny, stock):
    model, (prompt,) = tiny("gpt2"), random_prompts(400)
    output = model.generate(
        **batch([prompt]), prompt_logprobs=0, max_new_tokens=1, return_dict_in_generate=True
    )
    expected = stock.logprobs(model, prompt)[-2, prompt[-1]]
    assert output.prompt_token_logprobs[0, -1].item() == pytest.approx(expected.item(), abs=2e-4)


def test_generate_refuses_what_it_cannot_score(tiny):
    model = tiny()
    with pytest.raises(ValueError, match="`prompt_logprobs` needs `return_dict_in_generate"):
        model.generate(**batch([[3, 4]]), prompt_logprobs=1)
    with pytest.raises(ValueError, match="`prompt_logprobs` needs a prompt of ids"):
        model.generate(inputs_embeds=torch.ones(1, 2, 32), prompt_logprobs=1, return_dict_in_generate=True)


@in_the_engine
def test_the_engine_scores_a_cached_prefix_and_reuses_what_is_not_scored(tiny, stock):
    model = tiny()
    (prompt,) = random_prompts(150)
    engine = Engine(model, max_model_len=160, prefill_chunk_size=64, block_size=16)
    (plain,) = engine.generate(prompt, SamplingParams(temperature=0, max_tokens=3))
    whole, tail = engine.generate(
        [prompt] * 2, [scoring(max_tokens=3, n=2), scoring(prompt_logprobs_start=100)]
    )
    assert_scores(whole, model, stock)
    assert_scores(tail, model, stock, start=100)
    assert plain.prompt_logprobs is None
    assert [sample.token_ids for sample in whole.outputs] == [plain.token_ids] * 2
    assert (whole.cached_tokens, tail.cached_tokens) == (0, 99)
    assert (tail.token_ids, tail.finish_reason) == ([], "length")


@in_the_engine
def test_scores_survive_preemption(tiny, stock):
    model = tiny()
    engine = Engine(model, max_model_len=80, prefill_chunk_size=8, block_size=8, kv_cache_bytes=80 * 256)
    first, second = random_prompts(6, 70)
    engine.add_request(first, scoring(max_tokens=40, ignore_eos=True))
    engine.add_request(second, scoring(max_tokens=2))
    outputs = []
    while engine.has_unfinished_requests():
        outputs += [delta.output for delta in engine.step() if delta.output]
    assert engine.stats.preemptions and len(outputs) == 2
    for output in outputs:
        assert_scores(output, model, stock)


@in_the_engine
def test_a_prompt_that_is_only_scored_may_have_one_token_more_than_the_model_has_positions(tiny, stock):
    model = tiny("gpt2")
    engine = Engine(model, max_batch_size=1)
    fits, too_long = random_prompts(401, 402)
    assert_scores(engine.generate(fits, scoring())[0], model, stock)
    assert engine.generate([5], scoring())[0].prompt_logprobs == [None]
    with pytest.raises(ValueError, match="max_model_len=400"):
        engine.generate(too_long, scoring())


@in_the_engine
@pytest.mark.emulator
def test_warm_up_covers_scoring(tiny, strict):
    engine = Engine(tiny("gemma2"), max_batch_size=2, max_model_len=100, prefill_chunk_size=64)
    engine.warmup(progress=False)
    before = emulator.counters()
    engine.generate(random_prompts(99, 5, 40), [scoring(max_tokens=1), scoring(), scoring()])
    engine.generate(random_prompts(98, 6, 41, seed=1), SamplingParams(max_tokens=2))
    used = emulator.counters() - before
    assert (used.captures, used.compilations) == (0, 0)


@in_the_engine
@pytest.mark.emulator
def test_memory_never_holds_the_logits_of_a_whole_prompt(tiny):
    vocabulary = 20_000
    engine = Engine(tiny(vocab_size=vocabulary, max_position_embeddings=2048), max_batch_size=1)
    with emulator.measure() as work:
        engine.generate(random_prompts(2000), scoring())
    assert work.peak_temporaries < 2000 * vocabulary * 4 / 4
