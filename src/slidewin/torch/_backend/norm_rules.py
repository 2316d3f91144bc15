"""Rules for batch, group and layer norm, and for their gradients. Batch norm in eval is among the `decompositions`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from slidewin._core.dtypes import FLOATS, DType, arithmetic_type
from slidewin._core.program import Buffer
from slidewin._network import normalisation
from slidewin._network.normalisation import Moments, SavedNorm
from slidewin._ops import norm
from slidewin._ops.formulas import multiply_add, operand, sqrt
from slidewin.torch._backend import functions
from slidewin.torch._backend.rules import LAYERS, POINTWISE, Site, aten, rule_for
from slidewin.torch._rules import Sizes, checked, require

Results = Sequence[Buffer | None]


def _per_channel(site: Site, vector: Buffer, x: Buffer) -> Buffer:
    return site.builder.reshape(vector, (1, x.shape[1], *[1] * (len(x.shape) - 2)))


def _as_traced(site: Site, results: Results, shapes: Sequence[Sequence[int]]) -> Results:
    """Each in its shape, and in the dtype that PyTorch gives it."""

    def converted(array: Buffer, dtype: DType) -> Buffer:
        return array if array.dtype == dtype else site.builder.pointwise(operand(0), [array], dtype)

    return [
        None if array is None or dtype is None else site.builder.reshape(converted(array, dtype), tuple(shape))
        for array, dtype, shape in zip(results, site.dtypes, shapes, strict=True)
    ]


@rule_for(aten._native_batch_norm_legit_functional.default, among=LAYERS)
def _batch_norm(
    site: Site,
    x: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    running_mean: Buffer | None,
    running_var: Buffer | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    require(training and eps > 0, "it is not training, or has no eps")
    builder, wide = site.builder, arithmetic_type(x.dtype)
    moments = Moments(builder, x, [0, *range(2, len(x.shape))])
    mean, inverse_deviation = moments.mean(wide), moments.inverse_deviation(eps, wide)
    weight, bias = (each and _per_channel(site, each, x) for each in (weight, bias))
    y = normalisation.normalised(
        builder, x, mean, *normalisation.coefficients(builder, inverse_deviation, weight, bias)
    )
    vectors = [mean, inverse_deviation]
    if running_mean is not None and running_var is not None:
        vectors.append(moments.running_mean(_per_channel(site, running_mean, x), momentum))
        vectors.append(moments.running_variance(_per_channel(site, running_var, x), momentum))
    return _as_traced(site, [y, *vectors], [x.shape, *[x.shape[1:2]] * len(vectors)])


@rule_for(aten._native_batch_norm_legit.no_stats, among=LAYERS)
def _batch_norm_without_running(
    site: Site, x: Buffer, weight: Buffer | None, bias: Buffer | None, training: bool, momentum: float, eps: float
) -> Results:
    return _batch_norm(site, x, weight, bias, None, None, training, momentum, eps)


@rule_for(functions.scale_and_shift, among=LAYERS)
def _scale_and_shift(site: Site, inverse_deviation: Buffer, weight: Buffer | None, bias: Buffer | None) -> Results:
    with site.builder.unnamed():
        results = normalisation.coefficients(site.builder, inverse_deviation, weight, bias)
        return _as_traced(site, results, [inverse_deviation.shape] * 2)


@rule_for(functions.normalised, among=POINTWISE)
def _normalised(site: Site, x: Buffer, mean: Buffer, scale: Buffer, shift: Buffer) -> Buffer:
    return normalisation.normalised(site.builder, x, *[_per_channel(site, each, x) for each in (mean, scale, shift)])


@rule_for(aten.native_batch_norm_backward.default, among=LAYERS)
def _batch_norm_backward(
    site: Site,
    dy: Buffer,
    x: Buffer,
    weight: Buffer | None,
    running_mean: Buffer,
    running_var: Buffer,
    mean: Buffer,
    inverse_deviation: Buffer,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Results:
    if not training:
        mean, wide = running_mean, arithmetic_type(x.dtype)
        with site.builder.unnamed():
            inverse_deviation = site.builder.pointwise(1 / sqrt(operand(0) + eps), [running_var], wide)
    mean, inverse_deviation = (_per_channel(site, each, x) for each in (mean, inverse_deviation))
    dims = [0, *range(2, len(x.shape))]
    saved = SavedNorm(x, mean, inverse_deviation, weight and _per_channel(site, weight, x), dims)
    gradients = normalisation.batch_norm_gradients(site.builder, saved, dy, training)
    return _as_traced(site, gradients, [x.shape, x.shape[1:2], x.shape[1:2]])


def _group_norm_of(x: Buffer, weight: Buffer | None, bias: Buffer | None, groups: int, eps: float) -> norm.Norm:
    given = {"x": x, "weight": weight, "bias": bias}
    return checked(norm.group_norm, {name: array.layout() for name, array in given.items() if array}, groups, eps)


@rule_for(aten.native_group_norm.default, among=LAYERS)
def _group_norm(
    site: Site, x: Buffer, weight: Buffer | None, bias: Buffer | None, n: int, c: int, hw: int, groups: int, eps: float
) -> Results:
    op = _group_norm_of(x, weight, bias, groups, eps)
    if site.uses_extra_results:
        op = replace(op, statistics_dtype=site.dtypes[1])
    results = site.builder.operation(op, [array for array in (x, weight, bias) if array])
    return results if site.uses_extra_results else [*results, None, None]


@rule_for(aten.native_group_norm_backward.default, among=LAYERS)
def _group_norm_backward(
    site: Site,
    dy: Buffer,
    x: Buffer,
    mean: Buffer,
    inverse_deviation: Buffer,
    weight: Buffer | None,
    n: int,
    c: int,
    hw: int,
    groups: int,
    wanted: Sequence[bool],
) -> Results:
    require(any(wanted) and dy.dtype == x.dtype, "it has no results, or two dtypes")
    forward = _group_norm_of(x, weight, None, groups, eps=0)  # which the inverse deviation includes already
    op = norm.NormGradient(replace(forward, statistics_dtype=mean.dtype), *wanted)
    inputs = [array for array in (site.builder.with_lanes_of(x, dy), x, mean, inverse_deviation, weight) if array]
    return _as_traced(site, op.arrange(site.builder.operation(op, inputs)), [x.shape, (c,), (c,)])


@rule_for(aten.native_layer_norm.default, among=LAYERS)
def _layer_norm(site: Site, x: Buffer, shape: Sizes, weight: Buffer | None, bias: Buffer | None, eps: float) -> Results:
    builder, length, wide = site.builder, math.prod(shape), arithmetic_type(x.dtype)
    require(length > 1 and x.dtype in FLOATS, "it normalises single elements")
    affine = [array for array in (weight, bias) if array is not None]
    rows = builder.reshape(x, (*x.shape[: -len(shape)], length))
    y = builder.reshape(builder.layer_norm(rows, float(eps), wide if affine else x.dtype), x.shape)
    if len(affine) == 2:
        y = builder.pointwise(multiply_add(operand(0), operand(1), operand(2)), [y, *affine], x.dtype)
    elif affine:
        formula = operand(0) + operand(1) if weight is None else operand(0) * operand(1)
        y = builder.pointwise(formula, [y, *affine], x.dtype)
    if not site.uses_extra_results:
        return y, None, None
    moments, kept = Moments(builder, rows, [len(rows.shape) - 1]), (*rows.shape[:-1], *[1] * len(shape))
    return _as_traced(site, [y, moments.mean(wide), moments.inverse_deviation(eps, wide)], [x.shape, kept, kept])


@rule_for(aten.native_layer_norm_backward.default, among=LAYERS)
def _layer_norm_backward(
    site: Site,
    dy: Buffer,
    x: Buffer,
    shape: Sizes,
    mean: Buffer,
    inverse_deviation: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    wanted: Sequence[bool],
) -> Results:
    saved = SavedNorm(x, mean, inverse_deviation, weight, range(len(x.shape) - len(shape), len(x.shape)))
    return _as_traced(site, normalisation.layer_norm_gradients(site.builder, saved, dy), [x.shape, shape, shape])
