"""Reading a text that is still arriving.

A parser is a generator, written as if it had the whole text. It yields when it cannot tell yet what comes
next, and decides nothing on the end of what has arrived. So its result is the same however the text is cut.
"""

import re
from collections.abc import Generator, Sequence
from typing import TypeVar

from .parts import Kind, Piece

T = TypeVar("T")
Reading = Generator[None, None, T]

_BLANKS = " \t\r\n"
_IN_STRING = re.compile(r'["\\]')
# A marker's first character, or a sign, ends a value that the model has left open.
_IN_JSON = re.compile('["{}\\[\\],<\ud800-\udfff]')


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.is_closed = False
        self.is_cut = False  # the model did not end the text itself
        self.has_run_out = False  # a reading wanted more than the whole text has
        self.pieces: list[Piece] = []

    def emit(self, kind: Kind, text: str) -> None:
        if text:
            self.pieces.append(Piece(kind, text))

    def skip(self, characters: str = _BLANKS) -> Reading[None]:
        while (yield from self._has(1)) and self.text[self.at] in characters:
            self.at += 1

    def take(self, sign: str) -> Reading[bool]:
        """Moves past blanks and the sign, if that is what comes next."""
        start = self.at
        yield from self.skip()
        for character in sign:
            if not (yield from self._has(1)) or self.text[self.at] != character:
                self.at = start
                return False
            self.at += 1
        return True

    def sees(self, sign: str) -> Reading[bool]:
        start = self.at
        found = yield from self.take(sign)
        self.at = start
        return found

    def is_spent(self) -> Reading[bool]:
        """Whether only blanks are left."""
        start = self.at
        yield from self.skip()
        spent = self.at == len(self.text)
        self.at = start
        return spent

    def until(self, signs: Sequence[str], kind: Kind | None, trims: bool = True) -> Reading[str | None]:
        """Emits the text up to the first of the signs, and returns which that is. None at the end.

        The cursor stops before the sign and, with `trims`, before the blanks that precede it.
        """
        while True:
            places = {sign: place for sign in signs if (place := self.text.find(sign, self.at)) >= 0}
            found = min(places, key=places.__getitem__, default=None)
            is_last = found is None and self.is_closed
            end = places[found] if found else len(self.text) if is_last else self._start_of_any(signs)
            if trims and signs and not is_last:
                end = self.at + len(self.text[self.at : end].rstrip(_BLANKS))
            self._move_to(end, kind)
            if found or is_last:
                return found
            yield

    def json_value(self, kind: Kind | None) -> Reading[str]:
        """Emits and returns one value, going by quotes and brackets alone. It may be cut short or invalid."""
        yield from self.skip()
        start = self.at
        depth = 0
        while character := (yield from self._next_of(_IN_JSON, kind)):
            if character not in '"{[' and (not depth or character not in ",}]"):
                break
            self._move_to(self.at + 1, kind)
            if character == '"':
                yield from self._rest_of_string(kind)
            depth += (character in "{[") - (character in "}]")
            if not depth:
                break
        return self.text[start : self.at]

    def _rest_of_string(self, kind: Kind | None) -> Reading[None]:
        while character := (yield from self._next_of(_IN_STRING, kind)):
            escapes = character == "\\" and (yield from self._has(2))
            self._move_to(self.at + 1 + escapes, kind)
            if character == '"':
                return

    def _next_of(self, pattern: re.Pattern[str], kind: Kind | None) -> Reading[str]:
        """Emits the text up to one of these characters, and returns that. Empty at the end."""
        while (yield from self._has(1)):
            found = pattern.search(self.text, self.at)
            self._move_to(found.start() if found else len(self.text), kind)
            if found:
                return found[0]
        return ""

    def _has(self, count: int) -> Reading[bool]:
        while len(self.text) - self.at < count and not self.is_closed:
            yield
        has_enough = len(self.text) - self.at >= count
        self.has_run_out |= not has_enough
        return has_enough

    def _start_of_any(self, signs: Sequence[str]) -> int:
        """Where the text's end may be the beginning of a sign."""
        earliest = max(self.at, len(self.text) - max(map(len, signs), default=0))
        places = range(earliest, len(self.text))
        return next((i for i in places if any(s.startswith(self.text[i:]) for s in signs)), len(self.text))

    def _move_to(self, end: int, kind: Kind | None) -> None:
        if kind is not None:
            self.emit(kind, self.text[self.at : end])
        self.at = end
