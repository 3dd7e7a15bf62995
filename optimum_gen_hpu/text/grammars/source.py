"""Grammars in llguidance's dialect of Lark, put together from users' schemas and our own rules."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from optimum_gen_hpu.errors import first_line
from optimum_gen_hpu.params import MAX_GBNF_CHARACTERS, MAX_GRAMMAR_RULES

from .schema import check_patterns, check_terminals, enforceable, with_enforceable_schemas

# Enough for any indented JSON. Without a bound, a model that wants to say something else writes
# blanks for ever.
_JSON_WHITESPACE = r"[ \t]|\r?\n{1,2}[ \t]{0,64}"
# These options take tokens back or change the sampler, and a mask can do neither.
_LEXEME_OPTIONS = re.compile(
    r"^[ \t]*[?!]?[\w-]+[ \t]*\[.*?\b(stop|max_tokens|temperature)[ \t]*=", re.MULTILINE
)
_LARK = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start[ \t]*:(?!:=))", re.MULTILINE)
_RULE = re.compile(r"::=|^[ \t]*[?!]?[\w-]+[ \t]*[:\[](?!:=)", re.MULTILINE)


class Part(NamedTuple):
    """One schema, pattern or grammar that a user has written."""

    origin: str  # where the request has it, for error messages
    definition: dict[str, object]


class GrammarSource:
    """A grammar that is being built. The caller must define the rule `text`, which matches the whole."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.parts: list[Part] = []
        self._rules: dict[str, str] = {}

    @classmethod
    def of(cls, constraint: Mapping[str, Any], origin: str = "`structured_outputs`") -> "GrammarSource":
        source = cls(origin)
        source.rule("text", source.constraint(constraint, origin))
        return source

    def rule(self, name: str, expression: str, lazy: bool = False) -> str:
        """Defines a rule and returns its name. A lazy rule ends at its first match."""
        self._rules[f"{name}[lazy]" if lazy else name] = expression
        return name

    def new_name(self, stem: str) -> str:
        """For the next rule. A stem in capitals makes it a lexeme."""
        return f"{stem}{len(self._rules)}"

    def constraint(self, constraint: Mapping[str, Any], origin: str) -> str:
        """An expression for what `checked_constraint` has returned."""
        if "regex" in constraint:
            with _refusing(origin):
                check_patterns([constraint["regex"]])
            return self._part(origin, lark_grammar=f"start: {regex(constraint['regex'])}")
        if "choice" in constraint:
            # As one terminal. A rule with thousands of alternatives is too much for the parser.
            choices = " | ".join(map(literal, constraint["choice"]))
            return self._part(origin, lark_grammar=f"start: CHOICE\nCHOICE: {choices}")
        if "grammar" in constraint:
            return self._part(origin, lark_grammar=_as_lark(constraint["grammar"], origin))
        schema = constraint.get("json", {"type": "object"})
        if constraint.get("disable_any_whitespace"):
            return self.json(schema, origin, whitespace=None)
        return self.json(schema, origin, constraint.get("whitespace_pattern", _JSON_WHITESPACE))

    def json(
        self, schema: Mapping[str, object], origin: str, whitespace: str | None = _JSON_WHITESPACE
    ) -> str:
        options: dict[str, object] = (
            {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
        )
        with _refusing(origin):
            return self._part(origin, json_schema=enforceable(schema, options))

    def serialized(self, start: str = "text") -> str:
        rules = {"start": start, **self._rules}
        lark = "\n".join(f"{name}: {expression}" for name, expression in rules.items())
        return serialize(lark, [part.definition for part in self.parts])

    def _part(self, origin: str, **definition: object) -> str:
        name = f"part{len(self.parts)}"
        self.parts.append(Part(origin, {"name": name, **definition}))
        return f"@{name}"


def serialize(lark: str, definitions: list[dict[str, object]]) -> str:
    # Every token that fits is allowed. Forcing one spelling would need our tokenizer inside each mask.
    top = {"lark_grammar": f'%llguidance {{"no_forcing": true}}\n{lark}'}
    return json.dumps({"grammars": [top, *definitions]}, ensure_ascii=False)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # Lark takes no bare DEL


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def _as_lark(grammar: str, origin: str) -> str:
    """Checks a grammar in Lark or GBNF, and returns it in Lark."""
    if (rules := len(_RULE.findall(grammar))) > MAX_GRAMMAR_RULES:
        raise ValueError(f"{origin} has a grammar of {rules} rules; the limit is {MAX_GRAMMAR_RULES}.")
    if not _LARK.search(grammar):
        grammar = _from_gbnf(grammar, origin)
    elif found := _LEXEME_OPTIONS.search(grammar):
        raise ValueError(f"{origin} has a grammar with the option `{found[1]}`, which is not supported.")
    with _refusing(origin):
        check_terminals(grammar)
        return with_enforceable_schemas(grammar)


@contextlib.contextmanager
def _refusing(origin: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, ArithmeticError, RecursionError) as error:  # a grammar's JSON may be any text
        raise ValueError(f"{origin} cannot be enforced: {error}") from None


def _from_gbnf(grammar: str, origin: str) -> str:
    if len(grammar) > MAX_GBNF_CHARACTERS:
        raise ValueError(
            f"{origin} has GBNF of {len(grammar)} characters; the limit is {MAX_GBNF_CHARACTERS}."
        )
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # the GBNF parser raises bare Exceptions
        raise ValueError(
            f"{origin} has a grammar that is neither Lark nor GBNF: {first_line(error)}"
        ) from None
