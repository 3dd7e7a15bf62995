"""`echo`, `max_tokens=0` and `prompt_logprobs`, and vLLM's other extras."""

import http.client
import json

import huggingface_hub
import pytest

from tests.server.support import CHAT, HELLO, KEY, LENGTH, MARKS, NAME, TEXT, events, favour, outcome, token

pytestmark = MARKS

PROMPT = "Hé<eos>llo"
IDS = [*map(token, "Hé".encode()), 2, *map(token, b"llo")]


@pytest.fixture(scope="module")
def scores(stock, checkpoint):
    return stock.logprobs(str(checkpoint), IDS)


def own_scores(scores):
    return [scores[place, later].item() for place, later in enumerate(IDS[1:])]


@pytest.mark.parametrize("new", [0, 2])
def test_an_echo_has_stocks_scores_for_the_prompt(server, scores, new):
    body = {"prompt": [PROMPT, IDS], "echo": True, "logprobs": 1, "max_tokens": new, "n": 2}
    body |= {"logit_bias": favour("a"), "temperature": 0}
    reply = server.call(TEXT, body)[1]
    assert [choice["text"] for choice in reply["choices"]] == [PROMPT + "a" * new] * 2 + [
        "Héllo" + "a" * new
    ] * 2
    for choice in reply["choices"]:
        logprobs = choice["logprobs"]
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        assert logprobs["token_logprobs"][1 : len(IDS)] == pytest.approx(own_scores(scores), abs=1e-4)
        best = [max(top.values()) for top in logprobs["top_logprobs"][1 : len(IDS)]]
        assert best == pytest.approx(scores[:-1].amax(1).tolist(), abs=1e-4)
        assert choice["finish_reason"] == "length" and len(logprobs["tokens"]) == len(IDS) + new
        for piece, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
            assert len(piece) > 1 or choice["text"][offset] == piece
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (2 * len(IDS), 4 * new)

    streamed = [
        choice
        for chunk in events(server.call(TEXT, body | {"stream": True})[1])
        for choice in chunk["choices"]
    ]
    for choice in reply["choices"]:
        own = [part for part in streamed if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in own) == choice["text"]
        for name in ("tokens", "text_offset"):
            assert [item for part in own for item in part["logprobs"][name]] == choice["logprobs"][name]


def test_no_new_tokens_need_no_room(server):
    (choice,) = server.text([5] * LENGTH, max_tokens=0).choices
    assert (choice.text, choice.finish_reason, choice.logprobs) == ("", "length", None)
    assert server.text("a", max_tokens=0, echo=True).choices[0].text == "a"


def test_prompt_logprobs_have_vllms_form(server, scores):
    first, *rest = (
        server.text(IDS, max_tokens=1, extra_body={"prompt_logprobs": 2}).choices[0].prompt_logprobs
    )
    assert first is None and [int(next(iter(entry))) for entry in rest] == IDS[1:]
    assert [next(iter(entry.values()))["logprob"] for entry in rest] == pytest.approx(
        own_scores(scores), abs=1e-4
    )
    for entry, row in zip(rest, scores, strict=False):
        ranked = {value["rank"]: int(key) for key, value in entry.items()}
        assert [ranked[1], ranked[2]] == row.topk(2).indices.tolist()
    reply = server.chat(max_tokens=1, extra_body={"prompt_logprobs": 0})
    assert len(reply.prompt_logprobs) == reply.usage.prompt_tokens


def test_the_extras_that_shape_a_text(server):
    def text(bias, **extras):
        return server.text(max_tokens=3, temperature=0, logit_bias=bias, extra_body=extras).choices[0].text

    a_then_b = favour("a") | favour("b", 50)
    assert text(a_then_b, bad_words=["aa"]) == "aba"
    assert text(a_then_b, stop_token_ids=[token(ord("a"))]) == ""
    assert text(a_then_b, stop="aa", include_stop_str_in_output=True) == "aa"
    assert text({"2": 100}, ignore_eos=True) == ""
    assert text({"2": 100}, ignore_eos=True, skip_special_tokens=False) == "<eos>" * 3
    assert text(a_then_b, structured_outputs={"choice": ["b", "cc"]}) == "b"


def test_a_salt_keeps_tenants_prefixes_apart(server):
    def cached(**salt):
        reply = server.text("A secret of some length, for sure", max_tokens=1, extra_body=salt)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(cache_salt="one"), cached(cache_salt="two"), cached()] == [0, 0, 0]
    assert cached(cache_salt="one") > 0 and cached() > 0


def test_tokenize_gives_the_ids_that_a_request_would_have(server):
    reply = server.call("/tokenize", {"prompt": PROMPT})[1]
    assert reply == {"count": len(IDS), "max_model_len": LENGTH, "tokens": IDS, "token_strs": None}
    assert server.call("/detokenize", {"tokens": IDS})[1] == {"prompt": PROMPT}
    assert server.call("/tokenize", {"prompt": "a" * 5000})[1]["count"] == 5000
    assert (
        server.call("/tokenize", {"messages": HELLO})[1]["count"]
        == server.chat(max_tokens=1).usage.prompt_tokens
    )
    assert server.call("/detokenize", {"tokens": [-1]})[1]["error"]["param"] == "tokens"

    begun = {
        "messages": [*HELLO, {"role": "assistant", "content": "Hi<eos> th"}],
        "continue_final_message": True,
    }
    ids = server.call("/tokenize", begun)[1]["tokens"]
    assert ids.count(2) == 1 and ids[-2:] == [*map(token, b"th")]
    assert server.call(CHAT, begun | {"max_tokens": 1})[1]["usage"]["prompt_tokens"] == len(ids)


def test_huggingface_hubs_client_needs_no_model(server):
    client = huggingface_hub.InferenceClient(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=KEY)
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": [7]}}}
    reply = client.chat_completion(HELLO, response_format=schema)
    assert (reply.model, json.loads(reply.choices[0].message.content)) == (NAME, [7])


def test_a_request_without_a_model_means_the_served_one(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    body = json.dumps({"messages": HELLO, "max_tokens": 1, "model": None})
    connection.request("POST", CHAT, body, {"Authorization": f"Bearer {KEY}"})
    assert outcome(connection)[1]["model"] == NAME
