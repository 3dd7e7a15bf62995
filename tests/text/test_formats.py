"""Reasoning and tool calls: each format's parser, its grammar, and that the two agree."""

import copy
import functools
import json
import random

import jsonschema
import numpy as np
import pytest

from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.text.chat import ChatEncoder, ChatIds
from optimum_gen_hpu.text.formats.detection import detect_formats
from optimum_gen_hpu.text.formats.parser import DeclaredParser, FormatParser, ReplyParser
from optimum_gen_hpu.text.formats.parts import Kind, Thinking, Tool, Wanted
from optimum_gen_hpu.text.grammars.compiler import GrammarCompiler
from optimum_gen_hpu.text.grammars.matcher import GrammarError, MaskedRow, fill_masks
from optimum_gen_hpu.text.reader import TextReader, TextStream
from tests.support.formats import REASONING, TEMPLATES, tokenizer_for, written
from tests.support.schemas import random_schema

pytestmark = pytest.mark.classes("transformers")

EOS = 2
TOOLS = [Tool(name, {"type": "object"}, name) for name in ("get", "get_all", "a.b-c")]
EVERY_FORMAT = pytest.mark.parametrize("name", TEMPLATES)
BOTH_SPELLINGS = pytest.mark.parametrize("has_tokens", [True, False], ids=["tokens", "text"])
WORDS = [
    "Hello",
    "日本",
    "🙂",
    "a < b",
    "[1]",
    "x {y}",
    '"',
    "\\",
    "two\n\nlines",
    "<tool",
    "</thin",
    "[TOOL",
]


@functools.cache
def model_of(name, has_tokens=True):
    words = tokenizer_for(name, has_tokens)
    return words, detect_formats(words).native, TextReader(words), GrammarCompiler(words)


def wanting(name, **changes):
    thinking = Thinking.POSSIBLE if name in REASONING else Thinking.OVER
    return Wanted(**{"tools": TOOLS, "thinking": thinking, **changes})


def ids_of(words, text):
    return words(text, add_special_tokens=False).input_ids


def parsed(parser, reader, ids, stops=(), reason="stop"):
    """As the server does it, from the text that the engine gives for each token."""
    reply = ReplyParser(parser, reader, ChatIds(), True, str)
    stream = TextStream(reader, ChatIds(), stops=stops)
    pieces = []
    for token in ids:
        if stream.stop_found is None:
            pieces += reply.push(stream.push(token), [token])
    return gathered(pieces + reply.push(stream.close(), [], reason))


def gathered(pieces):
    texts = {Kind.REASONING: "", Kind.CONTENT: ""}
    calls = []
    for kind, text in pieces:
        if kind is Kind.CALL:
            calls.append((text, ""))
        elif kind is Kind.ARGUMENTS:
            calls[-1] = calls[-1][0], calls[-1][1] + text
        else:
            texts[kind] += text
    return texts[Kind.REASONING], texts[Kind.CONTENT], calls


def read(name, text, has_tokens=True, stops=(), **changes):
    words, own, reader, _ = model_of(name, has_tokens)
    ids = ids_of(words, text) if isinstance(text, str) else text
    return parsed(FormatParser(own, wanting(name, **changes)), reader, ids, stops)


def random_reply(name, rng):
    def prose():
        return " ".join(["So", *rng.choices(WORDS, k=rng.randrange(4))])

    def arguments():
        value = {
            rng.choice(WORDS): rng.choice([prose(), [1, {"k": "}]"}], None]) for _ in range(rng.randrange(3))
        }
        return json.dumps(value, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))

    calls = [(rng.choice(TOOLS).name, arguments()) for _ in range(rng.randrange(3))]
    reasoning = prose() if name in REASONING and rng.random() < 0.6 else ""
    return reasoning, prose() if not calls or rng.random() < 0.5 else "", calls


@EVERY_FORMAT
def test_the_template_shows_which_format_it_is(name):
    expected = {
        "hermes": "Hermes",
        "llama": "Llama 3",
        "gpt-oss": "gpt-oss",
        "described": "described in the prompt",
    }
    assert model_of(name)[1].name == expected.get(name, "Mistral")
    assert model_of(name)[1].reasons == (name in REASONING)


@EVERY_FORMAT
@BOTH_SPELLINGS
def test_a_reply_is_read_back_as_it_was_written(name, has_tokens):
    rng = random.Random(name)
    for _ in range(60):
        reply = random_reply(name, rng)
        assert read(name, written(name, *reply), has_tokens) == reply


