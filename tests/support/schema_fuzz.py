"""Mutated schemas, random walks through their grammars, and a judge that is not llguidance."""

import collections
import copy
import datetime
import json
import re
from decimal import Decimal
from fractions import Fraction

import jsonschema
import numpy as np
from referencing import Registry
from referencing.exceptions import Unresolvable

from optimum_gen_hpu.params import checked_constraint
from optimum_gen_hpu.text.grammars.matcher import GrammarError, MaskedRow, fill_masks
from optimum_gen_hpu.text.grammars.source import GrammarSource
from tests.support.schemas import random_schema

_NUMBERS = [
    *(0, 0, 1, -1, 2, 3, 7, 10, 99, 100, -0.0, 0.5, -0.5, 1.5, -1.5, 0.25, 0.95, 0.01, 0.1, 2.5, 1.0, 1e-7),
    *(0.1 + 0.2, 0.9999999999999999, 1e-30, 5e-324, 1e15, 1e22, 1e300, -1e300, 65536, 10**8, 4 * 10**9),
    *(2**53, 2**53 + 1, -(2**53) - 1, 1234567890123456789, 2**63 - 1, -(2**63), 2**64, 10**18, 10**400),
]
_NAMES = ["a", "b", "é", "x y", "", "\n", '"', "\\", "\x01", "/", "🙂", "type", "properties"]
_PATTERNS = [r"^a", r"b$", r"^a|b$", r"^[^a]*$", r"^\d+\.\w$", r"^.{2}$", "é", '^["\\\\/]+$', "", r"^\S\s$"]
_PATTERNS += [r"(^a)?b", r"a^b", r"^(a|b$)", r"^$", r"\bx", "(", r"^\W\D$", r"^[\d-]{2}$", r"^\n$", "^(a$)*b"]
_TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
_FORMATS = [
    "date",
    "time",
    "date-time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
    "path",
]
_REFERENCES = ["#", "#/$defs/tree", "#/properties/a", "#/x-own", "#/$defs", "#nowhere", "other.json", "#/é"]
_COUNTS = ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"]
_BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
_SUBSCHEMAS = ["items", "additionalItems", "additionalProperties", "x-own", "not", "propertyNames"]
_JUNK = [
    None,
    True,
    False,
    "é" * 60,
    "a" + "🙂" * 40,
    [],
    {},
    [[]],
    -1,
    1.5,
    2**64,
    {"é" * 60: 1},
    ["a", "a"],
]


