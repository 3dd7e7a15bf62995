"""generate()'s options against unpatched transformers."""

import collections
import math
import random

import pytest
import scipy.stats
import torch
import transformers

from tests.support import processors
from tests.support.models import EOS, GPT2, PAD, VOCAB, tokenizer
from tests.support.prompts import batch, generate, random_prompts

SCORES = {"return_dict_in_generate": True, "output_scores": True}


def random_options(rng, likely):
    """`likely` is text that the model tends to write, so that the options really bite."""

    def phrase(length):
        start = rng.randrange(len(likely) - length)
        return [token or 3 for token in likely[start : start + length]]

    choices = {
        "repetition_penalty": rng.choice([0.7, 1.3, 2.0]),
        "no_repeat_ngram_size": rng.choice([1, 2, 3]),
        "bad_words_ids": [phrase(rng.randint(1, 3)) for _ in range(3)],
        "sequence_bias": [[phrase(rng.randint(1, 3)), rng.uniform(-4, 4)] for _ in range(3)],
        "suppress_tokens": [max(token, 8) for token in phrase(2)],  # version 5 refuses to ban a forced one
        "begin_suppress_tokens": likely[:1] + phrase(2),
        rng.choice(["min_new_tokens", "min_length"]): rng.randint(1, 14),
        "forced_bos_token_id": rng.choice([6, 7]),
        "forced_eos_token_id": rng.choice([EOS, [5, 4]]),
    }
    options = {name: value for name, value in choices.items() if rng.random() < 0.35}
    return {
        **options,
        "max_new_tokens": rng.randint(1, 20),
        "eos_token_id": [EOS, *phrase(rng.randint(1, 2))],
    }


def random_settings(rng, capture):
    """None of these may change the answer."""
    return {
        "pad": rng.choice([PAD, EOS]),
        "side": rng.choice(["left", "right"]),
        "width": rng.choice([0, 45]),
        "bucket_size": rng.choice([-1, -1, 8, 20]),
        "bucket_internal": rng.random() < 0.7,
        capture: rng.random() < 0.85,
        "limit_hpu_graphs": rng.random() < 0.7,
        "sample_in_graph": rng.random() < 0.8,
        "prompt_lookup_num_tokens": rng.choice([0, 0, 3]),
        "trim_logits": rng.random() < 0.8,
    }


@pytest.mark.slow_except("llama")
@pytest.mark.depends_on("classes")
@pytest.mark.parametrize(
    "family",
    ["llama", "t5", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpt2", "gemma2", "bart"))],
)
@pytest.mark.usefixtures("restless_drafts")
def test_random_option_mixes_equal_each_prompt_alone(family, tiny, stock, capture):
    model, rng = tiny(family), random.Random(family)
    for case in range(24):
        prompts = random_prompts(
            *(rng.choice([1, 2, 7, 20, 35]) for _ in range(rng.randint(1, 3))), seed=case
        )
        (likely,) = stock.solo(model, prompts[:1], max_new_tokens=12, eos_token_id=None)
        options, settings = random_options(rng, likely), random_settings(rng, capture)
        expected = stock.solo(model, prompts, **options)
        assert generate(model, prompts, **options, **settings) == expected, (case, options, settings)
        assert model.generation_stats.delegated is None
        assert model.generation_stats.blocking_syncs <= 3


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7, "top_k": 0},
        {"top_k": 7, "top_p": 0.8, "temperature": 1.4},
        {"top_k": 0, "top_p": 0.6, "min_p": 0.2, "repetition_penalty": 1.5, "sequence_bias": [[[9], 2.0]]},
        {"top_k": 40, "typical_p": 0.7, "temperature": 0.8, "renormalize_logits": True},
        {"top_k": 0, "epsilon_cutoff": 0.01, "eta_cutoff": 0.02},
        {"top_k": 30, "encoder_repetition_penalty": 1.8, "sequence_bias": [[[52], 2.0]]},
    ],
)
def test_sampling_scores_equal_stock(options, tiny, stock):
    model, inputs = tiny(), batch(random_prompts(9, 9, 9))
    options = {**inputs, **options, **SCORES, "do_sample": True, "max_new_tokens": 1}
    expected = stock.generate(model, **options)["scores"][0]
    torch.testing.assert_close(model.generate(**options).scores[0].cpu(), expected, atol=1e-4, rtol=0)


