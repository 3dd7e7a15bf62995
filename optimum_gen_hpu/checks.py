"""Checks of single option values. Each error names the option."""

import math
import re
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, cast

import numpy as np

LARGEST = 1e30  # of a setting that the device holds in float32


def integer(name: str, value: object, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"`{name}` must be an integer {bounds}, but is {_shown(value)}.")
    return int(value)


def number(name: str, value: object, low: float, high: float = math.inf, *, above: bool = False) -> float:
    """A finite number in [low, high], or in (low, high] with `above`."""
    real = cast(float, value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (low <= real <= high and abs(real) < math.inf) or (above and real == low):
        bounds = f"above {low:g}" if above else f"of at least {low:g}"
        bounds += "" if high == math.inf else f" and at most {high:g}"
        raise ValueError(f"`{name}` must be a finite number {bounds}, but is {_shown(value)}.")
    return float(real)


def bias(name: str, value: object) -> float:
    """A finite number, or -inf to ban a token."""
    if isinstance(value, float) and value == -math.inf:
        return value
    return number(name, value, -LARGEST, LARGEST)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"`{name}` must be True or False, but is {_shown(value)}.")
    return value


def as_list(values: object) -> list[Any]:
    """One value, several or None as a list, unchecked."""
    if values is None:
        return []
    if hasattr(values, "tolist"):
        values = values.tolist()
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def token_ids(name: str, values: object, vocab_size: float = math.inf) -> tuple[int, ...]:
    """One id, several or None, as a tuple."""
    ids = tuple(as_list(values))
    # A long prompt of plain ints should not pay for a check of each one.
    if set(map(type, ids)) != {int} or min(ids) < 0:
        ids = tuple(integer(name, value, 0) for value in ids)
    if ids and max(ids) >= vocab_size:
        raise ValueError(f"`{name}` holds the id {max(ids)}, outside the vocabulary of {vocab_size} tokens.")
    return ids


def id_list(ids: object) -> list[int]:
    """A config's id, list of ids or None as a list, unchecked."""
    return np.ravel(as_list(ids)).tolist()


def logit_bias(biases: object, vocab_size: float = math.inf) -> dict[int, float]:
    if biases is None:
        return {}
    if not isinstance(biases, Mapping):
        raise ValueError("`logit_bias` must map token ids to numbers.")
    ids = token_ids("logit_bias", list(biases), vocab_size)
    return {token: bias("logit_bias", value) for token, value in zip(ids, biases.values(), strict=True)}


def strings(name: str, values: object) -> tuple[str, ...]:
    """One string, several or None, as a tuple."""
    if values is None:
        return ()
    if isinstance(values, str):
        values = [values]
    if not isinstance(values, list | tuple) or not all(isinstance(text, str) and text for text in values):
        raise ValueError(f"`{name}` must be a non-empty string or a list of them.")
    if any(re.search("[\ud800-\udfff]", text) for text in values):
        raise ValueError(f"`{name}` is not valid Unicode: it holds half of a surrogate pair.")
    return tuple(values)


def is_nested_beyond(value: Mapping[str, object], levels: int) -> bool:
    """Whether parsed JSON has more than so many levels of objects and arrays."""
    level: list[Iterable[object]] = [value]
    for _ in range(levels):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, (dict, list))]
        if not level:
            return False
    return True


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
