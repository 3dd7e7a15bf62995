"""Reasoning and tool calls: each format's parser, its grammar, and that the two agree."""

import copy
import functools
import json
import random

import jsonschema
import numpy as np
import pytest

from optimum_gen_hpu.text.chat import ChatIds
from optimum_gen_hpu.text.formats.grammar import grammar_of
from optimum_gen_hpu.text.formats.model import ModelFormats
from optimum_gen_hpu.text.formats.parser import FormatParser, ReplyParser
from optimum_gen_hpu.text.formats.parts import Kind, Thinking, Tool, Wanted
from optimum_gen_hpu.text.grammars.compiler import GrammarCompiler
from optimum_gen_hpu.text.grammars.matcher import GrammarError, MaskedRow, fill_masks
from optimum_gen_hpu.text.reader import TextReader, TextStream
from tests.support.formats import BY_PAIRS, NEEDS_TOKENS, REASONING, TEMPLATES, tokenizer_for, written
from tests.support.schemas import random_schema

pytestmark = pytest.mark.classes("transformers")

EOS = 2
TOOLS = [Tool(name, {"type": "object"}, name) for name in ("get", "get_all", "a.b-c")]
EVERY_FORMAT = pytest.mark.parametrize("name", TEMPLATES)
BOTH_SPELLINGS = pytest.mark.parametrize(
    ("name", "has_tokens"),
    [(name, has) for name in TEMPLATES for has in (True, False) if has or name not in NEEDS_TOKENS],
)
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
    return words, ModelFormats(words).format(), TextReader(words), GrammarCompiler(words)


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
        keys = ["a", "b_c", "日本"] if name in BY_PAIRS else WORDS
        value = {
            rng.choice(keys): rng.choice([prose(), [1, {"k": "}]"}], None]) for _ in range(rng.randrange(3))
        }
        if name in (*BY_PAIRS, "kimi"):  # these have no spelling of their own to keep
            return json.dumps(value, ensure_ascii=False, sort_keys=True)
        return json.dumps(value, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))

    calls = [(rng.choice(TOOLS).name, arguments()) for _ in range(rng.randrange(3))]
    reasoning = prose() if name in REASONING and rng.random() < 0.6 else ""
    return reasoning, prose() if not calls or rng.random() < 0.5 else "", calls


@EVERY_FORMAT
@pytest.mark.depends_on("stack")
def test_the_template_shows_its_format(name):
    own = model_of(name)[1]
    assert own.name.startswith({"gpt-oss": name, "described": name}.get(name, "the template's own"))
    assert own.has_frames == (name in REASONING)
    reply = ("Hm" if name in REASONING else "", "", [("get", '{"a": 1}')])
    assert read(name, written(name, *reply)) == reply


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
    for _ in range(150):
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
        ("glm", "<tool_call>get<arg_key>a<arg_value>1</tool_call>", [("get", "{a1")]),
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
        ("hermes", 'Your package.json: {"name": "get"}'),
        ("gemma", "You may recall:get"),
        ("llama", '{"name": "Bob", "parameters": {}}'),
        ("llama", ' {"age": 3, "name": "get"}'),
        ("gpt-oss", "No header at all"),
    ],
)
def test_what_is_no_call_stays_text(name, text):
    assert read(name, text) == ("", text, [])


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name not in ("llama", "described")])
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
    assert read("hermes", f"<think>Perhaps {call}</think>No") == (f"Perhaps {call}", "No", [])
    words, _, reader, _ = model_of("hermes")
    cut = parsed(
        FormatParser(own, wanting("hermes")), reader, ids_of(words, f"<think>{call}"), reason="length"
    )
    assert cut == (call, "", [])


@pytest.mark.parametrize("name", REASONING)
def test_a_stop_string_cuts_the_parts_where_it_cuts_the_text(name):
    text = written(name, "one two", "three\n\nfour", [("get", "{}")])
    assert read(name, text, stops=["\nfour", "twofold"]) == ("one two", "three\n", [])


