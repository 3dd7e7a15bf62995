"""Argument types, so that a value out of range is refused before torch is imported."""

import argparse
import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import TypeVar

from optimum_gen_hpu.runtime import recipe_cache

Number = TypeVar("Number", int, float)

_BYTE_UNITS = {
    "": 1,
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
}


def ranged(kind: type[Number], wanted: str, accepts: Callable[[Number], bool]) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            value = kind(text)
            if math.isfinite(value) and accepts(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"expected {wanted}, got {text!r}")

    return parse


positive_int = ranged(int, "an integer of 1 or more", lambda value: value >= 1)
count = ranged(int, "an integer of 0 or more", lambda value: value >= 0)
seed = ranged(int, "an integer from 0 to 2**32 - 1", lambda value: 0 <= value < 2**32)
number = ranged(float, "a finite number", lambda value: True)
positive_number = ranged(float, "a number above 0", lambda value: value > 0)
non_negative_number = ranged(float, "a number of 0 or more", lambda value: value >= 0)
fraction = ranged(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)


def boolean(text: str) -> bool:
    if text.lower() in ("true", "t", "yes", "y", "1"):
        return True
    if text.lower() in ("false", "f", "no", "n", "0"):
        return False
    raise argparse.ArgumentTypeError(f"expected true or false, got {text!r}")


def non_empty(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("expected some text, got an empty string")
    return text


def byte_size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,30}(?:\.[0-9]{1,30})?) ?([a-z]*)", text.lower())
    if found and found[2] in _BYTE_UNITS:
        unit = _BYTE_UNITS[found[2]]
        size = Fraction(found[1]) * unit
        # A fraction without a unit is likelier a share of the memory, or gigabytes.
        if size >= 1 and (unit > 1 or "." not in found[1]):
            return int(size)
    raise argparse.ArgumentTypeError(f"expected bytes, or a size such as 40GB or 512MiB, got {text!r}")


def recipe_folder(text: str) -> str:
    try:
        return recipe_cache.checked_folder(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def token_bias(text: str) -> tuple[int, float]:
    token_id, equals, bias = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected ID=BIAS, such as 13=-5, got {text!r}")
    return count(token_id), number(bias)
