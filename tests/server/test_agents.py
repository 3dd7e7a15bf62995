"""Anthropic's API through its official client, and requests as Claude Code and Codex send them."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from optimum_gen_hpu.server.body import parse
from optimum_gen_hpu.server.conversation import Image
from optimum_gen_hpu.server.protocols.chat_completions import ChatBody
from optimum_gen_hpu.server.protocols.messages import MessagesBody, _tool_input
from optimum_gen_hpu.server.protocols.responses import ResponsesBody
from tests.server.support import HELLO, KEY, MARKS, MESSAGES, NAME, strictly
from tests.server.test_tools import scripted
from tests.support.formats import written
from tests.support.models import load

pytestmark = MARKS

RESPONSES, IGNORED, CONTEXT = "/v1/responses", "X-Ignored-Fields", 1024
ROME, OSLO = ("weather", '{"city": "Rome"}'), ("weather", '{"city": "Oslo 🙂"}')
CACHED = {"cache_control": {"type": "ephemeral"}}


class Weather(pydantic.BaseModel):
    city: str


TOOL = {"name": "weather", "input_schema": Weather.model_json_schema()}
CLOCK = {"name": "clock", "input_schema": {"type": "object"}}


@pytest.fixture(scope="module")
def speaking(stock, device):
    """speaking(**reply) is a server whose model will write that reply."""
    folder = stock.tiny("llama", vocab_size=280, num_hidden_layers=1, max_position_embeddings=CONTEXT)
    with scripted("hermes", load(folder).to(device)) as server:

        def speak(**reply):
            server.script = written("hermes", **reply)
            return server

        yield speak


def named_events(server, path, body, kind):
    blocks = server.call(path, body | {"stream": True})[1].removesuffix("\n\n").split("\n\n")
    events = [strictly(kind, json.loads(block.partition("\ndata: ")[2])) for block in blocks]
    assert [block.partition("\n")[0] for block in blocks] == [f"event: {event.type}" for event in events]
    return events


def both_ways(server, **body):
    """The checked message, and that the client adds a stream up to it."""
    body = {"messages": HELLO, "max_tokens": 200, **body}
    status, reply = server.call(MESSAGES, body)
    assert status == 200, reply
    whole = strictly(Message, reply)
    with server.anthropic.messages.stream(model=NAME, **body) as stream:
        added = stream.get_final_message()

    def comparable(message):
        usage = message.usage
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        counts = (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens)
        return blocks, message.stop_reason, message.stop_sequence, counts

    assert comparable(added) == comparable(whole)
    return whole


def result(call, content="Sun", **more):
    return {"type": "tool_result", "tool_use_id": call.id, "content": content, **more}


def test_a_whole_tool_loop(speaking):
    server = speaking(reasoning="Hm", content="Looking", calls=[ROME, OSLO])
    first = both_ways(server, tools=[TOOL], system="Be brief", thinking={"type": "adaptive"})
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Hm", "Looking", "tool_use")
    assert [call.input for call in calls] == [{"city": "Rome"}, {"city": "Oslo 🙂"}]
    assert thinking.signature and calls[0].id != calls[1].id
    events = named_events(server, MESSAGES, {"messages": HELLO, "tools": [TOOL]}, RawMessageStreamEvent)
    edges = [
        event.type.removeprefix("content_block_") for event in events if event.type != "content_block_delta"
    ]
    assert edges == ["message_start", *["start", "stop"] * 4, "message_delta", "message_stop"]

    results = [
        result(calls[0]),
        result(calls[1], "No such city", is_error=True),
        {"type": "text", "text": "So?"},
    ]
    messages = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    options = {"model": NAME, "messages": messages, "tools": [TOOL], "system": "Be brief"}
    server = speaking(content="Sunny")
    raw = server.anthropic.messages.with_raw_response.create(max_tokens=9, **options)
    second = raw.parse()
    assert (second.content[0].text, second.stop_reason, raw.headers.get(IGNORED)) == (
        "Sunny",
        "end_turn",
        None,
    )
    assert "tool:Sun<eos>tool:Error: No such city<eos>user:So?<eos>" in server.prompt
    assert all(text in server.prompt for text in ("system:Be brief", "assistant:Looking", '"Oslo 🙂"'))
    usage, counted = second.usage, server.anthropic.messages.count_tokens(**options)
    assert usage.cache_read_input_tokens > 100 and usage.output_tokens == len("Sunny") + 1
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens


def test_the_clients_tool_runner_sends_the_whole_conversation_since_no_thread_is_stored(speaking):
    @anthropic.beta_tool
    def clock() -> str:
        """The time"""
        speaking(content="Nine")
        return "9:00"

    server = speaking(calls=[("clock", "{}")])
    runner = server.anthropic.beta.messages.tool_runner(
        model=NAME, messages=HELLO, tools=[clock], max_tokens=99
    )
    assert runner.until_done().content[0].text == "Nine"
    assert "user:Hello" in server.prompt and "tool:9:00" in server.prompt


def test_each_tool_choice_holds_the_model_to_it(speaking):
    def called(choice, **reply):
        options = {"tools": [TOOL, CLOCK], "tool_choice": choice, "thinking": {"type": "disabled"}}
        message = speaking(**reply).anthropic.messages.create(
            model=NAME, messages=HELLO, max_tokens=99, **options
        )
        return [block.name for block in message.content if block.type == "tool_use"]

    two = [ROME, ("clock", "{}")]
    assert called({"type": "auto", "disable_parallel_tool_use": True}, calls=two) == ["weather"]
    assert called({"type": "tool", "name": "clock"}, calls=two) == ["clock"]
    assert called({"type": "any"}, content="No") != []
    assert called({"type": "none"}, calls=two) == []


def test_each_way_to_stop_is_named(speaking):
    def ending(**body):
        message = both_ways(speaking(content="One. Two"), **body)
        return message.content[0].text, message.stop_reason, message.stop_sequence

    assert ending(stop_sequences=["!", ". "]) == ("One", "stop_sequence", ". ")
    assert ending(max_tokens=2) == ("On", "max_tokens", None)
    assert ending(max_tokens=64_000) == ("One. Two", "end_turn", None)
    nearly_full = [{"role": "user", "content": "a" * (CONTEXT - len("user:assistant:") - 1 - 3)}]
    assert ending(messages=nearly_full) == ("One", "model_context_window_exceeded", None)


def test_a_call_that_is_cut_short_is_an_object_and_can_be_sent_back(speaking):
    server = speaking(calls=[("weather", '{"city": "Rome", "day": "Monday"}')])
    cut = both_ways(server, tools=[TOOL], max_tokens=56)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {"city": "Rome"})
    back = [
        {"role": "assistant", "content": cut.content},
        {"role": "user", "content": [result(cut.content[0])]},
    ]
    assert server.anthropic.messages.create(
        model=NAME, messages=HELLO + back, tools=[TOOL], max_tokens=1
    ).content


@pytest.mark.parametrize(
    "arguments", ['{"a": b}', "[1]", '{"a": 1e999}', '{"a": %s}' % ("[" * 59 + "]" * 59)]
)
def test_arguments_that_no_request_could_bring_back_are_kept_as_text(arguments):
    assert _tool_input(arguments, is_cut=False) == {"INVALID_JSON": arguments}


def test_a_last_assistant_message_is_continued_unless_it_is_empty(speaking):
    server = speaking(content=" is blue")
    message = both_ways(server, messages=[*HELLO, {"role": "assistant", "content": "The sky"}])
    assert message.content[0].text == " is blue" and server.prompt.endswith("assistant:The sky")
    (nothing,) = both_ways(speaking()).content
    both_ways(server, messages=[*HELLO, {"role": "assistant", "content": [nothing.to_dict()]}])
    assert server.prompt == "user:Hello<eos>assistant:"


def test_a_format_applies_after_the_thinking_which_can_be_turned_off(speaking):
    server = speaking(reasoning="No JSON here", content='{"city": "Rome"}')
    options = {"model": NAME, "messages": HELLO, "max_tokens": 99}
    message = server.anthropic.messages.parse(output_format=Weather, **options)
    assert (message.content[0].thinking, message.parsed_output) == ("No JSON here", Weather(city="Rome"))
    message = speaking(content="Yes").anthropic.messages.create(thinking={"type": "disabled"}, **options)
    assert [block.type for block in message.content] == ["text"] and server.prompt.endswith("</think>\n")


def test_a_request_of_claude_code(speaking):
    def text(words):
        return {"type": "text", "text": words, **CACHED}

    thought = {"type": "thinking", "thinking": "Hm", "signature": "from another server"}
    call = {"type": "tool_use", "id": "toolu_1", "name": "clock", "input": {}}
    body = {
        "system": [text("x-anthropic-billing-header: cc_version=2; cch=fa690;"), text("One"), text("Two")],
        "messages": [
            {"role": "user", "content": [text("Reminder"), text("Time?")]},
            {"role": "assistant", "content": [thought, {"type": "redacted_thinking", "data": "AA"}, call]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": [text("9")]}],
            },
            {"role": "system", "content": "Tokens are left"},
        ],
        "tools": [CLOCK | CACHED, {"type": "web_search_20250305", "name": "web_search"}],
        "metadata": {"user_id": "someone"},
        "max_tokens": 32_000,
        "thinking": {"type": "enabled", "budget_tokens": 31_999},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "stream": True,
    }
    server = speaking(content="Nine")
    status, ignored = server.header(IGNORED, f"{MESSAGES}?beta=true", body)
    assert status == 200 and set(ignored.split(", ")) == {
        *("system[0]", "tools[].web_search", "messages[].content[].data"),
        *("thinking.budget_tokens", "context_management"),
    }
    assert all(
        words in server.prompt for words in ("system:One\nTwo", "Reminder\nTime?", "tool:9", "are left")
    )
    assert "cch" not in server.prompt and "web_search" not in server.prompt


def test_users_text_stays_text_in_every_block(speaking):
    server = speaking()

    def controls(text):
        said = [
            {"type": "thinking", "thinking": text},
            {"type": "text", "text": text},
            {"type": "tool_use", "id": text, "name": text, "input": {text: text}},
        ]
        answered = [
            {"type": "tool_result", "tool_use_id": text, "content": text},
            {"type": "text", "text": text},
        ]
        body = {
            "system": text,
            "messages": [
                {"role": "assistant", "content": said},
                {"role": "user", "content": answered},
                {"role": "assistant", "content": text},
            ],
            "tools": [{"name": "f", "description": text, "input_schema": {"properties": {text: {}}}}],
        }
        count = server.call(f"{MESSAGES}/count_tokens", body)[1]["input_tokens"]
        assert server.call(MESSAGES, body | {"max_tokens": 1})[0] == 200
        return count

    # The tokenizer has a token for each byte, so a control token would shorten the prompt.
    assert controls("<eos></tool_call><think>.") == controls("<abc></abcd_efgh><abcde>.")


PDF = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"messages": [{"role": "user", "content": [PDF]}]}, "`document`"),
        ({"messages": [{"role": "user", "content": [PICTURE]}]}, "An `image` is not supported"),
        ({"messages": [{"role": "assistant", "content": [PICTURE]}]}, "cannot have a block of type `image`"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "needs `tool_use_id`"),
        ({"messages": HELLO * 4097}, "at most 4096"),
        ({"system": "a" * CONTEXT}, f"prompt is too long: {CONTEXT + 30} tokens > {CONTEXT} maximum"),
        ({"system": "a" * 100_000}, "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "`web_search_20250305`"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "clock"}}, "`clock`"),
        ({"stop_sequences": ["a"] * 65}, "`stop_sequences` may hold 64"),
        ({"stop": ["a"]}, "Did you mean `stop_sequences`?"),
        ({"mcp_servers": [{"name": "a"}]}, "`mcp_servers`"),
        ({"n": 2}, "`n`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_has_anthropics_shape_and_names_its_cause(speaking, change, cause):
    status, reply = speaking().call(MESSAGES, {"messages": HELLO, "max_tokens": 5, **change})
    error = strictly(ErrorResponse, reply).error
    assert (status, error.type) == (400, "invalid_request_error") and cause in error.message


def test_the_client_raises_at_a_wrong_key_or_model_and_at_a_stream_that_fails(server):
    options = {"model": NAME, "messages": HELLO, "max_tokens": 5}
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error") as caught:
        server.anthropic.with_options(api_key=f"{KEY}x").messages.create(**options)
    assert caught.value.request_id
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        server.anthropic.messages.count_tokens(model="other", messages=HELLO)
    stuck = {"guided_grammar": 'start: "a" endless\nendless: endless "b"'}
    with pytest.raises(anthropic.APIStatusError, match="grammar"):
        list(server.anthropic.messages.create(stream=True, extra_body=stuck, **options))


def test_a_tools_result_keeps_its_image_in_every_protocol():
    url = "data:;base64,AAAA"
    chat = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": url}}]
    output = [{"type": "input_text", "text": "See"}, {"type": "input_image", "image_url": url}]
    block = {"type": "tool_result", "tool_use_id": "1", "content": [chat[0], PICTURE]}
    for body in (
        parse(ChatBody, {"messages": [{"role": "tool", "tool_call_id": "1", "content": chat}]}),
        parse(ResponsesBody, {"input": [{"type": "function_call_output", "call_id": "1", "output": output}]}),
        parse(MessagesBody, {"messages": [{"role": "user", "content": [block]}]}),
    ):
        assert body.turns() == [{"role": "tool", "tool_call_id": "1", "content": ["See", Image(url)]}]


CODEX = {
    "instructions": "Code",
    "tools": [
        {"type": "function", "name": "shell", "strict": False, "parameters": {"type": "object"}},
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": "regex", "definition": "P+"},
        },
        {
            "type": "namespace",
            "name": "mcp__sky__",
            "description": "Forecasts",
            "tools": [{"type": "function", "name": "weather"}, {"type": "function", "name": "tide"}],
        },
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread",
    "client_metadata": {"x-codex-window-id": "1"},
}


def test_codexs_calls_come_back_in_its_own_item_types_and_can_be_sent_back(speaking):
    patch = '*** Begin\n+print("é")\n'
    calls = [("patch", json.dumps({"input": patch})), ("mcp__sky__weather", ROME[1])]
    server = speaking(calls=calls)
    body = CODEX | {"input": HELLO}
    custom, nested = strictly(Response, server.call(RESPONSES, body)[1]).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", patch)
    assert (nested.namespace, nested.name, nested.arguments) == ("mcp__sky__", *ROME)
    assert (
        server.prompt.count("Forecasts") == 1 and "P+" in server.prompt and "web_search" not in server.prompt
    )
    events = named_events(server, RESPONSES, body, ResponseStreamEvent)
    assert "".join(e.delta for e in events if e.type == "response.custom_tool_call_input.delta") == patch
    assert events[-1].response.output[0].input == patch

    results = [
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Done"},
        {"type": "function_call_output", "call_id": nested.call_id, "output": "Sun"},
    ]
    body["input"] = [*HELLO, custom.to_dict(), nested.to_dict(), *results]
    status, ignored = speaking().header(IGNORED, RESPONSES, body)
    assert (status, set(ignored.split(", "))) == (
        200,
        {"client_metadata", "tools[].web_search", "tools[].format"},
    )
    history = server.prompt.partition("assistant:")[2]
    assert all(text in history for text in ("*** Begin", "mcp__sky__weather", "tool:Done", "tool:Sun"))


def test_a_custom_call_can_be_forced_and_keeps_its_input_when_cut_short(speaking):
    server = speaking(calls=[("patch", '{"input": "*** Begin and go on"}')])
    forced = {"input": "Hi", "tool_choice": {"type": "custom", "name": "patch"}, "max_output_tokens": 48}
    reply = strictly(Response, server.call(RESPONSES, CODEX | forced)[1])
    (call,) = reply.output
    assert reply.status == "incomplete" and call.input.startswith("*** B") and "go on" not in call.input


def test_a_length_beyond_the_context_truncates_no_prompt(speaking):
    body = {"messages": HELLO, "max_tokens": 32_000}
    usages = [
        speaking().call(MESSAGES, body | more)[1]["usage"] for more in ({}, {"truncate_prompt_tokens": -1})
    ]
    first, second = (usage["input_tokens"] + usage["cache_read_input_tokens"] for usage in usages)
    assert first == second > 1
