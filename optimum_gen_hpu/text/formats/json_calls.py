"""A call as one JSON object with a name and arguments, which Hermes, Llama 3 and older Mistrals share."""

import json
import re
from collections.abc import Collection

from optimum_gen_hpu.text.grammars.schema import OPTIONS_KEY
from optimum_gen_hpu.text.grammars.source import GrammarSource

from .cursor import Cursor, Reading
from .parts import TOOL_NAME, Json, Kind, Wanted

_ARGUMENT_KEYS = ("arguments", "parameters")
CALL_KEYS = ("name", "type", *_ARGUMENT_KEYS)


def call_rule(source: GrammarSource, wanted: Wanted, arguments_key: str) -> str:
    calls = []
    for tool in wanted.tools:
        # With an id of its own, the schema's references still start from its own root.
        arguments = dict(tool.schema)
        if not str(arguments.get("$id") or "").partition("#")[0]:
            arguments["$id"] = "urn:arguments"
        arguments.pop("$schema", None)
        properties = {"name": {"const": tool.name}, arguments_key: arguments}
        call: Json = {"type": "object", "properties": properties, "required": list(properties)}
        call |= {"additionalProperties": False, OPTIONS_KEY: arguments.pop(OPTIONS_KEY, None)}
        calls.append(source.json(call, tool.origin))
    return source.rule("call", " | ".join(calls))


def take_call(cursor: Cursor, only: Collection[str] | None = None) -> Reading[bool]:
    """Emits a call. If there is none, it emits nothing and leaves the cursor where it was.

    Where no marker has announced a call, `only` has the names that tell one from any other JSON.
    """
    start = cursor.at
    found = (yield from cursor.take("{")) and (yield from _take_members(cursor, only))
    if not found:
        cursor.at = start
    return found


def _take_members(cursor: Cursor, only: Collection[str] | None) -> Reading[bool]:
    name = None
    held = "{}"  # arguments that came before the name, or in a string
    has_begun = False
    while (yield from cursor.sees('"')):
        key = _as_string((yield from cursor.json_value(None)))
        is_foreign = only is not None and key not in CALL_KEYS and not has_begun
        if is_foreign or not (yield from cursor.take(":")):
            break
        if key in _ARGUMENT_KEYS and name and not has_begun and (yield from cursor.sees("{")):
            has_begun = True
            cursor.emit(Kind.CALL, name)
            yield from cursor.json_value(Kind.ARGUMENTS)
        else:
            value = yield from cursor.json_value(None)
            if key == "name" and not has_begun:
                name = _as_string(value)
                if not re.fullmatch(TOOL_NAME, name or "") or (only is not None and name not in only):
                    return False
            elif key in _ARGUMENT_KEYS and value.strip() != "null":
                held = _as_string(value) or value
        yield from cursor.take(",")
    is_closed = yield from cursor.take("}")
    if has_begun or not (name and is_closed):
        return has_begun
    cursor.emit(Kind.CALL, name)
    cursor.emit(Kind.ARGUMENTS, held)
    return True


def _as_string(value: str) -> str | None:
    """An escape may spell half of a surrogate pair, which no response can carry."""
    try:
        return json.loads(value).encode(errors="replace").decode() if value.startswith('"') else None
    except ValueError:
        return None
