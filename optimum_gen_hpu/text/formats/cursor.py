"""Reading a text that is still arriving.

A parser is a generator, written as if it had the whole text. It yields when it cannot tell yet what comes
next, and decides nothing on the end of what has arrived. So its result is the same however the text is cut.
"""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import regex

from .parts import Kind, Piece

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None] | None  # takes a text piece by piece; None drops it

_BLANKS = " \t\r\n"
_IN_STRING = re.compile(r'["\\]')
# A mark's first character ends a value that the model has left open.
_IN_JSON = re.compile('["{}\\[\\],<\ud800-\udfff]')
# Unlike `re`, this module can tell that a text's end may be the beginning of a match.
_compiled = functools.lru_cache(1024)(regex.compile)


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.is_closed = False
        self.is_cut = False  # the model did not end the text itself
        self.has_run_out = False  # a reading wanted more than the whole text has
        self.json_end = 0  # of the latest JSON value that was read
        self.pieces: list[Piece] = []  # that are certain
        self.shown: dict[int, str] = {}  # by sign: how its token reads where it is out of place
        self._held: list[Piece] | None = None

    @property
    def is_attempting(self) -> bool:
        return self._held is not None

    def emit(self, kind: Kind, text: str) -> None:
        if text := text.translate(self.shown):
            (self.pieces if self._held is None else self._held).append(Piece(kind, text))

    def sink(self, kind: Kind | None) -> Sink:
        return None if kind is None else functools.partial(self.emit, kind)

    def attempt(self, reading: Reading[bool]) -> Reading[bool]:
        """Holds back what the reading emits. If it fails, that is dropped and the cursor goes back."""
        start = self.at
        held: list[Piece] = []
        self._held = held
        succeeded = yield from reading
        self._held = None
        if succeeded:
            self.pieces += held
        else:
            self.at = start
        return succeeded

    def take(self, pattern: str) -> Reading[str | None]:
        """Moves past the pattern and returns its text, if that is what comes next."""
        compiled = _compiled(pattern)
        while may_go_on := compiled.fullmatch(self.text, self.at, partial=True):
            if self.is_closed:
                self.has_run_out |= may_go_on.partial
                break
            yield
        found = compiled.match(self.text, self.at)
        self.at = found.end() if found else self.at
        return found[0] if found else None

    def takes(self, pattern: str) -> Reading[bool]:
        """Moves past blanks and the pattern, if that is what comes next."""
        return (yield from self.take(rf"\s*(?:{pattern})")) is not None

    def sees(self, pattern: str) -> Reading[bool]:
        start = self.at
        found = yield from self.takes(pattern)
        self.at = start
        return found

    def is_spent(self) -> Reading[bool]:
        """Whether only blanks are left."""
        return not (yield from self.sees(r"\S"))

    def until(self, patterns: Sequence[str], sink: Sink, trims: bool = True) -> Reading[str | None]:
        """Passes on the text up to the first of the patterns, and returns which that is. None at the end.

        The cursor stops before the match and, with `trims`, before the blanks that precede it.
        """
        while True:
            # Nothing is certain from where a match may still begin or grow.
            sure = len(self.text)
            for pattern in () if self.is_closed else patterns:
                begun = _compiled(rf"(?:{pattern})\Z").search(self.text, self.at, partial=True)
                sure = min(sure, begun.start()) if begun else sure
            found, end = None, sure
            for pattern in patterns:
                if (match := _compiled(pattern).search(self.text, self.at)) and match.start() < end:
                    found, end = pattern, match.start()
            is_last = found is None and self.is_closed
            if trims and patterns and not is_last:
                end = self.at + len(self.text[self.at : end].rstrip(_BLANKS))
            self.move_to(end, sink)
            if found or is_last:
                return found
            yield

    def json_value(self, sink: Sink) -> Reading[str]:
        """Reads one value, going by quotes and brackets alone. It may be cut short or invalid."""
        yield from self.take(r"\s*")
        start = self.at
        depth = 0
        while character := (yield from self._next_of(_IN_JSON, sink)):
            if character not in '"{[' and (not depth or character not in ",}]"):
                break
            self.move_to(self.at + 1, sink)
            if character == '"':
                yield from self._rest_of_string(sink)
            depth += (character in "{[") - (character in "}]")
            if not depth:
                break
        self.json_end = self.at
        return self.text[start : self.at]

    def move_to(self, end: int, sink: Sink) -> None:
        if sink is not None and end > self.at:
            sink(self.text[self.at : end])
        self.at = end

    def _rest_of_string(self, sink: Sink) -> Reading[None]:
        while character := (yield from self._next_of(_IN_STRING, sink)):
            escapes = character == "\\" and (yield from self._has(2))
            self.move_to(self.at + 1 + escapes, sink)
            if character == '"':
                return

    def _next_of(self, pattern: re.Pattern[str], sink: Sink) -> Reading[str]:
        """Passes on the text up to one of these characters, and returns that. Empty at the end."""
        while (yield from self._has(1)):
            found = pattern.search(self.text, self.at)
            self.move_to(found.start() if found else len(self.text), sink)
            if found:
                return found[0]
        return ""

    def _has(self, count: int) -> Reading[bool]:
        while len(self.text) - self.at < count and not self.is_closed:
            yield
        has_enough = len(self.text) - self.at >= count
        self.has_run_out |= not has_enough
        return has_enough
