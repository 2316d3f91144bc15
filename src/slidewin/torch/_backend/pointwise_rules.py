"""Each pointwise operator as a formula. A mask is 1 where it holds, and otherwise 0."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import TypeVar, cast

import torch
from torch.fx import Node

from slidewin._core.dtypes import FLOATS, ITEMSIZE, arithmetic_type
from slidewin._core.program import Buffer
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
from slidewin.torch._backend.rules import POINTWISE, Site, aten, is_number, name_of, rule_for
from slidewin.torch._rules import require

Factor = TypeVar("Factor", Formula, float)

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


def _exp(x: Formula) -> Formula:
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


def _power(x: Formula, exponent: float) -> Formula:
    powers = {1: x, 2: x * x, 3: x * x * x, 4: (x * x) * (x * x), 0.5: sqrt(x)}
    require(abs(exponent) in powers, f"no kernel for the exponent {exponent}")
    return powers[exponent] if exponent > 0 else 1 / powers[-exponent]


def _comparison(compare: Callable[[Formula, Term], Formula], a: Formula, b: Term) -> Formula:
    return where(compare(a, b), 1, 0)


_ARITHMETIC: dict[str, Callable[..., Formula]] = {
    "add.Tensor add.Scalar": lambda a, b, alpha=1: a + _times(b, alpha),
    "sub.Tensor sub.Scalar": lambda a, b, alpha=1: a - _times(b, alpha),
    "rsub.Tensor rsub.Scalar": lambda a, b, alpha=1: b - _times(a, alpha),
    "mul.Tensor mul.Scalar": operator.mul,
    "div.Tensor div.Scalar": operator.truediv,
    "addcmul": lambda a, b, c, value=1: multiply_add(_times(b, value), c, a),
    "addcdiv": lambda a, b, c, value=1: a + _times(b, value) / c,
    "neg": operator.neg,
    "abs": abs,
    "reciprocal": lambda x: 1 / x,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    "pow.Tensor_Scalar": _power,
    "exp": _exp,
    "expm1": lambda x: where(x > _EXP_NEARLY_OVERFLOWS, _exp(x), expm1(x)),
    "log": log,
    "log1p": _log1p,
    "erf": erf,
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "clamp clamp.Tensor clamp_min clamp_min.Tensor maximum": _clamp,
    "clamp_max clamp_max.Tensor minimum": lambda x, max: _clamp(x, None, max),
    "relu": partial(_activation, "relu"),
    "silu": partial(_activation, "silu"),
    "hardswish": partial(_activation, "hardswish"),
    "gelu": _gelu,
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) * (1 / 6),
    "leaky_relu _prelu_kernel": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "softplus": _softplus,
    "mish": lambda x: x * _tanh_of_softplus(x),
    "where.self": lambda mask, a, b: where(mask > 0, a, b),
    "masked_fill.Scalar masked_fill.Tensor": lambda x, mask, value: where(mask > 0, value, x),
}
_GRADIENTS: dict[str, Callable[..., Formula]] = {
    "threshold_backward": lambda dy, x, threshold: where(x <= threshold, 0, dy),
    "hardtanh_backward": lambda dy, x, low, high: where((x <= low) | (x >= high), 0, dy),
    "hardsigmoid_backward": lambda dy, x: where((x <= -3) | (x >= 3), 0, dy * (1 / 6)),
    "hardswish_backward": partial(_activation_backward, "hardswish"),
    "silu_backward": partial(_activation_backward, "silu"),
    "gelu_backward": _gelu_backward,
    "sigmoid_backward": lambda dy, y: dy * (1 - y) * y,
    "tanh_backward": lambda dy, y: dy * (1 - y * y),
    "leaky_relu_backward": lambda dy, x, slope, is_result: where(x > 0, dy, dy * slope),
    "elu_backward": _elu_backward,
    "softplus_backward": lambda dy, x, beta, threshold: where(x * beta > threshold, dy, dy * _sigmoid(x * beta)),
    "mish_backward": _mish_backward,
    "native_dropout_backward": lambda dy, mask, scale: dy * mask * scale,
    "sgn sign": lambda x: where(x > 0, 1, where(x < 0, -1, 0)),
}
_COMPARISONS: dict[str, Callable[..., Formula]] = {
    "lt.Tensor lt.Scalar": partial(_comparison, operator.lt),
    "le.Tensor le.Scalar": partial(_comparison, operator.le),
    "gt.Tensor gt.Scalar": partial(_comparison, operator.gt),
    "ge.Tensor ge.Scalar": partial(_comparison, operator.ge),
    "eq.Tensor eq.Scalar": partial(_comparison, equals),
    "ne.Tensor ne.Scalar": lambda a, b: where(equals(a, b), 0, 1),
}
_LOGIC: dict[str, Callable[..., Formula]] = {
    "logical_and bitwise_and.Tensor": operator.mul,
    "logical_or bitwise_or.Tensor": at_least,
    "logical_not bitwise_not": lambda mask: 1 - mask,
}


def constant(number: float) -> float:
    """For a formula, in which a NaN would not equal itself."""
    is_ordinary = isinstance(number, (int, float)) and not math.isnan(number)
    require(
        is_ordinary and (math.isinf(number) or abs(number) <= torch.finfo(torch.float32).max), "a number is extreme"
    )
    return float(number)


def _pointwise(make: Callable[..., Formula], site: Site, *args: object, **kwargs: object) -> Buffer:
    varying = [node.meta["val"] for node in site.node.all_input_nodes if is_number(node)]
    require(all([isinstance(each, torch.SymInt) for each in varying]), "a number in it changes from call to call")
    require(isinstance(args[0], Buffer), "its first argument is a number")
    arrays: list[Buffer] = []

    def term(argument: object, traced: object) -> object:
        if isinstance(traced, Node) and isinstance(argument, int):  # a size
            argument = site.builder.number(argument, arithmetic_type(cast(Buffer, args[0]).dtype))
        if not isinstance(argument, Buffer):
            return argument if argument is None or isinstance(argument, str) else constant(argument)  # type: ignore[arg-type]
        if argument not in arrays:
            arrays.append(argument)
        return operand(arrays.index(argument))

    terms = list(map(term, args, site.node.args))
    formula = make(*terms, **{name: term(argument, site.node.kwargs[name]) for name, argument in kwargs.items()})
    return site.builder.pointwise(formula, arrays, site.dtype)


def _arithmetic(make: Callable[..., Formula], site: Site, *args: object, **kwargs: object) -> Buffer:
    require(site.dtype in FLOATS, "it is arithmetic on masks")
    compute = arithmetic_type(site.dtype)

    def narrowed(argument: object) -> object:
        """A float64 tensor without axes counts as a number, and does not widen the arithmetic."""
        if isinstance(argument, Buffer) and argument.dtype == "float64" != compute:
            with site.builder.unnamed():
                return site.builder.pointwise(operand(0), [argument], compute, rounds=True)
        return argument

    return _pointwise(make, site, *map(narrowed, args), **kwargs)


def _compare(make: Callable[..., Formula], site: Site, *args: object) -> Buffer:
    """A fused 16-bit value has not been rounded, and would compare otherwise."""
    dtypes = {array.dtype for array in args if isinstance(array, Buffer)}
    require(dtypes in ({"float32"}, {"float64"}), "it compares other types than float32 or float64")
    return _pointwise(make, site, *args)


def _logic(make: Callable[..., Formula], site: Site, *masks: Buffer) -> Buffer:
    require(all([mask.dtype == "bool" for mask in masks]), "it is logic on numbers")
    return _pointwise(make, site, *masks)


def cast_to(site: Site, x: Buffer) -> Buffer:
    """x, in the dtype of the operator's result."""
    if x.dtype == site.dtype:
        return x
    require(site.dtype in FLOATS, "it casts to a mask")
    value = operand(0)
    is_asked_for = name_of(site.node) != "batch_norm"  # whose decomposition widens and narrows on its own account
    rounds = is_asked_for and x.dtype in FLOATS and ITEMSIZE[site.dtype] <= ITEMSIZE[x.dtype]
    if rounds and site.dtype == "bfloat16":  # rounding would carry a NaN's low bits into its sign
        value = where(equals(value, value), value, math.nan)
    return site.builder.pointwise(value, [x], site.dtype, rounds)


