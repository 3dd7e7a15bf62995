"""argparse takes any unique prefix of a flag, so a new flag could break a command line that works today."""

import argparse
from collections.abc import Collection
from typing import Any


def keep_abbreviations(parser: argparse.ArgumentParser, newer: Collection[str]) -> None:
    """A prefix of one older flag goes on meaning that flag, whichever newer ones begin with it too."""
    find_all = parser._get_option_tuples

    def find(prefix: str) -> list[Any]:
        matches = find_all(prefix)
        older = [match for match in matches if match[1] not in newer]
        return older if len(older) == 1 else matches

    # argparse has no public hook for this, and `setup_parser` is handed a parser that we cannot subclass.
    parser._get_option_tuples = find  # type: ignore[method-assign, assignment]
