"""One column of a CSV file, as spreadsheets and people write it."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.run.columns import USUAL_NAMES, choose_column, same_name

_DELIMITERS = "\t;,|"
# A separator that prompts do not hold, so that nothing is split and quotes still count.
_ONE_COLUMN = "\x1f"
_HEAD_ROWS = 20
_EXCEL_HINT = re.compile(r'\A"?sep=."?(?=\n)', re.IGNORECASE)
_LETTER = re.compile(r"[^\W\d_]")


class TableRow(NamedTuple):
    line: int
    cells: list[str]


def read_table(path: str, text: str, wanted: str | None) -> list[str | None]:
    text = _EXCEL_HINT.sub("", text)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter, header = _find_header(path, text, wanted)
    rows = [row for row in _rows(path, text, delimiter, strict=True) if row.line > header.line]
    names = header.cells
    for row in rows:
        if any(cell.strip() for cell in row.cells[len(names) :]):
            raise UsageError(
                f"{path}, line {row.line}: more cells than the header; quote text with {delimiter!r}"
            )
    # Files joined with cat repeat their header.
    records = [dict(zip(names, row.cells, strict=False)) for row in rows if row.cells != names]
    if not records:
        return []
    texts = [name for name in names if _is_named(name, wanted) or _is_text(name, records)]
    column = choose_column(path, texts, wanted, USUAL_NAMES)
    if names.count(column) > 1:
        raise UsageError(f"{path}, line {header.line}: two columns are named {column!r}")
    return [record.get(column) for record in records]


def _find_header(path: str, text: str, wanted: str | None) -> tuple[str, TableRow]:
    """The first row that names the prompts' column, since a title may stand above it; else the first row."""
    heads = {d: list(itertools.islice(_rows(path, text, d), _HEAD_ROWS)) for d in _ONE_COLUMN + _DELIMITERS}
    heads = {delimiter: rows for delimiter, rows in heads.items() if rows}
    if _ONE_COLUMN not in heads:
        raise UsageError(f"--dataset_name: {path} holds no prompts")
    named = [(d, row) for d, rows in heads.items() for row in rows if _is_header(row, rows[0], wanted)]
    candidates = named or [(delimiter, rows[0]) for delimiter, rows in heads.items()]
    delimiter, header = min(candidates, key=lambda found: (found[1].line, -len(found[1].cells)))
    # A title has no delimiter to go by, so each is tried on the rows below it.
    readings = heads.values() if delimiter == _ONE_COLUMN else [heads[delimiter]]
    if not named and any(map(_has_title, readings)):
        raise UsageError(
            f"{path}, line {header.line} may be a title: name the prompts' column with --column_name"
        )
    return delimiter, header


def _is_header(row: TableRow, first: TableRow, wanted: str | None) -> bool:
    # Below a row of several cells, "text" is likelier a value than a column's name.
    may_be = row is first or bool(wanted) or _filled(first) == 1 < len(row.cells)
    return may_be and any(_is_named(cell, wanted) for cell in row.cells)


def _is_named(cell: str, wanted: str | None) -> bool:
    return any(same_name(cell, name) for name in ([wanted] if wanted else USUAL_NAMES))


def _is_text(name: str, records: list[dict[str, str]]) -> bool:
    """By the majority, since a column of numbers may hold a "Total" or an "n/a"."""
    cells = [cell for record in records if (cell := record.get(name, "").strip())]
    return sum(bool(_LETTER.search(cell)) for cell in cells) > len(cells) / 2


def _has_title(rows: list[TableRow]) -> bool:
    first, *rest = rows
    if rest and any(_is_named(cell, None) for cell in rest[0].cells):
        return True
    alone = _filled(first) == 1 and bool(first.cells[0].strip())
    return alone and sum(_filled(row) > 1 for row in rest) > len(rest) / 2


def _filled(row: TableRow) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _rows(path: str, text: str, delimiter: str, strict: bool = False) -> Iterator[TableRow]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip(_DELIMITERS + " ") for cell in cells):
                yield TableRow(line, cells)
            line = reader.line_num + 1
    except csv.Error:
        raise UsageError(f"{path}, line {line}: a quote is not closed, or text follows it") from None
