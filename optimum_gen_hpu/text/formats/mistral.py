"""Mistral: `[TOOL_CALLS]` before a JSON list of calls or, in newer models, before each `name[ARGS]{...}`."""

import hashlib
import re
import secrets
import string

from optimum_gen_hpu.text.grammars.source import GrammarSource, literal

from .cursor import Cursor, Reading
from .format import Format, Markers, call_rule, take_call
from .parts import Json, Kind, Wanted

# Mistral's templates refuse a call's id of any other form.
_ID_LENGTH = 9
_ID = re.compile(f"[A-Za-z0-9]{{{_ID_LENGTH}}}")
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_-.:/"


class Mistral(Format):
    name = "Mistral"
    signature = re.compile(r"\[TOOL_CALLS\]|\[AVAILABLE_TOOLS\]")

    def __init__(self, markers: Markers, template: str, rendered: str) -> None:
        super().__init__(markers, template, rendered)
        self._opener = markers.marker("[TOOL_CALLS]")
        self._id = markers.marker("[CALL_ID]")
        self._arguments = markers.marker("[ARGS]")
        self._writes_lists = "[ARGS]" not in rendered
        self._writes_ids = "[CALL_ID]" in rendered

    def new_call_id(self) -> str:
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))

    def for_template(
        self, messages: list[Json], tools: list[Json] | None
    ) -> tuple[list[Json], list[Json] | None]:
        turns = [dict(message) for message in messages]
        for turn in turns:
            if "tool_call_id" in turn:
                turn["tool_call_id"] = _fitting_id(turn["tool_call_id"])
            if "tool_calls" in turn:
                turn["tool_calls"] = [call | {"id": _fitting_id(call["id"])} for call in turn["tool_calls"]]
        return turns, tools

    def _calls_rule(self, source: GrammarSource, wanted: Wanted, opening: str) -> str:
        if self._writes_lists:
            call = call_rule(source, wanted, "arguments")
            more = f"(/, ?/ {call})*" if wanted.parallel else ""
            return rf'{opening} / ?\[/ {call} {more} "]"'
        own_id = f"({self._id.lark} /{_ID.pattern}/)?" if self._writes_ids else ""
        calls = (
            f"{literal(tool.name)} {own_id} {self._arguments.lark} {source.json(tool.schema, tool.origin)}"
            for tool in wanted.tools
        )
        call = source.rule("call", " | ".join(calls))
        return f"{opening} {call}" + (f" ({self._opener.lark} {call})*" if wanted.parallel else "")

    def _take_calls(self, cursor: Cursor, wanted: Wanted) -> Reading[bool]:
        if not (yield from cursor.take("[")):
            return (yield from self._take_named_call(cursor))
        found = False
        while (yield from take_call(cursor)):
            found = True
            yield from cursor.take(",")
        yield from cursor.take("]")
        return found

    def _take_named_call(self, cursor: Cursor) -> Reading[bool]:
        yield from cursor.skip()
        start = cursor.at
        yield from cursor.skip(_NAME_CHARACTERS)
        name = cursor.text[start : cursor.at]
        if (yield from cursor.take(self._id.sign)):
            yield from cursor.skip(_NAME_CHARACTERS)
        yield from cursor.take(self._arguments.sign)
        if not name or not (yield from cursor.sees("{")):
            return False
        cursor.emit(Kind.CALL, name)
        yield from cursor.json_value(Kind.ARGUMENTS)
        return True


def _fitting_id(given: str) -> str:
    """A conversation may have begun with another model."""
    return given if _ID.fullmatch(given) else hashlib.sha256(given.encode()).hexdigest()[:_ID_LENGTH]
