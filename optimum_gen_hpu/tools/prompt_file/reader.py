"""A prompt file of any format as rows."""

import itertools
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

from optimum_gen_hpu.errors import UsageError

from . import json_rows
from .rows import USUAL_NAMES, Lines, Row, choose_column
from .table import read_table

FORMATS = ("text", "jsonl", "json", "csv", "tsv")
SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_NOT_TEXT = (".gz", ".bz2", ".xz", ".zst", ".zip", ".xls", ".xlsx", ".ods", ".parquet", ".docx", ".pdf")
_JSON_START = re.compile(r'(\[\s*)?\{\s*"|\[\n|\[".*"\]$')
_JSON_LINE_END = re.compile(r"[][{},]$", re.MULTILINE)
_REQUEST_KEY = re.compile(r'"(prompt|messages|custom_id)"\s*:')
logger = logging.getLogger(__name__)


class PromptFile:
    """`format` is the format that the file turned out to have: text, jsonl, json or csv."""

    def __init__(
        self, lines: Lines, input_format: str | None, column: str | None, only_prompts: bool
    ) -> None:
        self.name = lines.name
        self.encoding = lines.encoding
        self._lines = lines
        self._wanted = column
        self._decoder = json_rows.make_decoder(
            ([column] if column else USUAL_NAMES) if only_prompts else None
        )
        head = list(itertools.islice(self._lines.filled(), 4))
        if not head:
            raise UsageError(f"{self.name} holds no prompts")
        self.format = input_format or _format_of(self.name, head)
        self._column = "prompt" if self.format == "text" else None
        if self.format == "text":
            if column:
                raise UsageError(f"--column_name: {self.name} has no columns, only a prompt on each line")
        elif self.format in ("csv", "tsv"):
            self.format = "csv"
            self._rows, self._column = read_table(self.name, lines.whole(), column)
        elif json_rows.is_document(head, column) or (only_prompts and any(r.fault for r in self._by_line())):
            self.format = "json"
            self._rows = json_rows.read_document(self.name, lines.whole(), column, self._decoder)
        else:
            self.format = "jsonl"

    def rows(self) -> Iterator[Row]:
        """Start again from the first row. Text and JSON Lines are read anew, in constant memory."""
        if self.format == "text":
            return (line._replace(fields={"prompt": line.text}) for line in self._lines.filled())
        return self._by_line() if self.format == "jsonl" else iter(self._rows)

    def allow_lines_of(self, characters: int) -> None:
        self._lines.longest = characters

    def column(self) -> str:
        """The field that holds the prompts."""
        texts = (key for row in self.rows() for key, value in row.fields.items() if isinstance(value, str))
        return self._column or choose_column(self.name, list(dict.fromkeys(texts)), self._wanted, USUAL_NAMES)

    def warn_of_padding(self) -> None:
        """In text and tables, a space at a prompt's end is easily overlooked, and it changes the tokens."""
        for row in self.rows() if self._column else ():
            if str(row.fields.get(str(self._column))).endswith((" ", "\t")):
                logger.warning("Spaces at a text's end, as on line %d, stay in its prompt.", row.number)
                return

    def _by_line(self) -> Iterator[Row]:
        return (json_rows.parse_line(line, self._decoder) for line in self._lines.filled())


@contextmanager
def open_prompts(
    path: str,
    input_format: str | None,
    encoding: str | None,
    column: str | None,
    longest: int | None = None,
    *,
    only_prompts: bool = False,
) -> Iterator[PromptFile]:
    """The path `-` is standard input. A line of more than `longest` characters is a faulty row.

    With `only_prompts`, the caller keeps no record for each line and uses no other field. JSON values may
    then share a line or span several anywhere in the file, and only the prompts' key must not repeat.
    """
    if input_format is None and path.lower().endswith(_NOT_TEXT):
        raise UsageError(f"{path} is not a text file: unpack it, or export it as CSV or JSON Lines")
    with ExitStack() as stack:
        try:
            file: IO[bytes] = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        if path == "-" or not file.seekable():
            # The input is read once to check it and once to run it.
            pipe = file
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.seek(0)
        lines = Lines("standard input" if path == "-" else path, file, encoding, longest)
        yield PromptFile(lines, input_format, column, only_prompts)


def _format_of(name: str, head: list[Row]) -> str:
    suffix = os.path.splitext(name)[1].lower()
    if suffix in SUFFIXES and suffix != ".txt":
        return suffix.removeprefix(".")
    start = "\n".join(line.text.strip() for line in head)
    # A .txt file may well begin with a prompt that quotes JSON.
    has_requests = _REQUEST_KEY.search(start) and _JSON_LINE_END.search(start)
    is_json = _JSON_START.match(start) and (suffix != ".txt" or has_requests)
    return "jsonl" if is_json else "text"
