"""Finds the cheapest change with which a load that does not fit would."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from .cards import MOST_CARDS
from .loads import ENGINE, HABANA
from .run import Run
from .setup import Setup, count_work

Change = dict[str, Any]  # of the fields of `Setup`, which are named as the flags are

_CACHE, _WEIGHTS = {"kv_cache_dtype": "fp8"}, {"quantization": "fp8"}


def cheapest_fit(setup: Setup, run: Run) -> Change | None:
    """The fewest cards, and on those the least rounding. None if nothing helps."""
    for change in _changes(setup):
        changed = dataclasses.replace(setup, **change)
        # Most changes are ruled out by the least that the weights could take, without building a model.
        halves = 2 if "quantization" in change else 1
        if run.memory.weights * setup.cards / changed.cards / halves > run.memory.total:
            continue
        try:
            if count_work(changed, run.load, only_sizes=True).shortage is None:
                return change
        except ValueError:  # such as heads that these cards cannot share, or weights that have 4 bits
            continue
    return None


def _changes(setup: Setup) -> Iterator[Change]:
    counts = [setup.cards]
    if setup.loop == ENGINE:
        counts += [2**power for power in range(MOST_CARDS.bit_length()) if 2**power > setup.cards]
    roundings = [_WEIGHTS | _CACHE] if setup.loop == HABANA else [{}, _CACHE, _WEIGHTS, _WEIGHTS | _CACHE]
    tried: list[Change] = [{}]
    for cards in counts:
        for rounding in roundings:
            wanted: Change = {"cards": cards, **rounding, "kv_cache_bytes": None}
            change = {name: value for name, value in wanted.items() if value != getattr(setup, name)}
            if change not in tried:
                tried.append(change)
                yield change
