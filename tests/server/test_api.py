"""A real server process, driven by the official client."""

import math

import pytest
import transformers
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from optimum_gen_hpu import Engine, SamplingParams
from tests.server.support import (
    CHAT,
    CHECKPOINT_DEFAULTS,
    HELLO,
    LENGTH,
    MARKS,
    NAME,
    TEXT,
    events,
    favour,
    token,
)
from tests.support.models import EOS, load

pytestmark = MARKS

NO_EOS = {"ignore_eos": True}
TIMES = {"e2e_latency_s", "time_to_first_token_s", "time_per_output_token_s"}
RATES = {"prefill_tokens_per_s", "decode_tokens_per_s"}


@pytest.fixture(scope="module")
def engine(checkpoint, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    return Engine(load(checkpoint).to(device), tokenizer, max_batch_size=1, max_model_len=LENGTH)


def test_bodies_have_openais_shapes(server):
    chat = {"messages": HELLO, "max_tokens": 3, "n": 2, "logprobs": True, "top_logprobs": 2, **NO_EOS}
    whole = ChatCompletion.model_validate(server.call(CHAT, chat)[1], strict=True)
    assert [(choice.index, choice.finish_reason) for choice in whole.choices] == [
        (0, "length"),
        (1, "length"),
    ]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (12, 6, 18)
    assert (whole.model, whole.system_fingerprint) == (NAME, "optimum-gen-hpu-emulated")

    stream = events(server.call(CHAT, {**chat, "stream": True, "stream_options": {"include_usage": True}})[1])
    *chunks, last = [ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in stream]
    assert [chunk.choices[0].delta.role for chunk in chunks[:3]] == ["assistant", "assistant", None]
    assert [chunk["usage"] for chunk in stream[:-1]] == [None] * len(chunks)
    assert (last.choices, last.usage.total_tokens) == ([], 18)
    assert {chunk.id for chunk in chunks} == {last.id}

    text = Completion.model_validate(
        server.call(TEXT, {"prompt": "a", "logprobs": 1, **NO_EOS})[1], strict=True
    )
    assert text.usage.completion_tokens == 16


def test_it_lists_its_one_model(server):
    assert [model.id for model in server.openai.models.list()] == [NAME]
    assert server.openai.models.retrieve(NAME).max_model_len == LENGTH


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": 0},
        {"top_p": 0.3},
        {"top_k": 2},
        {"min_p": 0.6},
        {"seed": 8},
        {"frequency_penalty": -2},
        {"presence_penalty": -2},
        {"repetition_penalty": 0.3},
        {"logit_bias": {token(97): 100}},
        {"logit_bias": {token(97): 100}, "no_repeat_ngram_size": 2},
        {"logit_bias": {EOS: 100}, "min_tokens": 5},
        {"logit_bias": {EOS: 100}, "ignore_eos": True},
    ],
    ids=lambda setting: list(setting)[-1],
)
def test_each_setting_reaches_the_engine_over_the_checkpoints_defaults(server, engine, setting):
    def direct(settings):
        params = SamplingParams(**{**CHECKPOINT_DEFAULTS, "seed": 7, "max_tokens": 12, **settings})
        [output] = engine.generate(HELLO, params)
        return output.text, output.finish_reason

    [choice] = server.chat(max_completion_tokens=12, seed=7, extra_body=setting).choices
    without = dict(list(setting.items())[:-1])
    assert (choice.message.content, choice.finish_reason) == direct(setting) != direct(without)


@pytest.mark.parametrize("stop", [None, ["éa", "aa"]])
def test_streamed_text_equals_whole_text(server, stop):
    options = {
        "n": 3,
        "seed": 1,
        "temperature": 2,
        "max_tokens": 24,
        "logit_bias": favour("aé"),
        "stop": stop,
    }
    for create, whole_text, piece in (
        (server.chat, lambda choice: choice.message.content, lambda choice: choice.delta.content or ""),
        (server.text, lambda choice: choice.text, lambda choice: choice.text),
    ):
        whole = create(**options).choices
        parts = [choice for chunk in create(stream=True, **options) for choice in chunk.choices]
        for choice in whole:
            own = [part for part in parts if part.index == choice.index]
            assert "".join(map(piece, own)) == whole_text(choice)
            assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        texts = "|".join(map(whole_text, whole))
        if stop:
            assert "stop" in {choice.finish_reason for choice in whole}
            assert not any(text in texts for text in stop)
        else:
            assert "é" in texts


def test_what_clients_add_does_not_change_the_answer(server):
    def answer(messages, **options):
        return server.chat(messages, max_tokens=6, **options).choices[0].message

    earlier = answer(HELLO, logit_bias=favour("a"))
    plain = [{"role": "system", "content": "Hi"}, {"role": "assistant", "content": "aaaaaa"}, *HELLO]
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    dressed = [
        {"role": "developer", "content": "Hi"},
        earlier.model_dump(),
        {"role": "user", "content": parts},
    ]
    idle = {"tools": [], "response_format": {"type": "text"}, "user": "me", "stop": "", "seed": None}
    assert answer(dressed, top_p=0, **idle) == answer(plain, temperature=0)


