"""Argument types, so that a value out of range is refused before torch is imported."""

import argparse
import io
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar, cast

from optimum_gen_hpu import checks
from optimum_gen_hpu.params import RANGES, Range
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


def option(name: str, ranges: Mapping[str, Range] = RANGES) -> Callable[[str], float]:
    """The type of a flag that sets the library's option `name`, and so takes what the library takes."""
    limits = ranges[name]

    def parse(text: str) -> float:
        value = _number_or_text(text, int if limits.whole else float)
        with _as_flag_error():
            limits.check(name, value)
        return cast(float, value)

    return parse


# For the flags that belong to a command, and not to the library.
positive_int = ranged(int, "an integer of 1 or more", lambda value: value >= 1)
count = ranged(int, "an integer of 0 or more", lambda value: value >= 0)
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


def words(word: str) -> str:
    """Text for the model, not a path. Bytes that the locale cannot decode reach us as surrogates."""
    try:
        return non_empty(word).encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise argparse.ArgumentTypeError(f"expected text in UTF-8, got {word!a}") from None


def chat_template(text: str) -> str:
    """Take the template itself, or the name of a file that holds it."""
    if "{{" in text or "{%" in text:
        return words(text)
    try:
        raw = Path(text).read_bytes()
        template = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {text}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise argparse.ArgumentTypeError(f"{text} is not UTF-8 text") from None
    if re.match(r'\s*\{\s*"', template):
        raise argparse.ArgumentTypeError(f"{text} is JSON. Give a file that holds the Jinja template alone")
    if not template.strip():
        raise argparse.ArgumentTypeError(f"{text} is empty")
    return template


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("expected a JSON object")
    return value


def origin(text: str) -> str:
    """Spell an origin as a browser sends it, without a path."""
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*,]+/?", text, re.IGNORECASE):
        raise argparse.ArgumentTypeError(f"must be * or an origin such as https://example.com, not {text!r}")
    return text.rstrip("/").lower()


def encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"expected a text encoding, such as cp1252, got {name!r}") from None
    return name


def byte_size(text: str, fewest: int = 1) -> int:
    found = re.fullmatch(r"([0-9]{1,30}(?:\.[0-9]{1,30})?) ?([a-z]*)", text.lower())
    if found and found[2] in _BYTE_UNITS:
        unit = _BYTE_UNITS[found[2]]
        size = Fraction(found[1]) * unit
        # A fraction without a unit is likelier a share of the memory, or gigabytes.
        if size >= fewest and (unit > 1 or "." not in found[1]):
            return int(size)
    raise argparse.ArgumentTypeError(f"expected bytes, or a size such as 40GB or 512MiB, got {text!r}")


def recipe_folder(text: str) -> str:
    with _as_flag_error():
        return recipe_cache.checked_folder(text)


def token_bias(text: str) -> tuple[int, float]:
    token_id, equals, bias = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected ID=BIAS, such as 13=-5, got {text!r}")
    with _as_flag_error():
        return count(token_id), checks.bias("logit_bias", _number_or_text(bias, float))


def named_path(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not name or not path:
        raise argparse.ArgumentTypeError(f"expected NAME=PATH, such as sql=./sql-adapter, got {text!r}")
    return words(name), os.path.expanduser(path)  # no shell expands a ~ in the middle of a word


def _number_or_text(text: str, kind: type[Number]) -> Number | str:
    """Text that is not a number is passed on as it is, so that the library's check gives the message."""
    try:
        return kind(text)
    except ValueError:
        return text


@contextmanager
def _as_flag_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
