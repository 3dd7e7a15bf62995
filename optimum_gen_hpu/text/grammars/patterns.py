"""Limits the parts of a pattern that may match nothing.

One step through a run of them takes memory that grows with its square, and llguidance looks at its own limits
only afterwards. That may be in the middle of a text, where no trial reaches.
"""

import re
from collections.abc import Iterable

from optimum_gen_hpu.params import MAX_PATTERN_OPERATORS

_OPERATORS = "?*{("  # each such part has one
_TERMINAL = re.compile(r"\b_?[A-Z][A-Z0-9_-]*")
_DEFINITION = re.compile(r"^[ \t]*([?!]?[\w-]+)(?:\.-?\d+)?[ \t]*[:\[]", re.MULTILINE)


def check_patterns(patterns: Iterable[str]) -> None:
    _check(sum(pattern.count(mark) for pattern in patterns for mark in _OPERATORS))


def check_terminals(lark: str) -> None:
    """A terminal is one pattern, with a copy of each terminal that it names."""
    _, *pieces = _DEFINITION.split(lark)
    bodies = dict(zip(pieces[::2], pieces[1::2], strict=True))
    counts: dict[str, int] = {}

    def count(name: str) -> int:
        if name not in counts:
            counts[name] = 0  # for a circle, which llguidance refuses
            total = sum(map(bodies[name].count, _OPERATORS + "["))
            for inner in filter(bodies.__contains__, _TERMINAL.findall(bodies[name])):
                total += max(count(inner), 1)
            counts[name] = total
        return counts[name]

    for name, body in bodies.items():
        if _TERMINAL.fullmatch(name):
            _check(count(name))
        elif not body.lstrip().startswith("%json"):  # a schema has a check of its own
            check_patterns([body])


def _check(operators: int) -> None:
    if operators > MAX_PATTERN_OPERATORS:
        raise ValueError(
            f"its patterns have more than the limit of {MAX_PATTERN_OPERATORS} groups and repeats."
        )