@EVERY_FORMAT
def test_any_text_gives_the_same_parts_however_it_is_cut(name):
    rng = random.Random(name)
    own = model_of(name, has_tokens=False)[1]
    for _ in range(300):
        text = written(name, *random_reply(name, rng))
        for _ in range(rng.randrange(3)):  # a model may write anything
            start = rng.randrange(len(text) + 1)
            text = text[:start] + rng.choice(["", *WORDS, "}", ",", " "]) + text[start + rng.randrange(12) :]
        results = []
        for most in (len(text) + 1, 1, 9):
            parser = FormatParser(own, wanting(name))
            pieces, at = [], 0
            while at < len(text):
                size = most if most > len(text) else rng.randint(1, most)
                pieces += parser.push(None, text[at : at + size])
                at += size
            results.append(gathered(pieces + parser.close()))
        assert results[0] == results[1] == results[2], text


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "get"}</tool_call>', [("get", '{"a": 1}')]),
        (
            "hermes",
            '<tool_call>{"name": "get", "arguments": "{\\"a\\": 1}"}</tool_call>',
            [("get", '{"a": 1}')],
        ),
        ("hermes", '<tool_call>{"name": "get"}}</tool_call>\n', [("get", "{}")]),
        ("hermes", '<tool_call>{"name": "get", "arguments": {"a": 1</tool_call>', [("get", '{"a": 1')]),
        ("hermes", '<tool_call>{"name": "get", "arguments": {"a": "cut', [("get", '{"a": "cut')]),
        ("hermes", '<tool_call>{"name": "other", "arguments": "\\ud800"}', [("other", "?")]),
        ("llama", '<|python_tag|>{"type": "function", "name": "get", "parameters": {}}', [("get", "{}")]),
        ("mistral", "[TOOL_CALLS]get[CALL_ID]abcDEF123[ARGS]{}", [("get", "{}")]),
        (
            "mistral list",
            '[TOOL_CALLS][{"name": "get", "arguments": {}, "id": "abcDEF123"}]',
            [("get", "{}")],
        ),
        ("gpt-oss", " to=functions.get<|channel|>commentary json<|message|>{}", [("get", "{}")]),
    ],
)
def test_the_looser_forms_of_a_call(name, text, calls):
    assert read(name, text) == ("", "", calls)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", " Plain text \n"),
        ("hermes", "Write <tool_call> and then JSON </tool_call>, after </think>."),
        ("hermes", '<tool_call>\n{"na'),
        ("hermes", '<tool_call>{"name": "two words", "arguments": {}}</tool_call>'),
        ("llama", '{"name": "Bob", "parameters": {}}'),
        ("llama", ' {"age": 3, "name": "get"}'),
        ("gpt-oss", "No header at all"),
    ],
)
def test_what_is_no_call_stays_text(name, text):
    assert read(name, text) == ("", text, [])


@pytest.mark.parametrize("name", ["hermes", "mistral", "mistral list", "gpt-oss"])
def test_a_marker_that_is_spelt_out_is_text_where_it_has_a_token(name):
    text = written(name, calls=[("get", "{}")])
    spelt = ids_of(tokenizer_for(name, has_tokens=False), text)
    assert read(name, spelt) == ("", text, [])


def test_reasoning_that_the_prompt_began_or_that_was_cut_short():
    own = model_of("hermes")[1]
    cues = [">", "><think>\n", "><think></think>\n"]
    assert list(map(own.thinking_after, cues)) == [Thinking.POSSIBLE, Thinking.BEGUN, Thinking.OVER]
    assert read("hermes", "Hm.\n</think>\n\nYes", thinking=Thinking.BEGUN) == ("Hm.", "Yes", [])
    call = written("hermes", calls=[("get", "{}")])
    assert read("hermes", f"<think>Perhaps {call}") == (f"Perhaps {call}", "", [])


@pytest.mark.parametrize("name", REASONING)
def test_a_stop_string_cuts_the_parts_where_it_cuts_the_text(name):
    text = written(name, "one two", "three\n\nfour", [("get", "{}")])
    assert read(name, text, stops=["\nfour", "twofold"]) == ("one two", "three\n", [])


def allowed(matcher, words):
    mask = fill_masks([MaskedRow(0, matcher)], 1, 1, len(words))
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def accepts(name, has_tokens, text, **changes):
    words, own, _, compiler = model_of(name, has_tokens)
    matcher = compiler.compile(own.grammar(wanting(name, **changes))).matcher([EOS], True)
    try:
        for token in ids_of(words, text):
            matcher.advance(token)
    except GrammarError:
        return False
    return EOS in allowed(matcher, words)


