"""From a model's ids to text: whole, as it arrives, and token by token for log-probabilities."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from .chat import ChatIds
from .detokenizer import PROMPT_TAIL, Detokenizer, StreamDetokenizer, WindowDetokenizer
from .tokens import KnownIds, TokenBytes, added_tokens, rust_tokenizer


class TextReader:
    """What all the sequences of one tokenizer share. Without a tokenizer, all text is empty."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._tokenizer = tokenizer
        self.known = () if tokenizer is None else KnownIds(tokenizer)
        self.special = {i: token.content for i, token in added_tokens(tokenizer).items() if token.special}
        self._rust = rust_tokenizer(tokenizer)
        # Make this now: it encodes a word, which a Rust tokenizer refuses while another thread uses it.
        self._token_bytes = None if self._rust is None else TokenBytes(tokenizer)
        # A subclass may add steps of its own to the Rust tokenizer's decoding.
        self._decodes_in_rust = getattr(type(tokenizer), "_decode", None) is PreTrainedTokenizerFast._decode

    @property
    def token_bytes(self) -> TokenBytes:
        if self._token_bytes is None:
            self._token_bytes = TokenBytes(self._tokenizer)
        return self._token_bytes

    def whole(self, ids: Sequence[int]) -> str:
        """Decodes with the tokenizer's own settings, and without special tokens."""
        if self._tokenizer is None:
            return ""
        return self._tokenizer.decode([i for i in ids if i in self.known], skip_special_tokens=True)

    def detokenizer(self, prompt: Sequence[int]) -> Detokenizer:
        """A completion goes on from its prompt, while a chat's reply is a text of its own."""
        tail = [] if isinstance(prompt, ChatIds) else prompt[-PROMPT_TAIL:]
        context = [token for token in tail if token in self.known]
        if self._decodes_in_rust:
            return StreamDetokenizer(self._rust, self.token_bytes, context)
        return WindowDetokenizer(self._decode, context)

    def _decode(self, ids: list[int]) -> str:
        if self._tokenizer is None or not ids:
            return ""
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)


class TextStream:
    """One sequence's text, up to its stop string. Each method returns what has become safe to show."""

    def __init__(
        self,
        reader: TextReader,
        prompt: Sequence[int],
        *,
        stops: Sequence[str] = (),
        include_stop: bool = False,
        skip_special_tokens: bool = True,
    ) -> None:
        self._known = reader.known
        self._hidden = reader.special if skip_special_tokens else {}
        self._detokenizer = reader.detokenizer(prompt)
        self._scanner = StopScanner(stops, include_stop)

    @property
    def stop_found(self) -> str | None:
        return self._scanner.found

    def push(self, token: int, may_stop: bool = True) -> str:
        if token in self._hidden:
            return self._scanner.push(self._hidden[token], may_stop, is_shown=False)
        if token not in self._known:
            return ""
        return self._scanner.push(self._detokenizer.push(token), may_stop)

    def close(self, may_stop: bool = True) -> str:
        if self.stop_found is not None:
            return ""
        return self._scanner.push(self._detokenizer.flush(), may_stop) + self._scanner.flush()


class Label(NamedTuple):
    text: str
    raw: bytes


class TokenLabels:
    """Follows one sequence, and says how each token reads at its place in the sequence's text."""

    def __init__(self, reader: TextReader, prompt: Sequence[int], skip_special_tokens: bool = True) -> None:
        self._hidden = reader.special if skip_special_tokens else {}
        self._reader = reader
        self._detokenizer = reader.detokenizer(prompt)
        self._is_first = isinstance(prompt, ChatIds)
        self._length = 0

    def label(self, token: int) -> Label:
        """How this token would read if it came next."""
        token_bytes = self._reader.token_bytes
        return Label(token_bytes.text_of(token, self._is_first), token_bytes.bytes_of(token, self._is_first))

    def advance(self, token: int) -> int:
        """Take this token as the next. Returns how many characters have begun before it."""
        if token in self._hidden or token not in self._reader.known:
            return self._length + self._detokenizer.held(None)
        offset = self._length + self._detokenizer.held(token)
        self._length += len(self._detokenizer.push(token))
        self._is_first = False
        return offset


class StopScanner:
    """Finds stop strings in text as it arrives, and holds back what may be the start of one.

    It looks in the text that is shown and, as transformers does, in the text with its special tokens.
    """

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._shown = _StopMatcher(stops)
        self._whole: _StopMatcher | None = None  # the same as `_shown` until something is hidden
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


class _Match(NamedTuple):
    """`end` and `start` count characters of the shown text. The match that ends first sorts first."""

    end: int
    start: int
    stop: str


class _StopMatcher:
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
