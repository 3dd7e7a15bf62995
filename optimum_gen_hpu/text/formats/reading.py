"""Reads a reply by its format. Models stray from their formats, so neither a call nor an answer is lost."""

import json
import re
from collections.abc import Collection

from . import harmony, marks
from .arguments import PairsReader
from .cursor import Cursor, Reading
from .format import CallObject, Calls, Format, Frame, Pairs
from .parts import TOOL_NAME, Kind, Thinking, Wanted

_ARGUMENT_KEYS = ("arguments", "parameters")
CALL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)


def read_reply(format: Format, cursor: Cursor, wanted: Wanted) -> Reading[None]:
    if format.calls is None:
        return harmony.read_reply(format.signs, cursor, wanted)
    return _ReplyReader(format, format.calls, cursor, wanted).read()


def needs_opener(calls: Calls, wanted: Wanted) -> bool:
    """Whether calls at a reply's start need their opener, as they do where an answer could pass for one.

    It cannot if it must first have a key that no call has.
    """
    if not calls.is_bare or wanted.answer is None or wanted.must_call:
        return not calls.is_bare
    schema = wanted.answer.get("json", {})
    properties = schema.get("properties")
    required = schema.get("required")
    if not isinstance(properties, dict) or not isinstance(required, list):
        return True
    is_own = any(name in required and name not in CALL_KEYS for name in properties)
    return not is_own or any(key in properties for key in _ARGUMENT_KEYS)


