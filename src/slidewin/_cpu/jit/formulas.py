"""The formulas of activations, epilogues and reductions, as vector code."""

from __future__ import annotations

from collections.abc import Callable

from slidewin._cpu.jit import numerics
from slidewin._cpu.jit.values import Operand, Value
from slidewin._ops.formulas import Formula, evaluate

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "equals": Value.equals,
    "at_least": lambda x, bound: x.k.maximum(bound, x),
    "at_most": lambda x, bound: x.k.minimum(bound, x),
    "multiply_add": lambda a, b, c: a.k.multiply_add(a, b, c),
    "exp": numerics.exp,
    "expm1": numerics.expm1,
    "log": numerics.log,
    "erf": numerics.erf,
    "sqrt": lambda x: x.k.intrinsic("sqrt", x),
    "power": numerics.power,
    "normal_cdf": numerics.normal_cdf,
}


def emit(formula: Formula, *operands: Value, **variables: Value) -> Value:
    """Returns the value of a formula, given those of its numbered operands and of its variables, such as x."""
    like = [*variables.values(), *operands][0]

    def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
        if not isinstance(if_true, Value) and not isinstance(if_false, Value):
            if_true = like.k.value(if_true, like.dtype)
        return like.k.select(condition, if_true, if_false)

    return evaluate(formula, _FUNCTIONS | {"where": where}, *operands, **variables)
