"""Text from tokens as they arrive, at a cost per token that does not grow with the output."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"  # what a tokenizer makes of half a character
_CONTEXT = 4  # tokens decoded before a new one: a word's leading space may depend on them
_LONGEST_WAIT = 32  # tokens; after so many without a whole character, the bytes are just invalid


class Detokenizer:
    """Holds back the start of a character until the rest has come."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        # The context must start on a whole character, which takes up to four tokens.
        windows = (list(prompt[-size:]) for size in range(_CONTEXT, 2 * _CONTEXT))
        self._window = next((window for window in windows if _INCOMPLETE not in decode(window)), [])
        self._settled = len(self._window)  # tokens of the window whose text has been given out
        self._given = len(decode(self._window))  # characters, likewise

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        if not text.endswith(_INCOMPLETE):
            return self._advance(text, keep_from=self._settled, held=0)
        if len(self._window) - self._settled > _LONGEST_WAIT:
            return self._advance(text, keep_from=len(self._window) - _CONTEXT, held=1)
        return ""

    def flush(self) -> str:
        """What is still held back, less a last character that never completed."""
        return self._decode(self._window)[self._given :].rstrip(_INCOMPLETE)

    def _advance(self, text: str, keep_from: int, held: int) -> str:
        new = text[self._given : len(text) - held]
        self._window = self._window[keep_from:]
        self._settled = len(self._window)
        self._given = len(self._decode(self._window)) - held
        return new


class StopScanner:
    """Holds back text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._longest = max(map(len, stops), default=0)
        self._held = ""
        self.found: str | None = None

    def push(self, new: str, may_stop: bool) -> str:
        """Return the text that is safe to show. Once `found` is set, that was the last of it."""
        text = self._held + new
        matches = self._matches(text) if may_stop else []
        if matches:
            end, start, self.found = min(matches)
            self._held = ""
            return text[: end if self._include_stop else start]
        starts = range(max(len(text) - self._longest + 1, 0), len(text))
        cut = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held

    def _matches(self, text: str) -> list[tuple[int, int, str]]:
        """Each string's first match that ends in the new text."""
        found = ((text.find(stop, max(len(self._held) - len(stop) + 1, 0)), stop) for stop in self._stops)
        return [(start + len(stop), start, stop) for start, stop in found if start >= 0]
