"""Finds the cheapest change with which a load that does not fit would, and whether FP8 would beat MXFP4."""

import dataclasses
from typing import Any

from .cards import MOST_CARDS
from .loads import ENGINE, HABANA
from .report import Estimate, price
from .run import Run
from .setup import Setup, count_work

Change = dict[str, Any]  # of the fields of `Setup`, which are named as the flags are

_CACHE: Change = {"kv_cache_dtype": "fp8"}
_WEIGHTS: Change = {"quantization": "fp8"}


def cheapest_fit(setup: Setup, run: Run) -> Change | None:
    """The fewest cards, and on those the least rounding. None if nothing helps."""
    heads = getattr(setup.config.get_text_config(), "num_attention_heads", 1)
    more = range(setup.cards + 1, MOST_CARDS + 1) if setup.loop == ENGINE else ()
    for cards in [setup.cards, *(count for count in more if heads % count == 0)]:
        changes = _changes(setup, cards)
        # If the most rounding that is possible is not enough, then less is not either.
        verdicts = (_fits(setup, run, change) for change in reversed(changes))
        if next((verdict for verdict in verdicts if verdict is not None), False):
            return next(change for change in changes if _fits(setup, run, change))
    return None


def faster_in_fp8(setup: Setup, run: Run, packed: Estimate) -> float | None:
    """The rate of an MXFP4 checkpoint in FP8, if that fits too and is modelled to be faster."""
    if not setup.has_mxfp4 or setup.quantization or setup.loop == HABANA or not packed.tokens_per_s:
        return None
    converted = dataclasses.replace(setup, **_WEIGHTS)
    estimate = price(converted, count_work(converted, run.load))
    rate = estimate.tokens_per_s
    return rate if estimate.fits and rate and rate > packed.tokens_per_s else None


def _changes(setup: Setup, cards: int) -> list[Change]:
    """Those for so many cards, with the least rounding first."""
    changes: list[Change] = []
    weights = {"quantization": None} if setup.has_mxfp4 else _WEIGHTS  # FP8 takes more room than MXFP4
    for rounding in [_WEIGHTS | _CACHE] if setup.loop == HABANA else [{}, _CACHE, weights, weights | _CACHE]:
        wanted: Change = {"cards": cards, **rounding, "kv_cache_bytes": None}
        change = {name: value for name, value in wanted.items() if value != getattr(setup, name)}
        if change and change not in changes:
            changes.append(change)
    return changes


def _fits(setup: Setup, run: Run, change: Change) -> bool | None:
    """None if the change cannot be made, as for weights that have 4 bits."""
    changed = dataclasses.replace(setup, **change)
    # The least that the weights could take rules out many changes, without building a model.
    halves = 2 if "quantization" in change else 1
    if run.memory.weights * setup.cards / changed.cards / halves > run.memory.total:
        return False
    try:
        return count_work(changed, run.load, only_sizes=True).shortage is None
    except ValueError:
        return None
