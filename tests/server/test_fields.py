"""vLLM's extra fields, fields that we do not know, and what the headers and the log say of a request."""

import logging
import re

import pytest

from optimum_gen_hpu.server import limits
from optimum_gen_hpu.server.body import parse
from optimum_gen_hpu.server.errors import ApiError
from optimum_gen_hpu.server.protocols.chat_completions import ChatBody
from optimum_gen_hpu.server.request_log import IgnoredFieldLog
from tests.server.support import CHAT, HELLO, KEY, LENGTH, MARKS, TEXT, events, token, wait_for

pytestmark = MARKS

ID, IGNORED = "X-Request-Id", "X-Ignored-Fields"
SHORT = {"messages": HELLO, "max_tokens": 3, "ignore_eos": True, "temperature": 0}


def logged(server, request_id):
    line = wait_for(lambda: re.search(f"id={request_id} .*\n", server.log.read_text()))[0]
    return dict(word.split("=") for word in line.split())


def test_unknown_fields_change_nothing_and_are_named_in_a_header_and_once_in_the_log(server):
    part = {"type": "text", "text": "Hello", "shade": 1}
    odd = {"flavour": "private", "messages": [{"role": "user", "content": [part], "mood": 1}], "user": "me"}
    assert server.call(CHAT, SHORT | odd)[1]["choices"] == server.call(CHAT, SHORT)[1]["choices"]
    names = "flavour, messages[].mood, messages[].content[].shade"
    for path, more in ((CHAT, {}), (CHAT, {"stream": True}), ("/tokenize", {})):
        assert server.header(IGNORED, path, SHORT | odd | more, headers={ID: "odd"}) == (200, names)
    assert server.header(IGNORED, CHAT, SHORT, headers={ID: "plain"}) == (200, None)
    assert logged(server, "plain") and server.log.read_text().count("flavour") == 1


def test_the_names_of_ignored_fields_are_bounded_and_safe(server, caplog):
    many = {f"{number}\r\nSet-Cookie: é, {'x' * 99}": 1 for number in range(5000)}
    status, header = server.header(IGNORED, CHAT, SHORT | many)
    *names, more = header.split(", ")
    assert (status, len(names), more) == (200, limits.MAX_IGNORED_NAMED, "...") and len(header) < 2200
    assert all(re.fullmatch(r"[\w%-]+", name, re.ASCII) for name in names)
    log = IgnoredFieldLog()
    with caplog.at_level(logging.WARNING):
        for number in range(2000):
            log.note([f"field{number}"])
    assert len(caplog.records) == 1024


@pytest.mark.parametrize(
    ("change", "path", "meant"),
    [
        ({"max_token": 1}, "max_token", "max_tokens"),
        ({"maxTokens": 1}, "maxTokens", "max_tokens"),
        ({"max_new_tokens": 1}, "max_new_tokens", "max_tokens"),
        ({"steram": True}, "steram", "stream"),
        ({"top-p": 1}, "top-p", "top_p"),
        ({"messages": None, "mesages": HELLO}, "mesages", "messages"),
        ({"messages": [{"role": "user", "contents": "a"}]}, "messages[0].contents", "content"),
        (
            {"tools": [{"function": {"name": "f", "paramaters": {}}}]},
            "tools[0].function.paramaters",
            "parameters",
        ),
    ],
)
def test_a_near_miss_is_refused_with_the_field_that_it_may_mean(change, path, meant):
    with pytest.raises(ApiError, match=f"Did you mean `{meant}`") as caught:
        parse(ChatBody, SHORT | change)
    assert (caught.value.status, caught.value.param) == (400, path)


@pytest.mark.parametrize(
    ("name", "asking", "idle"),
    [
        ("use_beam_search", True, False),
        ("length_penalty", 2, 1.0),
        ("system", "Be brief", ""),
        ("chat_template", "a", None),
    ],
)
def test_a_field_that_would_change_the_answer_is_refused_unless_it_asks_for_nothing(name, asking, idle):
    assert parse(ChatBody, SHORT | {name: idle}).ignored_fields == []
    with pytest.raises(ApiError, match=f"`{name}` is not supported"):
        parse(ChatBody, SHORT | {name: asking})


