"""The formulas of activations and reductions, as vector code."""

from __future__ import annotations

from collections.abc import Callable

from slidewin._cpu.jit import numerics
from slidewin._cpu.jit.values import Value
from slidewin._ops.formulas import Formula, evaluate

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "where": lambda condition, if_true, if_false: condition.k.select(condition, if_true, if_false),
    "at_least": lambda x, bound: x.k.maximum(bound, x),
    "at_most": lambda x, bound: x.k.minimum(bound, x),
    "multiply_add": lambda a, b, c: a.k.multiply_add(a, b, c),
    "exp": numerics.exp,
    "sqrt": lambda x: x.k.intrinsic("sqrt", x),
    "power": numerics.power,
    "normal_cdf": numerics.normal_cdf,
}


def emit(formula: Formula, **variables: Value) -> Value:
    return evaluate(formula, _FUNCTIONS, **variables)