def allowed(matcher, words):
    mask = fill_masks([MaskedRow(0, matcher)], 1, 1, len(words))
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def accepts(name, has_tokens, text, **changes):
    words, own, _, compiler = model_of(name, has_tokens)
    matcher = compiler.compile(grammar_of(own, wanting(name, **changes))).matcher([EOS], True)
    try:
        for token in ids_of(words, text):
            matcher.advance(token)
    except GrammarError:
        return False
    return EOS in allowed(matcher, words)


@BOTH_SPELLINGS
def test_the_grammar_allows_what_the_request_does_and_no_more(name, has_tokens):
    number = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    tools = [Tool("get", number, "")]
    good, bad, unknown = ("get", '{"a": 1}'), ("get", '{"a": "x"}'), ("other", '{"a": 1}')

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


@BOTH_SPELLINGS
def test_any_walk_through_a_forced_grammar_parses_into_valid_calls(name, has_tokens):
    rng = random.Random(name)
    words, own, _, compiler = model_of(name, has_tokens)
    for _ in range(8):
        tools = [tool._replace(schema=random_schema(rng)) for tool in TOOLS]
        changes = {"tools": tools, "must_call": True}
        matcher = compiler.compile(grammar_of(own, wanting(name, **changes))).matcher([EOS], True)
        ids = ids_of(
            words,
            written(name, "Hm" if name in REASONING else "", "~")
            .removesuffix("~")
            .partition("<|channel|>final")[0],
        )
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


def tool_of(**properties):
    return [Tool("get", {"type": "object", "properties": properties, "$defs": DEFINED}, "", is_held=False)]


DEFINED = {"Word": {"enum": ["1", "2"]}, "Point": {"properties": {"x": {"type": "string"}}}}


@pytest.mark.depends_on("stack")
@pytest.mark.parametrize("name", BY_PAIRS)
def test_each_argument_gets_the_type_of_its_schema_however_that_is_spelt(name):
    cases = [
        ({"type": "string"}, "12"),
        ({"type": "string"}, "  indented\n\n"),
        ({"type": "string"}, '{"a": null}'),
        ({"type": "string"}, ""),
        ({"type": "string"}, "<p>\n  <parameter>x\n</parameter>\n</p>\n</function>\n<a></invoke>"),
        ({"type": "integer"}, 12),
        ({"type": "number"}, -1.5),
        ({"type": "boolean"}, False),
        ({"type": ["string", "null"]}, "12"),
        ({"type": ["integer", "null"]}, None),
        ({"type": "integer", "nullable": True}, None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "true"),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, "3 days"),
        ({"oneOf": [{"type": "integer"}, {"const": "all"}]}, 3),
        ({"enum": ["1", "true"]}, "true"),
        ({"const": 7}, 7),
        ({"$ref": "#/$defs/Word"}, "2"),
        ({"allOf": [{"$ref": "#/$defs/Word"}]}, "1"),
        ({"$ref": "#/properties/p0"}, "5"),
        ({"$ref": "#/$defs/Point"}, {"x": "1"}),
        ({"type": "array", "items": {"type": "string"}}, ["1", "it's"]),
        ({"type": "array"}, []),
        ({}, 10**30),
    ]
    arguments = {f"p{number}": value for number, (_, value) in enumerate(cases)}
    tools = tool_of(**{f"p{number}": schema for number, (schema, _) in enumerate(cases)})
    _, content, ((_, text),) = read(name, written(name, calls=[("get", json.dumps(arguments))]), tools=tools)
    assert (content, json.loads(text)) == ("", arguments)


