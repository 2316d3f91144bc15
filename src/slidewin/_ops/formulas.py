"""Pointwise mathematics, written once as plain data, which each back end evaluates in its own vocabulary."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, TypeVar, cast

Variable = Literal["x", "dy", "p", "operand"]
Operator = Literal["add", "sub", "mul", "truediv", "neg", "abs", "lt", "le", "gt", "ge", "or_"]
"""These are named as in Python's `operator`."""
FunctionName = Literal[
    "where", "equals", "at_least", "at_most", "multiply_add", "sqrt", "power",
    "exp", "expm1", "log", "erf", "normal_cdf", "pair",
]  # fmt: skip
Element = TypeVar("Element")


def _operator(name: Operator, reflected: bool = False) -> Callable[[Formula, Term], Formula]:
    return lambda self, other: Formula(name, (other, self) if reflected else (self, other))


@dataclass(frozen=True)
class Formula:
    name: Variable | Operator | FunctionName
    terms: tuple[Term, ...] = ()
    _signs: tuple[float, ...] = field(init=False, repr=False)
    """These are the signs of its numbers. Equal formulas are computed once, and Python takes 0.0 and -0.0 for equal."""
    size: int = field(init=False, repr=False, compare=False)
    """This counts its operations, variables and operands, each as often as it is written."""
    _hash: int = field(init=False, repr=False, compare=False)
    """Passes look formulas up all the time, and hashing one anew would walk all of it."""

    def __post_init__(self) -> None:
        signs = [math.copysign(1, term) for term in self.terms if not isinstance(term, Formula)]
        object.__setattr__(self, "_signs", tuple(signs))
        object.__setattr__(self, "size", 1 + sum([term.size for term in self.terms if isinstance(term, Formula)]))
        object.__setattr__(self, "_hash", hash((self.name, self.terms)))

    def __hash__(self) -> int:
        return self._hash

    __add__ = _operator("add")
    __radd__ = _operator("add", reflected=True)
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", reflected=True)
    __mul__ = _operator("mul")
    __rmul__ = _operator("mul", reflected=True)
    __truediv__ = _operator("truediv")
    __rtruediv__ = _operator("truediv", reflected=True)
    __lt__ = _operator("lt")
    __le__ = _operator("le")
    __gt__ = _operator("gt")
    __ge__ = _operator("ge")
    __or__ = _operator("or_")

    def __neg__(self) -> Formula:
        return Formula("neg", (self,))

    def __abs__(self) -> Formula:
        return Formula("abs", (self,))


Term = Formula | float

X = Formula("x")
DY = Formula("dy")
"""In a gradient's formula, this is the gradient of the result."""
P = Formula("p")
"""In a reduction's formula, this is the pool's `p`."""


@cache
def operand(number: int) -> Formula:
    """Stands in an epilogue for one of the arrays that are broadcast against the result."""
    return Formula("operand", (number,))


def where(condition: Formula, if_true: Term, if_false: Term) -> Formula:
    return Formula("where", (condition, if_true, if_false))


def equals(a: Formula, b: Term) -> Formula:
    return Formula("equals", (a, b))


def at_least(x: Formula, bound: Term) -> Formula:
    """A NaN in `x` comes through, here and in `at_most`."""
    return Formula("at_least", (x, bound))


def at_most(x: Formula, bound: Term) -> Formula:
    return Formula("at_most", (x, bound))


def multiply_add(a: Formula, b: Term, c: Term) -> Formula:
    return Formula("multiply_add", (a, b, c))


def exp(x: Formula) -> Formula:
    return Formula("exp", (x,))


def expm1(x: Formula) -> Formula:
    """Returns e^x - 1, precisely near 0 too."""
    return Formula("expm1", (x,))


def log(x: Formula) -> Formula:
    return Formula("log", (x,))


def erf(x: Formula) -> Formula:
    return Formula("erf", (x,))


def sqrt(x: Formula) -> Formula:
    return Formula("sqrt", (x,))


def power(base: Formula, exponent: Term) -> Formula:
    """The base is a float64 that is not negative, and the exponent is positive."""
    return Formula("power", (base, exponent))


def normal_cdf(x: Formula) -> Formula:
    """Returns the probability that a standard normal variable is below x."""
    return Formula("normal_cdf", (x,))


def pair(first: Formula, second: Formula) -> Formula:
    """Joins two formulas that are summed in one pass. The pair has no value itself."""
    return Formula("pair", (first, second))


def parts_of(formula: Formula) -> tuple[Formula, ...]:
    """Returns both of a pair, or else the formula alone."""
    return cast(tuple[Formula, ...], formula.terms) if formula.name == "pair" else (formula,)


def substituted(formula: Formula, replacements: Mapping[Formula, Formula]) -> Formula:
    """Returns `formula`, with other formulas in the place of some of its variables and operands."""
    if formula.name == "operand" or not formula.terms:
        return replacements.get(formula, formula)
    terms = [substituted(term, replacements) if isinstance(term, Formula) else term for term in formula.terms]
    return Formula(formula.name, tuple(terms))


def evaluate(
    formula: Formula, functions: Mapping[str, Callable[..., Element]], *operands: Element, **variables: Element | float
) -> Element:
    """Evaluates a formula on elements that have Python's operators. `functions` has each `FunctionName` in it."""
    known: dict[Formula, Element | float] = {Formula(name): value for name, value in variables.items()}  # type: ignore[arg-type]
    known |= {operand(number): value for number, value in enumerate(operands)}

    def value_of(term: Term) -> Element | float:
        if not isinstance(term, Formula):
            return term
        if term not in known:
            function = functions.get(term.name) or getattr(operator, term.name)
            known[term] = function(*map(value_of, term.terms))
        return known[term]

    return value_of(formula)  # type: ignore[return-value]
