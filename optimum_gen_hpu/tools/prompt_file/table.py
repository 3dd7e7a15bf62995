"""The rows of a CSV file, as spreadsheets and people write it."""

import csv
import json
import logging
import re
from collections.abc import Collection, Iterator

from optimum_gen_hpu.errors import UsageError

from .rows import USUAL_NAMES, Row, choose_column, plain_name

# No prompt holds \x1f, so splitting at it reads a file of one column, and still honours quotes.
_DELIMITERS = "\x1f\t;,|"
_NO_CELLS = re.compile(r'[\s",;|]*|"?sep=."?', re.IGNORECASE)  # "sep=;" is a hint for Excel
_COMMON_NAMES = {*USUAL_NAMES, "id", "question", "instruction", "input", "query", "sentence", "content"}
_LETTER = re.compile(r"(?<!\d)[^\W\d_]")  # but not the E of 1E+06
_SHORT_NAME = re.compile(r"[^\W\d_][^\W_]*(_[^\W_]+)?")  # one or two words, as `plain_name` joins them
_SENTENCE_ENDS = (".", "?", "!")
_HEAD_ROWS = 20
logger = logging.getLogger(__name__)


def read_table(name: str, text: str, wanted: str | None) -> tuple[list[Row], str]:
    """The rows, and the name of the prompts' column."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = text.split("\n")
    filled = [index for index, line in enumerate(lines) if not _NO_CELLS.fullmatch(line)]
    if not filled:
        raise UsageError(f"{name} holds no prompts")
    sought = {plain_name(wanted)} if wanted else set(USUAL_NAMES)
    start = _find_header(lines, filled[:_HEAD_ROWS], sought, anywhere=bool(wanted))
    if start != filled[0]:
        logger.warning("The header of %s is line %d. What is above it is skipped.", name, start + 1)
    delimiter = _split(lines, start, sought)[0]
    (_, header), *records = _records(name, lines, start, delimiter)
    names: list[str] = []
    for number, cell in enumerate(map(str.strip, header), 1):
        names.append(cell if cell and cell not in names else f"{cell}(column {number})")
    # Files joined with cat repeat their header.
    rows = [_row(line, cells, names, delimiter) for line, cells in records if cells != header]
    if not rows:
        raise UsageError(f"{name} holds no prompts")
    texts = [column for column in names if plain_name(column) in sought or _is_text(column, rows)]
    column = choose_column(name, texts, wanted, USUAL_NAMES)
    if any(other.startswith(f"{column}(column ") for other in names):
        raise UsageError(f"{name}, line {start + 1}: two columns are named {column!r}")
    if not wanted and _is_header_in_doubt(column, names, rows[:_HEAD_ROWS], lines):
        raise UsageError(
            f"{name}, line {start + 1} may be a title or a prompt, and not the header: "
            "name the prompts' column with --column_name"
        )
    return rows, column


def _split(lines: list[str], index: int, sought: Collection[str] = ()) -> tuple[str, list[str]]:
    """The delimiter and the cells of the row that begins on this line.

    Best is a reading that finds a known name, then one with tabs, then the one with most cells.
    """
    ended = [f"{line}\n" for line in lines[index : index + _HEAD_ROWS]]  # a quoted cell may hold line breaks
    readings = [(d, next(csv.reader(ended, delimiter=d, skipinitialspace=True))) for d in _DELIMITERS]
    names = {*sought, *_COMMON_NAMES}
    named = [(d, cells) for d, cells in readings if names.intersection(map(plain_name, cells))]
    return max(named or readings, key=lambda pair: (pair[0] == "\t" and len(pair[1]) > 1, len(pair[1])))


def _find_header(lines: list[str], head: list[int], sought: set[str], anywhere: bool) -> int:
    """The first line that names the prompts' column, or else the first line."""
    above: list[list[str]] = []
    for index in head:
        cells = [plain_name(cell) for cell in _split(lines, index, sought)[1]]
        if sought.intersection(cells) and (not above or anywhere or _are_titles(above, cells)):
            return index
        above.append([cell for cell in cells if cell])
    return head[0]


def _are_titles(above: list[list[str]], cells: list[str]) -> bool:
    """Whether the rows above are titles. If they are not, a cell that says "text" is only a value."""
    if len(above[0]) != 1 or above[0][0] in _COMMON_NAMES:
        return False
    filled = [cell for cell in cells if cell]
    wide = [row for row in above if len(row) >= len(filled)]
    # A row such as "Date:,2024" is as wide as a small table, so then the header must look like one.
    is_header = len(cells) > 1 and all(map(_SHORT_NAME.fullmatch, filled))
    return not wide or (is_header and all(map(_COMMON_NAMES.isdisjoint, wide)))


def _is_header_in_doubt(column: str, names: list[str], rows: list[Row], lines: list[str]) -> bool:
    """Whether the row that was taken for the header may be a title or a prompt instead."""
    prompts = [plain_name(str(row.fields.get(column))) for row in rows]
    if plain_name(column) in _COMMON_NAMES:
        return prompts[0] in _COMMON_NAMES
    below = [[cell.strip().casefold() for cell in _split(lines, row.number - 1)[1]] for row in rows]
    first = [cell for cell in below[0] if cell]
    # A word that comes again further down is a label.
    first_names = set(first).difference(*below[1:]) if all(map(str.isidentifier, first)) else set()
    names_follow = not _COMMON_NAMES.isdisjoint([*prompts[:3], *first_names])
    rows_are_wider = len(names) == 1 and sum(len(cells) > 1 for cells in below) > len(below) / 2
    # Merged cells leave gaps in the upper row of a header. pandas leaves one too, above its index.
    has_gaps = any(name.startswith("(column ") and name in rows[0].fields for name in names[1:])
    may_be_names = all(_LETTER.search(cell) and not cell.endswith(_SENTENCE_ENDS) for cell in first)
    # A form's export has questions for names, but also a name above its dates or numbers.
    is_sentence = column.endswith(_SENTENCE_ENDS) and not any(_names_numbers(name, rows) for name in names)
    return names_follow or rows_are_wider or (has_gaps and may_be_names) or is_sentence


def _is_text(column: str, rows: list[Row]) -> bool:
    """Go by the majority, since a column of numbers may hold a "Total" or an "n/a"."""
    cells = [str(row.fields[column]) for row in rows if column in row.fields]
    return sum(bool(_LETTER.search(cell)) for cell in cells) > len(cells) / 2


def _names_numbers(name: str, rows: list[Row]) -> bool:
    """Whether this is a short name above a column of numbers or dates."""
    is_filled = any(name in row.fields for row in rows)
    return bool(_SHORT_NAME.fullmatch(plain_name(name))) and is_filled and not _is_text(name, rows)


def _row(line: int, cells: list[str], names: list[str], delimiter: str) -> Row:
    fields = {name: cell for name, cell in zip(names, cells, strict=False) if cell.strip()}
    fault = None
    if any(cell.strip() for cell in cells[len(names) :]):
        fault = f"The row has more cells than the header. Put quotes around text with {delimiter!r}."
    return Row(line, json.dumps(fields), fault, fields)


def _records(name: str, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    ended = (f"{line}\n" for line in lines[start:])
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            if any(cell.strip(_DELIMITERS + " ") for cell in cells):
                yield line, cells
            line = start + reader.line_num + 1
    except csv.Error:
        raise UsageError(f"{name}, line {line}: a quote is not closed, or text follows it") from None
