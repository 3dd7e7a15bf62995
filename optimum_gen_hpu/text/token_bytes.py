"""The bytes of single tokens, which `decode` loses when a token is part of a character."""

import json
import re
from typing import Any

from transformers import PreTrainedTokenizerBase

from .. import compat

# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")
# Decoders treat a text's first token differently, so each token is decoded behind this word.
_ANCHOR = "abcdef"


class TokenBytes:
    """What each token adds to a text that has already begun."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._pieces = {token: piece for piece, token in tokenizer.get_vocab().items()}
        self._added = set(tokenizer.added_tokens_decoder)
        self.special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        anchor_ids = tokenizer(_ANCHOR, add_special_tokens=False)["input_ids"]
        self._anchor = tokenizer.convert_ids_to_tokens(anchor_ids)
        decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
        self._has_decoder = decoder is not None
        if decoder is None:  # a tokenizer written in Python
            self._byte_level = hasattr(tokenizer, "byte_decoder")
            self._byte_fallback = not self._byte_level
        else:
            steps = _decoder_steps(decoder)
            self._byte_fallback = "ByteFallback" in steps
            self._byte_level = "ByteLevel" in steps and not self._byte_fallback

    def bytes_of(self, token: int) -> bytes:
        piece = self._pieces.get(token)
        if piece is None:  # a model may have more rows than its tokenizer has tokens
            return b""
        if self._byte_level and token in self._added:  # these are stored as plain text
            return piece.encode()
        return self._exact(piece)

    def text_of(self, token: int) -> str:
        """Part of a character is spelt out, as OpenAI does, so that no two tokens look the same."""
        raw = self.bytes_of(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def for_stop_strings(self) -> dict[int, bytes]:
        """Every token as transformers' stop-string matcher sees it, which may be without its fragments."""
        keeps_fragments = compat.STOP_STRINGS_MATCH_BYTES and self._has_decoder
        read = self._exact if keeps_fragments else self._decoded
        return {token: read(piece) for token, piece in self._pieces.items()}

    def _exact(self, piece: str) -> bytes:
        if self._byte_level and all(letter in _BYTE_OF for letter in piece):
            return bytes(_BYTE_OF[letter] for letter in piece)
        if self._byte_fallback and (found := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(found[1])
        return self._decoded(piece)

    def _decoded(self, piece: str) -> bytes:
        """By the tokenizer's own rules for spaces. Part of a character comes out as U+FFFD."""
        text = self._tokenizer.convert_tokens_to_string([*self._anchor, piece])
        if _ANCHOR in text:
            return text.partition(_ANCHOR)[2].encode()
        # The vocabulary cannot spell the anchor.
        return text.removeprefix(self._tokenizer.convert_tokens_to_string(self._anchor)).encode()


def _decoder_steps(decoder: Any) -> set[str]:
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
