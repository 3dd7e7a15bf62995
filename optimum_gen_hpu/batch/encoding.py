"""Which Unicode encoding a file has, judged by its first bytes."""

import codecs
import re

# A decoding error leaves this mark, which valid text cannot hold, so that it spoils one line only.
INVALID = "\udfff"
MARK_INVALID = "optimum_gen_hpu.mark_invalid"
codecs.register_error(MARK_INVALID, lambda error: (INVALID, error.end))

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_ARCHIVE = re.compile(
    rb"\x1f\x8b|PK\x03\x04|PAR1\x15|%PDF-\d|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY|\xd0\xcf\x11\xe0"
)
_NOT_TEXT = re.compile(f"[\0-\x08\x0e-\x19\x1c-\x1f{INVALID}]")
_ASCII = re.compile("[\n\r -~]")


def detect_encoding(head: bytes) -> str | None:
    """None for a binary file."""
    for name in ("utf-8", *_WIDE):
        if head.startswith("\ufeff".encode(name)):
            return name
    if _ARCHIVE.match(head):
        return None
    narrow = decode(head, "utf-8")
    if "\0" not in narrow or _is_text(narrow):
        return "utf-8"
    # In the wrong byte order, spaces and line ends turn into other scripts' letters.
    wide = {name: decode(head, name) for name in _WIDE}
    scores = {name: len(_ASCII.findall(text)) for name, text in wide.items() if _is_text(text)}
    if any(scores.values()):
        return max(scores, key=scores.__getitem__)
    return "utf-8" if _is_text(narrow.replace("\0", "")) else None


def decode(head: bytes, encoding: str) -> str:
    """A character that the end of `head` cuts in two is left out."""
    return codecs.getincrementaldecoder(encoding)(MARK_INVALID).decode(head)


def _is_text(text: str) -> bool:
    return len(_NOT_TEXT.findall(text)) <= len(text) / 10