def test_an_assistants_turn_may_have_no_content(server):
    def answer(turn):
        return server.chat(
            [*HELLO, {"role": "assistant", **turn}, *HELLO], temperature=0, max_tokens=4
        ).choices

    assert answer({"content": None}) == answer({}) == answer({"content": ""})


def test_a_default_length_fits_the_context(server):
    assert server.chat(extra_body=NO_EOS).usage.total_tokens == LENGTH
    assert server.text("a" * (LENGTH - 2), extra_body=NO_EOS).usage.completion_tokens == 2
    assert server.text(extra_body={"min_tokens": 20}).usage.completion_tokens == 20


def test_several_prompts_number_their_choices_in_order(server):
    options = {"n": 2, "seed": 3, "max_tokens": 5}
    alone = [choice.text for prompt in ("ab", "c") for choice in server.text(prompt, **options).choices]
    together = server.text([[token(97), token(98)], [token(99)]], **options)
    assert [(choice.index, choice.text) for choice in together.choices] == list(enumerate(alone))
    assert together.usage.prompt_tokens == 3


def test_logprobs_give_the_bytes_of_split_characters(server):
    options = {"temperature": 0, "max_tokens": 2, "logit_bias": {token(0xC3): 100, token(0xA9): 80}}
    options["extra_body"] = {"no_repeat_ngram_size": 1}
    [choice] = server.chat(logprobs=True, top_logprobs=3, **options).choices
    first, second = choice.logprobs.content
    assert bytes(first.bytes + second.bytes).decode() == choice.message.content == "é"
    assert first.token == "bytes:\\xc3"
    top = [entry.logprob for entry in first.top_logprobs]
    assert len(top) == 3 and top == sorted(top, reverse=True) and 0 < sum(map(math.exp, top)) < 1

    legacy = server.text("Hi", logprobs=0, max_tokens=3, logit_bias=favour("a")).choices[0].logprobs
    assert (legacy.tokens, legacy.text_offset) == (["a"] * 3, [2, 3, 4])
    assert legacy.top_logprobs == [{"a": value} for value in legacy.token_logprobs]


def test_a_special_token_takes_no_room_in_the_text(server):
    options = {"temperature": 0, "max_tokens": 2, "logit_bias": {EOS: 100, token(ord("a")): 80}}
    options["extra_body"] = {"no_repeat_ngram_size": 1, "ignore_eos": True}
    [choice] = server.text("Hi", logprobs=0, **options).choices
    assert (choice.text, choice.logprobs.text_offset) == ("a", [2, 2])


def test_the_breakdown_adds_stage_times_and_changes_no_token(server):
    options = {"seed": 5, "max_tokens": 6, "frequency_penalty": 1, "logit_bias": {EOS: -100}}
    captures = server.metric("graph_captures_total")
    plain = server.chat(**options)
    assert set(plain.usage.extra) == TIMES | RATES and min(plain.usage.extra.values()) > 0
    assert plain.usage.extra["time_to_first_token_s"] < plain.usage.extra["e2e_latency_s"]
    for switch in ({"enable_latency_breakdown": True}, {"extra_body": {"enable_latency_breakdown": True}}):
        timed = server.chat(extra_body=switch, **options)
        assert timed.choices == plain.choices
        stages = timed.usage.extra["latencyBreakdown"]
        assert {
            len(stages[name]) for name in ("logitBiasTime", "penaltyTime", "sampleTime", "totalTime")
        } == {6}
    assert server.metric("graph_captures_total") == captures


def test_one_token_has_no_decode_rate(server):
    extra = server.text(max_tokens=1).usage.extra
    assert extra["time_per_output_token_s"] is extra["decode_tokens_per_s"] is None


def test_metrics_count_tokens_and_prefix_hits(server):
    growth = {"generated_tokens_total": 8, "prompt_tokens_total": 60}
    growth |= {"prefix_hits_total": 1, "prefix_hit_tokens_total": 29}
    growth |= {"time_to_first_token_seconds_count": 2, "time_per_output_token_seconds_count": 6}
    before = {name: server.metric(name) for name in growth}
    replies = [server.text("z" * 30, max_tokens=4, extra_body=NO_EOS) for _ in range(2)]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 29]
    assert {name: server.metric(name) - before[name] for name in growth} == growth
    assert server.metric("emulated") == 1


def test_what_a_router_adds_asks_for_nothing(server):
    added = {"no_stop_trim": False, "skip_special_tokens": True, "return_hidden_states": False}
    added |= {"continue_final_message": False, "separate_reasoning": True, "stream_reasoning": True}
    plain, routed = (server.chat(temperature=0, max_tokens=6, extra_body=body) for body in ({}, added))
    assert routed.choices == plain.choices
    status, answer = server.call("/v1/completions", {"prompt": "Hi", "no_stop_trim": True})
    assert (status, answer["error"]["param"]) == (400, "no_stop_trim")