def _xml(*lines):
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("name", "text", "reply"),
    [
        (  # a value's closing tag is left out
            "xml",
            _xml("<tool_call><function=get>", "<parameter=a>", "x", "<parameter=b>", "2", "</function>"),
            ("", "", {"a": "x", "b": 2}),
        ),
        (  # a value has tags of its own
            "xml",
            _xml("<tool_call><function=get><parameter=a>", "<parameter=c> </parameter> y", "</parameter>"),
            ("", "", {"a": "<parameter=c> </parameter> y"}),
        ),
        ("xml", "So <function=get><parameter=b>2</parameter></function></tool_call>", ("", "So", {"b": 2})),
        (
            "xml",
            "<tool_call><function=get><parameter=c>[True, 'x']</parameter>",
            ("", "", {"c": [True, "x"]}),
        ),
        ("glm", "<tool_call>get\n<arg_key>a</arg_key>\n<arg_value>x</tool_call>", ("", "", {"a": "x"})),
        ("glm", "<hm>Well <tool_call>get</tool_call>", ("Well", "", {})),
        ("xml", _xml("<tool_call><function=get><parameter=-n>", "1", "</parameter>"), ("", "", {"-n": 1})),
        ("gemma", "call:get{-n:1}<call|>", ("", "", {"-n": 1})),
        ("glm", "get<arg_key>b</arg_key><arg_value>2</arg_value></tool_call>", ("", "", {"b": 2})),
        ("mistral", "So get[ARGS]{}", ("", "So", {})),
        (
            "xml",
            "<tool_call><function=get><parameter=a>x</parameter></function>Done",
            ("", "Done", {"a": "x"}),
        ),
        (
            "xml",
            "<tool_call><function=get><parameter=a>x</function><function=get></function></tool_call>",
            ("", "", {"a": "x"}, {}),
        ),
        ("llama", '<|python_tag|>{"name": "get", "parameters": null}', ("", "", {})),
        ("hermes", '<tool_call>{"name": "get", "meta": {"a": 1}, "arguments": {}}', ("", "", {})),
        ("hermes", '<tool_call>{"name": "get", "args": {"b": 2}}</tool_call>', ("", "", {"b": 2})),
        ("typed", '<‖invoke name="get"></‖invoke>', ("", "", {})),
        ("kimi", "So<|call|>functions.get:3<|args|>{}", ("", "So", {})),
        ("gemma", '<|channel>thought\nHm<|call>call:get{a:<|q|>"<|q|>}', ("Hm", "", {"a": '"'})),
        ("hermes", 'So {"name": "get", "arguments": {}}</tool_call>', ("", "So", {})),
        ("hermes", '<think>Hm\n<tool_call>{"name": "get", "arguments": {}}', ("Hm", "", {})),
        ("llama", 'Let me see. {"name": "get", "parameters": {"b": 2}}\n', ("", "Let me see.", {"b": 2})),
        ("mistral list", '[TOOL_CALLS]{"name": "get", "arguments": {}}', ("", "", {})),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Hm<|channel|>commentary to=get<|message|>{}",
            ("Hm", "", {}),
        ),
    ],
)
def test_no_call_is_lost_where_a_model_strays_from_its_format(name, text, reply):
    reasoning, content, calls = read(name, text, tools=tool_of(a={"type": "string"}, b={"type": "integer"}))
    assert (reasoning, content, *(json.loads(arguments) for _, arguments in calls)) == reply


@pytest.mark.parametrize(
    ("name", "text", "reasoning"),
    [
        ("gpt-oss", "<|channel|>commentary to=assistant<|channel|>final<|message|>Yes", ""),
        ("gpt-oss", "<|channel|>analysis<|start|>assistant<|channel|>final<|message|>Yes", ""),
        ("gpt-oss", "<|channel|>analysis<|message|>Hm<|start|>assistant<|channel|>final<|message|>Yes", "Hm"),
        ("gpt-oss", "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final Yes", "Hm"),
        ("hermes", "</think>\n\nYes", ""),
        ("hermes", "<think>Yes", "Yes"),
        ("gpt-oss", "<|channel|>analysis<|message|>Yes", "Yes"),
        ("gemma", "Yes<|channel>thought\nHm<channel|>", "Hm"),
    ],
)
def test_no_answer_is_lost_where_a_model_strays_from_its_format(name, text, reasoning):
    assert read(name, text) == (reasoning, "Yes", [])


@pytest.mark.parametrize("name", BY_PAIRS)
def test_a_strict_tools_strings_are_held_to_their_schemas(name):
    strings = {"a": {"enum": ["x", "1"]}, "b": {"type": "string", "minLength": 2}}
    tools = [Tool("get", {"properties": strings | {"c": {"type": ["string", "null"]}}}, "")]

    def allows(**arguments):
        return accepts(
            name, True, written(name, calls=[("get", json.dumps(arguments))]), tools=tools, must_call=True
        )

    if name != "python":  # it must use JSON's quotes
        assert allows(a="1", b="<\n", c="12") and allows(b="abc")
    assert allows(c=None) == (name != "python") and allows()
    assert not allows(a="y") and not allows(b="a") and not allows(d="x")


