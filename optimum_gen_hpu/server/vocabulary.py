"""The bytes of single tokens, which `decode` loses when a token is part of a character."""

import json
import re
from typing import Any

# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._pieces = {token: piece for piece, token in tokenizer.get_vocab().items()}
        self._added = set(tokenizer.added_tokens_decoder)
        self.special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._byte_level = _is_byte_level(tokenizer)

    def bytes_of(self, token: int) -> bytes:
        piece = self._pieces.get(token, "")  # a model may have more rows than its tokenizer has tokens
        if token in self._added:
            return piece.encode()
        if self._byte_level and all(letter in _BYTE_OF for letter in piece):
            return bytes(_BYTE_OF[letter] for letter in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\u2581", " ").encode()

    def text_of(self, token: int) -> str:
        """Part of a character is spelt out, as OpenAI does, so that no two tokens look the same."""
        raw = self.bytes_of(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _is_byte_level(tokenizer: Any) -> bool:
    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    if decoder is None:
        return hasattr(tokenizer, "byte_decoder")
    state = json.loads(decoder.__getstate__())
    return any(step["type"] == "ByteLevel" for step in state.get("decoders", [state]))