def test_sampled_pairs_fit_the_exact_distribution(tiny, stock):
    """The second token comes from the replayed graph."""
    model, (prompt,) = tiny(), random_prompts(5)
    options = {"do_sample": True, "top_k": 6, "top_p": 0.9, "temperature": 1.5, "eos_token_id": None}

    def odds(ids):
        scores = stock.generate(model, **batch([ids]), **options, **SCORES, max_new_tokens=1)["scores"][0][0]
        return {token: p for token, p in enumerate(scores.double().softmax(0).tolist()) if p}

    exact = {(a, b): p * q for a, p in odds(prompt).items() for b, q in odds([*prompt, a]).items()}
    counts = collections.Counter()
    for seed in range(10):
        rows = generate(model, [prompt], **options, max_new_tokens=2, num_return_sequences=256, seed=seed)
        counts.update(map(tuple, rows))
    assert counts.keys() <= exact.keys()
    assert (
        scipy.stats.chisquare([counts[pair] for pair in exact], [p * 2560 for p in exact.values()]).pvalue
        > 1e-3
    )


@pytest.mark.classes("transformers")
def test_a_bfloat16_model_is_sampled_in_float32(tiny):
    """In bfloat16, these scores would lie a whole unit apart, and the probabilities would be off."""
    model, inputs = tiny().to(torch.bfloat16), batch(random_prompts(5))
    options = {"do_sample": True, "top_k": 0, "temperature": 0.9, "max_new_tokens": 2, "eos_token_id": None}
    options.update(SCORES, output_logits=True, logit_bias=dict.fromkeys(range(10, 18), 200.0))
    observed, expected = torch.zeros(VOCAB), torch.zeros(VOCAB, dtype=torch.float64)
    for seed in range(8):
        output = model.generate(**inputs, **options, num_return_sequences=256, seed=seed)
        exact = output.logits[1].cpu().double()  # the second token comes from the graph
        exact[:, 10:18] += 200
        torch.testing.assert_close(output.scores[1].cpu(), (exact / 0.9).float())
        observed += torch.bincount(output.sequences.cpu()[:, -1], minlength=VOCAB)
        expected += (exact / 0.9).softmax(1).sum(0)
    assert scipy.stats.chisquare(observed[10:18].double(), expected[10:18]).pvalue > 1e-3


def test_frequency_and_presence_penalties_and_logit_bias(tiny, stock):
    model, prompts = tiny(), random_prompts(6, 2)
    options = {"frequency_penalty": 0.4, "presence_penalty": -0.9, "logit_bias": {7: 1.5, 11: -100}}

    def reference(start):
        def process(ids, scores):
            counts = torch.bincount(ids[0, start:], minlength=scores.shape[1])
            scores[0, 7] += 1.5
            scores[0, 11] -= 100
            return scores - 0.4 * counts + 0.9 * (counts > 0)

        return process

    expected = [
        stock.solo(model, [p], max_new_tokens=30, logits_processor=[reference(len(p))])[0] for p in prompts
    ]
    assert generate(model, prompts, max_new_tokens=30, **options) == expected
    assert expected != stock.solo(model, prompts, max_new_tokens=30)


def test_logprobs_are_the_models_own(tiny, stock):
    model, inputs = tiny(), batch(random_prompts(6, 6))
    options = {**inputs, "max_new_tokens": 5, "repetition_penalty": 2.0, "return_dict_in_generate": True}
    output, expected = (
        model.generate(**options, logprobs=3),
        stock.generate(model, **options, output_logits=True),
    )
    logprobs = torch.stack(expected["logits"], 1).log_softmax(2)
    chosen = logprobs.gather(2, expected["sequences"][:, 6:, None])[:, :, 0]
    torch.testing.assert_close(output.token_logprobs.cpu(), chosen, atol=1e-4, rtol=0)
    torch.testing.assert_close(output.top_logprobs.cpu(), logprobs.topk(3).values, atol=1e-4, rtol=0)
    assert output.top_token_ids.tolist() == logprobs.topk(3).indices.tolist()


