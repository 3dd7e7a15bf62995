"""What all formats share: a file's numbered lines, its rows, and the choice of the prompts' column."""

import codecs
import dataclasses
import io
import itertools
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, NamedTuple

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.params import SamplingParams

# Bytes that do not decode become this mark, which valid text cannot hold, so they spoil one line only.
_INVALID = "\udfff"
codecs.register_error(__name__, lambda error: (_INVALID, error.end))
_BLANK = re.compile(r"[\s\ufeff\u200b\x1a]*")
_REMEDY = "Save the file as UTF-8 text, or pass --encoding."
USUAL_NAMES = ("prompt", "text")
# Columns of these names hold a request's settings, so they are the last choice for its prompt. `seed` is not
# among them, since some datasets keep their prompts under that name.
RESERVED_NAMES = {"id", *(field.name for field in dataclasses.fields(SamplingParams))} - {"seed"}
logger = logging.getLogger(__name__)


class Row(NamedTuple):
    """A line, a table's row or an array's item. One that cannot be read has a fault."""

    number: int
    text: str
    fault: str | None = None
    fields: Mapping[str, object] = {}


class Lines:
    """A file's lines, which can be read more than once. One over `longest` characters gets a fault."""

    def __init__(self, name: str, file: IO[bytes], encoding: str | None, longest: int | None) -> None:
        self.name = name
        self.longest = longest
        self.encoding = encoding or json.detect_encoding(file.read(4))
        # Unlike str.splitlines, this ends a line at CR and LF only, and leaves U+2028 in its prompt.
        self._text = io.TextIOWrapper(file, self.encoding, errors=__name__)

    def filled(self) -> Iterator[Row]:
        return (line for line in self._read(self.longest) if not _BLANK.fullmatch(line.text))

    def whole(self) -> str:
        if bad := next((line for line in self._read() if line.fault), None):
            raise UsageError(f"{self.name}, line {bad.number}: {bad.fault}")
        return "\n".join(line.text for line in self._read())

    def _read(self, longest: int | None = None) -> Iterator[Row]:
        self._text.seek(0)
        for number in itertools.count(1):
            raw = self._text.readline(longest + 1 if longest else -1)
            if not raw:
                return
            # Files joined with cat have a byte-order mark at each seam, and DOS tools end a file with \x1a.
            text = raw.removesuffix("\n").lstrip("\ufeff").removesuffix("\x1a")
            if longest and len(raw) > longest and not raw.endswith("\n"):
                yield Row(number, f"{text[:80]}...", f"The line is longer than {longest} characters.")
                while raw and not raw.endswith("\n"):
                    raw = self._text.readline(io.DEFAULT_BUFFER_SIZE)
            elif column := text.find(_INVALID) + 1:
                yield Row(
                    number, text, f"The line is not valid {self.encoding} at column {column}. {_REMEDY}"
                )
            elif "\0" in text:
                yield Row(number, text, f"The line holds a NUL character. {_REMEDY}")
            else:
                yield Row(number, text)


def plain_name(name: str) -> str:
    """Spell a column's name as a key: `Max Tokens` becomes `max_tokens`."""
    return "_".join(name.casefold().split())


def choose_column(source: str, texts: Sequence[str], wanted: str | None, usual: Sequence[str] = ()) -> str:
    """Among the text columns, choose the wanted one, or else one with a usual name, or else the first."""
    if wanted:
        found = [name for name in texts if plain_name(name) == plain_name(wanted)]
        if not found:
            others = f", only {', '.join(map(repr, texts))}" if texts else ""
            raise UsageError(f"--column_name: {source} has no text column {wanted!r}{others}")
        return wanted if wanted in found else found[0]
    found = [name for choice in usual for name in texts if plain_name(name) == choice]
    found += sorted(texts, key=lambda name: plain_name(name) in RESERVED_NAMES)
    if not found:
        raise UsageError(f"{source} has no column of text to take prompts from")
    logger.info("Taking prompts from the column %r; --column_name chooses another", found[0])
    return found[0]