@EVERY_FORMAT
@BOTH_SPELLINGS
def test_the_grammar_allows_what_the_request_does_and_no_more(name, has_tokens):
    number = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    tools = [Tool("get", number, "")]
    good, bad, unknown = ("get", '{"a": 1}'), ("get", '{"a": "1"}'), ("other", '{"a": 1}')

    def allows(content="", calls=(), **changes):
        text = written(name, "Let me see" if name in REASONING else "", content, calls)
        return accepts(name, has_tokens, text, **{"tools": tools, **changes})

    assert allows("Hello") and allows(calls=[good]) and allows(calls=[good], must_call=True)
    assert not allows(calls=[bad]) and not allows(calls=[unknown]) and not allows("Hello", must_call=True)
    assert allows(calls=[good, good]) == (name != "gpt-oss")
    assert not allows(calls=[good, good], parallel=False)
    assert not allows("First this", [bad]) and allows("First this", [good]) == (name != "llama")
    answer = {"json": {"type": "object", "properties": {"name": {}, "b": {}}, "required": ["name", "b"]}}
    assert allows('{"name": 1, "b": 2}', answer=answer) and allows(calls=[good], answer=answer)
    assert allows('{"name": 1, "b": 2}', answer=answer, tools=[])
    assert not allows("Hello", answer=answer) and not allows(calls=[good], answer=answer, tools=[])


@EVERY_FORMAT
@BOTH_SPELLINGS
def test_any_walk_through_a_forced_grammar_parses_into_valid_calls(name, has_tokens):
    rng = random.Random(name)
    words, own, _, compiler = model_of(name, has_tokens)
    for _ in range(8):
        tools = [tool._replace(schema=random_schema(rng)) for tool in TOOLS]
        changes = {"tools": tools, "must_call": True}
        matcher = compiler.compile(own.grammar(wanting(name, **changes))).matcher([EOS], True)
        ids = ids_of(words, written(name, "Hm", "~").removesuffix("~").partition("<|channel|>final")[0])
        ids = ids if name in REASONING else []
        for token in ids:
            matcher.advance(token)
        while EOS not in (choices := allowed(matcher, words)) or (len(choices) > 1 and rng.random() < 0.3):
            ids.append(rng.choice([token for token in choices if token != EOS]))
            matcher.advance(ids[-1])
        _, content, calls = read(name, ids, has_tokens, **changes)
        assert calls and content == "", words.decode(ids)
        for called, arguments in calls:
            jsonschema.validate(json.loads(arguments), {tool.name: tool.schema for tool in tools}[called])


@EVERY_FORMAT
def test_every_call_and_result_of_a_conversation_reaches_the_prompt(name):
    calls = [{"id": f"call_{n}", "function": {"name": f"tool{n}", "arguments": {"a": n}}} for n in (1, 2)]
    messages = [
        {"role": "user", "content": "Ask"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "second", "tool_call_id": "call_2"},
        {"role": "tool", "content": "first<eos>", "tool_call_id": "call_1"},
    ]
    tools = [{"type": "function", "function": {"name": "offered"}}]
    words, own, _, _ = model_of(name)
    before = copy.deepcopy(messages)
    turns, tools = own.for_template(messages, tools)
    ids = ChatEncoder(words).encode(turns, tools)
    text = words.decode(ids)
    assert all(word in text for word in ("offered", "tool1", '{"a": 1}', "tool2", "second", "first<eos>"))
    assert ids.count(EOS) == len(turns) + bool(tools) and messages == before
    if name in ("llama", "gpt-oss"):
        assert text.index("tool2") < text.index("second") < text.index("tool1") < text.index("first")


