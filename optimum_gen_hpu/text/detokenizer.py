"""Text from tokens as they arrive, at a cost per token that does not grow with the output."""

import codecs
from collections.abc import Callable, Sequence
from typing import Protocol

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from .tokens import TokenBytes

_INVALID = "\ufffd"  # what a tokenizer makes of bytes that are no character
_CONTEXT = 4  # tokens decoded before a new one: a word's leading space may depend on them
_LONGEST_WAIT = 32  # tokens; after so many without a whole character, the bytes are just invalid
PROMPT_TAIL = 2 * _CONTEXT  # no detokenizer looks further back

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer(Protocol):
    """Holds back the start of a character until the rest has come. It takes only ids that have a token."""

    def push(self, token: int) -> str: ...

    def flush(self) -> str:
        """What is still held back, less a last character that never completed."""

    def held(self, following: int | None) -> int:
        """How many characters have begun and not been given out, if this token comes next."""


class StreamDetokenizer:
    """tokenizers' `DecodeStream`, which is kept away from bytes that are not whole characters.

    `DecodeStream` decodes a run of such bytes again at every token, and raises once an invalid fallback
    byte follows a valid one. So those bytes go through Python's incremental UTF-8 decoder.
    """

    def __init__(self, rust: Tokenizer, token_bytes: TokenBytes, prompt: Sequence[int]) -> None:
        self._rust = rust
        self._token_bytes = token_bytes
        self._stream = DecodeStream(skip_special_tokens=False)
        self._utf8 = _Utf8Decoder("replace")
        self._has_begun = False
        self._run_is_invalid = False
        for token in prompt:
            self.push(token)
            self._run_is_invalid = False  # the prompt's tail may begin inside a character

    def push(self, token: int) -> str:
        is_first = not self._has_begun
        self._has_begun = True
        if self._token_bytes.is_whole_text(token):
            return self._end_run() + self._step(token)
        if is_first:
            self._restart()
        raw = self._token_bytes.bytes_of(token, is_first)
        if self._token_bytes.is_fallback_byte(token):
            return self._push_fallback_byte(raw)
        ended = self._end_run() if self._token_bytes.has_byte_fallback else ""
        return ended + self._utf8.decode(raw)

    def flush(self) -> str:
        return ""

    def held(self, following: int | None) -> int:
        pending = self._pending
        if pending and following is not None and self._token_bytes.has_byte_fallback:
            is_byte = self._token_bytes.is_fallback_byte(following)
            if not (is_byte and _is_valid_so_far(pending + self._token_bytes.bytes_of(following))):
                return len(pending)
        return len(pending.decode(errors="replace"))

    @property
    def _pending(self) -> bytes:
        return self._utf8.getstate()[0]

    def _step(self, token: int) -> str:
        try:
            return self._stream.step(self._rust, token) or ""
        except (
            Exception
        ):  # tokenizers raises a bare Exception when a decoder rewrites text that has been given out
            self._restart()
            return self._token_bytes.bytes_of(token).decode()

    def _restart(self) -> None:
        """Feeds the new stream a word, so that the next token is not taken for the first of a text."""
        self._stream = DecodeStream(skip_special_tokens=False)
        for token in self._token_bytes.anchor_ids:
            self._stream.step(self._rust, token)

    def _push_fallback_byte(self, raw: bytes) -> str:
        """From its first invalid byte on, the tokenizer shows each byte of a run as invalid."""
        if not self._run_is_invalid and _is_valid_so_far(self._pending + raw):
            return self._utf8.decode(raw)
        text = self._end_run() + _INVALID
        self._run_is_invalid = True
        return text

    def _end_run(self) -> str:
        pending = self._pending
        self._utf8.reset()
        self._run_is_invalid = False
        if self._token_bytes.has_byte_fallback:
            return _INVALID * len(pending)
        return pending.decode(errors="replace")


class WindowDetokenizer:
    """For a tokenizer that decodes in Python: the last few tokens are decoded again with each new one."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        # The context must start on a whole character, which takes up to four tokens.
        windows = (list(prompt[-size:]) for size in range(_CONTEXT, PROMPT_TAIL))
        self._window = next((window for window in windows if _INVALID not in decode(window)), [])
        self._settled = len(self._window)  # tokens of the window whose text has been given out
        self._given = len(decode(self._window))  # characters of the window that have been given out

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        # Some tokenizers show half a character as invalid, and others as nothing.
        is_cut = text.endswith(_INVALID)
        if not is_cut and len(text) > self._given:
            return self._advance(text, keep_from=self._settled, held=0)
        if len(self._window) - self._settled > _LONGEST_WAIT:
            return self._advance(text, keep_from=len(self._window) - _CONTEXT, held=int(is_cut))
        return ""

    def flush(self) -> str:
        return self._decode(self._window)[self._given :].rstrip(_INVALID)

    def held(self, following: int | None) -> int:
        length = len(self._decode(self._window))
        if following is not None:  # several invalid bytes may turn into one character
            length = min(length, len(self._decode([*self._window, following])))
        return max(length - self._given, 0)

    def _advance(self, text: str, keep_from: int, held: int) -> str:
        new = text[self._given : len(text) - held]
        self._window = self._window[keep_from:]
        self._settled = len(self._window)
        self._given = len(self._decode(self._window)) - held
        return new


def _is_valid_so_far(raw: bytes) -> bool:
    try:
        _Utf8Decoder().decode(raw)
    except UnicodeDecodeError:
        return False
    return True
