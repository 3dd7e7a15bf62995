"""Beam search in the step against unpatched transformers."""

import collections
import itertools
import random

import pytest
import scipy.stats
import torch

from optimum_gen_hpu import emulator
from tests.support.models import DECODERS, FLAN, GPT2, PAD, tokenizer
from tests.support.oracle import load as load_once
from tests.support.prompts import batch, random_prompts

MANY_EOS = list(range(2, 10))
SCORED = {"return_dict_in_generate": True, "output_scores": True}
QUICK = ["llama", "gpt2", "gemma2", "bloom", "falcon", "t5", "bart"]
FAMILIES = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
    for name in [*DECODERS, "t5", "bart", "qwen3_moe", "deepseek_v3"]
]
CHOICES = {
    "num_beams": [2, 3, 5],
    "num_return_sequences": [1, 2],
    "max_new_tokens": [1, 9, 16],
    "length_penalty": [-0.5, 0.0, 1.0, 2.0],
    "early_stopping": [False, True, "never"],
    "eos_token_id": [2, MANY_EOS, MANY_EOS, None],
}
PROCESSORS = {
    "repetition_penalty": 1.4,
    "no_repeat_ngram_size": 2,
    "min_new_tokens": 1,
    "forced_bos_token_id": 11,
    "forced_eos_token_id": 2,
    "sequence_bias": [[[20], 2.0], [[20, 21], 4.0]],
    "bad_words_ids": [[20, 20], [30]],
    "suppress_tokens": [31, 32],
    "begin_suppress_tokens": [20],
    "renormalize_logits": True,
}


def assert_equal_searches(model, stock, inputs, **options):
    output = model.generate(**inputs, **options, **SCORED)
    expected = stock.generate(model, **inputs, **options, **SCORED)
    stats = model.generation_stats
    assert stats.delegated is None and stats.blocking_syncs <= 3
    assert output.sequences.tolist() == expected["sequences"].tolist(), options
    assert output.beam_indices.tolist() == expected["beam_indices"].tolist(), options
    assert output.beam_indices.dtype == expected["beam_indices"].dtype
    assert stats.new_tokens == (expected["beam_indices"] >= 0).sum(1).tolist()
    close = {"atol": 1e-3, "rtol": 1e-4}
    torch.testing.assert_close(output.sequences_scores.cpu(), expected["sequences_scores"], **close)
    assert len(output.scores) == len(expected["scores"])
    # The rows that a sequence passed through. Others may be beams that only fill a place.
    for row in expected["beam_indices"].tolist():
        for step, beam in itertools.takewhile(lambda pair: pair[1] >= 0, enumerate(row)):
            torch.testing.assert_close(
                output.scores[step].cpu()[beam], expected["scores"][step][beam], **close
            )


@pytest.mark.slow_except("llama", "gemma2", "t5")
@pytest.mark.depends_on("classes")
@pytest.mark.parametrize("family", FAMILIES)
def test_ragged_prompts_equal_stock(family, tiny, stock, strict):
    model = tiny(family)
    inputs = batch(random_prompts(9, 2, 5), side="right" if model.config.is_encoder_decoder else "left")
    assert_equal_searches(model, stock, inputs, num_beams=3, num_return_sequences=2, max_new_tokens=14)


@pytest.mark.parametrize("family", ["llama", "bart"])
@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 150), marks=pytest.mark.slow)])
def test_random_settings_equal_stock(family, seeds, tiny, stock):
    model = tiny(family)
    for seed in seeds:
        rng = random.Random(seed)
        options = {name: rng.choice(values) for name, values in CHOICES.items()}
        options |= dict(rng.sample(sorted(PROCESSORS.items()), rng.choice([0, 2, 5])))
        if options["max_new_tokens"] == 1:
            options["num_return_sequences"] = 1  # a forced token leaves only one result
        assert_equal_searches(model, stock, batch(random_prompts(6, 6, seed=seed)), **options)


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_beams_may_fill_more_columns_than_the_model_has_positions(family, tiny, stock):
    options = {"num_beams": 6, "max_new_tokens": 30, "eos_token_id": None}
    assert_equal_searches(tiny(family), stock, batch(random_prompts(300)), **options)