@pytest.mark.usefixtures("restless_drafts")
def test_random_stop_strings_equal_stock(tiny, stock):
    words, rng = tokenizer(GPT2), random.Random(0)
    model, prompts = tiny(vocab_size=len(words)), [words("It was a")["input_ids"], words("Go")["input_ids"]]
    texts = [
        words.decode(p + new)
        for p, new in zip(prompts, stock.solo(model, prompts, max_new_tokens=9), strict=True)
    ]
    across_the_prompts_end = texts[0][6:10]
    cuts = [
        [t[at : at + rng.randint(2, 12)] for t in texts for at in [rng.randrange(10, 30)]] for _ in range(2)
    ]
    for stops in [[across_the_prompts_end], *cuts]:
        options = {"max_new_tokens": 9, "stop_strings": stops, "tokenizer": words}
        assert generate(model, prompts, **options) == stock.solo(model, prompts, **options), stops
        assert model.generation_stats.finish_reasons[0] == "stop"
    assert generate(model, prompts, **options, prompt_lookup_num_tokens=2) == generate(
        model, prompts, **options
    )


OUTSIDE = {
    "processor": {"logits_processor": [processors.favour_by_history], "repetition_penalty": 1.5},
    "criterion": {"stopping_criteria": [processors.stop_on_multiple_of_five]},
    "prefix": {"prefix_allowed_tokens_fn": processors.allow_by_row, "forced_eos_token_id": EOS},
    "decay": {"exponential_decay_length_penalty": (2, 1.6)},
    "encoder-ngrams": {"encoder_no_repeat_ngram_size": 1},
}


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize("name", OUTSIDE)
def test_python_objects_run_around_the_captured_forward_pass(name, family, tiny, stock, caplog):
    model = tiny(family)
    options = {**batch(random_prompts(8, 8, 8)), **OUTSIDE[name], "max_new_tokens": 12}
    expected = stock.generate(model, **options).tolist()
    assert model.generate(**options).tolist() == model.generate(**options).tolist() == expected
    assert model.generation_stats.graph_replays == model.generation_stats.decode_steps > 0
    assert caplog.text.count("runs outside the graph") == 1


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_options_in_and_outside_the_graph_keep_transformers_order(family, tiny, stock):
    """Scores are compared, since a wrong order seldom changes the best token."""
    model, rng = tiny(family), random.Random(family)
    inputs = batch(random_prompts(6, 6))
    (likely,) = stock.solo(model, random_prompts(6), max_new_tokens=12, eos_token_id=None)
    outside = {
        "exponential_decay_length_penalty": (2, 1.1),
        "remove_invalid_values": True,
        "encoder_repetition_penalty": 1.6,
        "encoder_no_repeat_ngram_size": 2,
    }
    for case in range(16):
        options = {**random_options(rng, likely), **dict(rng.sample(sorted(outside.items()), 2))}
        if "exponential_decay_length_penalty" in options:
            options.update(remove_invalid_values=True)  # or transformers 4.55 makes NaN of a banned EOS
        output = model.generate(**inputs, **options, **SCORES)
        expected = stock.generate(model, **inputs, **options, **SCORES)
        assert output.sequences.tolist() == expected["sequences"].tolist(), (case, options)
        count = model.generation_stats.new_tokens[0]
        ours, theirs = (
            torch.stack(list(scores[:count]))[:, 0] for scores in (output.scores, expected["scores"])
        )
        torch.testing.assert_close(ours.cpu(), theirs, atol=1e-4, rtol=1e-5, msg=str((case, options)))