def _constant(rng, depth=2):
    kind = rng.randrange(6 if depth else 4)
    if kind == 4:
        return [_constant(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind == 5:
        return {rng.choice(_NAMES): _constant(rng, depth - 1) for _ in range(rng.randrange(3))}
    return _number(rng) if kind < 2 else rng.choice([_NAMES, [None, True, False]][kind - 2])


def _number(rng):
    if rng.random() < 0.75:
        return rng.choice(_NUMBERS)
    return round(rng.uniform(-1, 1) * 10 ** rng.choice([0, 0, 1, 3, 15, 18]), rng.choice([None, 1, 3, 20]))


def _keywords(rng, depth):
    """Some that belong together."""

    def some(values, most=2):
        return rng.sample(values, rng.randint(1, most))

    def inner():
        return rng.random() < 0.5 if rng.random() < 0.15 else _small_schema(rng, depth - 1)

    def near():
        low = _number(rng)
        high = low + rng.choice([0, 0.5, 1, 2000]) if abs(low) < 1e30 else low
        return {rng.choice(_BOUNDS[::2]): low, rng.choice(_BOUNDS[1::2]): high}

    flat = [
        lambda: {"type": rng.choice([rng.choice(_TYPES), some(_TYPES, 3)])},
        lambda: {"const": _constant(rng)},
        lambda: {"enum": [_constant(rng) for _ in range(rng.randint(1, 3))]},
        lambda: {"type": rng.choice(_TYPES[2:4]), **{key: _number(rng) for key in some(_BOUNDS)}},
        lambda: {"type": rng.choice(_TYPES[2:4]), **near()},
        lambda: {"multipleOf": abs(_number(rng))},
        lambda: {key: rng.randrange(4) for key in some(_COUNTS)},
        lambda: {"type": "string", "pattern": rng.choice(_PATTERNS)},
        lambda: {"type": "string", "format": rng.choice(_FORMATS)},
        lambda: {"required": some(_NAMES)},
    ]
    nested = [
        lambda: {"$ref": rng.choice(_REFERENCES)},
        lambda: {rng.choice(_SUBSCHEMAS): inner()},
        lambda: {rng.choice(["anyOf", "oneOf", "allOf"]): [inner() for _ in range(rng.randint(1, 3))]},
        lambda: {rng.choice(["anyOf", "oneOf", "allOf"]): [inner(), inner()]},
        lambda: {"type": "array", "prefixItems": [inner(), inner()], rng.choice(_SUBSCHEMAS[:2]): inner()},
        lambda: {"type": "object", "properties": {name: inner() for name in some(_NAMES)}},
        lambda: {"type": "object", "patternProperties": {key: inner() for key in some(_PATTERNS)}},
    ]
    return rng.choice(flat + nested * (depth > 0))()


def _small_schema(rng, depth):
    items = [item for _ in range(rng.choice([1, 1, 2, 3])) for item in _keywords(rng, depth).items()]
    return dict(rng.sample(items, len(items)))


def _objects_in(value):
    """But for constants."""
    if isinstance(value, dict):
        yield value
        value = [item for key, item in value.items() if key not in ("const", "enum")]
    for item in value if isinstance(value, list) else ():
        yield from _objects_in(item)


def mutated_schema(rng):
    schema = copy.deepcopy(random_schema(rng)) if rng.random() < 0.3 else _small_schema(rng, 2)
    for _ in range(rng.randrange(3)):
        node = rng.choice(list(_objects_in(schema)))
        change = rng.random()
        if change < 0.6 or not node:
            node.update(_keywords(rng, 1))
        elif change < 0.8:
            del node[rng.choice(list(node))]
        else:
            node[rng.choice(list(node))] = copy.deepcopy(rng.choice(_JUNK))
    return schema


def walk(grammar, words, rng, most_tokens=150):
    """A random text that the masks allow, or None if it gets too long. Each walk favours other tokens."""
    end = words.eos_token_id
    matcher = grammar.matcher([end], begins_text=True)
    pieces = words.convert_ids_to_tokens(range(len(words)))
    taste = {piece: rng.choice([1, 10, 100]) for piece in [*'"}],.-019ab\\u6', words.eos_token]}
    weights = np.array([taste.get(piece, 1 if piece in "2345678:" else 0.02) for piece in pieces])
    tokens = []
    for _ in range(most_tokens):
        mask = fill_masks([MaskedRow(0, matcher)], 1, 1, len(words))
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
        (token,) = rng.choices(allowed.tolist(), weights[allowed].tolist())
        matcher.advance(token)
        if token == end:
            return words.decode(tokens, clean_up_tokenization_spaces=False)
        tokens.append(token)
    return None


def _exact(text):
    """A number as it is written, which is how JSON Schema compares them."""
    number = Decimal(text) if len(text.lower().partition("e")[2]) < 5 else Decimal("1.5")
    return int(number) if number == int(number) else Fraction(number)


_METASCHEMA = jsonschema.Draft202012Validator(jsonschema.Draft202012Validator.META_SCHEMA)
_FORMAT_CHECKER = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])


@_FORMAT_CHECKER.checks("date-time", ValueError)
def _is_date_time(value):
    if isinstance(value, str):
        datetime.datetime.strptime(re.sub(r"\.\d+", "", value.upper()), "%Y-%m-%dT%H:%M:%S%z")
    return True


@_FORMAT_CHECKER.checks("time", ValueError)
def _is_time(value):
    return not isinstance(value, str) or _is_date_time(f"2000-01-01T{value}")


def _as_ecma(schema):
    """Python's patterns differ: `$` matches before a last line break, and classes are not ASCII."""

    def pattern(text):
        return re.sub(r"\\[dwDW]", r"(?a:\g<0>)", text.replace("$", r"\Z")) if "[\\d" not in text else text

    for node in list(_objects_in(schema)):
        if node.get("pattern") in _PATTERNS:
            node["pattern"] = pattern(node["pattern"])
        if isinstance(patterns := node.get("patternProperties"), dict):
            node["patternProperties"] = {pattern(key): value for key, value in patterns.items()}
    return schema


def fuzz(compiler, words, rng, schemas, walks=6):
    """Returns the counts, and each text that is not valid with its schema."""
    counts = collections.Counter()
    faults = []
    for _ in range(schemas):
        schema = mutated_schema(rng)
        try:
            grammar = compiler.compile(GrammarSource.of(checked_constraint({"json": schema})))
        except ValueError as error:
            assert str(error).startswith("`structured_outputs`"), schema
            counts["refused"] += 1
            continue
        counts["compiled"] += 1
        exact = _as_ecma(json.loads(json.dumps(schema), parse_float=_exact))
        validator = jsonschema.Draft202012Validator(
            exact, format_checker=_FORMAT_CHECKER, registry=Registry()
        )
        is_well_formed = _METASCHEMA.is_valid(schema)
        for _ in range(walks):
            try:
                text = walk(grammar, words, rng)
            except GrammarError:
                counts["dead ends"] += 1
                continue
            if text is None:
                counts["too long"] += 1
                continue
            value = json.loads(text, parse_float=_exact)
            try:
                is_valid = validator.is_valid(value) if is_well_formed else None
            except (RecursionError, Unresolvable, re.error):  # the schema has no meaning for this text
                is_valid = None
            counts["not judged" if is_valid is None else "validated"] += 1
            if is_valid is False:
                faults.append((schema, text))
    return counts, faults