@pytest.mark.parametrize("name", BY_PAIRS)
def test_a_tool_that_is_not_held_may_have_any_arguments_under_a_grammar(name):
    arguments = json.dumps({"a": "it's <b>", "b": [1, {"c": None}], "c": 1.5})
    call = written(name, calls=[("get", arguments)])
    changes = {"tools": tool_of(), "checks_calls": True, "parallel": False}
    assert accepts(name, True, call, **changes) and not accepts(name, True, call + call, **changes)
    assert read(name, call, **changes) == ("", "", [("get", arguments)])


def test_a_call_may_have_the_id_that_its_template_writes_or_none():
    words = copy.deepcopy(tokenizer_for("mistral"))
    words.chat_template = TEMPLATES["mistral"].replace("[ARGS]", "[CALL_ID]{{ c.id }}[ARGS]")
    own = ModelFormats(words).format()
    for own_id in ("[CALL_ID]abcDEF123", ""):
        ids = ids_of(words, f"[TOOL_CALLS]get{own_id}[ARGS]{{}}")
        assert parsed(FormatParser(own, wanting("mistral")), TextReader(words), ids) == (
            "",
            "",
            [("get", "{}")],
        )


@pytest.mark.parametrize(
    "schema", [{"minLength": None}, {"maxLength": [1]}, {"enum": 5}, {"$ref": "#nowhere"}]
)
def test_a_malformed_string_is_refused(schema):
    tools = [Tool("get", {"properties": {"a": {"type": "string"} | schema}}, "`tools[0]`")]
    with pytest.raises(ValueError, match="cannot be enforced"):
        accepts("xml", True, "", tools=tools, must_call=True)


def test_a_string_with_a_greatest_length_is_written_as_json_under_a_grammar():
    changes = {"tools": [Tool("get", {"properties": {"a": {"type": "string", "maxLength": 200}}}, "")]}
    calls = [written("xml", calls=[("get", json.dumps({"a": f'"{"x" * size}"'}))]) for size in (200, 201)]
    assert [accepts("xml", True, call, must_call=True, **changes) for call in calls] == [True, False]
    assert read("xml", calls[0], must_call=True, **changes)[2] == [("get", json.dumps({"a": "x" * 200}))]
    # If the tool's schema fails, its grammar lets the model write a raw string.
    raw = written("xml", calls=[("get", '{"a": "a/b"}')])
    assert read("xml", raw, must_call=True, **changes)[2] == [("get", '{"a": "a/b"}')]


def test_the_formats_own_stop_string_does_not_cut_a_call_short():
    text = '{"name": "get", "arguments": {}}\n<tool_response>'
    assert read("described", text, stops=["<tool_response>"]) == ("", "", [("get", "{}")])


def test_a_string_streams_while_it_is_written():
    _, own, _, _ = model_of("xml", has_tokens=False)
    parser = FormatParser(own, wanting("xml", tools=tool_of(a={"type": "string"})))
    pieces = parser.push(None, "<tool_call>\n<function=get>\n<parameter=a>\nsome long")
    assert gathered(pieces)[2] == [("get", '{"a": "some long')]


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
    assert ModelFormats(words).format().name == "described in the prompt"


def test_a_text_has_an_opener_only_if_the_prompt_leaves_that_to_the_model():
    words = copy.deepcopy(tokenizer_for("hermes"))
    framed = "{{ m.role }}:{{ '<say>%s</say>' % m.content if m.content and loop.index > 1 else m.content }}"
    words.chat_template = TEMPLATES["xml"].replace("{{ m.role }}:{{ m.content }}", framed)
    own = ModelFormats(words).format()
    reply = parsed(FormatParser(own, wanting("xml")), TextReader(words), ids_of(words, "<say>Hi</say>"))
    assert reply == ("", "Hi", [])
    words.chat_template = TEMPLATES["xml"].replace("%}assistant:{%", "%}>{%")
    assert not any(ModelFormats(words).format().text)
