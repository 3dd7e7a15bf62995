"""Bad requests get an error in OpenAI's shape that names the cause."""

import json

import openai
import pytest
from openai.types import ErrorObject

from optimum_gen_hpu.params import MAX_GRAMMAR_CHARACTERS
from optimum_gen_hpu.server import limits
from tests.server.support import CHAT, HELLO, KEY, LENGTH, MARKS, NAME, TEXT

pytestmark = MARKS

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TOOL = {"type": "function", "function": {"name": "f"}}
BAD_CHATS = [
    ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools"),
    ({"tools": [TOOL, TOOL]}, "tools"),
    ({"tools": [{"function": {"name": "two words"}}]}, "tools[0].function.name"),
    ({"tools": [{"function": {"name": "f", "parameters": {"type": "string"}}}]}, "tools[0].function"),
    ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
    ({"tools": [TOOL], "tool_choice": "any"}, "tool_choice"),
    ({"tools": [TOOL], "tool_choice": {"type": "allowed_tools", "allowed_tools": []}}, "tool_choice"),
    ({"functions": [{"name": "f"}]}, "functions"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, "response_format"),
    ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex"),
    ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
    ({"structured_outputs": {"regex": "("}, "stream": True}, "structured_outputs"),
    ({"guided_json": {"const": "a" * MAX_GRAMMAR_CHARACTERS}}, "guided_json"),
    ({"guided_choice": []}, "guided_choice"),
    ({"reasoning_effort": "most"}, "reasoning_effort"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    ({"chat_template_kwargs": {"eos_token": "a"}}, "chat_template_kwargs"),
    ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
    ({"cache_salt": ""}, "cache_salt"),
    ({"stop_token_ids": [9999]}, "stop_token_ids"),
    ({"bad_words": ["a" * 18]}, "bad_words"),
    ({"bad_words": ["a" * 2000]}, "bad_words"),
    ({"echo": True}, "echo"),
    ({"do_sample": False}, "do_sample"),
    ({"reasoning": {"max_tokens": 5}}, "reasoning"),
    ({"messages": [{"role": "assistant", "content": "a", "prefix": True}]}, "prefix"),
    ({"tools": [{"function": {"name": "f"}, "strict": True}]}, "strict"),
    ({"response_format": {"type": "json_object", "schema": {"type": "object"}}}, "schema"),
    ({"priority": 2**63}, "priority"),
    ({"request_id": "two words"}, "request_id"),
    ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
    ({"allowed_token_ids": []}, "allowed_token_ids"),
    ({"allowed_token_ids": [2**70]}, "allowed_token_ids"),
    ({"allowed_token_ids": [5], "guided_regex": "a"}, "allowed_token_ids"),
    ({"extra_body": {"top_k": 1}}, "extra_body.top_k"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "image_url"),
    ({"messages": [{"role": "function", "content": "1"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": [1]}]}, "messages[0].content"),
    ({"messages": [{"role": "user", "content": "a", "name": "<eos>"}]}, "messages[0].name"),
    ({"messages": []}, "messages"),
    ({"messages": None}, "messages"),
    ({"temprature": 1}, "temprature"),
    ({"temperature": 2.5}, "temperature"),
    ({"temperature": "1"}, "temperature"),
    ({"presence_penalty": 3}, "presence_penalty"),
    ({"seed": -(2**70)}, "seed"),
    ({"n": 129}, "n"),
    ({"n": 0}, "n"),
    ({"temperature": -1, "top_p": 0}, "temperature"),
    ({"top_p": 1.5}, "top_p"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_completion_tokens": 0}, "max_completion_tokens"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"logprobs": True, "top_logprobs": -1}, "top_logprobs"),
    ({"messages": [{"role": "user", "content": None}]}, "messages[0].content"),
    ({"n": True}, "n"),
    ({"stop": ["a"] * 65}, "stop"),
    ({"stop": "a" * 1025}, "stop"),
    ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias"),
    ({"logit_bias": {"word": 1}}, "logit_bias"),
    ({"logit_bias": {"1": 101}}, "logit_bias"),
    ({"logit_bias": {"9999": 1}, "stream": True}, "logit_bias"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"stream_options": {"include_usage": True}}, "stream_options"),
    ({"stream": True, "enable_latency_breakdown": True}, "enable_latency_breakdown"),
    ({"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens"),
    ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
]
WHOLE_FIELDS = ["n", "max_tokens", "min_tokens", "top_k", "seed", "no_repeat_ngram_size", "logprobs"]
REAL_FIELDS = ["temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"]
BAD_TEXTS = [
    ({"tools": [TOOL]}, "tools"),
    ({"echo": True, "logprobs": 1, "prompt_logprobs": -1}, "prompt_logprobs"),
    ({"suffix": "end"}, "suffix"),
    ({"best_of": 2}, "best_of"),
    ({"logprobs": 21}, "logprobs"),
    ({"prompt": ["a", 1]}, "prompt"),
    ({"prompt": [9999]}, "prompt"),
    ({"prompt": ["a"] * 3, "n": 128}, "n"),
]


def refusal(server, path, body, status=400, **options):
    got, reply = server.call(path, body, **options)
    assert got == status, reply
    return ErrorObject.model_validate(reply["error"], strict=True)


@pytest.mark.parametrize(("change", "name"), BAD_CHATS, ids=[name for _, name in BAD_CHATS])
def test_a_bad_chat_field_is_named(server, change, name):
    error = refusal(server, CHAT, {"messages": HELLO, **change})
    assert f"`{name}`" in error.message
    assert error.param == ("messages" if name == "image_url" else name)


@pytest.mark.parametrize(("change", "name"), BAD_TEXTS, ids=[name for _, name in BAD_TEXTS])
def test_a_bad_completion_field_is_named(server, change, name):
    assert refusal(server, TEXT, {"prompt": "a", **change}).param == name


@pytest.mark.parametrize("field", [*WHOLE_FIELDS, *REAL_FIELDS])
def test_an_extreme_number_gets_an_answer_or_a_refusal(server, field):
    numbers = ["0", "-1", "1", "2", str(2**31), str(2**63), str(2**64), str(-(2**63)), "9" * 400, "9" * 4300]
    if field in REAL_FIELDS:
        numbers += ["-0.0", "1e-9", "0.99999999999", "1e30", "1e308", "1e999", "-1e999"]
    for number in numbers:
        length = "" if field.endswith("tokens") else '"max_tokens": 2, '
        body = f'{{"model": "{NAME}", "prompt": "a", {length}"{field}": {number}}}'
        status, reply = server.call(TEXT, body.encode())
        assert status in (200, 400), (number[:20], reply)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"model": ', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b"[]", "JSON object"),
        ({"prompt": ""}, "empty"),
        ({"prompt": "a", "metadata": json.loads("[" * 64 + "]" * 64)}, "nested"),
        pytest.param(b"[" * 100_000, "nested", id="brackets"),
    ],
)
def test_a_malformed_body_is_explained(server, body, cause):
    assert cause in refusal(server, TEXT, body).message


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt": "a" * LENGTH}, f"{LENGTH} in `prompt`"),
        ({"prompt": [5] * 1000}, "1000 in `prompt`"),
        ({"prompt": "a", "max_tokens": LENGTH}, f"{LENGTH} for the completion"),
        ({"prompt": "a" * 100_000}, "100000 characters"),
    ],
)
def test_a_request_must_fit_the_context(server, body, cause):
    error = refusal(server, TEXT, body)
    assert error.code == "context_length_exceeded" and cause in error.message
    assert (
        f"maximum context length is {LENGTH} tokens" in error.message and "--max_model_len" in error.message
    )


@pytest.mark.parametrize("temperature", [0, 1])
def test_settings_that_ban_every_allowed_token_are_blamed(server, temperature):
    body = {"prompt": "a", "allowed_token_ids": [2], "min_tokens": 2, "temperature": temperature}
    assert "ban all of `allowed_token_ids`" in refusal(server, TEXT, body).message


def test_a_large_body_is_refused_with_or_without_a_stated_length(server):
    body = b" " * (limits.MAX_BODY_BYTES + 1)
    for sent in (body, iter([body])):
        assert "larger than" in refusal(server, TEXT, sent, 413).message


def test_other_models_paths_and_methods_are_refused(server):
    with pytest.raises(openai.NotFoundError) as caught:
        server.openai.completions.create(model="other", prompt="a")
    assert caught.value.code == "model_not_found"
    assert refusal(server, "/v1/models/other/model", None, 404).code == "model_not_found"
    assert "/v1/embeddings" in refusal(server, "/v1/embeddings", {}, 404).message
    assert "GET" in refusal(server, CHAT, None, 405).message


@pytest.mark.parametrize("key", [None, KEY[:-1], KEY + "x", "clé"])
def test_only_health_is_open_without_the_key(server, key):
    for path, body in ((TEXT, {"prompt": "a"}), ("/v1/models", None), ("/metrics", None)):
        assert refusal(server, path, body, 401, key=key).code == "invalid_api_key"
    assert server.call("/health", key=key) == (200, {"status": "ok", "emulated": True})


def test_prompts_and_keys_stay_out_of_the_log(server):
    assert server.call(f"{TEXT}?key={KEY}", {"prompt": "private"})[0] == 200
    assert server.call(TEXT, {"prompt": "private", "n": "private"})[0] == 400
    assert server.call(TEXT, {"prompt": "private"}, key="private")[0] == 401
    log = server.log.read_text()
    assert "Serving" in log and "private" not in log and KEY not in log
