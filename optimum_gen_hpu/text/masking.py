"""Disguises a chat's strings, so that every control token in the rendered text is the template's own."""

import copy
import dataclasses
import functools
import re
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np

# Where a template looks for a literal in a string, as it does to drop an earlier reply's reasoning.
_SEARCHED_LITERAL = re.compile(
    r"""\.(?:r?split|r?partition|startswith|endswith|replace)\(\s*(?:'[^']*'|"[^"]*")"""
    r"""|(?:'[^'\n]*'|"[^"\n]*")\s+(?:not\s+)?in\b"""
)
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")


class Mask:
    """Replaces each character that a control token begins with by a secret number.

    That holds however the template joins, trims or cuts the strings. Digits pass unchanged through its
    filters, such as `tojson` and `upper`.
    """

    def __init__(self, spellings: Collection[str], template_words: Collection[str]) -> None:
        # Only the first digit is a 9, so that digits next to it cannot make it match at another place.
        secret = "9" + "".join(secrets.choice("012345678") for _ in range(15))
        openers = sorted({spelling[0] for spelling in spellings})
        self._codes = {opener: f"{secret}{number:03d}" for number, opener in enumerate(["", *openers])}
        self._table = {ord(opener): self._codes[opener] for opener in openers}
        self._endings = {spelling[i:] for spelling in spellings for i in range(1, len(spelling))}
        self._insides = "\0".join(spelling[1:] for spelling in spellings)
        self._longest = max(map(len, spellings), default=0)
        self._template_words = template_words

    def hide(self, value: object, seen: list[str]) -> object:
        """A copy with all keys and values disguised. `seen` gains the strings as they were."""
        if isinstance(value, Mapping):
            return {self.hide(key, seen): self.hide(item, seen) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide(item, seen) for item in value]
        if isinstance(value, tuple):
            make = getattr(value, "_make", tuple)  # a named tuple keeps its names
            return make(self.hide(item, seen) for item in value)
        if value is None or isinstance(value, Number | np.bool_):
            return value
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._hide_fields(value, seen)
        if not isinstance(value, str):
            return _MaskedObject(value, functools.partial(self.hide, seen=seen))
        # The template must still find the keys and values that it knows by name.
        if value in self._template_words:
            return value
        seen.append(value)
        return self._hide_text(value)

    def hide_searches(self, template: str) -> str:
        """The template, changed to find in disguised strings what it would find in plain ones."""

        def hide_literal(search: re.Match[str]) -> str:
            return _QUOTED.sub(lambda literal: literal[0].translate(self._table), search[0])

        return _SEARCHED_LITERAL.sub(hide_literal, template)

    def reveal(self, text: str) -> str:
        for opener, code in self._codes.items():
            text = text.replace(code, opener)
        return text

    def _hide_fields(self, record: Any, seen: list[str]) -> object:
        """transformers 5 knows a dataclass by its type, so this one is a real copy."""
        masked = copy.copy(record)
        fields = {field.name for field in dataclasses.fields(record) if hasattr(record, field.name)}
        for name in fields.union(getattr(record, "__dict__", ())):
            object.__setattr__(masked, name, self.hide(getattr(record, name), seen))  # it may be frozen
        return masked

    def _hide_text(self, text: str) -> str:
        body = text.lstrip()
        if not self._may_continue_a_token(body):
            return text.translate(self._table)
        # Behind the leading spaces, which the template may trim.
        spaces = text[: len(text) - len(body)]
        return spaces.translate(self._table) + self._codes[""] + body.translate(self._table)

    def _may_continue_a_token(self, text: str) -> bool:
        """A template may write a token's start itself, as in `'<|' + name + '|>'`."""
        if any(text[:size] in self._endings for size in range(1, min(self._longest, len(text) + 1))):
            return True
        inside = text.rstrip()
        return 0 < len(inside) < self._longest and inside in self._insides


class _MaskedObject:
    """Any other value, such as an object of OpenAI's client or an array from a Parquet file.

    It cannot be copied in general, so whatever the template reads from it is disguised on the way out.
    """

    def __init__(self, value: Any, hide: Callable[[object], Any]) -> None:
        self._value = value
        self._hide = hide

    def __getattr__(self, name: str) -> object:
        return self._hide(getattr(self._value, name))

    def __getitem__(self, key: object) -> object:
        return self._hide(self._value[key])

    def __call__(self, *args: object, **options: object) -> object:
        return self._hide(self._value(*args, **options))

    def __iter__(self) -> Iterator[object]:
        return map(self._hide, self._value)

    def __str__(self) -> str:
        return self._hide(str(self._value))

    def __repr__(self) -> str:
        return self._hide(repr(self._value))

    def __len__(self) -> int:
        return len(self._value)

    def __bool__(self) -> bool:
        return bool(self._value)

    def __eq__(self, other: object) -> bool:
        return self._value == other

    def __hash__(self) -> int:
        return hash(self._value)
