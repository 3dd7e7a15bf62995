"""Which column of a dataset holds the prompts."""

import logging
from collections.abc import Sequence

from optimum_gen_hpu.errors import UsageError

logger = logging.getLogger(__name__)

USUAL_NAMES = ("prompt", "text")


def same_name(one: str, other: str) -> bool:
    return one.strip().casefold() == other.strip().casefold()


def choose_column(source: str, texts: Sequence[str], wanted: str | None, usual: Sequence[str] = ()) -> str:
    """Of the columns that hold text: the wanted one, or else one with a usual name, or else the first."""
    if not texts:
        raise UsageError(f"--dataset_name: {source} has no column of text")
    if wanted in texts:
        return str(wanted)
    found = [name for choice in ([wanted] if wanted else usual) for name in texts if same_name(name, choice)]
    if wanted and not found:
        listed = ", ".join(map(repr, texts))
        raise UsageError(f"--column_name: {source} has no text column {wanted!r}, only {listed}")
    column = (found or texts)[0]
    if not wanted:
        logger.info("Taking prompts from the column %r; --column_name chooses another", column)
    return column