@pytest.mark.parametrize("as_object", [False, True])
def test_a_suppressed_eos_survives_the_length_penalty(as_object, tiny, stock, device):
    model = tiny()
    options = {"eos_token_id": [2, 7], "exponential_decay_length_penalty": (2, 1.1), "max_new_tokens": 12}
    expected = stock.solo(model, random_prompts(6), **options, suppress_tokens=[7])
    suppressor = transformers.SuppressTokensLogitsProcessor([7], device=device)
    options.update({"logits_processor": [suppressor]} if as_object else {"suppress_tokens": [7]})
    assert generate(model, random_prompts(6), **options) == expected


@pytest.mark.classes("transformers")
def test_a_users_processor_takes_the_place_of_the_built_in_one(tiny, stock):
    model, inputs = tiny(), batch(random_prompts(6))
    token = inputs["input_ids"][0, 0].item()
    options = {**inputs, **SCORES, "max_new_tokens": 3, "forced_eos_token_id": EOS, "repetition_penalty": 2.0}
    options.update(sequence_bias=[[[9], 1.0]], min_new_tokens=2)

    def bias():
        return [transformers.SequenceBiasLogitsProcessor([[[token], 5.0]])]

    output = model.generate(**options, logits_processor=bias())
    expected = stock.generate(model, **options, logits_processor=bias())
    torch.testing.assert_close(
        torch.cat(output.scores).cpu(), torch.cat(expected["scores"]), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(("family", "side"), [("llama", "left"), ("llama", "right"), ("t5", "right")])
def test_the_prompts_n_grams_leave_out_its_padding(family, side, size, tiny, stock):
    model, prompts = tiny(family), random_prompts(9, 2, 4)
    options = {"encoder_no_repeat_ngram_size": size, "encoder_repetition_penalty": 1.2, "max_new_tokens": 8}
    expected = stock.solo(model, prompts, **options)
    for pad in expected[1][:3]:  # tokens that the short row wants to write
        assert generate(model, prompts, pad=pad, side=side, **options) == expected


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_processor_sees_what_stock_would_show_it(side, tiny, stock, strict):
    model, prompts, recorder = tiny(), random_prompts(5, 2, 3), processors.Recorder()
    generate(model, prompts, side=side, max_new_tokens=4, logits_processor=[recorder])
    expected = stock.generate(model, **batch(prompts), max_new_tokens=4)
    assert recorder.seen == [expected[:, :width].tolist() for width in range(5, 9)]


@pytest.mark.slow_except("llama")
@pytest.mark.parametrize(
    "length", [{"max_length": 15}, {"min_length": 14, "eos_token_id": list(range(2, 60))}]
)
@pytest.mark.parametrize("ids_width", [0, 1, 3, 7])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_inputs_embeds(family, ids_width, length, tiny, stock):
    # Padding counts towards `min_length` only in transformers.
    model, inputs = tiny(family), batch(random_prompts(7, 7 if "min_length" in length else 3))
    inputs["inputs_embeds"] = model.get_input_embeddings().weight.detach().cpu()[inputs["input_ids"]] * 1.1
    ids = inputs.pop("input_ids")
    if ids_width:
        inputs["input_ids"] = ids[:, -ids_width:]
    options = {**inputs, **length, "no_repeat_ngram_size": 2}
    assert model.generate(**options).tolist() == stock.generate(model, **options).tolist()
    assert model.generation_stats.delegated is None


@pytest.mark.parametrize("length", [{}, {"max_new_tokens": 5}])
def test_embeddings_with_only_a_bos_token_beside_them(length, tiny, stock):
    model = tiny()
    embeds = torch.randn(2, 6, 32, generator=torch.Generator().manual_seed(0))
    options = {"inputs_embeds": embeds, "input_ids": torch.ones(2, 1, dtype=torch.long), **length}
    options["attention_mask"] = torch.ones(2, 6, dtype=torch.long)
    assert model.generate(**options).tolist() == stock.generate(model, **options).tolist()


@pytest.mark.slow_except("truncation0-extreme0", "truncation1-extreme3", "truncation1-extreme6")
@pytest.mark.parametrize(
    "extreme",
    [
        *({"repetition_penalty": value} for value in (1e-46, 1e-38, 1e30)),
        *({"temperature": value} for value in (1e-46, 1e-39, 1e30)),
        {"temperature": 1e-20, "logit_bias": {7: 1e30}},
        {
            "temperature": 0.5,
            "repetition_penalty": 1e-46,
            "bad_words_ids": [[52]],
            "logit_bias": {56: -math.inf},
        },
    ],
)
@pytest.mark.parametrize("truncation", [{"top_k": 0}, {"top_k": 5, "top_p": 0.9, "min_p": 0.1}])
def test_values_at_the_ends_of_their_ranges_get_an_answer(extreme, truncation, tiny, stock):
    model, prompts = tiny(), random_prompts(20, 4)
    options = {"max_new_tokens": 6, "eos_token_id": None}
    rows = generate(model, prompts, do_sample=True, seed=0, **options, **extreme, **truncation)
    if extreme.keys() == {"temperature"} and extreme["temperature"] < 1:
        assert rows == stock.solo(model, prompts, **options)
    elif extreme.get("repetition_penalty", 1) < 1:
        assert set(rows[0]) <= set(prompts[0])
    elif "logit_bias" in extreme:
        assert rows == [[7] * 6] * 2
    if extreme.keys() == {"repetition_penalty"}:
        assert generate(model, prompts, **options, **extreme) == stock.solo(
            model, prompts, **options, **extreme
        )


@pytest.mark.parametrize("options", [{}, {"max_length": 12}, {"max_new_tokens": 3, "max_length": 30}])
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_lengths_mean_what_they_mean_in_stock(family, options, tiny, stock):
    model, options = tiny(family), {**batch(random_prompts(7)), **options, "eos_token_id": None}
    assert model.generate(**options).tolist() == stock.generate(model, **options).tolist()


def test_loose_spellings_that_stock_accepts(tiny, stock):
    model, inputs = tiny(), batch(random_prompts(4))
    embeds = {"inputs_embeds": torch.ones(1, 6, 32), "eos_token_id": None}
    for options in ({**inputs, "min_length": -1, "top_k": 0.0, "max_new_tokens": torch.tensor(4)}, embeds):
        assert model.generate(**options).tolist() == stock.generate(model, **options).tolist()


def test_padding_is_inferred_and_a_missing_prompt_is_bos(tiny, stock):
    model = tiny()
    for inputs in ({"inputs": batch(random_prompts(7, 2))["input_ids"]}, {}):
        expected = stock.generate(model, **inputs, max_new_tokens=6)
        assert model.generate(**inputs, max_new_tokens=6).tolist() == expected.tolist()


@pytest.mark.parametrize("start", [[[1, 9], [1, 30]], [[8, 9], [7, 30]], [[1, 9], [7, 30]]])
@pytest.mark.parametrize("family", ["t5", "bart", "whisper"])
def test_the_decoder_start_token_is_prepended_as_in_stock(family, start, tiny, stock):
    model, inputs = tiny(family), batch(random_prompts(7, 4), side="right")
    if family == "whisper":
        inputs = {"input_features": torch.randn(2, 8, 40, generator=torch.Generator().manual_seed(0))}
    options = {**inputs, "decoder_input_ids": torch.tensor(start), "max_new_tokens": 5}
    assert model.generate(**options).tolist() == stock.generate(model, **options).tolist()
    assert model.generation_stats.blocking_syncs <= 3 and model.generation_stats.delegated is None


def test_given_encoder_outputs_are_used(tiny, stock):
    from transformers.modeling_outputs import BaseModelOutput

    model, states = tiny("t5"), torch.randn(2, 7, 32, generator=torch.Generator().manual_seed(0))
    mask = batch(random_prompts(7, 4), side="right")["attention_mask"]
    options = {"encoder_outputs": BaseModelOutput(states), "attention_mask": mask, "max_new_tokens": 5}
    assert model.generate(**options).tolist() == stock.generate(model, **options).tolist()
