"""The mathematics of each pool, for every back end:  y = finalize(combine(map(x) for x in the window) / divisor)."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Literal, NamedTuple

from slidewin._core import FLOATS, DType
from slidewin._core.dtypes import DTYPES, INTEGERS
from slidewin._ops.formulas import Formula, P, X, evaluate, power, sqrt


class Reduction(NamedTuple):
    combine: Literal["sum", "max", "min"]
    map: Formula = X
    """It must take 0 to 0, which is what padding then adds."""
    finalize: Formula = X
    divides: bool = False
    """Whether the total is divided by the number of taps, as an average counts them."""
    dtypes: tuple[DType, ...] = FLOATS
    """Only floats can have a `map` or a `finalize`."""
    in_float64: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether it combines the elements as they are."""
        return self.map == X == self.finalize

    @property
    def selects(self) -> bool:
        """Whether the result is one of the elements, which an argmax can name. Padding is then the worst value."""
        return self.is_plain and self.combine != "sum"


REDUCTIONS = {
    "max": Reduction("max", dtypes=DTYPES),
    "min": Reduction("min", dtypes=DTYPES),
    "avg": Reduction("sum", divides=True, dtypes=FLOATS + INTEGERS),
    "sum": Reduction("sum", dtypes=DTYPES),
    "count": Reduction("sum"),  # of the elements that are not NaN; only the CPU's own passes ask for it
    "lp": Reduction("sum", map=power(abs(X), P), finalize=power(X, 1 / P), in_float64=True),
    "l1": Reduction("sum", map=abs(X)),
    "l2": Reduction("sum", map=X * X, finalize=sqrt(X)),
    "linf": Reduction("max", map=abs(X)),
}
SMALL_POWERS = (2, 3, 4)
"""Such a p-norm's powers are multiplied out."""
NORMS = ("lp", "l1", "l2", "linf")

_SOME_POWERS = (0.5, 1.0, 3.0)
_ON_FLOATS: dict[str, Callable[..., float]] = {
    "truediv": lambda a, b: a / b if b else a * math.copysign(math.inf, b),
    "where": lambda condition, if_true, if_false: if_true if condition else if_false,
    "at_least": max,
    "at_most": min,
    "multiply_add": lambda a, b, c: a * b + c,
    "exp": lambda x: math.inf if x > 709 else math.exp(x),
    "sqrt": lambda x: math.sqrt(x) if x >= 0 else math.nan,
    "power": lambda base, exponent: base**exponent if base > 0 else base,
    "normal_cdf": lambda x: math.erfc(-x / math.sqrt(2)) / 2,
}
"""As in a kernel, they give an infinity or a NaN where Python would raise."""


def norm_name(p: float) -> str:
    """Returns the cheapest reduction that computes a p-norm."""
    return {1: "l1", 2: "l2", math.inf: "linf"}.get(p, "lp")


def reduction_named(name: str) -> Reduction:
    if name not in REDUCTIONS:
        raise ValueError(f"there is no reduction {name!r}, only {', '.join(REDUCTIONS)}")
    reduction = REDUCTIONS[name]
    if reduction.combine not in ("sum", "max", "min"):
        raise ValueError(f"{name!r} has combine={reduction.combine!r}, which must be 'sum', 'max' or 'min'")
    is_magnitude = reduction.combine == "max" and reduction.map.name == "abs"
    if reduction.combine != "sum" and (reduction.divides or not (reduction.selects or is_magnitude)):
        raise ValueError(f"{name!r} must be a sum, a plain extreme or a largest magnitude, for padding to do no harm")
    if reduction.map.name != "x" and not _keeps_zero(name, reduction.map):
        raise ValueError(f"the map of {name!r} must take 0 to 0, for padding to do no harm")
    return reduction


@cache
def _keeps_zero(name: str, formula: Formula) -> bool:
    try:
        return all([evaluate(formula, _ON_FLOATS, x=0.0, p=p) == 0 for p in _SOME_POWERS])
    except AttributeError as error:
        raise ValueError(f"the map of {name!r} uses {error.name!r}, which a reduction cannot") from None
