"""Pointwise mathematics, written once as plain data, which each back end evaluates in its own vocabulary."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

Variable = Literal["x", "dy", "p", "scale", "shift", "residual"]
Operator = Literal["add", "sub", "mul", "truediv", "neg", "abs", "le", "ge", "or_"]
"""Named as in Python's `operator`."""
Function = Literal["where", "at_least", "at_most", "multiply_add", "exp", "sqrt", "power", "normal_cdf"]
Element = TypeVar("Element")


def _operator(name: Operator, reflected: bool = False) -> Callable[[Formula, Term], Formula]:
    return lambda self, other: Formula(name, (other, self) if reflected else (self, other))


@dataclass(frozen=True)
class Formula:
    name: Variable | Operator | Function
    terms: tuple[Term, ...] = ()

    __add__ = _operator("add")
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", reflected=True)
    __mul__ = _operator("mul")
    __truediv__ = _operator("truediv")
    __rtruediv__ = _operator("truediv", reflected=True)
    __le__ = _operator("le")
    __ge__ = _operator("ge")
    __or__ = _operator("or_")

    def __neg__(self) -> Formula:
        return Formula("neg", (self,))

    def __abs__(self) -> Formula:
        return Formula("abs", (self,))


Term = Formula | float

X = Formula("x")
DY = Formula("dy")
"""In a gradient's formula, the gradient of the result."""
P = Formula("p")
"""In a reduction's formula, the pool's `p`."""
SCALE, SHIFT, RESIDUAL = Formula("scale"), Formula("shift"), Formula("residual")
"""In a convolution's epilogue, arrays that are broadcast against its result."""


def where(condition: Formula, if_true: Term, if_false: Term) -> Formula:
    return Formula("where", (condition, if_true, if_false))


def at_least(x: Formula, bound: float) -> Formula:
    """A NaN comes through, here and in `at_most`."""
    return Formula("at_least", (x, bound))


def at_most(x: Formula, bound: float) -> Formula:
    return Formula("at_most", (x, bound))


def multiply_add(a: Formula, b: Term, c: Term) -> Formula:
    return Formula("multiply_add", (a, b, c))


def exp(x: Formula) -> Formula:
    return Formula("exp", (x,))


def sqrt(x: Formula) -> Formula:
    return Formula("sqrt", (x,))


def power(base: Formula, exponent: Term) -> Formula:
    """For a float64 base that is not negative, and a positive exponent."""
    return Formula("power", (base, exponent))


def normal_cdf(x: Formula) -> Formula:
    """The probability that a standard normal variable is below x."""
    return Formula("normal_cdf", (x,))


def applied_to(formula: Formula, argument: Formula) -> Formula:
    """`formula`, with `argument` in the place of x."""
    if formula == X:
        return argument
    terms = [applied_to(term, argument) if isinstance(term, Formula) else term for term in formula.terms]
    return Formula(formula.name, tuple(terms))


def evaluate(
    formula: Formula, functions: Mapping[str, Callable[..., Element]], **variables: Element | float
) -> Element:
    """On elements that have Python's operators. `functions` has an entry for each `Function`."""
    known: dict[Formula, Element | float] = {Formula(name): value for name, value in variables.items()}  # type: ignore[arg-type]

    def value_of(term: Term) -> Element | float:
        if not isinstance(term, Formula):
            return term
        if term not in known:
            function = functions.get(term.name) or getattr(operator, term.name)
            known[term] = function(*map(value_of, term.terms))
        return known[term]

    return value_of(formula)  # type: ignore[return-value]
