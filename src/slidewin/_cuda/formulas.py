"""Evaluates a `Formula`, such as an activation, inside a kernel.

The formula is flattened into steps, which a kernel takes as constants, so Triton's cache key holds them. Value 0 is x,
and each step makes the next value from earlier ones. `sqrt(X * X + 1)` becomes

    ("mul", 0, 0), ("constant", 1.0), ("add", 1, 2), ("sqrt", 3)

but with each name's place in `_PRIMITIVES` for the name, since Triton 3.6 cannot take the length of a tuple of strings.
"""

from __future__ import annotations

import triton
import triton.language as tl

from slidewin._cuda.launch import fixed
from slidewin._ops.formulas import Formula, P, Term, X

FlatFormula = tuple[tuple[tl.constexpr, ...], ...]

_PRIMITIVES = tl.constexpr([
    "constant", "dy", "neg", "abs", "exp", "sqrt", "add", "sub", "mul", "truediv", "le", "ge", "or_", "at_least",
    "at_most", "power", "where", "multiply_add", "normal_cdf",
])  # fmt: skip


def flattened(formula: Formula, p: float | None = None) -> FlatFormula | None:
    """Returns the steps of a formula, in which a repeated term is computed once. X takes none, and gives None."""
    steps: list[tuple[float, ...]] = []
    numbers: dict[Term, int] = {X: 0}

    def number_of(term: Term) -> int:
        if term == P and p is not None:
            term = p
        if term not in numbers:
            if not isinstance(term, Formula):
                steps.append((_PRIMITIVES.value.index("constant"), float(term)))
            elif term.name in _PRIMITIVES.value:
                steps.append((_PRIMITIVES.value.index(term.name), *map(number_of, term.terms)))
            else:
                raise ValueError(f"a formula uses {term.name!r}, which has no meaning in this CUDA kernel")
            numbers[term] = len(steps)
        return numbers[term]

    number_of(formula)
    return fixed(tuple(steps)) if steps else None


@triton.jit
def square_root(x: tl.tensor) -> tl.tensor:
    """Returns the correctly rounded root, which `tl.sqrt` gives only in float64."""
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def _apply(step: tl.tuple, values: tl.tuple, dy: tl.tensor) -> tl.tensor:
    name: tl.constexpr = _PRIMITIVES[step[0]]
    terms: tl.tuple = ()
    if name != "constant":
        for term in tl.static_range(1, len(step)):
            terms += (values[step[term]],)
    if name == "constant":
        value = tl.full(values[0].shape, step[1], values[0].dtype)
    elif name == "dy":
        value = dy.to(values[0].dtype)
    elif name == "neg":
        value = -terms[0]
    elif name == "abs":
        value = tl.abs(terms[0])
    elif name == "exp":
        value = tl.exp(terms[0])
    elif name == "sqrt":
        value = square_root(terms[0])
    elif name == "normal_cdf":
        value = 0.5 + 0.5 * tl.erf(terms[0] * tl.full(terms[0].shape, 0.5**0.5, terms[0].dtype))
    elif name == "add":
        value = terms[0] + terms[1]
    elif name == "sub":
        value = terms[0] - terms[1]
    elif name == "mul":
        value = terms[0] * terms[1]
    elif name == "truediv":
        value = terms[0] / terms[1]
    elif name == "le":
        value = terms[0] <= terms[1]
    elif name == "ge":
        value = terms[0] >= terms[1]
    elif name == "or_":
        value = terms[0] | terms[1]
    elif name == "at_least":
        value = tl.where(terms[0] < terms[1], terms[1], terms[0])
    elif name == "at_most":
        value = tl.where(terms[0] > terms[1], terms[1], terms[0])
    elif name == "power":
        value = tl.exp2(terms[1] * tl.log2(terms[0]))
    elif name == "where":
        value = tl.where(terms[0], terms[1], terms[2])
    else:
        tl.static_assert(name == "multiply_add", "unknown primitive in a formula")
        value = tl.fma(terms[0], terms[1], terms[2])
    return value


@triton.jit
def evaluate(steps: tl.tuple, x: tl.tensor, dy: tl.tensor) -> tl.tensor:
    """Returns the value of a `flattened` formula, in the type of `x`. Only a gradient's formula has a `dy`."""
    values: tl.tuple = (x,)
    if steps is not None:
        for step in tl.static_range(len(steps)):
            values += (_apply(steps[step], values, dy),)
    return values[len(values) - 1]
