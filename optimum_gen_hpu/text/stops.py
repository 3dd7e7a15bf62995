"""Finds stop strings in text as it arrives, and holds back what may be the start of one."""

import copy
from collections.abc import Sequence
from typing import NamedTuple


class _Match(NamedTuple):
    """Places count characters of the shown text. The match that ends first sorts first."""

    end: int
    start: int
    stop: str


class _Matcher:
    """Keeps the end of a text for as long as a stop string may begin in it."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._tail = ""
        self._places = [0]  # in the shown text: of each character of the tail, and of its end

    @property
    def safe_until(self) -> int:
        return self._places[0]

    def push(self, new: str, is_shown: bool) -> list[_Match]:
        """Each string's first match that ends in the new text."""
        text = self._tail + new
        end = self._places[-1]
        places = self._places + [end + (i + 1) * is_shown for i in range(len(new))]
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(len(self._tail) - len(stop) + 1, 0))
            if start >= 0:
                matches.append(_Match(places[start + len(stop)], places[start], stop))
        cut = next((i for i in range(len(text)) if self._may_begin(text[i:])), len(text))
        self._tail = text[cut:]
        self._places = places[cut:]
        return matches

    def _may_begin(self, text: str) -> bool:
        return any(len(stop) > len(text) and stop.startswith(text) for stop in self._stops)


class StopScanner:
    """Matches in the text that is shown and, as transformers does, in the text with its special tokens."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._shown = _Matcher(stops)
        self._whole: _Matcher | None = None  # the same as `_shown` until something is hidden
        self._held = ""
        self._released = 0
        self.found: str | None = None

    def push(self, new: str, may_stop: bool, is_shown: bool = True) -> str:
        """Return the text that is safe to show. Once `found` is set, that was the last of it."""
        if not self._stops:
            return new if is_shown else ""
        if is_shown:
            self._held += new
        elif self._whole is None:
            self._whole = copy.copy(self._shown)
        matches = self._shown.push(new, True) if is_shown else []
        safe_until = self._shown.safe_until
        if self._whole is not None:
            matches += self._whole.push(new, is_shown)
            safe_until = min(safe_until, self._whole.safe_until)
        if not (matches and may_stop):
            return self._release(safe_until)
        match = min(matches)
        self.found = match.stop
        text = self._release(match.end if self._include_stop else match.start)
        self._held = ""
        return text

    def flush(self) -> str:
        return self._release(self._released + len(self._held))

    def _release(self, until: int) -> str:
        count = until - self._released
        text = self._held[:count]
        self._held = self._held[count:]
        self._released = until
        return text