class _ReplyReader:
    def __init__(self, format: Format, calls: Calls, cursor: Cursor, wanted: Wanted) -> None:
        self._format = format
        self._calls = calls
        self._cursor = cursor
        self._wanted = wanted
        self._tools = {tool.name: tool for tool in wanted.tools}
        self._mends = not wanted.needs_grammar
        # Where calls are forced, anything else is the start of one that was cut short.
        self._content = cursor.sink(None if wanted.must_call else Kind.CONTENT)
        self._opener = marks.exact_head(calls.opener) if self._tools else ""

    def read(self) -> Reading[None]:
        cursor, wanted, thought = self._cursor, self._wanted, self._format.thought
        if thought is not None and wanted.thinking is not Thinking.OVER:
            # Some models write the opener again, though their template has. Others write only the closer.
            is_open = yield from cursor.takes(marks.exact(thought.opener))
            if (
                is_open
                or wanted.thinking is Thinking.BEGUN
                or (yield from cursor.sees(marks.exact_head(thought.closer)))
            ):
                yield from self._take_thought(thought)
        if self._format.text.opener:
            yield from cursor.take(rf"\s*{marks.exact(self._format.text.opener)}\n?")
        if self._tools and not needs_opener(self._calls, wanted):
            yield from self._take_calls(self._tools)
        if wanted.answer is not None and not (self._opener and (yield from cursor.sees(self._opener))):
            # A mark's spelling may be part of a JSON string, so only tokens count.
            closer = self._format.text.closer
            ends = [marks.exact(closer)] if marks.SIGN.search(closer) else []
            yield from cursor.until(ends, self._content, trims=False)
        else:
            yield from self._take_text()

    def _take_thought(self, thought: Frame) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.take(r"\s*")
        start = cursor.at
        closer = marks.exact_head(thought.closer)
        # Where the closer goes on to begin the text, that part alone ends a thought too.
        rest = thought.closer[len(marks.head(thought.closer)) :]
        closer += f"|{marks.exact_head(rest)}" if self._mends and marks.SIGN.match(rest) else ""
        ends = [closer, self._opener] if self._mends and self._opener else [closer]
        while (found := (yield from cursor.until(ends, cursor.sink(Kind.REASONING)))) not in (closer, None):
            if (yield from cursor.attempt(self._take_calls_in_thought(closer))):
                return
            cursor.emit(Kind.REASONING, str((yield from cursor.take(rf"\s*{found}"))))
        if found is None and self._mends and not cursor.is_cut:
            # The model has ended without closing its thought, so that may have been its answer.
            cursor.emit(Kind.CONTENT, cursor.text[start:])
        rest = rf"(?:\s*{marks.exact(rest)})?" if rest.strip() else ""
        yield from cursor.take(rf"(?:\s*{marks.exact_head(thought.closer)})?{rest}\n*")

    def _take_calls_in_thought(self, closer: str) -> Reading[bool]:
        """They are only thought of, unless the model ends its reply without closing the thought."""
        cursor = self._cursor
        is_open = yield from cursor.takes(marks.exact(self._calls.opener))
        if not (is_open and (yield from self._take_calls(self._tools))):
            return False
        return not (yield from cursor.until([closer], self._content)) and not cursor.is_cut

    def _take_text(self) -> Reading[None]:
        cursor, format, calls = self._cursor, self._format, self._calls
        frames = [calls.after_text, format.text.closer]
        frames += filter(marks.SIGN.search, [format.text.opener])
        idle = [marks.exact(mark) for mark in frames if mark.strip()]
        thought = (
            format.thought if format.thought and format.signs.is_special(format.thought.opener) else None
        )
        again = [marks.exact(thought.opener)] if thought else []
        opener = [self._opener] if self._opener else []
        strays = self._stray_openers() if self._tools and self._mends else {}
        # Once the model spells out what has a token, it is quoting, and what follows is no stray call.
        spelling = format.signs.spelt(marks.head(calls.opener))
        quoting = [re.escape(spelling)] if strays and spelling != marks.head(calls.opener) else []
        while found := (yield from cursor.until([*idle, *again, *opener, *quoting, *strays], self._content)):
            start = cursor.at
            cursor.has_run_out = False
            if found in idle:
                yield from cursor.takes(found)
            elif thought and found in again:
                yield from cursor.takes(found)
                yield from self._take_thought(thought)
            elif found in opener and (yield from self._take_announced_calls()):
                continue
            elif found in opener and cursor.is_cut and cursor.has_run_out:
                cursor.at = len(cursor.text)  # a call that ends before its name is neither call nor text
            elif found in strays and (yield from cursor.attempt(self._take_last_calls(strays[found]))):
                continue
            else:
                # What is no call after all stays in the text.
                cursor.at = start
                if found in quoting:
                    quoting, strays = [], {}
                yield from cursor.takes(found)
                end, cursor.at = cursor.at, start
                cursor.move_to(end, self._content)

    def _stray_openers(self) -> dict[str, str]:
        """By its pattern, each end of the opener with which a call may begin if the rest was left out."""
        calls = self._calls
        whole_tags = (
            tag for tag in marks.tags(calls.opener) if tag[0][-1] in ">]" or marks.SIGN.match(tag[0])
        )
        ends = [calls.opener[tag.end() :].lstrip() for tag in whole_tags]
        strays = {marks.exact_head(end): end for end in ends if end}
        if isinstance(calls.body, CallObject):
            return strays | {r'\{\s*"': ""}
        # With no tag before the name, a token after it shows that this is a call.
        after_name = calls.after_name.strip() or (calls.body.before_key if calls.body else "")
        if marks.SIGN.match(after_name):
            strays[rf"(?:{'|'.join(map(re.escape, self._tools))})\s*{after_name[0]}"] = ""
        return strays

    def _take_announced_calls(self) -> Reading[bool]:
        opener = self._calls.opener
        if isinstance(self._calls.body, CallObject):  # a lone call may come without the list around it
            pattern = marks.exact_head(opener) + marks.lenient(opener.lstrip()[len(marks.head(opener)) :])
        else:
            pattern = marks.exact(opener)
        only = self._tools if self._calls.is_bare else None
        return (yield from self._cursor.takes(pattern)) and (yield from self._take_calls(only))

    def _take_last_calls(self, opener: str) -> Reading[bool]:
        """Out of their place, calls count only if they name offered tools and end the reply."""
        cursor = self._cursor
        if cursor.at < cursor.json_end:  # it is within what has already proved to be no call
            return False
        is_call = (yield from cursor.takes(marks.exact(opener))) and (
            yield from self._take_calls(self._tools)
        )
        return is_call and (yield from cursor.is_spent()) and not cursor.is_cut

    def _take_calls(self, only: Collection[str] | None) -> Reading[bool]:
        """Reads the calls that follow an opener. If there are none, it emits nothing and does not move."""
        cursor, calls = self._cursor, self._calls
        if not (yield from self._take_call(only)):
            return False
        between = calls.between or ""
        # Of all that stands between two calls, only what begins a call must be there.
        lead = marks.common_end(between, calls.opener)
        pattern = rf"{marks.lenient(between.removesuffix(lead))}\s*{marks.exact(lead)}"
        if isinstance(calls.body, CallObject):
            pattern = rf"(?:\s*[}};,])?{pattern}"  # small models often close one brace too many
        while True:
            end = cursor.at
            cursor.has_run_out = False
            is_next = (yield from cursor.take(pattern)) is not None and (lead or between or calls.is_bare)
            if not (is_next and (yield from self._take_call(only if lead else self._tools))):
                break
        was_cut = cursor.is_cut and cursor.has_run_out
        cursor.at = len(cursor.text) if was_cut else end
        extra_brace = r"(?:\s*\})?" if isinstance(calls.body, CallObject) else ""
        yield from cursor.take(extra_brace + marks.lenient(calls.closer))
        if (yield from cursor.is_spent()):
            cursor.at = len(cursor.text)
        return True

    def _take_call(self, only: Collection[str] | None) -> Reading[bool]:
        """Where no mark has announced a call, `only` has the names that tell one from other text."""
        cursor, body = self._cursor, self._calls.body
        start = cursor.at
        if isinstance(body, CallObject):
            found = (yield from cursor.takes(r"\{")) and (yield from _take_members(cursor, body, only))
        else:
            found = yield from self._take_named_call(body, only)
        cursor.at = cursor.at if found else start
        return found

    def _take_named_call(self, pairs: Pairs | None, only: Collection[str] | None) -> Reading[bool]:
        cursor, calls = self._cursor, self._calls
        name = ((yield from cursor.take(rf"\s*{TOOL_NAME}")) or "").lstrip()
        # A name's own characters may follow it, as the index does in `name:0`.
        after = calls.after_name
        if index := re.match(f"([:./-]){marks.INDEX}", after):
            name, after = re.sub(rf"{re.escape(index[1])}\d+$", "", name), after[index.end() :]
        cursor.has_run_out |= cursor.at == len(cursor.text)
        if not name or (only is not None and name not in only) or (cursor.is_cut and cursor.has_run_out):
            return False
        if pairs is None:
            yield from cursor.take(marks.lenient(after))
            if not (yield from cursor.sees(r"\{")):
                return False
            cursor.emit(Kind.CALL, name)
            yield from cursor.json_value(cursor.sink(Kind.ARGUMENTS))
            return True
        follows = filter(str.strip, [after, pairs.before_key, calls.closer][: 1 if after.strip() else 3])
        is_whole = yield from cursor.sees("|".join(map(marks.exact_head, follows)))
        # Out of its place, a name at the reply's end may be its last word.
        is_whole = is_whole or (not cursor.is_attempting and (yield from cursor.is_spent()))
        if not is_whole or (cursor.is_cut and cursor.has_run_out):
            return False
        yield from cursor.take(marks.lenient(after))
        cursor.emit(Kind.CALL, name)
        yield from PairsReader(cursor, calls, pairs, self._tools.get(name), self._mends).read()
        return True


