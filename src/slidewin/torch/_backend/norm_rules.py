"""Rules for batch, group and layer norm, and for their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from slidewin._core import Buffer, DType, arithmetic_type
from slidewin._graph import norms
from slidewin._graph.norms import Moments, SavedNorm
from slidewin._ops import norm
from slidewin._ops.formulas import operand
from slidewin.torch import _aten
from slidewin.torch._aten import Sizes, require
from slidewin.torch._backend import functions
from slidewin.torch._backend.rules import LAYERS, POINTWISE, Site, aten, rule_for

Results = Sequence[Buffer | None]


def _per_channel(site: Site, vector: Buffer, x: Buffer) -> Buffer:
    return site.builder.reshape(vector, (1, x.shape[1], *[1] * (len(x.shape) - 2)))


def _as_traced(site: Site, results: Results, shapes: Sequence[Sequence[int]]) -> Results:
    """Returns each result in its shape, and in the dtype that PyTorch gives it."""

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
    y = norms.normalised(builder, x, mean, *norms.coefficients(builder, inverse_deviation, weight, bias))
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


@rule_for(aten._native_batch_norm_legit_no_training.default)
def _batch_norm_in_eval(
    site: Site,
    x: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    mean: Buffer,
    variance: Buffer,
    _: float,
    eps: float,
) -> Results:
    coefficients = norms.folded_coefficients(
        site.builder, arithmetic_type(x.dtype), (mean, variance), weight, bias, eps
    )
    return _normalised(site, x, None, *coefficients), None, None


@rule_for(functions.folded_scale_and_shift, among=LAYERS)
def _folded_scale_and_shift(
    site: Site, weight: Buffer | None, bias: Buffer | None, mean: Buffer, variance: Buffer, eps: float
) -> Results:
    return norms.folded_coefficients(site.builder, site.dtype, (mean, variance), weight, bias, eps)


@rule_for(functions.scale_and_shift, among=LAYERS)
def _scale_and_shift(site: Site, inverse_deviation: Buffer, weight: Buffer | None, bias: Buffer | None) -> Results:
    with site.builder.unnamed():
        results = norms.coefficients(site.builder, inverse_deviation, weight, bias)
        return _as_traced(site, results, [inverse_deviation.shape] * 2)


@rule_for(functions.normalised, among=POINTWISE)
def _normalised(site: Site, x: Buffer, mean: Buffer | None, scale: Buffer, shift: Buffer) -> Buffer:
    scale, shift = _per_channel(site, scale, x), _per_channel(site, shift, x)
    return norms.normalised(site.builder, x, mean and _per_channel(site, mean, x), scale, shift)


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
        mean = running_mean
        inverse_deviation = norms.inverse_deviation_of(site.builder, running_var, eps, arithmetic_type(x.dtype))
    mean, inverse_deviation = (_per_channel(site, each, x) for each in (mean, inverse_deviation))
    dims = [0, *range(2, len(x.shape))]
    saved = SavedNorm(x, mean, inverse_deviation, weight and _per_channel(site, weight, x), dims)
    gradients = norms.batch_norm_gradients(site.builder, saved, dy, training)
    return _as_traced(site, gradients, [x.shape, x.shape[1:2], x.shape[1:2]])


def _group_norm_of(x: Buffer, weight: Buffer | None, bias: Buffer | None, groups: int, eps: float) -> norm.Norm:
    return _aten.group_norm(x.layout(), weight and weight.layout(), bias and bias.layout(), groups, eps)


@rule_for(aten.native_group_norm.default, among=LAYERS)
def _group_norm(
    site: Site, x: Buffer, weight: Buffer | None, bias: Buffer | None, n: int, c: int, hw: int, groups: int, eps: float
) -> Results:
    op = _group_norm_of(x, weight, bias, groups, eps)
    if site.uses_extra_results:
        op = replace(op, statistics_dtype=site.dtypes[1])
    results = site.builder.apply(op, *filter(None, [x, weight, bias]))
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
    return _as_traced(site, op.arrange(site.builder.apply(op, *inputs)), [x.shape, (c,), (c,)])


@rule_for(aten.native_layer_norm.default, among=LAYERS)
def _layer_norm(site: Site, x: Buffer, shape: Sizes, weight: Buffer | None, bias: Buffer | None, eps: float) -> Results:
    y, wide = norms.layer_norm(site.builder, x, len(shape), weight, bias, float(eps)), arithmetic_type(x.dtype)
    if not site.uses_extra_results:
        return y, None, None
    moments = Moments(site.builder, x, range(len(x.shape) - len(shape), len(x.shape)))
    mean, inverse_deviation = moments.mean(wide), moments.inverse_deviation(eps, wide)
    return _as_traced(site, [y, mean, inverse_deviation], [x.shape, mean.shape, mean.shape])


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
    return _as_traced(site, norms.layer_norm_gradients(site.builder, saved, dy), [x.shape, shape, shape])
