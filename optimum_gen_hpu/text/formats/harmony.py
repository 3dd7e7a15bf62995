"""gpt-oss: a reply is several messages, each with a header that names a channel and perhaps a recipient.

OpenAI's own library for it fetches a vocabulary from the network when it starts, so it is not used.
"""

import re
from typing import ClassVar

from optimum_gen_hpu.text.grammars.source import GrammarSource, literal

from .cursor import Cursor, Reading
from .format import ANY_TEXT, Format, Markers, one_call_a_turn, text_through
from .parts import Json, Kind, Thinking, Wanted

_RECIPIENT = re.compile(r"to=([\w.:/-]+)")
_FUNCTIONS = "functions."


class Harmony(Format):
    name = "gpt-oss"
    signature = re.compile(r"<\|channel\|>")
    least_effort: ClassVar[Json] = {"reasoning_effort": "low"}

    def __init__(self, markers: Markers, template: str, rendered: str) -> None:
        super().__init__(markers, template, rendered)
        self._start = markers.marker("<|start|>")
        self._channel = markers.marker("<|channel|>")
        self._constrain = markers.marker("<|constrain|>")
        self._message = markers.marker("<|message|>")
        self._end = markers.marker("<|end|>")
        # The last two end the reply, and are in its text only if a request keeps its stop token.
        self._ends = [markers.marker(mark).sign for mark in ("<|end|>", "<|call|>", "<|return|>")]
        self.stop_ids = markers.ids("<|call|>", "<|return|>")

    @property
    def reasons(self) -> bool:
        return True

    def for_template(
        self, messages: list[Json], tools: list[Json] | None
    ) -> tuple[list[Json], list[Json] | None]:
        turns = [dict(message) for message in one_call_a_turn(messages)]
        for turn in turns:
            # The template shows the text of a turn that calls as its reasoning, and refuses to have both.
            if "reasoning_content" in turn and not (turn.get("tool_calls") and turn["content"]):
                turn["thinking"] = turn["reasoning_content"]
        if tools is None:
            return turns, None
        return turns, [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]

    def thinking_after(self, cue: str) -> Thinking:
        return Thinking.POSSIBLE

    def grammar(self, wanted: Wanted) -> GrammarSource:
        source = GrammarSource("`tools`" if wanted.tools else wanted.answer_origin)
        answer = ANY_TEXT if wanted.answer is None else source.constraint(wanted.answer, wanted.answer_origin)
        if wanted.thinking is Thinking.OVER:  # the prompt ends inside the final message
            source.rule("text", answer)
            return source
        channel = self._channel.lark
        # The model may name the type of a message's content.
        body = source.rule("body", f'(" "? {self._constrain.lark} "json" | " json")? {self._message.lark}')
        calls = []
        for tool in wanted.tools:
            to = f" to={_FUNCTIONS}{tool.name}"
            header = f'({channel} "commentary" {literal(to)} | {literal(to)} {channel} "commentary")'
            calls.append(f"{header} {body} {source.json(tool.schema, tool.origin)}")
        rest = (
            f'{self._message.lark} {text_through(source, "free", self._end)} {self._start.lark} "assistant"'
        )
        endings = [] if wanted.must_call else [f'{channel} "final" {body} {answer}']
        if calls:
            # The model may say what it is about to do. It stops after a call, so a reply has one at most.
            preamble = "" if wanted.must_call or wanted.answer else f'({channel} "commentary" {rest})?'
            endings.append(f"{preamble} ({' | '.join(calls)})")
        source.rule("text", f'({channel} "analysis" {rest})? ({" | ".join(endings)})')
        return source

    def parse(self, cursor: Cursor, wanted: Wanted) -> Reading[None]:
        if wanted.thinking is Thinking.OVER:
            yield from self._take_body(cursor, Kind.CONTENT)
        while not (yield from cursor.is_spent()):
            start = cursor.at
            has_body = yield from cursor.until([self._message.sign], None, trims=False)
            header = cursor.text[start : cursor.at]
            if not has_body:
                if self._channel.sign not in header and self._start.sign not in header:
                    # The model has ignored the format, unless a grammar held it to it.
                    cursor.emit(Kind.CONTENT, "" if wanted.needs_grammar else header)
                return
            yield from cursor.take(self._message.sign)
            yield from self._take_body(cursor, self._begin_message(cursor, header, wanted))

    def _take_body(self, cursor: Cursor, kind: Kind) -> Reading[None]:
        if end := (yield from cursor.until(self._ends, kind, trims=False)):
            yield from cursor.take(end)

    def _begin_message(self, cursor: Cursor, header: str, wanted: Wanted) -> Kind:
        recipient = _RECIPIENT.search(header)
        if recipient is None:
            is_analysis = header.partition(self._channel.sign)[2].startswith("analysis")
            return Kind.REASONING if is_analysis else Kind.CONTENT
        name = recipient[1].removeprefix(_FUNCTIONS)
        if not wanted.tools or not name or name == recipient[1]:
            return Kind.REASONING  # one of OpenAI's own tools, which no client has offered
        cursor.emit(Kind.CALL, name)
        return Kind.ARGUMENTS
