"""Argument types, so that a value out of range is refused before torch is imported."""

import argparse
import math
from collections.abc import Callable
from typing import TypeVar

from optimum_gen_hpu.runtime import recipe_cache

Number = TypeVar("Number", int, float)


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
