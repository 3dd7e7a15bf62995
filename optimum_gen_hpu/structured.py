"""`structured_outputs`: what a text must look like. Its form and size are checked here, with no tokenizer."""

import json
from collections.abc import Mapping
from typing import Any

from optimum_gen_hpu import checks

MAX_GRAMMAR_CHARACTERS = 2**19  # OpenAI allows the names and values of a schema 120,000
# A programming language has a few hundred. The time to compile a chain of rules grows with its square.
MAX_GRAMMAR_RULES = 512
MAX_GBNF_CHARACTERS = 2**16  # it is converted in Python, which shares the GIL with the steps
MAX_SCHEMA_NESTING = 100
# Of one object. The time to compile it grows with their square. OpenAI allows 5,000, and none optional.
MAX_PROPERTIES = 5000
MAX_OPTIONAL_PROPERTIES = 1000
MAX_PATTERN_OPERATORS = 10_000  # a run of so many takes 200 MB
KINDS = ("json", "regex", "choice", "grammar", "json_object")
_JSON_OPTIONS = ("whitespace_pattern", "disable_any_whitespace")
_NAME = "structured_outputs"


class CompiledGrammar:
    """It may take the place of the mapping, so that a server can compile on a thread of its own."""


def checked_constraint(given: object) -> dict[str, Any]:
    """A copy in plain JSON values, with one of `KINDS`. A schema that came as a string is parsed."""
    if not isinstance(given, Mapping):
        raise ValueError(
            f"`{_NAME}` must be a mapping such as {{'json': schema}}, not {type(given).__name__}."
        )
    # vLLM's clients send every key, and null or false for those that they do not mean.
    fields = {key: value for key, value in given.items() if value is not None and value is not False}
    for key in fields:
        if key not in (*KINDS, *_JSON_OPTIONS):
            raise ValueError(f"`{_NAME}` does not support the key {str(key)[:40]!r}.")
    kinds = [kind for kind in KINDS if kind in fields]
    if len(kinds) != 1:
        raise ValueError(f"`{_NAME}` needs exactly one of {', '.join(KINDS)}, but has {len(kinds)}.")
    if "json" in fields:
        fields["json"] = _schema(fields["json"])
    text = _as_json(fields)
    check_grammar_size(_NAME, text)
    fields = json.loads(text)
    if checks.is_nested_beyond(fields, MAX_SCHEMA_NESTING):
        raise ValueError(f"`{_NAME}` is nested more than {MAX_SCHEMA_NESTING} levels deep.")
    _check_values(fields, kinds[0])
    return fields


def check_grammar_size(name: str, text: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(
            f"`{name}` has {len(text)} characters as JSON; the limit is {MAX_GRAMMAR_CHARACTERS}."
        )


def _schema(schema: object) -> dict[str, Any]:
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"`{_NAME}` has a schema that is not valid JSON: {error}.") from None
    if not isinstance(schema, Mapping):
        raise ValueError(
            f"`{_NAME}` needs a JSON schema under 'json', as a mapping or a string. For a pydantic model, "
            "pass its model_json_schema()."
        )
    return dict(schema)


def _as_json(fields: Mapping[str, object]) -> str:
    try:
        text = json.dumps(fields, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"`{_NAME}` must hold JSON values only: {error}.") from None
    return checks.strings(_NAME, text)[0]


def _check_values(fields: Mapping[str, object], kind: str) -> None:
    for key in ("regex", "grammar", "whitespace_pattern"):
        if key in fields and not (isinstance(fields[key], str) and fields[key]):
            raise ValueError(f"`{_NAME}` needs a non-empty string under {key!r}.")
    for key in ("json_object", "disable_any_whitespace"):
        if fields.get(key, True) is not True:
            raise ValueError(f"`{_NAME}` needs true or false under {key!r}.")
    choices = fields.get("choice", [""])
    if not (isinstance(choices, list) and choices and all(isinstance(text, str) for text in choices)):
        raise ValueError(f"`{_NAME}` needs a non-empty list of strings under 'choice'.")
    options = [key for key in _JSON_OPTIONS if key in fields]
    if len(options) > kind.startswith("json"):
        raise ValueError(f"`{_NAME}` takes one of {' and '.join(_JSON_OPTIONS)}, and only for JSON.")
