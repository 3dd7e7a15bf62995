"""Rewrites a JSON schema wherever llguidance would admit a text that is not valid, or refuses it.

A rewritten schema may admit fewer texts, never more. What is malformed is left for llguidance to name.
Patterns, in schemas and in Lark grammars, are checked for their size here too.
"""

import contextlib
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any, TypeGuard

from optimum_gen_hpu.params import MAX_OPTIONAL_PROPERTIES, MAX_PATTERN_OPERATORS, MAX_PROPERTIES

Number = int | float
Schema = dict[str, Any]
OPTIONS_KEY = "x-guidance"  # at the root of a schema

_MAPS = ("properties", "patternProperties", "$defs", "definitions")  # whose keys are names
_EXAMPLES = ("default", "examples", "example")  # they are no schemas, and constrain nothing
_IN_PLACE = ("const", "enum", "allOf", "anyOf", "oneOf", "$ref")
_INNER = ("properties", "additionalProperties", "items", "prefixItems", "additionalItems")
_BOUNDS = (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1))
# The keywords that `loosened` tries one by one. llguidance itself passes over those that it does not know.
_CHECKED_ALONE = ("const", "enum", "pattern", "multipleOf", "minProperties", *_BOUNDS[0][:2], *_BOUNDS[1][:2])
_IRREGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")
_SHORT_ESCAPES = 'nrbtf\\"'
_NEEDS_LONG_ESCAPE = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")

# llguidance's own formats have a year 0, a 29th of February in every year, and a leap second in every minute.
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_CLOCK})"
_FORMATS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}[tT]{_TIME}$"}
_LONGEST_HOSTNAME = 253


def enforceable(schema: Mapping[str, object], options: Mapping[str, object]) -> Schema:
    """Also adds llguidance's `options`, which the schema's own options override. Raises ValueError."""
    rewriter = _Rewriter()
    rewritten = rewriter.schema({key: value for key, value in schema.items() if key != OPTIONS_KEY})
    if rewriter.combines and len(rewriter.multiples) > 1:
        _check_multiples(rewriter.multiples)
    if rewriter.has_other_keys:
        # Or else "\u0061" would pass for another key than "a", and give that property any value.
        options = {**options, "json_allowed_escapes": _SHORT_ESCAPES}
        if rewriter.has_control_character:
            raise ValueError(
                'a constant with a control character needs "additionalProperties": false in every object.'
            )
    own = schema.get(OPTIONS_KEY)
    options = {**options, **(own if isinstance(own, dict) else {})}
    check_patterns([*rewriter.patterns, *map(str, options.values())])  # the separators are patterns too
    return {**rewritten, OPTIONS_KEY: options}


def loosened(schema: Schema) -> Schema:
    """The schema without the keywords that cannot be enforced, for a tool that is not strict."""
    own = schema.get(OPTIONS_KEY)
    options = {"lenient": True, "coerce_one_of": True, **(own if isinstance(own, dict) else {})}
    return {**_loosened(schema), OPTIONS_KEY: options}


def _loosened(node: Schema) -> Schema:
    def inner(value: object) -> object:
        if isinstance(value, list):
            return list(map(inner, value))
        return _loosened(value) if isinstance(value, dict) else value

    kept: Schema = {}
    for key, value in node.items():
        if key in _MAPS and isinstance(value, dict):
            names = (name for name in value if key != "patternProperties" or _is_regular(name))
            kept[key] = {name: inner(value[name]) for name in names}
        elif key not in _CHECKED_ALONE:
            kept[key] = value if key in _EXAMPLES else inner(value)
        elif key != "pattern" or _is_regular(value):
            with contextlib.suppress(ValueError, ArithmeticError):
                enforceable({key: value}, {})
                kept[key] = value
    return kept


def _is_regular(pattern: object) -> bool:
    """Whether it is free of look-arounds, back-references and word boundaries, which llguidance lacks."""
    return isinstance(pattern, str) and not _IRREGULAR.search(pattern.replace("\\\\", ""))