@rule_for(aten._to_copy.default, among=POINTWISE)
def _to_copy(site: Site, x: Buffer, pin_memory: bool | None = None, **_: object) -> Buffer:
    require(not pin_memory, "it pins memory")
    return cast_to(site, x)


@rule_for(aten._prelu_kernel_backward.default)
def _prelu_backward(site: Site, dy: Buffer, x: Buffer, weight: Buffer) -> tuple[Buffer, Buffer]:
    """The weight's gradient has yet to be summed."""
    g, z, slope = map(operand, range(3))
    dx = site.builder.pointwise(where(z > 0, g, g * slope), [dy, x, weight], site.dtype)
    return dx, site.builder.pointwise(where(z > 0, 0, g * z), [dy, x], site.dtype)


def _register(rule: Callable[..., Buffer], table: dict[str, Callable[..., Formula]]) -> set[object]:
    """Gives the table's operators."""
    operators: set[object] = set()
    for names, make in table.items():
        for name in names.split():
            packet, _, overload = name.partition(".")
            operators.add(target := getattr(getattr(aten, packet), overload or "default"))
            rule_for(target, among=POINTWISE)(partial(rule, make))
    return operators


_register(_arithmetic, _ARITHMETIC | _GRADIENTS)
_register(_logic, _LOGIC)
COMPARISONS = _register(_compare, _COMPARISONS)
