"""Hermes and Qwen: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""

import json
import re

from optimum_gen_hpu.text.grammars.source import GrammarSource

from .cursor import Cursor, Reading
from .format import BLANKS, Format, Markers, call_rule, take_call
from .parts import Json, Wanted

_OPEN = "<tool_call>"
_CLOSE = "</tool_call>"
_INSTRUCTIONS = f"""You can use these tools, each given as JSON on a line of its own:

%s

To use one, write this, with its name and with arguments that fit its parameters:

{_OPEN}
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
{_CLOSE}

Its result will come back between <tool_response> and </tool_response>."""


class Hermes(Format):
    name = "Hermes"
    signature = re.compile(r"""<tool_call>\s*\{\s*["']""")
    _markers_may_be_spelt = False

    def __init__(self, markers: Markers, template: str, rendered: str) -> None:
        super().__init__(markers, template, rendered)
        self._opener = markers.marker(_OPEN, self._markers_may_be_spelt)
        self._closer = markers.marker(_CLOSE, self._markers_may_be_spelt)

    def _calls_rule(self, source: GrammarSource, wanted: Wanted, opening: str) -> str:
        rest = f"{BLANKS} {call_rule(source, wanted, 'arguments')} {BLANKS} {self._closer.lark}"
        return f"{opening} {rest}" + (f" ({BLANKS} {self._opener.lark} {rest})*" if wanted.parallel else "")

    def _take_calls(self, cursor: Cursor, wanted: Wanted) -> Reading[bool]:
        if not (yield from take_call(cursor)):
            return False
        yield from cursor.take("}")  # small models often close one brace too many
        yield from cursor.take(self._closer.sign)
        return True


class Described(Hermes):
    """Writes tools, calls and results into the messages' text, if the template has no format we know."""

    name = "described in the prompt"
    _markers_may_be_spelt = True

    def for_template(self, messages: list[Json], tools: list[Json] | None) -> tuple[list[Json], None]:
        turns: list[Json] = []
        for before, message in zip([{}, *messages], messages, strict=False):
            if message["role"] != "tool":
                turns.append(_with_calls_as_text(message))
                continue
            # Many templates need the user and the assistant to take turns.
            if before.get("role") != "tool":
                turns.append({"role": "user", "content": ""})
            turns[-1] = _joined(turns[-1], after=f"<tool_response>\n{message['content']}\n</tool_response>")
        if tools:
            # Not every template has a system turn, so they go into whichever comes first.
            lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            side = "after" if turns[0]["role"] == "system" else "before"
            turns[0] = _joined(turns[0], **{side: _INSTRUCTIONS % lines})
        return turns, None


def _with_calls_as_text(message: Json) -> Json:
    turn = dict(message)
    for call in turn.pop("tool_calls", ()):
        turn = _joined(turn, after=f"{_OPEN}\n{json.dumps(call['function'], ensure_ascii=False)}\n{_CLOSE}")
    return turn


def _joined(message: Json, before: str = "", after: str = "") -> Json:
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": "\n\n".join(filter(None, (before, content, after)))}
    head = [{"type": "text", "text": f"{before}\n\n"}] if before else []
    tail = [{"type": "text", "text": f"\n\n{after}"}] if after else []
    return message | {"content": [*head, *content, *tail]}
