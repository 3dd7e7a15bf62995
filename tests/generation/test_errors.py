"""Bad input is named before its call does any device work, and nothing that goes wrong spoils the model."""

import concurrent.futures
import math
from unittest import mock

import pytest
import torch

import optimum_gen_hpu
from optimum_gen_hpu import emulator
from optimum_gen_hpu.models.backends import select
from tests.support.processors import Streamer
from tests.support.prompts import batch, generate, random_prompts, verified
from tests.support.spying import spy

IDS = torch.tensor([[5, 6, 7]])
BAD = [
    ({"input_ids": IDS[:, :0]}, "prompt is empty"),
    ({"attention_mask": torch.tensor([[0, 0, 0]])}, "row 0 is empty"),
    ({"attention_mask": torch.tensor([[1, 1]])}, "attention mask is"),
    ({"input_ids": IDS[0]}, "2 dimensions"),
    ({"input_ids": IDS.float()}, "must hold integers"),
    ({"input_ids": [[5, 6]]}, "must be a tensor"),
    ({"input_ids": torch.tensor([[5, 96]])}, "id 96, outside the vocabulary"),
    ({"input_ids": torch.tensor([[-1, 5]])}, "id -1, outside the vocabulary"),
    ({"max_new_tokens": 398}, "3 tokens plus 398 new tokens exceed the model's 400"),
    ({"max_new_tokens": 0}, "max_new_tokens"),
    ({"max_new_tokens": 2.5}, "max_new_tokens"),
    ({"max_new_tokens": "7"}, "max_new_tokens"),
    ({"max_new_tokens": None, "max_length": 3}, "no room"),
    ({"do_sample": True, "temperature": 0.0}, "temperature"),
    ({"do_sample": True, "temperature": math.nan}, "temperature"),
    ({"do_sample": True, "top_p": 1.5}, "top_p"),
    ({"do_sample": True, "top_k": -2}, "top_k"),
    ({"do_sample": True, "min_p": 2}, "min_p"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"frequency_penalty": 3}, "frequency_penalty"),
    ({"no_repeat_ngram_size": -1}, "no_repeat_ngram_size"),
    ({"bad_words_ids": [[96]]}, "bad_words_ids"),
    ({"bad_words_ids": [4]}, "bad_words_ids"),
    ({"sequence_bias": [4]}, "sequence_bias"),
    ({"logit_bias": {4: math.inf}}, "logit_bias"),
    ({"seed": [1, 2]}, "seed"),
    ({"logprobs": 2}, "return_dict_in_generate"),
    ({"stop_strings": ["a"]}, "tokenizer"),
    ({"stop_strings": [""]}, "stop_strings"),
    ({"bucket_size": "8"}, "bucket_size"),
    ({"ignore_eos": "no"}, "ignore_eos"),
    ({"hpu_graphs": True, "lazy_mode": False}, "lazy mode"),
    ({"max_new_token": 5}, "max_new_token"),
]


@pytest.fixture(scope="module")
def model(tiny):
    """Verification comes first, since it decides which loop's limits hold."""
    model = verified(tiny())
    model._session.free_caches()
    return model


@pytest.mark.parametrize(("arguments", "message"), BAD)
def test_bad_input_is_named_before_any_device_work(arguments, message, model, strict):
    before = emulator.counters()
    with pytest.raises((ValueError, TypeError), match=message):
        model.generate(**{"input_ids": IDS, "max_new_tokens": 2, **arguments})
    assert (emulator.counters() - before).compilations == 0
    assert model._session.held() == (0, 0)


def test_a_bad_first_call_keeps_its_verification_and_allocates_nothing(tiny, monkeypatch):
    model, verifications = tiny(), mock.Mock(wraps=select.verify)
    model.model.norm.register_forward_pre_hook(lambda *_: None)  # so no earlier verdict holds for it
    monkeypatch.setattr(select, "verify", verifications)
    with pytest.raises(ValueError, match="prompt is empty"):
        model.generate(IDS[:, :0], max_new_tokens=1)
    assert model._session.held() == (0, 0) and verifications.call_count == 1
    model.generate(IDS, max_new_tokens=1)
    assert verifications.call_count == 1


