"""A schema's numbers, in the forms that llguidance handles exactly.

It reads each into a float64, not always the nearest, and does the sums of `multipleOf` in 32 bits.
"""

import math
from collections.abc import Collection
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal

Number = int | float

_MOST_EXACT = 2**53
_MOST_DECIMALS = 22  # no higher power of ten is a float64
_WIDEST_BOUND = 9_223_372_036_854_770_000  # its ranges are int64
_WHOLE_STEPS_FROM = 10**14  # from here on, 15 digits leave no room for a decimal
_MOST_MULTIPLE = 10**8
_MOST_MULTIPLE_DECIMALS = 8
# Both have 15 digits and no more than `_MOST_DECIMALS`. The key is the direction into the range.
_INWARD = {
    direction: Context(prec=15, rounding=rounding, Emin=14 - _MOST_DECIMALS)
    for direction, rounding in ((1, ROUND_CEILING), (-1, ROUND_FLOOR))
}


def constant(number: Number) -> Number:
    exact = Decimal(repr(number))
    if not _is_read_exactly(exact):
        raise ValueError(
            f"the number {repr(number)[:40]} would be rounded. A constant may have 15 digits and "
            f"{_MOST_DECIMALS} decimals, or be an integer up to 2**53. Write a longer one as a string."
        )
    return _plain(exact)


def bound(number: Number, inward: int, is_exclusive: bool) -> tuple[Number, bool]:
    """One that admits nothing more, and whether it is exclusive. `inward` is 1 for a minimum, or else -1."""
    context = _INWARD[inward]
    step = context.next_plus if inward > 0 else context.next_minus
    if number * inward > _WIDEST_BOUND:
        raise ValueError(f"the bound {repr(number)[:40]} leaves only numbers beyond 64 bits.")
    if -number * inward > _WIDEST_BOUND:
        number, is_exclusive = -inward * _WIDEST_BOUND, False
    if is_exclusive and abs(number) >= _WHOLE_STEPS_FROM:
        number, is_exclusive = inward * (math.floor(inward * number) + 1), False
    exact = Decimal(number) if abs(number) > _MOST_EXACT else Decimal(repr(number))
    if not _is_read_exactly(exact):
        exact = context.plus(exact)
        if abs(number) > _MOST_EXACT and (int(float(exact)) - int(number)) * inward < 0:
            exact = step(exact)
    if is_exclusive and exact == int(exact) and exact * inward >= 0:
        exact = step(exact)  # it would admit 0 to the range (0, 0.5]
    return _plain(exact), is_exclusive


def check_multiples(multiples: Collection[Number]) -> None:
    """Of the `multipleOf` that may apply to one value."""
    exact = [abs(Decimal(repr(number))) for number in multiples]
    decimals = max(map(_decimals, exact))
    if decimals <= _MOST_MULTIPLE_DECIMALS and max(exact) <= _MOST_MULTIPLE:
        scaled = [int(number.scaleb(decimals)) for number in exact]
        common = 1
        for factor in scaled:
            common = min(math.lcm(common, factor), 2**32)
        if common <= _MOST_MULTIPLE and (len(scaled) == 1 or common * max(scaled) < 2**32):
            return
    shown = " with ".join(repr(number)[:40] for number in list(multiples)[:4])
    raise ValueError(f"`multipleOf` {shown} has too many digits. The limit is 8, or 4 where several combine.")


def _is_read_exactly(number: Decimal) -> bool:
    decimals = _decimals(number)
    return (
        -_MOST_EXACT <= number <= _MOST_EXACT
        and decimals <= _MOST_DECIMALS
        and abs(number.scaleb(decimals)) <= _MOST_EXACT
    )


def _decimals(number: Decimal) -> int:
    return 0 if number == int(number) else -int(number.as_tuple().exponent)


def _plain(number: Decimal) -> Number:
    return int(number) if number == int(number) else float(number)
