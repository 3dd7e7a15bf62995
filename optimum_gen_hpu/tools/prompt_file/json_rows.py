"""The rows of JSON Lines, and of a JSON document."""

import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping

from optimum_gen_hpu.errors import UsageError

from .rows import RESERVED_NAMES, USUAL_NAMES, Row

_NEXT_VALUE = re.compile(r"\S")
logger = logging.getLogger(__name__)


def make_decoder(unique: Collection[str] | None = None) -> json.JSONDecoder:
    """The decoder refuses an object that repeats a key in `unique`, or any key if that is None."""

    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            for key, count in Counter(key for key, _ in pairs).items():
                if count > 1 and (unique is None or key in unique):
                    raise ValueError(f"The key {key[:40]!r} appears twice.")
        return fields

    return json.JSONDecoder(object_pairs_hook=without_repeats)


_STRICT = make_decoder()


def parse_line(line: Row, decoder: json.JSONDecoder = _STRICT) -> Row:
    try:
        return line if line.fault else _row(line.number, line.text, decoder.decode(line.text))
    except (ValueError, RecursionError) as error:
        return Row(line.number, line.text, _explain(error))


def is_document(head: list[Row], wanted: str | None) -> bool:
    """Whether a file that begins with these lines is parsed whole, and not a line at a time."""
    first = head[0].text.strip()
    if len(head) == 1:
        return bool(first.startswith("[") or head[0].fault or _list_key(parse_line(head[0]).fields, wanted))
    if _first_value_spans_lines("\n".join(line.text for line in head).strip()):
        return True
    if any(line.text.startswith("{") and not parse_line(line).fault for line in head[1:]):
        # Unless they are an array's items, these are JSON Lines, even if the first one was cut short.
        return first == "{" or (first.startswith("[") and first.endswith(("{", "[", ",")))
    return first.startswith("[") or first.endswith(("{", "[", ","))


def read_document(name: str, text: str, wanted: str | None, decoder: json.JSONDecoder) -> list[Row]:
    """Rows are numbered by position, and their text is the same however the file is indented."""
    values = []
    position = 0
    while start := _NEXT_VALUE.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise UsageError(f"{name}, line {error.lineno}: {_explain(error)}") from None
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, start.start()) + 1
            raise UsageError(f"{name}, in the value that begins on line {line}: {_explain(error)}") from None
        values += value if isinstance(value, list) else [value]
    is_lone_object = len(values) == 1 and text.lstrip().startswith("{")
    if is_lone_object and (key := _list_key(values[0], wanted)):
        logger.info("Taking the rows from %r, and nothing else from %s", key, name)
        values = [{key: item} if key == wanted else item for item in values[0][key]]
    if not values:
        raise UsageError(f"{name} holds no prompts")
    return [_row(number, json.dumps(value, sort_keys=True), value) for number, value in enumerate(values, 1)]


def _first_value_spans_lines(start: str) -> bool:
    try:
        _, end = json.JSONDecoder().raw_decode(start)
    except (ValueError, RecursionError) as error:
        # A value that is sound so far fails only where the text ends.
        return isinstance(error, json.JSONDecodeError) and error.pos == len(start)
    return "\n" in start[:end]


def _list_key(fields: Mapping[str, object], wanted: str | None) -> str | None:
    """The key under which an object such as {"data": [...]} keeps the rows, or None if it is itself a row."""
    lists = [key for key, value in fields.items() if _may_hold_rows(value)]
    if wanted in lists:
        return wanted
    lists = [key for key in lists if key not in RESERVED_NAMES]
    is_row = "messages" in lists or any(
        isinstance(fields.get(key), str) for key in (wanted, *USUAL_NAMES) if key
    )
    return lists[0] if len(lists) == 1 and not is_row else None


def _may_hold_rows(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(item, str | dict) for item in value)


def _row(number: int, text: str, value: object) -> Row:
    """Among strings, a null is a row without a prompt, as an empty cell is in a table."""
    if not isinstance(value, str | dict | None):
        return Row(number, text, 'A row must be a string or a JSON object, such as {"prompt": "Hello"}.')
    return Row(number, text, fields=value if isinstance(value, dict) else {"prompt": value})


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"The line is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
    return "The JSON is nested too deeply." if isinstance(error, RecursionError) else str(error)
