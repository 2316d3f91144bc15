"""The elementwise functions of a network, by name, as formulas. A mask is 1 where it holds, and otherwise 0."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Literal, TypeVar, cast

import numpy as np

from slidewin._core import FLOATS, Buffer, DType, arithmetic_type
from slidewin._graph.builder import NetworkBuilder, require
from slidewin._ops.activations import ACTIVATIONS, ActivationName
from slidewin._ops.formulas import (
    DY,
    Formula,
    Term,
    X,
    at_least,
    at_most,
    equals,
    erf,
    exp,
    expm1,
    log,
    multiply_add,
    operand,
    sqrt,
    substituted,
    where,
)

Factor = TypeVar("Factor", Formula, float)

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_EXP_NEARLY_OVERFLOWS = 80
_SATURATED = 20
"""From here on tanh is 1, in float64 too."""
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
"""GELU's approximation is x times the sigmoid of a polynomial with these coefficients."""
_GELU_FLAT = 1e4
"""Its slope is 0 or 1 long before this, and further out the polynomial would overflow."""


def _activation_backward(name: ActivationName, dy: Formula, x: Formula) -> Formula:
    return substituted(ACTIVATIONS[name].gradient, {X: x, DY: dy})


def _activation(name: ActivationName, x: Formula) -> Formula:
    return substituted(ACTIVATIONS[name].value, {X: x})


def _times(x: Factor, factor: float) -> Factor:
    return x if factor == 1 else x * factor


def _clamp(x: Formula, min: Term | None = None, max: Term | None = None) -> Formula:
    for limit, bound in (at_least, min), (at_most, max):
        if isinstance(bound, Formula):  # an element of which may be NaN, and is then the result
            x = where(equals(bound, bound), limit(x, bound), bound)
        elif bound is not None:
            x = limit(x, bound)
    return x


def exponential(x: Formula) -> Formula:
    """As a square, it reaches the largest and the smallest floats."""
    return exp(x * 0.5) * exp(x * 0.5)


def _tanh(x: Formula) -> Formula:
    growth = expm1(at_most(x, _SATURATED) * 2)
    return growth / (growth + 2)


def _log1p(x: Formula) -> Formula:
    """The factor undoes the rounding of the sum."""
    total = x + 1
    return where(equals(total, 1) | equals(x, math.inf), x, log(total) * (x / (total - 1)))


def _softplus(x: Formula, beta: float = 1, threshold: float = 20) -> Formula:
    return where(x * beta > threshold, x, _log1p(exp(x * beta)) / beta)


def _sigmoid(x: Formula) -> Formula:
    return 1 / (exp(-x) + 1)


def _tanh_of_softplus(x: Formula) -> Formula:
    growth = exp(at_most(x, _SATURATED))
    return growth * (growth + 2) / multiply_add(growth, growth + 2, 2)


def _mish_backward(dy: Formula, x: Formula) -> Formula:
    gate = _tanh_of_softplus(x)
    return dy * multiply_add(x * _sigmoid(x), 1 - gate * gate, gate)


def _gelu(x: Formula, approximate: str = "none") -> Formula:
    if approximate == "none":
        return _activation("gelu", x)
    return x / (exp(x * multiply_add(x * x, -_GELU_CUBIC, -_GELU_LINEAR)) + 1)


def _gelu_backward(dy: Formula, x: Formula, approximate: str = "none") -> Formula:
    if approximate == "none":
        return _activation_backward("gelu", dy, x)
    x = _clamp(x, -_GELU_FLAT, _GELU_FLAT)
    gate = _sigmoid(x * multiply_add(x * x, _GELU_CUBIC, _GELU_LINEAR))
    return dy * gate * multiply_add(x * (1 - gate), multiply_add(x * x, 3 * _GELU_CUBIC, _GELU_LINEAR), 1)


