"""What planners use in the place of `min`, `max`, `if` and `float`. A recording notes these without a guard.

A symbol has the same type in every replay. So a choice between numbers of different types does take a guard.
"""

from __future__ import annotations

import operator
from typing import TypeVar

from slidewin._core.recording import bounds
from slidewin._core.recording.symbols import Symbol, bounds_of, recorded

Number = TypeVar("Number", bound=float)


def _have_one_type(a: object, b: object) -> bool:
    return a.__class__ is b.__class__  # a symbol gives its value's


def minimum(a: Number, b: Number) -> Number:
    if (type(a) is Symbol or type(b) is Symbol) and _have_one_type(a, b):  # type: ignore[comparison-overlap]
        if a is b or bounds.decide(operator.le, bounds_of(a), bounds_of(b)):
            return a
        if bounds.decide(operator.le, bounds_of(b), bounds_of(a)):
            return b
        return recorded("{1} if {1} < {0} else {0}", min, a, b)
    return b if b < a else a


def maximum(a: Number, b: Number) -> Number:
    if (type(a) is Symbol or type(b) is Symbol) and _have_one_type(a, b):  # type: ignore[comparison-overlap]
        if a is b or bounds.decide(operator.ge, bounds_of(a), bounds_of(b)):
            return a
        if bounds.decide(operator.ge, bounds_of(b), bounds_of(a)):
            return b
        return recorded("{1} if {1} > {0} else {0}", max, a, b)
    return b if b > a else a


def select(condition: object, if_true: Number, if_false: Number) -> Number:
    if type(condition) is not Symbol or condition.is_pinned or not _have_one_type(if_true, if_false):
        return if_true if condition else if_false
    if if_true is if_false or (type(if_true) is type(if_false) is int and if_true == if_false):
        return if_true
    chosen = recorded("{1} if {0} else {2}", select, condition, if_true, if_false)
    if type(chosen) is Symbol:
        chosen.bounds = bounds.hull(bounds_of(if_true), bounds_of(if_false))
    return chosen


def as_float(number: float) -> float:
    return number * 1.0
