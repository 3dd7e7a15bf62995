"""What the formats share: reasoning between two markers, then text, then calls that a marker opens."""

import json
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, NamedTuple

from optimum_gen_hpu.text.grammars.schema import OPTIONS_KEY
from optimum_gen_hpu.text.grammars.source import GrammarSource, literal, regex

from .cursor import Cursor, Reading
from .parts import TOOL_NAME, Json, Kind, Thinking, Wanted

# No decoded text holds half of a surrogate pair, so one can stand for a token among the text.
_FIRST_SIGN = 0xD800
ANY_TEXT = "/(?s:.+)/"
BLANKS = r"/[ \n]{1,2}/?"
_THINK_MARKS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_ARGUMENT_KEYS = ("arguments", "parameters")
CALL_KEYS = ("name", "type", *_ARGUMENT_KEYS)


class Marker(NamedTuple):
    """A mark that gives a reply its structure, such as `<tool_call>`."""

    spelling: str
    sign: str  # what the parser looks for: the spelling, or one character that stands for the token
    token: int | None = None

    @property
    def may_be_spelt(self) -> bool:
        return self.sign == self.spelling

    @property
    def lark(self) -> str:
        forms = [literal(self.spelling)] if self.may_be_spelt else []
        forms += [] if self.token is None else [f"<[{self.token}]>"]
        return f"({' | '.join(forms)})"


class Markers:
    """Where the vocabulary has a control token for a mark, only that token counts.

    So a model that quotes a user's `<tool_call>` calls nothing.
    """

    def __init__(self, controls: Mapping[int, str]) -> None:
        self._ids = {spelling: token for token, spelling in controls.items()}
        self.by_token: dict[int, Marker] = {}  # the markers that the format has asked for

    def __contains__(self, spelling: str) -> bool:
        return spelling in self._ids

    def marker(self, spelling: str, may_be_spelt: bool = False) -> Marker:
        token = self._ids.get(spelling)
        if token is None:
            return Marker(spelling, spelling)
        sign = spelling if may_be_spelt else chr(_FIRST_SIGN + len(self.by_token))
        return self.by_token.setdefault(token, Marker(spelling, sign, token))

    def ids(self, *spellings: str) -> list[int]:
        return [self._ids[spelling] for spelling in spellings if spelling in self._ids]


class Format:
    """How one family of models writes its replies.

    A subclass supplies `_calls_rule` and `_take_calls`, or else a whole `grammar` and `parse` of its own.
    """

    name: ClassVar[str]
    # Matches the template's own rendering of a call of the tool `probe`.
    signature: ClassVar[re.Pattern[str]]
    least_effort: ClassVar[Json] = {}  # the template's variables, where it cannot turn reasoning off
    _opener: Marker

    def __init__(self, markers: Markers, template: str, rendered: str) -> None:
        self.markers = markers
        self.stop_ids: Sequence[int] = ()  # these end a call, and a generation config may leave them out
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
        """An expression for one call or more. `opening` matches everything through the first opener."""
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
        """Reads the calls that follow an opener. It emits nothing unless it returns True."""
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


# Hermes, Llama 3 and older Mistrals write a call as one JSON object with a name and arguments.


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