class _Rewriter:
    def __init__(self) -> None:
        self.multiples: list[Number] = []
        self.patterns: set[str] = set()
        self.combines = False  # whether two subschemas may apply to one value
        self.has_other_keys = False  # whether an object may have keys beside those that it names
        self.has_control_character = False

    def schema(self, given: Schema) -> Schema:
        node = {key: self._keyword(key, value) for key, value in given.items() if key not in _EXAMPLES}
        if _is_number(multiple := node.get("multipleOf")):
            _check_multiples([multiple])
            self.multiples.append(multiple)
        if isinstance(pattern := node.get("pattern"), str):
            self.patterns.add(pattern)
        if isinstance(by_pattern := node.get("patternProperties"), dict):
            self.patterns.update(by_pattern)
        self._note_shape(node)
        _check_counts(node)
        _tighten_bounds(node)
        _tighten_format(node)
        if not isinstance(node.get("items"), list):
            node.pop("additionalItems", None)  # it means nothing then, but would turn off `prefixItems`
        return _with_own_keywords_together(node)

    def _keyword(self, key: str, value: object) -> object:
        if key in ("const", "enum"):
            return self._constant(value)
        if key in _MAPS and isinstance(value, dict):
            return {name: self._schemas(item) for name, item in value.items()}
        return self._schemas(value)  # a `$ref` may point under any key, as to OpenAPI's `components`

    def _schemas(self, value: object) -> object:
        if isinstance(value, list):
            return [self._schemas(item) for item in value]
        return self.schema(value) if isinstance(value, dict) else value

    def _constant(self, value: object) -> object:
        if isinstance(value, dict):
            return {name: self._constant(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self._constant(item) for item in value]
        if isinstance(value, str) and _NEEDS_LONG_ESCAPE.search(value):
            self.has_control_character = True
        return _exact_constant(value) if _is_number(value) else value

    def _note_shape(self, node: Schema) -> None:
        has_patterns = "patternProperties" in node
        is_open = node.get("additionalProperties") is not False
        self.has_other_keys |= has_patterns or (is_open and ("properties" in node or "required" in node))
        applied = sum(key in node for key in ("allOf", "anyOf", "oneOf", "$ref"))
        has_own = any(key in node for key in ("multipleOf", *_INNER))
        has_many = isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1
        self.combines |= has_patterns or has_many or applied + has_own > 1


def _check_counts(node: Schema) -> None:
    properties, required = node.get("properties"), node.get("required")
    listed = set(properties) if isinstance(properties, dict) else set()
    needed = {name for name in required if isinstance(name, str)} if isinstance(required, list) else set()
    for names, kind, limit in (
        (listed | needed, "properties", MAX_PROPERTIES),
        (listed - needed, "optional properties", MAX_OPTIONAL_PROPERTIES),
    ):
        if len(names) > limit:
            raise ValueError(f"an object has {len(names)} {kind}; the limit is {limit}.")
    # No grammar can keep a model from writing one unnamed key twice.
    if _is_number(fewest := node.get("minProperties")) and fewest > len(needed) + 1:
        raise ValueError("`minProperties` may be at most one more than the number of `required` properties.")


def _tighten_bounds(node: Schema) -> None:
    for inclusive, exclusive, inward in _BOUNDS:
        if node.get(exclusive) is True and _is_number(node.get(inclusive)):  # as draft 4 has it
            node[exclusive] = node.pop(inclusive)
        bounds = [
            _exact_bound(node.pop(key), inward, key == exclusive)
            for key in (inclusive, exclusive)
            if _is_number(node.get(key))
        ]
        if bounds:
            number, is_exclusive = max(bounds, key=lambda bound: (bound[0] * inward, bound[1]))
            node[exclusive if is_exclusive else inclusive] = number


def _tighten_format(node: Schema) -> None:
    name = node.get("format")
    if name == "hostname" and _is_number(longest := node.get("maxLength", _LONGEST_HOSTNAME)):
        node["maxLength"] = min(longest, _LONGEST_HOSTNAME)
    if not isinstance(name, str) or name not in _FORMATS:
        return
    del node["format"]
    if "pattern" not in node:
        node["pattern"] = _FORMATS[name]
    elif isinstance(others := node.get("allOf", []), list):
        node["allOf"] = [*others, {"pattern": _FORMATS[name]}]


def _with_own_keywords_together(node: Schema) -> Schema:
    """llguidance reads the keywords on each side of an `allOf` or the like as two schemas.

    That would separate keywords that work as a pair, such as `properties` and `additionalProperties`. So all
    are gathered at `properties`, whose place decides the order of an object's keys.
    """
    keys = list(node)
    place = keys.index("properties") if "properties" in node else 0
    before = {key: node[key] for key in keys[:place] if key in _IN_PLACE}
    return before | {key: value for key, value in node.items() if key not in _IN_PLACE} | node


def _is_number(value: object) -> TypeGuard[Number]:
    return isinstance(value, int | float) and not isinstance(value, bool)


# Numbers. llguidance reads each into a float64, not always the nearest, and does the sums of `multipleOf` in
# 32 bits. So they are put into the forms that it handles exactly.

_MOST_EXACT = 2**53
_MOST_DECIMALS = 22  # no higher power of ten is a float64
_WIDEST_BOUND = 9_223_372_036_854_770_000  # llguidance's ranges are int64
_WHOLE_STEPS_FROM = 10**14  # from here on, 15 digits leave no room for a decimal
_MOST_MULTIPLE = 10**8
_MOST_MULTIPLE_DECIMALS = 8
# These round to 15 digits and `_MOST_DECIMALS` decimals. The key is the direction into the range.
_INWARD = {
    direction: Context(prec=15, rounding=rounding, Emin=14 - _MOST_DECIMALS)
    for direction, rounding in ((1, ROUND_CEILING), (-1, ROUND_FLOOR))
}


def _exact_constant(number: Number) -> Number:
    exact = Decimal(repr(number))
    if not _is_read_exactly(exact):
        raise ValueError(
            f"the number {repr(number)[:40]} would be rounded. A constant may have 15 digits and "
            f"{_MOST_DECIMALS} decimals, or be an integer up to 2**53. Write a longer one as a string."
        )
    return _plain(exact)


def _exact_bound(number: Number, inward: int, is_exclusive: bool) -> tuple[Number, bool]:
    """A bound that admits no more, and whether it is exclusive. `inward` is 1 for a minimum, else -1."""
    context = _INWARD[inward]
    step = context.next_plus if inward > 0 else context.next_minus
    if number * inward > _WIDEST_BOUND:
        raise ValueError(f"the bound {repr(number)[:40]} leaves only numbers beyond 64 bits.")
    if -number * inward > _WIDEST_BOUND:
        number, is_exclusive = -inward * _WIDEST_BOUND, False
    if is_exclusive and abs(number) >= _WHOLE_STEPS_FROM:
        number, is_exclusive = inward * (math.floor(inward * number) + 1), False
    exact = Decimal(number) if abs(number) > _MOST_EXACT else Decimal(repr(number))
    if not _is_read_exactly(exact):
        exact = context.plus(exact)
        if abs(number) > _MOST_EXACT and (int(float(exact)) - int(number)) * inward < 0:
            exact = step(exact)
    if is_exclusive and exact == int(exact) and exact * inward >= 0:
        exact = step(exact)  # llguidance would admit 0 to the range (0, 0.5]
    return _plain(exact), is_exclusive


def _check_multiples(multiples: Collection[Number]) -> None:
    """Checks the values of `multipleOf` that may apply to one number together."""
    exact = [abs(Decimal(repr(number))) for number in multiples]
    decimals = max(map(_decimals, exact))
    if decimals <= _MOST_MULTIPLE_DECIMALS and max(exact) <= _MOST_MULTIPLE:
        scaled = [int(number.scaleb(decimals)) for number in exact]
        common = 1
        for factor in scaled:
            common = min(math.lcm(common, factor), 2**32)
        if common <= _MOST_MULTIPLE and (len(scaled) == 1 or common * max(scaled) < 2**32):
            return
    shown = " with ".join(repr(number)[:40] for number in list(multiples)[:4])
    raise ValueError(f"`multipleOf` {shown} has too many digits. The limit is 8, or 4 where several combine.")


def _is_read_exactly(number: Decimal) -> bool:
    decimals = _decimals(number)
    return (
        -_MOST_EXACT <= number <= _MOST_EXACT
        and decimals <= _MOST_DECIMALS
        and abs(number.scaleb(decimals)) <= _MOST_EXACT
    )


def _decimals(number: Decimal) -> int:
    return 0 if number == int(number) else -int(number.as_tuple().exponent)


def _plain(number: Decimal) -> Number:
    return int(number) if number == int(number) else float(number)


# Patterns. One step through a run of parts that may match nothing takes memory that grows with the square of
# the run, and llguidance looks at its own limits only afterwards. That step may come in the middle of a text,
# which the grammar's trial never reaches.

_OPERATORS = "?*{("  # each part that may match nothing has one of these
_TERMINAL = re.compile(r"\b_?[A-Z][A-Z0-9_-]*")
_DEFINITION = re.compile(r"^[ \t]*([?!]?[\w-]+)(?:\.-?\d+)?[ \t]*[:\[]", re.MULTILINE)


def check_patterns(patterns: Iterable[str]) -> None:
    _check_operators(sum(pattern.count(mark) for pattern in patterns for mark in _OPERATORS))


def check_terminals(lark: str) -> None:
    """A terminal is one pattern, with a copy of each terminal that it names."""
    _, *pieces = _DEFINITION.split(lark)
    bodies = dict(zip(pieces[::2], pieces[1::2], strict=True))
    counts: dict[str, int] = {}

    def count(name: str) -> int:
        if name not in counts:
            counts[name] = 0  # this ends a circular definition, which llguidance refuses
            total = sum(map(bodies[name].count, _OPERATORS + "["))
            for inner in filter(bodies.__contains__, _TERMINAL.findall(bodies[name])):
                total += max(count(inner), 1)
            counts[name] = total
        return counts[name]

    for name, body in bodies.items():
        if _TERMINAL.fullmatch(name):
            _check_operators(count(name))
        elif not body.lstrip().startswith("%json"):  # a schema has a check of its own
            check_patterns([body])


def _check_operators(operators: int) -> None:
    if operators > MAX_PATTERN_OPERATORS:
        raise ValueError(
            f"its patterns have more than the limit of {MAX_PATTERN_OPERATORS} groups and repeats."
        )


# Strings, patterns and comments are matched only to pass over them.
_LARK_TOKEN = re.compile(r'"(?:\\.|[^"\\\n])*"?|(?:#|//).*|/(?:\\.|[^/\\])*/?|(%json\s*)(?=\{)')


def with_enforceable_schemas(lark: str) -> str:
    """A grammar may hold schemas, each after `%json`."""
    pieces = []
    copied = at = 0
    while token := _LARK_TOKEN.search(lark, at):
        at = token.end()
        if token[1]:
            pieces.append(lark[copied:at])
            schema, at = json.JSONDecoder().raw_decode(lark, at)
            pieces.append(json.dumps(enforceable(schema, {}), ensure_ascii=False, allow_nan=False))
            copied = at
    return "".join(pieces) + lark[copied:]
