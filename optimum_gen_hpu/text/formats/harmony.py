"""gpt-oss: a reply is several messages, each with a header that names a channel and perhaps a recipient.

A header's parts come in several orders, which no rendering of the template shows. OpenAI's own library for it
fetches a vocabulary from the network when it starts, so it is not used.
"""

import re

from optimum_gen_hpu.text.grammars.source import GrammarSource, literal

from .cursor import Cursor, Reading
from .format import Format
from .marks import ANY_TEXT, Signs, escaped
from .parts import Kind, Thinking, Wanted

_NAMES = ("start", "channel", "constrain", "message", "end", "call", "return")
_RECIPIENT = re.compile(r"to=([\w.:/-]+)")
_FUNCTIONS = "functions."


def describe(signs: Signs, call: str) -> Format | None:
    """The format, if the template's rendering of a call is in it."""
    if "<|channel|>" not in call or "<|message|>" not in call:
        return None
    marks = _marks(signs)
    stops = [signs.tokens[marks[name]] for name in ("call", "return") if marks[name] in signs.tokens]
    return Format("gpt-oss", signs, calls=None, stop_ids=stops, header_marks=list(marks.values()))


def reply_rule(signs: Signs, source: GrammarSource, wanted: Wanted) -> str:
    answer = ANY_TEXT if wanted.answer is None else source.constraint(wanted.answer, wanted.answer_origin)
    if wanted.thinking is Thinking.OVER:  # the prompt ends inside the final message
        return answer
    marks = _marks(signs)
    start, channel, constrain, message = (signs.lark(marks[name]) for name in _NAMES[:4])
    # The model may name the type of a message's content.
    body = source.rule("body", f'(" "? {constrain} / ?json/ | " json")? {message}')
    calls = []
    for tool in wanted.tools:
        to = literal(f" to={_FUNCTIONS}{tool.name}")
        header = f'({channel} "commentary" {to} | {to} {channel} "commentary")'
        calls.append(f"{header} {body} {source.json(tool.held_schema, tool.origin)}")
    rest = f'{message} {signs.text_through(source, marks["end"])} {start} "assistant"'
    endings = [] if wanted.must_call else [f'{channel} "final" {body} {answer}']
    if calls:
        # The model may say what it is about to do. It stops after a call, so a reply has one at most.
        preamble = "" if wanted.must_call or wanted.answer else f'({channel} "commentary" {rest})?'
        endings.append(f"{preamble} ({' | '.join(calls)})")
    return f'({channel} "analysis" {rest})? ({" | ".join(endings)})'


def read_reply(signs: Signs, cursor: Cursor, wanted: Wanted) -> Reading[None]:
    marks = _marks(signs)
    message = escaped(marks["message"])
    # The last two end the reply, and are in its text only if a request keeps its stop token.
    end = "|".join(escaped(marks[name]) for name in ("end", "call", "return"))
    # The model may begin a header without having ended its message.
    ends = [end, *(() if wanted.needs_grammar else (escaped(marks["start"]), escaped(marks["channel"])))]
    kind = Kind.CONTENT if wanted.thinking is Thinking.OVER else None
    header = ""
    while kind or not (yield from cursor.is_spent()):
        if kind is None:
            start = cursor.at
            has_body = yield from cursor.until([message], None, trims=False)
            header = cursor.text[start : cursor.at]
            if not has_body:
                cursor.emit(Kind.CONTENT, "" if wanted.needs_grammar else _answer_in(header, marks, cursor))
                return
            yield from cursor.takes(message)
            kind = _begin_message(cursor, header.rpartition(marks["start"])[2], marks["channel"], wanted)
        start = cursor.at
        yield from cursor.until(ends, cursor.sink(kind), trims=False)
        text = cursor.text[start : cursor.at]
        is_closed = (yield from cursor.take(end)) in (marks["end"], marks["call"])
        is_last = kind is Kind.REASONING and "to=" not in header and (yield from cursor.is_spent())
        if is_last and not (is_closed or cursor.is_cut or wanted.needs_grammar):
            # The model has ended without closing its thought, so that may have been its answer.
            cursor.emit(Kind.CONTENT, text)
        kind = None


def _marks(signs: Signs) -> dict[str, str]:
    return {name: signs.mark(f"<|{name}|>") for name in _NAMES}


def _answer_in(header: str, marks: dict[str, str], cursor: Cursor) -> str:
    """What follows the last message, where the model has left out a part of its header or all of it."""
    if marks["channel"] not in header and marks["start"] not in header:
        return header
    channel, start = escaped(marks["channel"]), escaped(marks["start"])
    found = re.match(rf"(?s).*(?:{channel}final|{start}assistant(?!\s*(?:to=|{channel})))", header)
    return header[found.end() :].lstrip() if found and not cursor.is_cut else ""


def _begin_message(cursor: Cursor, header: str, channel: str, wanted: Wanted) -> Kind:
    # A stray header may stand before the real one, which is the last.
    recipients = [name for name in _RECIPIENT.findall(header) if name != "assistant"]
    name = recipients[-1].removeprefix(_FUNCTIONS) if recipients else ""
    is_offered = any(tool.name == name for tool in wanted.tools)
    if is_offered or (wanted.tools and name and name != recipients[-1]):
        cursor.emit(Kind.CALL, name)
        return Kind.ARGUMENTS
    named = header.rpartition(channel)[2].lstrip()
    # A recipient that is left is one of OpenAI's own tools, which no client has offered.
    is_thought = named.startswith("analysis") or (recipients and not named.startswith("final"))
    return Kind.REASONING if is_thought else Kind.CONTENT
