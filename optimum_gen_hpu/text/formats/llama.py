"""Llama 3: a reply that is `{"name": ..., "parameters": ...}`, perhaps after `<|python_tag|>`."""

import re

from optimum_gen_hpu.text.grammars.source import GrammarSource

from .cursor import Cursor, Reading
from .format import CALL_KEYS, Format, Markers, call_rule, one_call_a_turn, take_call
from .parts import Json, Wanted


class Llama3(Format):
    name = "Llama 3"
    signature = re.compile(r'\{\s*"name":\s*("probe"|function name),\s*"parameters":|<\|python_tag\|>')

    def __init__(self, markers: Markers, template: str, rendered: str) -> None:
        super().__init__(markers, template, rendered)
        self._opener = markers.marker("<|python_tag|>")
        self.stop_ids = markers.ids("<|eom_id|>")

    def for_template(
        self, messages: list[Json], tools: list[Json] | None
    ) -> tuple[list[Json], list[Json] | None]:
        return one_call_a_turn(messages), tools

    def _reply_rule(self, source: GrammarSource, wanted: Wanted) -> str:
        if wanted.answer is None:
            # Only its first character tells text from a call.
            untagged = r" & ~/(?s:.*)<\|python_tag\|>(?s:.*)/" if self._opener.token is None else ""
            answer = source.rule("PROSE", r"/[^\s{](?s:.*)/" + untagged)
        else:
            answer = source.constraint(wanted.answer, wanted.answer_origin)
        if not wanted.tools:
            return answer
        calls = self._calls_rule(source, wanted, self._opener.lark + ("" if _needs_tag(wanted) else "?"))
        return calls if wanted.must_call else f"({answer} | {calls})"

    def _calls_rule(self, source: GrammarSource, wanted: Wanted, opening: str) -> str:
        call = call_rule(source, wanted, "parameters")
        return f"{opening} {call}" + (f" (/; ?/ {call})*" if wanted.parallel else "")

    def _take_reply(self, cursor: Cursor, wanted: Wanted) -> Reading[None]:
        has_called = not _needs_tag(wanted) and (yield from self._take_calls(cursor, wanted))
        if has_called and (yield from cursor.is_spent()):
            yield from cursor.skip()
        yield from super()._take_reply(cursor, wanted)

    def _take_calls(self, cursor: Cursor, wanted: Wanted) -> Reading[bool]:
        names = {tool.name for tool in wanted.tools}
        found = False
        while (yield from take_call(cursor, only=names)):
            found = True
            if not (yield from cursor.take(";")):
                yield from cursor.take(",")
        return found


def _needs_tag(wanted: Wanted) -> bool:
    """Whether an answer could pass for a call. It cannot if it must first have a key that no call has."""
    if wanted.answer is None or wanted.must_call:
        return False
    schema = wanted.answer.get("json", {})
    properties = schema.get("properties")
    required = schema.get("required")
    if not isinstance(properties, dict) or not isinstance(required, list):
        return True
    is_own = any(name in required and name not in CALL_KEYS for name in properties)
    return not is_own or "arguments" in properties or "parameters" in properties