def test_an_id_is_echoed_or_made_on_errors_too(server):
    sent = {ID: "trace-1"}
    assert server.header(ID, CHAT, SHORT | {"stream": True}, headers=sent) == (200, "trace-1")
    assert server.header(ID, CHAT, {}, headers=sent) == (400, "trace-1")
    assert server.header(ID, CHAT, SHORT, key="wrong", headers=sent) == (401, "trace-1")
    assert server.header(ID, "/nowhere", headers=sent) == (404, "trace-1")
    named = SHORT | {"request_id": "mine"}
    assert server.call(CHAT, named)[1]["id"] == "chatcmpl-mine"
    assert [server.header(ID, CHAT, named, headers=given)[1] for given in ({}, sent)] == ["mine", "trace-1"]
    made = {server.header(ID, CHAT, SHORT, headers=given)[1] for given in ({}, {ID: "a b"}, {ID: "a" * 257})}
    assert len(made) == 3 and all(re.fullmatch("[0-9a-f]{32}", each) for each in made)


def test_each_request_has_a_line_in_the_log_without_its_text(server):
    body = {"prompt": "secret", "max_tokens": 3, "ignore_eos": True, "n": 2}
    server.header(ID, "/health", headers={ID: "probe"})
    server.header(ID, "/metrics", headers={ID: "scrape"})
    server.header(ID, f"{TEXT}?secret", body, headers={ID: "answered"})
    server.header(ID, TEXT, body, key="secret", headers={ID: "refused"})
    server.header(ID, "/v1/secret", headers={ID: "lost"})
    line = logged(server, "answered")
    assert float(line.pop("queue_s")) <= float(line.pop("first_token_s")) <= float(line.pop("total_s"))
    assert line == {
        **{"id": "answered", "method": "POST", "route": TEXT, "status": "200", "model": "tiny"},
        **{"prompt_tokens": "6", "cached_tokens": "0", "completion_tokens": "6", "finish_reason": "length"},
    }
    assert (
        logged(server, "refused").items()
        >= {"route": TEXT, "status": "401", "error": "invalid_api_key"}.items()
    )
    assert logged(server, "lost")["status"] == "404"
    assert not re.search(f"secret|{KEY}|id=probe|id=scrape", server.log.read_text())


@pytest.mark.parametrize(("path", "prompt"), [(CHAT, {"messages": HELLO}), (TEXT, {"prompt": "Hello"})])
def test_token_ids_and_running_usage_add_up_in_a_stream(server, path, prompt):
    halves = [token(0xC3), token(0xA9)]  # of a character, so some tokens bring no text
    body = {
        **prompt,
        "max_tokens": 6,
        "n": 2,
        "seed": 1,
        "allowed_token_ids": halves,
        "return_token_ids": True,
    }
    whole = server.call(path, body)[1]
    options = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    *chunks, last = events(server.call(path, body | options)[1])
    prompt_ids = server.call("/tokenize", prompt)[1]["tokens"]
    for first in (whole, chunks[0]):
        assert (first if path == CHAT else first["choices"][0])["prompt_token_ids"] == prompt_ids
    streamed = [[], []]
    for chunk in chunks:
        (choice,) = chunk["choices"]
        ids = streamed[choice["index"]]
        ids += choice.get("token_ids", ())
        assert (chunk["usage"]["prompt_tokens"], chunk["usage"]["completion_tokens"]) == (
            len(prompt_ids),
            len(ids),
        )
    assert streamed == [choice["token_ids"] for choice in whole["choices"]]
    assert {*streamed[0], *streamed[1]} == set(halves) and last["usage"]["completion_tokens"] == 12


def test_a_prompt_is_truncated_to_its_end(server):
    def choice(prompt, **more):
        body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "return_token_ids": True, "echo": True}
        return server.call(TEXT, body | more)[1]["choices"][0]

    long = "x" * 5000 + "Hello"
    assert (
        choice(long, truncate_prompt_tokens=5) == choice("Hello") == choice("Hello", truncate_prompt_tokens=9)
    )
    assert len(choice([9] * 500, truncate_prompt_tokens=-1)["prompt_token_ids"]) == LENGTH - 4
    chat = {
        "messages": [{"role": "user", "content": long}],
        "truncate_prompt_tokens": 3,
        "return_token_ids": True,
    }
    assert server.call(CHAT, SHORT | chat)[1]["prompt_token_ids"] == [token(ord("o")), 2, token(ord(">"))]


def test_documents_count_towards_the_size_of_a_prompt(server):
    status, reply = server.call(CHAT, SHORT | {"documents": [{"text": "a" * 5000}]})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