def _elu(x: Formula, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Formula:
    return where(x > 0, _times(x, scale), expm1(x * input_scale) * (alpha * scale))


def _elu_backward(dy: Formula, alpha: float, scale: float, input_scale: float, is_result: bool, x: Formula) -> Formula:
    below_zero = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return where(x > 0, _times(dy, scale), below_zero * _times(dy, input_scale))


def _power(x: Formula, exponent: float, convention: Literal["pytorch", "c"] = "pytorch") -> Formula:
    """PyTorch's root is a plain square root. C's, which ONNX follows, ignores the sign of an infinity or a zero."""
    if convention == "c" and abs(exponent) == 0.5:
        x = where(equals(x, -math.inf) | equals(x, 0), abs(x), x)
    powers = {1: x, 2: x * x, 3: x * x * x, 4: (x * x) * (x * x), 0.5: sqrt(x)}
    require(abs(exponent) in powers, f"no kernel for the exponent {exponent}")
    return powers[exponent] if exponent > 0 else 1 / powers[-exponent]


def _comparison(compare: Callable[[Formula, Term], Formula], a: Formula, b: Term) -> Formula:
    return where(compare(a, b), 1, 0)


ARITHMETIC: dict[str, Callable[..., Formula]] = {
    "add": lambda a, b, alpha=1: a + _times(b, alpha),
    "sub": lambda a, b, alpha=1: a - _times(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _times(a, alpha),
    "mul": operator.mul,
    "div": operator.truediv,
    "addcmul": lambda a, b, c, value=1: multiply_add(_times(b, value), c, a),
    "addcdiv": lambda a, b, c, value=1: a + _times(b, value) / c,
    "neg": operator.neg,
    "abs": abs,
    "reciprocal": lambda x: 1 / x,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    "pow": _power,
    "exp": exponential,
    "expm1": lambda x: where(x > _EXP_NEARLY_OVERFLOWS, exponential(x), expm1(x)),
    "log": log,
    "log1p": _log1p,
    "erf": erf,
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "clamp": _clamp,
    "minimum": lambda x, max: _clamp(x, None, max),
    "relu": partial(_activation, "relu"),
    "silu": partial(_activation, "silu"),
    "hardswish": partial(_activation, "hardswish"),
    "gelu": _gelu,
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) * (1 / 6),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "softplus": _softplus,
    "mish": lambda x: x * _tanh_of_softplus(x),
    "where": lambda mask, a, b: where(mask > 0, a, b),
    "masked_fill": lambda x, mask, value: where(mask > 0, value, x),
    # Gradients take dy first.
    "threshold_backward": lambda dy, x, threshold: where(x <= threshold, 0, dy),
    "hardtanh_backward": lambda dy, x, low, high: where((x <= low) | (x >= high), 0, dy),
    "hardsigmoid_backward": lambda dy, x: where((x <= -3) | (x >= 3), 0, dy * (1 / 6)),
    "hardswish_backward": partial(_activation_backward, "hardswish"),
    "silu_backward": partial(_activation_backward, "silu"),
    "gelu_backward": _gelu_backward,
    "sigmoid_backward": lambda dy, y: dy * (1 - y) * y,
    "tanh_backward": lambda dy, y: dy * (1 - y * y),
    "leaky_relu_backward": lambda dy, x, slope, is_result=False: where(x > 0, dy, dy * slope),
    "slope_backward": lambda dy, x: where(x > 0, 0, dy * x),
    "elu_backward": _elu_backward,
    "softplus_backward": lambda dy, x, beta, threshold: where(x * beta > threshold, dy, dy * _sigmoid(x * beta)),
    "mish_backward": _mish_backward,
    "dropout_backward": lambda dy, mask, scale: dy * mask * scale,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, 0)),
}
COMPARISONS: dict[str, Callable[..., Formula]] = {
    "lt": partial(_comparison, operator.lt),
    "le": partial(_comparison, operator.le),
    "gt": partial(_comparison, operator.gt),
    "ge": partial(_comparison, operator.ge),
    "eq": partial(_comparison, equals),
    "ne": lambda a, b: where(equals(a, b), 0, 1),
}
LOGIC: dict[str, Callable[..., Formula]] = {
    "and": operator.mul,
    "or": at_least,
    "not": lambda mask: 1 - mask,
}


_FUNCTIONS = ARITHMETIC | COMPARISONS | LOGIC


def constant(number: object) -> float:
    """Returns the number as a formula can hold it. There a NaN would not equal itself."""
    require(isinstance(number, (int, float)), "a number is complex")
    value = cast(float, number)
    require(abs(value) == math.inf or abs(value) <= _LARGEST_FLOAT32, "a number is extreme")
    return float(value)


def elementwise(builder: NetworkBuilder, name: str, dtype: DType, *arguments: object, **options: object) -> Buffer:
    """Applies a function to arrays and numbers, of which the first is an array, and gives a result of this dtype."""
    dtypes = {array.dtype for array in arguments if isinstance(array, Buffer)}
    if name in COMPARISONS:  # a fused 16-bit value has not been rounded, and would compare otherwise
        require(dtypes in ({"float32"}, {"float64"}), "it compares other types than float32 or float64")
    elif name in LOGIC:
        require(dtypes == {"bool"}, "it is logic on numbers")
    else:
        require(dtype in FLOATS, "it is arithmetic on masks")
    arrays: list[Buffer] = []

    def term(argument: object) -> object:
        if not isinstance(argument, Buffer):
            return argument if argument is None or isinstance(argument, str) else constant(argument)
        if name in ARITHMETIC and argument.dtype == "float64" != arithmetic_type(dtype):
            with builder.unnamed():  # it stands for a number, which does not widen the arithmetic
                argument = builder.pointwise(operand(0), [argument], arithmetic_type(dtype), rounds=True)
        if argument not in arrays:
            arrays.append(argument)
        return operand(arrays.index(argument))

    formula = _FUNCTIONS[name](*map(term, arguments), **{key: term(value) for key, value in options.items()})
    return builder.pointwise(formula, arrays, dtype)
