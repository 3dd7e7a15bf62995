"""Llama 3: a reply that is `{"name": ..., "parameters": ...}`, perhaps after `<|python_tag|>`."""

import re

from ..grammars.source import GrammarSource
from .cursor import Cursor, Reading
from .format import Format, one_call_a_turn
from .json_calls import call_rule, take_call
from .markers import Markers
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
        calls = self._calls_rule(source, wanted, f"{self._opener.lark}?")
        return calls if wanted.must_call else f"({answer} | {calls})"

    def _calls_rule(self, source: GrammarSource, wanted: Wanted, opening: str) -> str:
        call = call_rule(source, wanted, "parameters")
        return f"{opening} {call}" + (f" (/; ?/ {call})*" if wanted.parallel else "")

    def _take_reply(self, cursor: Cursor, wanted: Wanted) -> Reading[None]:
        if (yield from self._take_calls(cursor, wanted)) and (yield from cursor.is_spent()):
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
