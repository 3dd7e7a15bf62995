"""What the formats share: reasoning between two markers, then text, then calls that a marker opens."""

import re
import secrets
from collections.abc import Sequence
from typing import ClassVar

from optimum_gen_hpu.text.grammars.source import GrammarSource, regex

from .cursor import Cursor, Reading
from .markers import Marker, Markers
from .parts import Json, Kind, Thinking, Wanted

ANY_TEXT = "/(?s:.+)/"
BLANKS = r"/[ \n]{1,2}/?"
_THINK_MARKS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


class Format:
    """A subclass supplies its calls, or else a whole `grammar` and `parse` of its own."""

    name: ClassVar[str]
    # Matches the template's own rendering of a call of the tool `probe`.
    signature: ClassVar[re.Pattern[str]]
    least_effort: ClassVar[Json] = {}  # the template's variables, where it cannot turn reasoning off
    _opener: Marker

    def __init__(self, markers: Markers, template: str, rendered: str) -> None:
        self.markers = markers
        self.stop_ids: Sequence[int] = ()  # that end a call, and that a generation config may leave out
        known = (pair for pair in _THINK_MARKS if any(mark in template or mark in markers for mark in pair))
        self._think = [markers.marker(spelling) for spelling in next(known, ())]

    @property
    def reasons(self) -> bool:
        return bool(self._think)

    # The prompt

    def for_template(
        self, messages: list[Json], tools: list[Json] | None
    ) -> tuple[list[Json], list[Json] | None]:
        return messages, tools

    def thinking_after(self, cue: str) -> Thinking:
        """`cue` is the end of the prompt."""
        if not self._think or cue.rstrip().endswith(self._think[1].spelling):
            return Thinking.OVER
        return Thinking.BEGUN if cue.rstrip().endswith(self._think[0].spelling) else Thinking.POSSIBLE

    def new_call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    # The grammar

    def grammar(self, wanted: Wanted) -> GrammarSource:
        source = GrammarSource("`tools`" if wanted.tools else wanted.answer_origin)
        source.rule("text", f"{self._thought_rule(source, wanted)} {self._reply_rule(source, wanted)}")
        return source

    def _thought_rule(self, source: GrammarSource, wanted: Wanted) -> str:
        if wanted.thinking is Thinking.OVER:
            return ""
        opener, closer = self._think
        rest = rf"{text_through(source, 'thought', closer)} /\n{{1,2}}/?"
        return rest if wanted.thinking is Thinking.BEGUN else f"({BLANKS} {opener.lark} {rest})?"

    def _reply_rule(self, source: GrammarSource, wanted: Wanted) -> str:
        if wanted.must_call:
            return self._calls_rule(source, wanted, self._opener.lark)
        if wanted.answer is None:
            calls = self._calls_rule(source, wanted, text_through(source, "preamble", self._opener))
            return f"({ANY_TEXT} | {calls})"
        answer = source.constraint(wanted.answer, wanted.answer_origin)
        if not wanted.tools:
            return answer
        return f"({answer} | {self._calls_rule(source, wanted, self._opener.lark)})"

    def _calls_rule(self, source: GrammarSource, wanted: Wanted, opening: str) -> str:
        """One call or more. `opening` is the expression for all up to and with the first one's opener."""
        raise NotImplementedError

    # The parser

    def parse(self, cursor: Cursor, wanted: Wanted) -> Reading[None]:
        yield from self._take_thought(cursor, wanted)
        if wanted.tools:
            yield from self._take_reply(cursor, wanted)
        yield from cursor.until((), _text_kind(wanted))

    def _take_thought(self, cursor: Cursor, wanted: Wanted) -> Reading[None]:
        if wanted.thinking is Thinking.OVER:
            return
        opener, closer = self._think
        # Some models write the opener again, though their template has.
        if (yield from cursor.take(opener.sign)) or wanted.thinking is Thinking.BEGUN:
            yield from cursor.skip()
            yield from cursor.until([closer.sign], Kind.REASONING)
            yield from cursor.take(closer.sign)
            yield from cursor.skip("\n")

    def _take_reply(self, cursor: Cursor, wanted: Wanted) -> Reading[None]:
        sign = self._opener.sign
        if wanted.answer is not None and not (yield from cursor.sees(sign)):
            return  # the opener's spelling may be part of a JSON string
        while (yield from cursor.until([sign], _text_kind(wanted))):
            start = cursor.at
            yield from cursor.take(sign)
            opened = cursor.at
            cursor.has_run_out = False
            if (yield from self._take_calls(cursor, wanted)):
                if (yield from cursor.is_spent()):
                    yield from cursor.skip()
            elif cursor.is_cut and cursor.has_run_out:
                cursor.at = len(cursor.text)  # a call that ends before its name is neither call nor text
            else:
                # What is no call after all stays in the text.
                cursor.at = opened
                cursor.emit(Kind.CONTENT, cursor.text[start:opened])

    def _take_calls(self, cursor: Cursor, wanted: Wanted) -> Reading[bool]:
        """After an opener. It emits nothing unless it returns True."""
        raise NotImplementedError


def _text_kind(wanted: Wanted) -> Kind | None:
    """Where calls are forced, anything else is the start of one that was cut short."""
    return None if wanted.must_call else Kind.CONTENT


def text_through(source: GrammarSource, name: str, marker: Marker) -> str:
    """An expression for any text that ends with its first such marker."""
    forms = [] if marker.token is None else [f"{ANY_TEXT}? <[{marker.token}]>"]
    if marker.may_be_spelt:
        spelling = re.sub(r"[\[\]|]", r"\\\g<0>", marker.spelling)
        forms.append(source.rule(name, regex(f"(?s:.*){spelling}"), lazy=True))
    return f"({' | '.join(forms)})"


def one_call_a_turn(messages: list[Json]) -> list[Json]:
    """For a template that refuses or drops a turn's second call. Each call is followed by its result."""
    turns: list[Json] = []
    waiting: dict[str, Json] = {}  # the latest turn's calls that have not been shown, by id
    for message in messages:
        if message["role"] != "tool":
            turns += waiting.values()
            waiting = {}
        if len(calls := message.get("tool_calls", ())) > 1:
            # The turn's text and reasoning go with its first call.
            heads = [message, *[{"role": "assistant", "content": ""}] * (len(calls) - 1)]
            for number, (head, call) in enumerate(zip(heads, calls, strict=True)):
                waiting[f"{number}" if call["id"] in waiting else call["id"]] = head | {"tool_calls": [call]}
            continue
        if waiting:
            answered = message.get("tool_call_id")
            turns.append(waiting.pop(answered if answered in waiting else next(iter(waiting))))
        turns.append(message)
    return [*turns, *waiting.values()]
