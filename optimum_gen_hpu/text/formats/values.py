"""Values that a model does not write as JSON: the types that a schema allows, and literals as JSON text."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from .parts import Json

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_IMPLIED = {"properties": "object", "items": "array", "prefixItems": "array", "pattern": "string"}
_NEED_JSON = {"maxLength", "pattern", "format", "allOf", "oneOf", "not", "if"}
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_MOST_BRANCHES = 256  # references may form a circle
_LONGEST_MINIMUM = 16  # counting characters while looking for a closing tag is too much for llguidance
_WORDS = r"""[^\s"'{}\[\](),:\ud800-\udfff][^"'{}\[\](),:\ud800-\udfff]*"""
# Each alternative that can fail late has another that takes its text, so that no text is scanned twice.
_PARTS = rf"""(?P<string>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|["'].*|(?P<key>{_WORDS}(?=:))|{_WORDS}"""
_IN_STRING = re.compile(r'\\(u[0-9a-fA-F]{4}|.)|"', re.DOTALL)


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def branches(schema: object, root: Mapping[str, Any]) -> Iterator[Json]:
    """The schema, and those that it refers to or combines."""
    pending = [schema]
    for _ in range(_MOST_BRANCHES):
        if not pending:
            return
        if not isinstance(node := pending.pop(), dict):
            continue
        yield node
        for key in ("anyOf", "oneOf", "allOf"):
            pending += node[key][:_MOST_BRANCHES] if isinstance(node.get(key), list) else ()
        if isinstance(node.get("$ref"), str):
            pending.append(resolved(node["$ref"], root))


def allowed_types(schema: object, root: Mapping[str, Any]) -> set[str]:
    """Empty if the schema does not say."""
    types: set[str] = set()
    for node in branches(schema, root):
        constants = [node["const"]] if "const" in node else node.get("enum")
        if isinstance(constants, list):
            types.update(map(type_of, constants))
        elif "type" in node:
            types.update(map(str, node["type"] if isinstance(node["type"], list) else [node["type"]]))
        else:
            types.update(kind for key, kind in _IMPLIED.items() if key in node)
        if node.get("nullable") is True:  # OpenAPI's spelling
            types.add("null")
    return types | {"integer", "number"} if types & {"integer", "number"} else types


def members(schema: object, root: Mapping[str, Any]) -> Json:
    """The schemas of an object's properties, by name."""
    listed = (node.get("properties") for node in branches(schema, root))
    return {key: value for found in listed if isinstance(found, dict) for key, value in found.items()}


def inner(schema: object, root: Mapping[str, Any], keyword: str) -> object:
    """The schema under a keyword such as `items`."""
    return {"anyOf": [node[keyword] for node in branches(schema, root) if keyword in node]}


def raw_strings(schema: object, root: Mapping[str, Any]) -> list[Json] | None:
    """The branches of a schema for strings that a grammar can enforce without JSON's quotes, if all are.

    Any other value is written as JSON under a grammar, so that the parser cannot mistake its type.
    """
    types = allowed_types(schema, root)
    if "string" not in types or not types <= {"string", "null"}:
        return None
    nodes = list(branches(schema, root))
    strings = []
    for node in nodes:
        own = node.keys() & {"type", "enum", "const", "minLength"}
        combines = len(node.keys() & {"anyOf", "$ref"})
        most_minimum = 0 if own & {"enum", "const"} else _LONGEST_MINIMUM
        minimum = node.get("minLength", 0)
        is_plain = (
            type(minimum) is int and 0 <= minimum <= most_minimum and isinstance(node.get("enum", []), list)
        )
        if not is_plain or combines + bool(own) > 1 or node.keys() & _NEED_JSON:
            return None
        if own and "string" in allowed_types(node, root):
            strings.append(node)
    return strings


def as_json(literal: str, quote: str = "") -> tuple[str, str] | None:
    """The JSON text and the type of a literal in JSON, in Python, or with bare keys and its own quotes."""
    own = f"{re.escape(quote)}(?P<own>.*?){re.escape(quote)}|" if quote not in "\"'" else ""

    def translated(found: re.Match[str]) -> str:
        if found.lastgroup == "string":
            return f'"{_IN_STRING.sub(_json_escape, found[0][1:-1])}"'
        if found.lastgroup is not None:
            return quoted(found["key"].strip() if found["key"] else found["own"])
        return _CONSTANTS.get(found[0].strip(), found[0])

    text = literal.strip()
    try:
        return text, type_of(_loaded(text))
    except (ValueError, RecursionError):
        pass
    try:
        value = _loaded(re.sub(own + _PARTS, translated, text, flags=re.DOTALL), strict=False)
        return json.dumps(value, ensure_ascii=False, allow_nan=False), type_of(value)
    except (ValueError, RecursionError):
        return None


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _loaded(text: str, strict: bool = True) -> object:
    return json.loads(text, strict=strict, parse_constant=int)  # `int` refuses NaN and Infinity


def _json_escape(found: re.Match[str]) -> str:
    if found[1] is None or found[1] == "'":
        return '\\"' if found[1] is None else "'"
    return found[0] if len(found[1]) > 1 or found[1] in '"\\/bfnrt' else f"\\{found[0]}"


def resolved(reference: str, root: Mapping[str, Any]) -> object:
    first, *steps = unquote(reference.partition("#")[2]).split("/")
    node: object = None if first else root  # an anchor's name is not looked up
    for step in steps:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node