def _take_members(cursor: Cursor, form: CallObject, only: Collection[str] | None) -> Reading[bool]:
    name = None
    held = ""  # arguments that came before the name, or in a string
    has_begun = False
    argument_keys = (form.arguments_key, *_ARGUMENT_KEYS, "args", "input")
    while (yield from cursor.sees('"')):
        key = _as_string((yield from cursor.json_value(None)))
        is_foreign = only is not None and key not in (*form.keys, *CALL_KEYS) and not has_begun
        if is_foreign or not (yield from cursor.takes(":")):
            break
        if key in argument_keys and name and not has_begun and (yield from cursor.sees(r"\{")):
            has_begun = True
            cursor.emit(Kind.CALL, name)
            yield from cursor.json_value(cursor.sink(Kind.ARGUMENTS))
        else:
            value = yield from cursor.json_value(None)
            if key in (form.name_key, "name") and not has_begun:
                name = _as_string(value)
                if not re.fullmatch(TOOL_NAME, name or "") or (only is not None and name not in only):
                    return False
            elif key in argument_keys and value.strip() != "null":
                held = _as_string(value) or value
        yield from cursor.takes(",")
    is_closed = yield from cursor.takes(r"\}")
    if has_begun or not (name and is_closed and (held or not cursor.is_attempting)):
        return has_begun
    cursor.emit(Kind.CALL, name)
    cursor.emit(Kind.ARGUMENTS, held or "{}")
    return True


def _as_string(value: str) -> str | None:
    """An escape may spell half of a surrogate pair, which no response can carry."""
    try:
        return json.loads(value).encode(errors="replace").decode() if value.startswith('"') else None
    except ValueError:
        return None