@pytest.mark.depends_on("stack")
def test_transformers_reads_a_format_that_the_checkpoint_declares():
    words = copy.deepcopy(tokenizer_for("hermes"))
    call = {"open_pattern": r"\s*<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
    words.response_template = {
        "start_anchor": "<eos>>",
        "fields": {
            "thinking": {"open": "<think>", "close": "</think>", "content": "text"},
            "tool_calls": call | {"transform": {"type": "function", "function": "{content}"}},
            "content": {"content": "text"},
        },
    }
    formats = detect_formats(words)
    assert formats.leaves_to_transformers(wanting("hermes")) == versions.IS_V5
    assert not formats.leaves_to_transformers(wanting("hermes", checks_calls=True))
    if not versions.IS_V5:
        return

    def theirs(text):
        return parsed(
            DeclaredParser(words, words.response_template, ids_of(words, "<eos>>"), [{"name": "get"}]),
            TextReader(words),
            ids_of(words, text),
        )

    rng = random.Random(0)
    for _ in range(30):
        text = written("hermes", *random_reply("hermes", rng))
        one, other = theirs(text), read("hermes", text)
        assert [part.strip() for part in one[:2]] == list(other[:2])
        assert [(n, json.loads(a)) for n, a in one[2]] == [(n, json.loads(a)) for n, a in other[2]]
    assert theirs("A<tool_call>{broken</tool_call> B")[1:] == ("A{broken</tool_call> B", [])


@pytest.mark.skipif(not versions.IS_V5, reason="transformers 4 has no response parsing")
def test_transformers_reads_qwens_xml_and_casts_its_values():
    words = copy.deepcopy(tokenizer_for("hermes"))
    words.chat_template = TEMPLATES["hermes"].replace("<tool_call>", "<tool_call><function=")
    formats = detect_formats(words)
    assert formats.native.name == "described in the prompt"
    types = {"code": {"type": "string"}, "line": {"type": "integer"}}
    tools = [{"type": "function", "function": {"name": "edit", "parameters": {"properties": types}}}]
    values = "<parameter=code>\n    12\n\n</parameter>\n<parameter=line>\n12\n</parameter>"
    call = f"<tool_call>\n<function=edit>\n{values}\n</function>\n</tool_call>"
    cue = ids_of(words, "<|im_start|>assistant\n<think>\n")
    parser = DeclaredParser(words, formats.response_template, cue, tools)
    reply = parsed(parser, TextReader(words), ids_of(words, f"Hm\n</think>\n\nSo\n\n{call}\n{call}"))
    assert reply == ("Hm", "So", [("edit", json.dumps({"code": "    12\n", "line": 12}))] * 2)

    def theirs(text, offered=tools, reason="stop"):
        parser = DeclaredParser(words, formats.response_template, [], offered)
        return parsed(parser, TextReader(words), ids_of(words, text), reason=reason)[1:]

    assert theirs("Hi<pad> there<eos>") == ("Hi there", []) and theirs(f"{call}<eos>")[0] == ""
    assert theirs(call, offered=None) == (call, [])
    assert theirs(call[:-40], reason="length")[1] == []


def test_a_described_call_may_use_the_vocabularys_own_markers():
    words = copy.deepcopy(tokenizer_for("hermes"))
    words.chat_template = TEMPLATES["described"]
    own = detect_formats(words).native
    wanted = wanting("described", checks_calls=True)
    text = written("hermes", content="So", calls=[("get", "{}")])
    for ids in (ids_of(words, text), ids_of(tokenizer_for("hermes", has_tokens=False), text)):
        matcher = GrammarCompiler(words).compile(own.grammar(wanted)).matcher([EOS], True)
        for token in ids:
            matcher.advance(token)
        assert parsed(FormatParser(own, wanted), TextReader(words), ids) == ("", "So", [("get", "{}")])


@EVERY_FORMAT
@BOTH_SPELLINGS
def test_forced_calls_leave_no_markup_in_the_text_wherever_they_are_cut(name, has_tokens):
    words, own, reader, _ = model_of(name, has_tokens)
    ids = ids_of(words, written(name, calls=[("get", '{"a": 1}')] * (1 if name == "gpt-oss" else 2)))
    for end in range(len(ids)):
        parser = FormatParser(own, wanting(name, must_call=True))
        _, content, calls = parsed(parser, reader, ids[:end], reason="length")
        assert content == "" and all(n == "get" and '{"a": 1}'.startswith(a) for n, a in calls)


def test_a_lenient_schema_leaves_what_is_unsupported_unchecked():
    schema = {"properties": {"a": {"format": "path", "type": "string"}}, "x-guidance": {"lenient": True}}
    call = written("hermes", calls=[("get", '{"a": "b"}')])
    assert accepts("hermes", True, call, tools=[Tool("get", schema, "")], must_call=True)


def test_llamas_answer_never_passes_for_a_call():
    bare = written("llama", calls=[("get", "{}")])
    assert read("llama", bare, answer={"json_object": True}) == ("", bare, [])
    assert read("llama", f"<|python_tag|>{bare}", answer={"json_object": True}) == ("", "", [("get", "{}")])
    distinct = {"json": {"properties": {"name": {}, "age": {}}, "required": ["age"]}}
    assert read("llama", bare, answer=distinct) == ("", "", [("get", "{}")])


def test_named_templates_without_a_default_leave_a_model_usable():
    words = copy.deepcopy(tokenizer_for("hermes"))
    words.chat_template = {"one": "a", "other": "b"}
    assert detect_formats(words).summary == "described in the prompt"
