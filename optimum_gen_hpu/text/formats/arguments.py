"""Reads arguments that are written one by one, and passes them on as a JSON object while they arrive."""

import re
from collections.abc import Callable

from . import marks, values
from .cursor import Cursor, Reading
from .format import Calls, Pairs
from .marks import SLOT
from .parts import TOOL_NAME, Kind, Tool

# Of a key that the schema does not have. It must not be the name of a closing tag.
_ANY_KEY = r"""[^\s<>"'=:,(){}\[\]/!\ud800-\udfff][^\s<>"'=:,(){}\[\]\ud800-\udfff]{0,127}"""
_MOST_DEPTH = 32

Write = Callable[[str], None]


class PairsReader:
    """Reads one call's arguments. Under a grammar it mends nothing, since a string may then hold any tag."""

    def __init__(self, cursor: Cursor, calls: Calls, pairs: Pairs, tool: Tool | None, mends: bool) -> None:
        self._cursor = cursor
        self._calls = calls
        self._pairs = pairs
        self._root = dict(tool.schema) if tool else {}
        self._is_held = tool is not None and tool.is_held
        self._mends = mends
        self._call_end = marks.exact_head(calls.closer)
        # A closing tag may repeat its key, which can have any character.
        self._value_end = marks.exact(pairs.after_value).replace(TOOL_NAME, "[^<>]{1,128}")
        self._separator = marks.lenient(pairs.separator)

    def read(self) -> Reading[None]:
        yield from self._take_object(self._root, lambda text: self._cursor.emit(Kind.ARGUMENTS, text), 0)

    def _take_object(self, schema: object, write: Write, depth: int) -> Reading[None]:
        declared = values.members(schema, self._root)
        unseen = set(declared)
        others = values.inner(schema, self._root, "additionalProperties")
        write("{")
        comma = ""
        while (found := (yield from self._take_key(declared))) is not None:
            key, type_word = found
            unseen.discard(key)
            write(f"{comma}{values.quoted(key)}: ")
            comma = ", "
            yield from self._take_value(declared.get(key, others), type_word, unseen, write, depth)
        if (yield from self._is_cut_here()):
            return
        if self._mends and not depth and (yield from self._sees_broken_pair()):
            # The client must not take the arguments so far for all, so they end as what is no JSON.
            yield from self._cursor.until([self._call_end] if self._call_end else [], write)
        else:
            write("}")

    def _sees_broken_pair(self) -> Reading[bool]:
        if (yield from self._cursor.sees(self._call_end)):
            return False
        return (
            yield from self._cursor.sees(rf"{self._separator}\s*{marks.exact(self._pairs.before_key)}\s*\S")
        )

    def _take_key(self, declared: dict[str, object]) -> Reading[tuple[str, str | None] | None]:
        """The next key, and the word for its value's type if the format has one."""
        pairs = self._pairs
        key = "|".join([*(re.escape(key) for key in declared if not re.fullmatch(_ANY_KEY, key)), _ANY_KEY])
        before, _, after = map(marks.exact, pairs.before_value.partition(SLOT))
        lead = rf"{self._separator}\s*{marks.exact(pairs.before_key)}\s*"
        pattern = rf"{lead}({key})\s*{before}" + (rf"(\w+){after}" if pairs.type_words else "()")
        text = yield from self._cursor.take(pattern)
        found = None if text is None else re.fullmatch(pattern, text)
        return found and (found[1], found[2] or None)

    def _take_value(
        self, schema: object, type_word: str | None, unseen: set[str], write: Write, depth: int
    ) -> Reading[None]:
        cursor, pairs = self._cursor, self._pairs
        if pairs.quote:
            yield from self._take_literal(write)
            return
        types = values.allowed_types(schema, self._root)
        is_json = self._is_held and schema != {"anyOf": []} and not values.raw_strings(schema, self._root)
        says_string = type_word == pairs.type_words.get("string", "")
        if not types and says_string:
            types = {"string"}
        yield from cursor.take(f"(?:{re.escape(pairs.padding.opener)})?")
        is_string = types == {"string"} and not is_json
        if pairs.nests and depth < _MOST_DEPTH and not is_string and (yield from self._sees_key()):
            yield from self._take_nested(schema, types, write, depth + 1)
            yield from cursor.takes(self._value_end)
        elif is_string:
            write('"')
            escape = lambda text: write(values.quoted(text.translate(cursor.shown))[1:-1])  # noqa: E731
            if (yield from self._take_raw(unseen, escape)):
                write('"')
        else:
            parts: list[str] = []
            if is_json and (yield from cursor.sees(r'["{\[]')):  # a string in it may hold the closing tag
                yield from cursor.json_value(parts.append)
            if (yield from self._take_raw(unseen, parts.append)):
                write(self._cast("".join(parts).translate(cursor.shown), types, is_json, says_string))

    def _cast(self, text: str, types: set[str], is_json: bool, says_string: bool) -> str:
        written, kind = values.as_json(text) or ("", "")
        if written and is_json:
            return written
        if "string" in types and (says_string or kind == "string" or kind not in types):
            return values.quoted(text)
        if not text.strip() and types & {"array", "object", "null"}:
            return "null" if "null" in types else "[]" if "array" in types else "{}"
        return written if written and (types or kind != "string") else values.quoted(text)

    def _take_raw(self, unseen: set[str], sink: Write) -> Reading[bool]:
        """Passes on a value's text, and moves past its closing tag. False if the reply was cut in it."""
        cursor, pairs = self._cursor, self._pairs
        padding = f"(?:{re.escape(pairs.padding.closer)})?"
        closer = padding + self._value_end
        mends = self._mends
        if pairs.wrapper.opener and (yield from cursor.take(re.escape(pairs.wrapper.opener))):
            closer, mends = rf"{re.escape(pairs.wrapper.closer)}\s*{self._value_end}", False
        # The model may have left the closing tag out, and a file that it writes may have such tags in it.
        call_end = [padding + self._call_end] if mends and self._call_end else []
        next_key = []
        if mends and unseen and not pairs.nests:
            keys = "|".join(map(re.escape, sorted(unseen)))
            next_key = [rf"\n?{marks.exact(pairs.before_key)}(?:{keys})\s*{marks.exact(pairs.before_value)}"]
        while end := (yield from cursor.until([closer, *call_end, *next_key], sink, trims=False)):
            start = cursor.at
            if end in next_key or (end in call_end and (yield from self._sees_call_end())):
                return True
            text = str((yield from cursor.take(end)))
            if end == closer and (not mends or marks.SIGN.search(text) or (yield from self._sees_sequel())):
                return True
            sink(cursor.text[start : cursor.at])
        return not cursor.is_cut

    def _sees_sequel(self) -> Reading[bool]:
        """Whether what comes next can follow a value."""
        lead = rf"{self._separator}\s*{marks.exact(self._pairs.before_key)}"
        cursor = self._cursor
        cursor.has_run_out = False
        # The model may also close the call with a wrong tag, just before a token.
        follows = "|".join(filter(None, [lead, self._call_end, rf"</[\w:]+>\s*{marks.SIGN.pattern}"]))
        is_next = (yield from cursor.sees(follows)) or (yield from self._sees_call_end())
        return is_next or (cursor.is_cut and cursor.has_run_out)

    def _sees_call_end(self) -> Reading[bool]:
        """Whether the closer comes next, or a part of it with a token, another call or the reply's end."""
        cursor, calls = self._cursor, self._calls
        start = cursor.at
        is_whole = yield from cursor.sees(
            f"{marks.exact(calls.closer)}|{marks.exact(calls.between or calls.closer)}"
        )
        inner = calls.opener.removeprefix(marks.head(calls.opener)).strip() or calls.opener
        next_call = f"{marks.exact(calls.opener)}|{marks.exact(inner)}"
        part = str((yield from cursor.take(marks.lenient(calls.closer))))
        is_end = is_whole or marks.SIGN.search(part) or (yield from cursor.sees(next_call))
        is_end = is_end or (yield from cursor.is_spent())
        cursor.at = start
        return bool(is_end)

    def _sees_key(self) -> Reading[bool]:
        start = self._cursor.at
        found = yield from self._take_key({})
        self._cursor.at = start
        return found is not None

    def _take_nested(self, schema: object, types: set[str], write: Write, depth: int) -> Reading[None]:
        has_items = yield from self._cursor.sees(f"{marks.exact(self._pairs.before_key)}item[^A-Za-z0-9_]")
        if not has_items or ("array" not in types and types) or "item" in values.members(schema, self._root):
            yield from self._take_object(schema, write, depth)
            return
        comma = "["
        while (yield from self._take_key({})):
            write(comma)
            comma = ", "
            yield from self._take_value(values.inner(schema, self._root, "items"), None, set(), write, depth)
        if not (yield from self._is_cut_here()):
            write("]")

    def _take_literal(self, write: Write) -> Reading[None]:
        """Reads up to the comma or the bracket that follows a value."""
        cursor, own = self._cursor, self._pairs.quote
        start = cursor.at
        depth = 0
        opening = rf"""{re.escape(own)}|["'(\[{{]"""
        while found := (yield from cursor.until([opening, r"[)\]},]"], None, trims=False)):
            if found != opening and not depth:
                break
            sign = str((yield from cursor.take(found)))
            depth += (sign in "([{") - (sign in ")]}")
            if sign in (own, '"', "'"):
                ends = [re.escape(sign), r"(?s:\\.)"] if sign in "\"'" else [re.escape(sign)]
                while (end := (yield from cursor.until(ends, None, trims=False))) is not None:
                    yield from cursor.take(end)
                    if end == ends[0]:
                        break
        if found or not cursor.is_cut:
            text = cursor.text[start : cursor.at]
            # Only the quote's sign has a meaning here, and another token's text may need escapes.
            text = text.translate({sign: shown for sign, shown in cursor.shown.items() if chr(sign) != own})
            written, _ = values.as_json(text, own) or (values.quoted(text.replace(own, "").strip()), "")
            write(written.encode(errors="replace").decode())

    def _is_cut_here(self) -> Reading[bool]:
        """Whether the reply was cut before the model could end the call."""
        cursor = self._cursor
        if self._call_end and (yield from cursor.sees(self._call_end)):
            return False
        yield from cursor.is_spent()  # this waits for more text or for the end, and notes running out
        return cursor.is_cut and cursor.has_run_out
