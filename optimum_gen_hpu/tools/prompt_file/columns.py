"""Which column holds the prompts."""

import dataclasses
import logging
from collections.abc import Sequence

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.params import SamplingParams

USUAL_NAMES = ("prompt", "text")
# These describe a request, so they are the last choice for its prompt. A `seed` of text is a prompt.
RESERVED_NAMES = {"id", *(field.name for field in dataclasses.fields(SamplingParams))} - {"seed"}
logger = logging.getLogger(__name__)


def plain_name(name: str) -> str:
    """`Max Tokens` is `max_tokens`."""
    return "_".join(name.casefold().split())


def choose_column(source: str, texts: Sequence[str], wanted: str | None, usual: Sequence[str] = ()) -> str:
    """Of the columns that hold text: the wanted one, or else one with a usual name, or else the first."""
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
