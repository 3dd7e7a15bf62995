"""The input file as numbered lines, read in constant memory."""

import io
import itertools
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, NamedTuple

from optimum_gen_hpu.batch.encoding import INVALID, MARK_INVALID, decode, detect_encoding
from optimum_gen_hpu.errors import UsageError

MAX_LINE_LENGTH = 2**21
_HEAD_BYTES = 2**16
_BLANK = re.compile(r"[\s\ufeff\u200b\x1a]*")  # \x1a is the end-of-file mark of DOS tools
_JSON_START = re.compile(r'(\[\s*)?\{\s*"')
_REQUEST_KEY = re.compile(r'"(prompt|messages)"\s*:')


class Line(NamedTuple):
    number: int
    text: str
    fault: str | None = None


class InputFile:
    def __init__(self, name: str, file: IO[bytes], input_format: str | None, encoding: str | None) -> None:
        head = file.read(_HEAD_BYTES)
        file.seek(0)
        encoding = encoding or detect_encoding(head)
        if encoding is None:
            raise UsageError(
                f"{name} is not a text file: unpack it, or export it as JSON Lines or plain text"
            )
        start = decode(head, encoding).lstrip("\ufeff").strip()
        self.name = name
        self.encoding = encoding
        self.format = input_format or _detect_format(name, start)
        if self.format == "jsonl" and _is_one_document(start):
            raise UsageError(
                f"{name} is a JSON array or indented JSON, not an object a line: "
                "convert it with jq -c 'arrays[], objects'"
            )
        # Unlike str.splitlines, this ends a line at CR and LF only, and leaves U+2028 in its prompt.
        self._text = io.TextIOWrapper(file, encoding, MARK_INVALID)

    def lines(self) -> Iterator[Line]:
        """From the start, less the blank ones."""
        self._text.seek(0)
        for number in itertools.count(1):
            raw = self._text.readline(MAX_LINE_LENGTH + 1)
            if not raw:
                return
            # Files joined with cat have a byte-order mark at each seam.
            text = raw.removesuffix("\n").lstrip("\ufeff").removesuffix("\x1a")
            if len(raw) > MAX_LINE_LENGTH and not raw.endswith("\n"):
                self._skip_rest_of_line()
                yield Line(number, "", f"The line is longer than {MAX_LINE_LENGTH} characters.")
            elif not _BLANK.fullmatch(text):
                yield Line(number, text, self._fault(text))

    def _skip_rest_of_line(self) -> None:
        while (piece := self._text.readline(_HEAD_BYTES)) and not piece.endswith("\n"):
            pass

    def _fault(self, text: str) -> str | None:
        if INVALID in text:
            return (
                f"The line is not valid {self.encoding} at column {text.index(INVALID) + 1}. "
                "Save the file as UTF-8, or pass --encoding."
            )
        if "\0" in text:
            return "The line holds a NUL character: the file is damaged, or mixes encodings."
        return None


@contextmanager
def open_input(path: str, input_format: str | None, encoding: str | None) -> Iterator[InputFile]:
    with ExitStack() as stack:
        try:
            file: IO[bytes] = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        if path == "-" or not file.seekable():
            # The input is read once to check it and once to run it.
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.seek(0)
        yield InputFile("standard input" if path == "-" else path, file, input_format, encoding)


def _detect_format(name: str, start: str) -> str:
    suffix = os.path.splitext(name)[1].lower()
    if suffix in (".csv", ".tsv"):
        raise UsageError(f"{name} is a table: convert it to JSON Lines, or pass --input_format text")
    if suffix in (".jsonl", ".ndjson", ".json"):
        return "jsonl"
    # A .txt file may well begin with a prompt that quotes JSON.
    is_json = _JSON_START.match(start) and (suffix != ".txt" or _REQUEST_KEY.search(start))
    return "jsonl" if is_json else "text"


def _is_one_document(start: str) -> bool:
    first, *rest = (line.strip() for line in re.split("[\r\n]", start, maxsplit=1))
    return first == "{" or (first.startswith("[") and (not rest or first.endswith(("[", "{", ","))))
