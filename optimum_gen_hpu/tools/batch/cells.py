"""A table's cell, which is always text, as the value of a sampling setting."""

import json
import re

from optimum_gen_hpu.params import RANGES

_TEXTS = ("stop", "bad_words")


def setting_from_cell(name: str, cell: str) -> object:
    """A cell that is no such value stays as it is, for `SamplingParams` to refuse."""
    if name in ("adapter", "cache_salt"):
        return cell.strip()
    if name in _TEXTS:
        listed = _json_or_text(cell)
        is_list = isinstance(listed, list) and listed and all(isinstance(item, str) for item in listed)
        return listed if is_list or cell == "[]" else cell
    # In much of the world, 1.000 is a thousand.
    if name in RANGES and RANGES[name].whole and re.fullmatch(r"[1-9]\d*\.\d{3}", cell.strip()):
        return cell
    for kind in (int, float):
        try:
            return kind(cell)
        except ValueError:
            pass
    # Spreadsheets write TRUE, and pandas writes True.
    return _json_or_text(cell.lower() if cell.strip().isalpha() else cell)


def _json_or_text(cell: str) -> object:
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        return cell
