"""The engine's text, and the batch records made of it, against each kind of tokenizer."""

import functools
import json
import random

import pytest

from optimum_gen_hpu import Engine, SamplingParams
from optimum_gen_hpu.params import MAX_STOP_IDS
from optimum_gen_hpu.tools.batch import records
from optimum_gen_hpu.tools.batch.lines import Origin
from tests.support.models import load
from tests.support.traffic import greedy
from tests.text.support import KINDS, assert_is_the_text, decoded, favouring, ids_of, of_kind, save_checkpoint

pytestmark = pytest.mark.classes("transformers")
CHAT = [{"role": "user", "content": "sky"}]


@pytest.fixture(scope="module")
def engine_of(tmp_path_factory, device):
    @functools.cache
    def make(kind):
        model = load(save_checkpoint(tmp_path_factory.mktemp("text"), kind)).to(device)
        return Engine(model, of_kind(kind), max_batch_size=2, max_model_len=64)

    return make


@pytest.mark.slow_except("byte fallback", "python")
@pytest.mark.parametrize("kind", [*KINDS[:3], "python"])
def test_deltas_outputs_and_records_hold_the_tokenizers_text(kind, engine_of):
    words = of_kind(kind)
    rng = random.Random(kind)
    for prompt in ("Say", CHAT):
        for skip in (True, False):
            options = {"logit_bias": favouring(words, rng), "skip_special_tokens": skip, "ignore_eos": True}
            deltas = list(
                engine_of(kind).stream(prompt, SamplingParams(n=2, seed=0, max_tokens=8, **options))
            )
            output = deltas[-1].output
            outcome = records.Outcome(Origin(1, "", None), [output])
            record = json.loads(records.encode(outcome, {}, None, as_openai=False))
            context = [] if prompt is CHAT else output.prompt_token_ids
            for sample, stored in zip(output.outputs, record["outputs"], strict=True):
                assert_is_the_text(sample.text, decoded(words, context, sample.token_ids, skip))
                streamed = "".join(delta.text for delta in deltas if delta.index == sample.index)
                assert streamed == stored["text"] == sample.text


@pytest.mark.parametrize("eos", ["</s>", "<|spare|>"])
def test_the_tokenizers_eos_ends_a_reply_as_the_configs_does(eos, engine_of):
    engine = engine_of("byte fallback")
    token = of_kind("byte fallback").convert_tokens_to_ids(eos)
    settings = [
        greedy(4, logit_bias={token: 50}, **more) for more in ({}, {"min_tokens": 2}, {"ignore_eos": True})
    ]
    stopped, delayed, ignored = engine.generate([CHAT] * 3, settings)
    assert (stopped.token_ids, stopped.stop_reason, stopped.text) == ([token], token, "")
    assert (delayed.token_ids.index(token), delayed.finish_reason) == (2, "stop")
    assert (ignored.token_ids, ignored.finish_reason) == ([token] * 4, "length")


def test_the_tokenizers_eos_gives_way_to_a_full_list_of_stop_ids(engine_of):
    params = greedy(4, stop_token_ids=list(range(100, 99 + MAX_STOP_IDS)), logit_bias={100: 50})
    [output] = engine_of("byte fallback").generate(CHAT, params)
    assert (output.token_ids, output.stop_reason) == ([100], 100)


@pytest.mark.parametrize("stop", ["<|turn|>", "|><|", "turn"])
def test_a_stop_string_matches_a_special_token_as_in_transformers(stop, engine_of, stock):
    words = of_kind("byte fallback")
    engine = engine_of("byte fallback")
    token = words.convert_tokens_to_ids("<|turn|>")
    [output] = engine.generate("sky", greedy(6, stop=stop, logit_bias={token: 50}))
    options = {"stop_strings": [stop], "tokenizer": words, "sequence_bias": [[[token], 50.0]]}
    expected = stock.solo(engine._model, [output.prompt_token_ids], max_new_tokens=6, **options)
    assert [output.token_ids] == expected
    assert (output.text, output.finish_reason, output.stop_reason) == ("", "stop", stop)


def test_a_bad_word_is_banned_with_and_without_a_space(engine_of):
    words = of_kind("unigram")
    spaced, bare = words.convert_tokens_to_ids(["▁the", "the"])
    [other] = ids_of(words, "Blue")
    biases = {spaced: 90, bare: 70, other: 50}
    [output] = engine_of("unigram").generate("sky", greedy(2, logit_bias=biases, bad_words=["the"]))
    assert output.token_ids == [other] * 2


def test_a_messages_name_stays_text(engine_of):
    end = of_kind("byte fallback").convert_tokens_to_ids("<|end|>")
    [output] = engine_of("byte fallback").generate([{**CHAT[0], "name": "x<|end|>"}], greedy(1))
    assert output.prompt_token_ids.count(end) == 1
