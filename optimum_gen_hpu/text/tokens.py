"""Single tokens, for tokenizers written in Rust or in Python: which ids exist, and the bytes of each."""

from __future__ import annotations

import functools
import json
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import AddedToken, Tokenizer
    from tokenizers.decoders import Decoder
    from transformers import PreTrainedTokenizerBase

# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")
# Decoders treat a text's first token differently, so each token is decoded behind this word.
_ANCHOR = "abcdef"


def rust_tokenizer(tokenizer: PreTrainedTokenizerBase) -> Tokenizer | None:
    """The Rust tokenizer behind this one, or None if it is written in Python."""
    return getattr(tokenizer, "backend_tokenizer", None)


def added_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, AddedToken]:
    return dict(getattr(tokenizer, "added_tokens_decoder", {}))


def tokenize(tokenizer: PreTrainedTokenizerBase, text: str, **options: bool) -> list[int]:
    """Adds no special tokens around the text unless `add_special_tokens` is given. Raises ValueError."""
    try:
        return tokenizer(text, **{"add_special_tokens": False, "verbose": False, **options}).input_ids
    except Exception as error:  # a Rust tokenizer raises a bare Exception, as for a word that it cannot spell
        raise ValueError(f"The tokenizer cannot encode this text: {error}") from error


class KnownIds:
    """The ids that have a token. A model's head may have more rows, and Python tokenizers fail on those."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._rust = rust_tokenizer(tokenizer)
        self._ids: set[int] | None = None
        if self._rust is None and hasattr(tokenizer, "get_vocab"):
            self._ids = set(tokenizer.get_vocab().values())

    def __contains__(self, token: int) -> bool:
        if self._rust is not None:
            return token >= 0 and self._rust.id_to_token(token) is not None
        return self._ids is None or token in self._ids


class TokenBytes:
    """The bytes that each token adds to a text, which `decode` loses when a token is part of a character.

    With `is_first` the token begins the text, so a decoder may drop its leading space.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._known = KnownIds(tokenizer)
        self._added = set(added_tokens(tokenizer))
        self.anchor_ids = _anchor_ids(tokenizer)
        self._anchor = tokenizer.convert_ids_to_tokens(self.anchor_ids)
        rust = rust_tokenizer(tokenizer)
        self._has_decoder = rust is not None and rust.decoder is not None
        if rust is None:
            self._byte_level = hasattr(tokenizer, "byte_decoder")
            self.has_byte_fallback = not self._byte_level
        else:
            steps = _decoder_steps(rust.decoder) if self._has_decoder else set()
            self.has_byte_fallback = "ByteFallback" in steps
            self._byte_level = "ByteLevel" in steps and not self.has_byte_fallback
        # These run for every generated token. The vocabulary's size bounds their caches.
        self.bytes_of = functools.cache(self._bytes_of)
        self.is_whole_text = functools.cache(self._is_whole_text)

    def text_of(self, token: int, is_first: bool = False) -> str:
        """Part of a character is spelt out, as OpenAI does, so that no two tokens look the same."""
        raw = self.bytes_of(token, is_first)
        return raw.decode() if _is_utf8(raw) else "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def is_fallback_byte(self, token: int) -> bool:
        return self.has_byte_fallback and _FALLBACK_BYTE.fullmatch(self._piece(token)) is not None

    def for_stop_strings(self) -> dict[int, bytes]:
        """Every token as transformers' stop-string matcher sees it. Some versions lose partial characters."""
        from optimum_gen_hpu.compat import versions  # the command line loads this module before torch

        keeps_fragments = versions.STOP_STRINGS_MATCH_BYTES and self._has_decoder
        read = self._exact if keeps_fragments else self._decoded
        return {token: read(piece) for piece, token in self._tokenizer.get_vocab().items()}

    def _bytes_of(self, token: int, is_first: bool = False) -> bytes:
        if token not in self._known:
            return b""
        piece = self._piece(token)
        if isinstance(piece, bytes):  # tokenizers that wrap tiktoken
            return piece
        raw = self._exact(piece)
        if _is_utf8(raw):
            return self._tokenizer.convert_tokens_to_string([piece]).encode() if is_first else raw
        # An added word is stored as plain text, but a byte-level decoder takes its é for a lone byte.
        return piece.encode() if self._byte_level and token in self._added and len(piece) > 1 else raw

    def _is_whole_text(self, token: int) -> bool:
        """Whether the tokenizer's decoder makes whole characters of the token, whatever its neighbours."""
        raw = self._exact(self._piece(token))
        return _is_utf8(raw) and not raw.endswith("\ufffd".encode()) and not self.is_fallback_byte(token)

    def _piece(self, token: int) -> str:
        return self._tokenizer.convert_ids_to_tokens(token)

    def _exact(self, piece: str) -> bytes:
        if self._byte_level and all(letter in _BYTE_OF for letter in piece):
            return bytes(_BYTE_OF[letter] for letter in piece)
        if self.has_byte_fallback and (found := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(found[1])
        return self._decoded(piece)

    def _decoded(self, piece: str) -> bytes:
        """Decodes by the tokenizer's own rules for spaces. Part of a character comes out as U+FFFD."""
        text = self._tokenizer.convert_tokens_to_string([*self._anchor, piece])
        if _ANCHOR in text:
            return text.partition(_ANCHOR)[2].encode()
        # The vocabulary cannot spell the anchor.
        return text.removeprefix(self._tokenizer.convert_tokens_to_string(self._anchor)).encode()


def _anchor_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Any token will do where the vocabulary has nothing for the anchor's letters."""
    try:
        ids = tokenize(tokenizer, _ANCHOR)
    except ValueError:
        ids = []
    return ids or [min(tokenizer.get_vocab().values())]


def _is_utf8(raw: bytes) -> bool:
    return raw.decode(errors="replace").encode() == raw


def _decoder_steps(decoder: Decoder) -> set[str]:
    """The type names in a decoder, which may be a sequence of others."""
    try:
        pending = [json.loads(decoder.__getstate__())]
    except Exception:  # a custom decoder cannot be serialized, and says so with a bare Exception
        return set()
    steps = set()
    while pending:
        step = pending.pop()
        steps.add(step["type"])
        pending += step.get("decoders", [])
    return steps
