"""A text that a grammar lets end is valid, and no schema harms the process that compiles it."""

import calendar
import json
import random

import pytest

from optimum_gen_hpu.params import (
    MAX_OPTIONAL_PROPERTIES,
    MAX_PATTERN_OPERATORS,
    MAX_PROPERTIES,
    checked_constraint,
)
from optimum_gen_hpu.text.formats.grammar import grammar_of
from optimum_gen_hpu.text.formats.model import ModelFormats
from optimum_gen_hpu.text.formats.parts import Tool, Wanted
from optimum_gen_hpu.text.grammars import trial
from optimum_gen_hpu.text.grammars.compiler import GrammarCompiler
from optimum_gen_hpu.text.grammars.matcher import GrammarError
from optimum_gen_hpu.text.grammars.source import GrammarSource
from tests.support.formats import tokenizer_for
from tests.support.schema_fuzz import fuzz
from tests.support.schemas import MEMORY_HOG, PANICS

pytestmark = pytest.mark.classes("transformers")

WORDS = tokenizer_for("described")
EOS = WORDS.eos_token_id
NULL = {"type": "null"}
LONG_RUN = "x" + "a?" * (MAX_PATTERN_OPERATORS + 1)


@pytest.fixture(scope="module")
def compiler():
    return GrammarCompiler(WORDS)


@pytest.fixture
def compiled(compiler):
    return lambda **constraint: compiler.compile(GrammarSource.of(checked_constraint(constraint)))


def admitted(grammar, texts):
    def admits(text):
        matcher = grammar.matcher([EOS], begins_text=True)
        try:
            for token in [*WORDS(text, add_special_tokens=False).input_ids, EOS]:
                matcher.advance(token)
        except GrammarError:
            return False
        return True

    return list(filter(admits, texts))


def with_properties(count, **keywords):
    return {"type": "object", "properties": {f"p{n}": NULL for n in range(count)}, **keywords}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"enum": [2**53, 3.141592653589793, 1e-22]}, [2**53, 3.141592653589793], [2**53 + 1]),
        ({"type": "integer", "minimum": 2**53 + 1}, [2**53 + 100], [2**53]),
        ({"type": "integer", "exclusiveMinimum": 2**53}, [2**53 + 100], [2**53]),
        ({"type": "integer", "minimum": 0, "maximum": 2**60 - 1}, [2**59 + 1], [2**60]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [1234567890123456789, -1], [2**63]),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, [0, 2.5], [-1]),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, [0.0001, 0.5], [0, 0.0]),
        ({"type": "number", "minimum": -1.5, "exclusiveMaximum": -1}, [-1.25], [-1]),
        ({"type": "number", "minimum": -0.5, "exclusiveMaximum": 0}, [-0.25], ["-0"]),
        ({"minimum": 1, "anyOf": [{"type": "integer"}], "exclusiveMinimum": True}, [2], [1]),
        ({"properties": {"a": NULL}}, ['{"a":null,"b":"\\n"}'], ['{"a":null,"\\u0061":1}']),
        ({"patternProperties": {"^a": NULL}}, ['{"b":1}'], ['{"\\u0061":1}']),
        ({"properties": {"a": {"const": "\0"}}, "additionalProperties": False}, ['{"a":"\\u0000"}'], []),
        ({"prefixItems": [NULL], "additionalItems": True}, ["[null,1]"], ["[1]"]),
        ({"items": [NULL], "allOf": [{}], "additionalItems": False}, ["[null]"], ["[null,1]"]),
        ({"format": "time"}, ['"23:59:59.5+01:00"'], ['"16:46:60Z"']),
        ({"format": "date", "pattern": "^20"}, ['"2024-02-29"'], ['"2023-02-29"', '"1996-02-29"']),
        ({"format": "hostname"}, [f'"{"a." * 126}a"'], [f'"{"a." * 127}a"']),
        ({"type": "string", "minLength": 2, "maxLength": 2}, ['"🙂\\n"'], ['"\\ud83d\\ude42"', '"\\n"']),
        ({"$ref": "#/components/day", "components": {"day": {"format": "date"}}}, [1], ['"0000-01-01"']),
    ],
)
def test_only_valid_texts_may_end(compiled, schema, valid, invalid):
    valid, invalid = list(map(str, valid)), list(map(str, invalid))
    assert admitted(compiled(json=schema), valid + invalid) == valid
    assert admitted(compiled(grammar=f"start: %json {json.dumps(schema)}"), valid + invalid) == valid


def test_defaults_and_examples_are_not_taken_for_schemas(compiled):
    schema = {"type": "boolean", "default": {"const": 10**19 + 1}, "examples": [{"minProperties": 5}]}
    assert admitted(compiled(json=schema), ["true", "1"]) == ["true"]


def test_the_dates_are_the_calendars(compiled):
    days = [(year, 2, 29) for year in [*range(1896, 2005), *range(100, 10_000, 100)]]
    days += [(2023, month, day) for month in range(1, 13) for day in (1, 28, 29, 30, 31, 32)]
    texts = {f'"{y:04}-{m:02}-{d:02}"': d <= calendar.monthrange(y, m)[1] for y, m, d in days}
    assert admitted(compiled(json={"format": "date"}), texts) == list(filter(texts.get, texts))