@pytest.mark.classes("transformers")
def test_a_limit_of_the_step_does_not_hold_for_a_model_that_fails_verification(tiny):
    model = tiny()
    model.model.norm.register_forward_hook(spy(lambda _, args, output: output + 0 * output.max().item()))
    (row,) = generate(model, random_prompts(399), max_new_tokens=3, eos_token_id=None)
    assert len(row) == 3 and model.generation_stats.delegated


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_the_last_position_can_be_used(family, tiny, stock):
    model, prompts = tiny(family), random_prompts(390, 3)
    options = {"max_new_tokens": 10, "eos_token_id": None}
    assert generate(model, prompts, width=500, **options) == stock.solo(model, prompts, **options)


def test_a_cache_that_cannot_fit_is_refused(tiny):
    with pytest.raises(MemoryError, match="GiB is free"):
        tiny("bloom").generate(IDS.expand(4096, -1), max_new_tokens=10**6)


@pytest.mark.slow_except("prefill-RuntimeError", "capture-KeyboardInterrupt", "streamer-RuntimeError")
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["prefill", "capture", "streamer"])
def test_an_error_in_mid_call_leaves_the_model_usable(place, error, tiny, stock):
    model, prompts, failures = tiny(), random_prompts(6, 3), []

    def fail_once(*_):
        if failures and failures.pop():
            raise error("the reader has gone")

    model.model.layers[1].register_forward_pre_hook(spy(fail_once))
    verified(model)
    failures += {"prefill": [True], "capture": [True, False]}.get(place, [])
    streamer = Streamer(3 if place == "streamer" else None, error)
    with pytest.raises(error, match="the reader has gone"):
        generate(model, random_prompts(9, 9, seed=1), max_new_tokens=9, streamer=streamer)
    assert streamer.ended
    assert generate(model, prompts, max_new_tokens=9) == stock.solo(model, prompts, max_new_tokens=9)


def test_nan_is_an_error_and_does_not_reach_the_next_call(tiny, stock):
    model, prompts = tiny(), random_prompts(3)
    with pytest.raises(RuntimeError, match="Row 0 has no valid next token"):
        model.generate(inputs_embeds=torch.full((1, 30, 32), math.nan), max_new_tokens=4)
    assert generate(model, prompts, max_new_tokens=5) == stock.solo(model, prompts, max_new_tokens=5)


def test_sampling_with_every_token_banned_is_an_error(tiny):
    with pytest.raises(RuntimeError, match="every token is banned"):
        tiny().generate(IDS, do_sample=True, suppress_tokens=list(range(96)), max_new_tokens=2)


def test_threads_do_not_corrupt_each_other(tiny, stock):
    first, second = tiny(), tiny("gpt2")
    jobs = [(first if i % 3 else second, random_prompts(*range(2, 3 + i % 4), seed=i)) for i in range(12)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda job: job[0].generate(**batch(job[1]), max_new_tokens=15), jobs))
    for (model, prompts), output in zip(jobs, outputs, strict=True):
        assert output.tolist() == stock.generate(model, **batch(prompts), max_new_tokens=15).tolist()


def test_calling_back_into_the_model_is_an_error_and_not_a_deadlock(tiny):
    model = tiny()
    with pytest.raises(RuntimeError, match="in the middle of a generate"):
        model.generate(IDS, max_new_tokens=2, logits_processor=[lambda ids, _: model.generate(ids)])


def test_max_time_ends_the_call(tiny):
    model = tiny()
    assert model.generate(IDS, max_new_tokens=50, max_time=0.0, ignore_eos=True).shape == (1, 4)
    assert model.generation_stats.finish_reasons == ["time"]


def test_only_generating_models_can_be_enabled():
    with pytest.raises(TypeError, match="can generate"):
        optimum_gen_hpu.enable(torch.nn.Linear(2, 2))
