"""What is known of an integer in all the sizes that a path serves. A comparison that this decides needs no guard."""

from __future__ import annotations

import operator
from collections.abc import Callable
from math import inf
from typing import NamedTuple


class Bounds(NamedTuple):
    """The value lies between these two, or on one of them."""

    low: float = -inf
    high: float = inf


UNKNOWN = Bounds()
Rule = Callable[..., Bounds]


def scaled(a: Bounds, scale: int, shift: int) -> Bounds:
    low, high = a if scale > 0 else a[::-1]
    return Bounds(low * scale + shift, high * scale + shift)


def _product(a: Bounds, b: Bounds) -> Bounds:
    return Bounds(a.low * b.low) if a.low >= 0 and b.low >= 0 else UNKNOWN


def _quotient(a: Bounds, b: Bounds) -> Bounds:
    if a.low < 0 or b.low <= 0:
        return UNKNOWN
    return Bounds(a.low // b.high if b.high < inf else 0, a.high // b.low if a.high < inf else inf)


RULES: dict[object, Rule] = {
    operator.add: lambda a, b: Bounds(a.low + b.low, a.high + b.high),
    operator.mul: _product,
    operator.floordiv: _quotient,
    operator.mod: lambda _, b: Bounds(0, b.high - 1) if b.low > 0 else UNKNOWN,
    min: lambda a, b: Bounds(min(a.low, b.low), min(a.high, b.high)),
    max: lambda a, b: Bounds(max(a.low, b.low), max(a.high, b.high)),
}
"""Each gives the bounds of a function's result from those of its operands."""


def hull(a: Bounds, b: Bounds) -> Bounds:
    return Bounds(min(a.low, b.low), max(a.high, b.high))


def decide(comparison: Callable[[float, float], bool], a: Bounds, b: Bounds) -> bool | None:
    """Returns the outcome of a comparison, or None if the bounds leave it open."""
    if comparison in (operator.eq, operator.ne):
        return comparison is operator.ne if a.high < b.low or b.high < a.low else None
    at_one_end, at_the_other = comparison(a.low, b.high), comparison(a.high, b.low)
    return at_one_end if at_one_end == at_the_other else None
