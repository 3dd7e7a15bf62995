"""The prompts in a local JSON, JSON Lines, CSV or text file."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from optimum_gen_hpu.batch.encoding import INVALID, MARK_INVALID, detect_encoding
from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.run.columns import USUAL_NAMES, choose_column
from optimum_gen_hpu.run.table import read_table

_JSON = (".jsonl", ".ndjson", ".json")
_TABLE = (".csv", ".tsv")
SUFFIXES = (*_JSON, *_TABLE, ".txt")
_NEXT_VALUE = re.compile(r"\S")


def read_file(path: str, column: str | None) -> Sequence[str | None]:
    """One entry per row; None or blank where a row has no prompt."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in SUFFIXES:
        raise UsageError(f"--dataset_name: {path} must be a folder, or end in one of {', '.join(SUFFIXES)}")
    text = _read_text(path)
    if not text.strip():
        return []
    if suffix in _JSON:
        return _read_json(path, text, column)
    if suffix in _TABLE:
        return read_table(path, text, column)
    if column:
        raise UsageError(f"--column_name: {path} has no columns, only a prompt on each line")
    return [line for line in text.split("\n") if line.strip()]


def _read_text(path: str) -> str:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"--dataset_name: cannot read {path}: {error.strerror}") from None
    encoding = detect_encoding(data[: 2**16])
    if encoding is None:
        raise UsageError(f"{path} is not a text file: unpack it, or export it as CSV or JSON Lines")
    text = re.sub(r"\r\n?", "\n", data.decode(encoding, MARK_INVALID))
    if fault := re.search(f"[\0{INVALID}]", text):
        line = text.count("\n", 0, fault.start()) + 1
        cause = "a NUL character" if fault[0] == "\0" else f"not valid {encoding}"
        raise UsageError(f"{path}, line {line}: {cause}; save the file as UTF-8 text")
    # Files joined with cat have a byte-order mark at each seam, and DOS tools end a file with \x1a.
    return re.sub("(?m)^\ufeff+", "", text).removesuffix("\x1a")


def _read_json(path: str, text: str, wanted: str | None) -> list[str | None]:
    values = list(_json_values(path, text))
    rows = [row for value in values for row in (value if isinstance(value, list) else [value])]
    if len(values) == 1 and isinstance(values[0], dict):
        rows = _unwrap(values[0], wanted)
    if not wanted and all(isinstance(row, str) for row in rows):
        return rows
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise UsageError(f"{path}, row {number}: expected a JSON object")
    texts = list(dict.fromkeys(key for row in rows for key, value in row.items() if isinstance(value, str)))
    column = choose_column(path, texts, wanted, USUAL_NAMES)
    for number, row in enumerate(rows, 1):
        if not isinstance(row.get(column), str | None):
            raise UsageError(f"{path}, row {number}: {column!r} is not text")
    return [row.get(column) for row in rows]


def _json_values(path: str, text: str) -> Iterator[Any]:
    """One document or many, since .json and .jsonl are each used for both."""
    decoder = json.JSONDecoder()
    position = 0
    while start := _NEXT_VALUE.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise UsageError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
        yield value


def _unwrap(document: dict[str, Any], wanted: str | None) -> list[Any]:
    """A lone object is one row, or wraps the rows, as in {"data": [...]}. `messages` are one chat's turns."""
    lists = [key for key, value in document.items() if isinstance(value, list) and key != "messages"]
    if wanted in lists:
        return [{wanted: value} for value in document[wanted]]
    is_row = any(isinstance(document.get(name), str) for name in ([wanted] if wanted else USUAL_NAMES))
    return document[lists[0]] if len(lists) == 1 and not is_row else [document]
