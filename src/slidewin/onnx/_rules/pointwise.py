"""Rules for the operators that work on each element by itself."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from onnx import TensorProto

from slidewin._core import Buffer, DType
from slidewin._graph import quantisation, shapes
from slidewin._graph.builder import UnsupportedError, require
from slidewin._graph.elementwise import COMPARISONS, LOGIC, elementwise
from slidewin.onnx._rules.table import Site, dim_of, rule_for

_OF_ARRAYS = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Reciprocal", "Sqrt", "Exp", "Log")},
    **{name: name.lower() for name in ("Tanh", "Sigmoid", "Relu", "HardSwish", "Mish", "Softplus", "And", "Or", "Not")},
    "PRelu": "leaky_relu",
    "Less": "lt",
    "LessOrEqual": "le",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "Equal": "eq",
}
"""These operators have no attributes, and stand for these elementwise functions."""
_FLOATS: dict[int, DType] = {
    TensorProto.FLOAT: "float32",
    TensorProto.DOUBLE: "float64",
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "bfloat16",
}


def apply(site: Site, function: str, x: Buffer, *others: object) -> Buffer:
    dtype = "bool" if function in COMPARISONS or function in LOGIC else x.dtype
    require(all([each.dtype == x.dtype for each in others if isinstance(each, Buffer)]), "its inputs differ in type")
    return elementwise(site.builder, function, dtype, x, *others)


def _of_arrays(function: str, site: Site, x: Buffer, *others: Buffer | None) -> Buffer:
    def term(array: Buffer | None, literal: float | None) -> object:
        return literal if array and literal is not None and len(array.shape) <= len(x.shape) else array

    return apply(site, function, x, *map(term, others, site.literals[1:]))


def _of_many(function: str, site: Site, *arrays: Buffer) -> Buffer:
    return reduce(partial(apply, site, function), arrays)


@rule_for("Clip")
def _clip(site: Site, x: Buffer, min: Buffer | float | None = None, max: Buffer | float | None = None) -> Buffer:
    if site.node.opset < 11:
        return apply(site, "clamp", x, min, max)
    bounds = [site.builder.reshape(each, ()) if isinstance(each, Buffer) else None for each in (min, max)]
    return _of_arrays("clamp", site, x, *bounds)


@rule_for("Pow", arrays=1)
def _power(site: Site, x: Buffer, exponent: Sequence[float]) -> Buffer:
    require(len(exponent) == 1 and len(site.shapes[1] or ()) <= len(x.shape), "it has several exponents")
    return apply(site, "pow", x, exponent[0], "c")


@rule_for("HardSigmoid")
def _hard_sigmoid(site: Site, x: Buffer, alpha: float = 0.2, beta: float = 0.5) -> Buffer:
    return apply(site, "clamp", apply(site, "add", apply(site, "mul", x, alpha), beta), 0, 1)


@rule_for("Selu")
def _selu(site: Site, x: Buffer, alpha: float = 1.67326319217681885, gamma: float = 1.05070102214813232) -> Buffer:
    return apply(site, "elu", x, alpha, gamma)


@rule_for("Where")
def _where(site: Site, mask: Buffer, a: Buffer, b: Buffer) -> Buffer:
    return elementwise(site.builder, "where", a.dtype, mask, a, b)


@rule_for("Cast", integers="read")
def _cast(site: Site, x: Buffer, to: int, saturate: int = 1) -> Buffer:
    require(to in _FLOATS, "it casts to another type than a float")
    return shapes.cast(site.builder, x, _FLOATS[to])


@rule_for("Dropout", arrays=1)
def _dropout(
    site: Site, x: Buffer, ratio: object = None, training_mode: Sequence[bool] | None = None, seed: int = 0
) -> Buffer:
    require(not any(training_mode or ()), "it is training")
    return x


def _along(site: Site, x: Buffer, axis: int, array: Buffer) -> Buffer:
    """Shapes a scale or a zero point against x. It is for all of x, or for each index along an axis."""
    if array.shape in ((), (1,)):
        return site.builder.reshape(array, ())
    dim = dim_of(x, axis)
    require(array.shape == x.shape[dim : dim + 1])
    return site.builder.reshape(array, array.shape + (1,) * (len(x.shape) - 1 - dim))


@rule_for("QuantizeLinear", integers="read")
def _quantise(
    site: Site, x: Buffer, scale: Buffer, zero: Buffer | None = None, axis: int = 1, saturate: int = 1
) -> Buffer:
    dtype = site.carried.get(site.node.inputs[2]) if zero else "uint8"
    if dtype is None:
        raise UnsupportedError("it quantises to another type than 8-bit integers")
    site.carried[site.node.outputs[0]] = dtype
    shaped = partial(_along, site, x, axis)
    return quantisation.quantise(site.builder, x, shaped(scale), zero and shaped(zero), dtype)


@rule_for("DequantizeLinear", integers="read")
def _dequantise(site: Site, x: Buffer, scale: Buffer, zero: Buffer | None = None, axis: int = 1) -> Buffer:
    shaped = partial(_along, site, x, axis)
    return quantisation.dequantise(site.builder, x, shaped(scale), zero and shaped(zero))


@rule_for("DynamicQuantizeLinear")
def _quantise_dynamically(site: Site, x: Buffer) -> Sequence[Buffer]:
    require(x.shape, "it quantises one number")
    site.carried.update(dict.fromkeys(site.node.outputs[::2], "uint8"))
    return quantisation.quantise_dynamically(site.builder, x)


for _operator, _function in _OF_ARRAYS.items():
    rule_for(_operator)(partial(_of_arrays, _function))
for _operator, _function in {"Max": "clamp", "Min": "minimum", "Sum": "add"}.items():  # a clamp's first bound is below
    rule_for(_operator)(partial(_of_many, _function))
rule_for("Erf", is_layer=True)(partial(_of_arrays, "erf"))
rule_for("Gelu", is_layer=True)(lambda site, x, approximate="none": apply(site, "gelu", x, approximate))
rule_for("LeakyRelu")(lambda site, x, alpha=0.01: apply(site, "leaky_relu", x, alpha))
rule_for("Elu")(lambda site, x, alpha=1.0: apply(site, "elu", x, alpha))
rule_for("Celu")(lambda site, x, alpha=1.0: apply(site, "celu", x, alpha))
rule_for("Swish")(
    lambda site, x, alpha=1.0: apply(site, "mul", x, apply(site, "sigmoid", apply(site, "mul", x, alpha)))
)
rule_for("IsNaN")(lambda site, x: apply(site, "ne", x, x))
rule_for("Identity", integers="moved")(lambda site, x: x)