def test_a_grammars_own_text_is_not_taken_for_a_schema(compiled):
    grammar = 'start: "%json {" /%json [{]/ // %json {\n'
    assert admitted(compiled(grammar=grammar), ["%json {%json {"])


@pytest.mark.parametrize("own_id", [{}, {"$id": "#"}, {"$id": "urn:own"}])
def test_a_tools_arguments_are_held_to_their_schema_alike(compiler, own_id):
    properties = {"n": {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "next": {"$ref": "#"}}
    tool = Tool("f", {**own_id, "type": "object", "properties": properties}, "`tools[0]`")
    source = grammar_of(ModelFormats(WORDS).format(), Wanted([tool], must_call=True))
    arguments = ['{"next":{"n":0.5}}', '{"n":0}', '{"\\u006e":0}', '{"next":{"n":1}}']
    calls = [f'<tool_call>{{"name":"f","arguments":{text}}}</tool_call>' for text in arguments]
    assert admitted(compiler.compile(source), calls) == calls[:1]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "integer", "enum": [1234567890123456789]}, "1234567890123456789 would be rounded"),
        ({"const": {"a": [0.9999999999999999]}}, "would be rounded"),
        ({"const": 1e-30}, "would be rounded"),
        ({"type": "integer", "minimum": 10**30, "maximum": 10**31}, "beyond 64 bits"),
        ({"multipleOf": 4 * 10**9}, "too many digits"),
        ({"allOf": [{"multipleOf": 65537}, {"multipleOf": 65539}]}, "too many digits"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"properties": {"a": {"const": "\0"}}}, "control character"),
        (PANICS, "malformed"),
        (MEMORY_HOG, "than the limit of"),
        (
            with_properties(MAX_OPTIONAL_PROPERTIES + 1),
            f"optional properties; the limit is {MAX_OPTIONAL_PROPERTIES}",
        ),
        ({"required": list(map(str, range(MAX_PROPERTIES + 1)))}, f"limit is {MAX_PROPERTIES}"),
    ],
)
def test_what_cannot_be_enforced_is_refused_quietly(compiled, capfd, schema, cause):
    with pytest.raises(ValueError, match=f"^`structured_outputs` cannot be enforced: .*{cause}"):
        compiled(json=schema)
    assert not capfd.readouterr().err
    assert admitted(compiled(json={"const": cause}), [json.dumps(cause)])


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": LONG_RUN},
        {"json": {"pattern": LONG_RUN}},
        {"json": {"patternProperties": {LONG_RUN: NULL}}},
        {"json_object": True, "whitespace_pattern": LONG_RUN},
        {"grammar": f"start: /{LONG_RUN}/"},
        {"grammar": 'start: "x" A0\nA14: "a"?\n' + "".join(f"A{n}: A{n + 1} A{n + 1}\n" for n in range(14))},
    ],
)
def test_a_run_of_optional_parts_is_refused_before_a_text_reaches_it(compiled, constraint):
    with pytest.raises(ValueError, match=f"limit of {MAX_PATTERN_OPERATORS} groups and repeats"):
        compiled(**constraint)


def test_long_lists_of_words_and_long_chains_of_terminals_are_no_such_run(compiled):
    assert admitted(compiled(regex="|".join(f"w{n}" for n in range(20_000))), ["w19999"])
    chain = 'start: A0\nA500: "a"\n' + "".join(f"A{n}: A{n + 1}\n" for n in range(500))
    assert admitted(compiled(grammar=chain), ["a"])


def test_an_object_at_the_limit_can_be_written(compiled):
    text = json.dumps({f"p{n}": None for n in (0, 1, MAX_OPTIONAL_PROPERTIES - 1)})
    assert admitted(compiled(json=with_properties(MAX_OPTIONAL_PROPERTIES)), [text])


def test_a_trial_process_is_used_again_and_replaced_if_it_has_died(compiled):
    compiled(choice=["first"])
    process = trial._idle[-1]
    compiled(choice=["second"])
    assert trial._idle[-1] is process
    process.kill()
    process.wait()
    assert admitted(compiled(choice=["third"]), ["third"])


@pytest.mark.slow
def test_a_schema_that_compiles_for_too_long_is_refused(compiled):
    objects = [{"properties": {f"{part}.{n}": {} for n in range(1000)}} for part in range(8)]
    with pytest.raises(ValueError, match=f"more than the limit of {trial.MAX_SECONDS} seconds"):
        compiled(
            json={"anyOf": [own | {"minProperties": 1, "additionalProperties": False} for own in objects]}
        )


@pytest.mark.parametrize(
    ("seed", "schemas"),
    [(0, 200), *(pytest.param(seed, 2000, marks=pytest.mark.slow) for seed in range(1, 4))],
)
def test_mutated_schemas_are_refused_or_give_valid_texts(compiler, seed, schemas):
    counts, faults = fuzz(compiler, WORDS, random.Random(seed), schemas)
    print(dict(counts))
    assert not faults
    assert counts["compiled"] > schemas / 3 and counts["validated"] > schemas