def test_stop_strings_end_beams(tiny, stock):
    model, words = tiny(), tokenizer(GPT2)
    inputs = batch(random_prompts(5, 5))
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 10, "length_penalty": 0.0}
    text = words.decode(stock.generate(model, **inputs, **options)[0, 6:8])
    assert_equal_searches(model, stock, inputs, **options, stop_strings=[text], tokenizer=words)
    assert "stop" in model.generation_stats.finish_reasons


@pytest.mark.parametrize("truncation", [{"top_k": 3}, {"top_k": 0, "top_p": 0.01, "temperature": 2.0}])
def test_beam_sampling_follows_stocks_distribution(truncation, tiny, stock):
    model, rows = tiny(), 768
    inputs = batch(random_prompts(4) * rows)
    options = {
        "num_beams": 2,
        "do_sample": True,
        "max_new_tokens": 3,
        "num_return_sequences": 2,
        **truncation,
    }
    options["eos_token_id"] = stock.solo(model, random_prompts(4), max_new_tokens=2)[0][1]

    def sample(sampled):
        torch.manual_seed(0)
        sequences = sampled.generate(**inputs, **options).cpu()[:, 4:].reshape(rows, -1)
        return collections.Counter(map(tuple, sequences.tolist()))

    ours, expected = sample(model), stock.run(lambda path=model.name_or_path: sample(load_once(path)))
    assert model.generation_stats.delegated is None
    common = [result for result, count in (ours + expected).items() if count >= 10]
    table = [[counts[result] for result in common] for counts in (ours, expected)]
    if rare := rows * 2 - sum(map(sum, table)):
        table = [[*line, rows - sum(line)] for line in table]
    assert rare < rows and scipy.stats.chi2_contingency(table).pvalue > 1e-3
    assert (len(ours) > 1) == (len(expected) > 1)


@pytest.mark.emulator
@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize("sampled", [False, True])
def test_a_second_search_compiles_nothing_and_waits_three_times_at_most(family, sampled, tiny, strict):
    model = tiny(family)
    options = {"num_beams": 4, "do_sample": sampled, "no_repeat_ngram_size": 3, "pad_token_id": PAD}
    model.generate(**batch(random_prompts(9, 4)), max_new_tokens=12, **options)
    inputs = {name: ids.to(model.device) for name, ids in batch(random_prompts(5, 11, seed=1)).items()}
    before = emulator.counters()
    model.generate(**inputs, max_new_tokens=20, length_penalty=2.0, early_stopping=True, **options)
    used = emulator.counters() - before
    assert (used.captures, used.compilations) == (0, 0) and used.blocking_syncs <= 3


def test_a_kernel_option_that_the_model_lacks_gets_a_notice(tiny, stock, caplog):
    model, inputs = tiny("t5"), batch(random_prompts(6))
    options = {"num_beams": 2, "max_new_tokens": 5}
    output = model.generate(**inputs, **options, use_flash_attention=True)
    assert output.tolist() == stock.generate(model, **inputs, **options).tolist()
    assert not model.generation_stats.delegated and "`use_flash_attention` has no effect" in caplog.text


def test_a_model_that_beams_cannot_share_a_row_on_is_delegated(tiny, stock):
    model, inputs = tiny("falcon", alibi=True), batch(random_prompts(6))
    options = {"num_beams": 2, "max_new_tokens": 5}
    assert model.generate(**inputs, **options).tolist() == stock.generate(model, **inputs, **options).tolist()
    assert "ALiBi" in model.generation_stats.delegated


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prompt"),
    [(GPT2, "A telescope is an instrument"), (FLAN, "translate English to German: Where is the station?")],
)
def test_real_models_equal_stock(name, prompt, real, stock):
    inputs = dict(tokenizer(name)(prompt, return_tensors="pt"))
    assert_equal_searches(real(name), stock, inputs, num_beams=4, num_return_sequences=2, max_new_tokens=32)
