"""Rules for convolutions, linear layers, pools, reductions and norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from slidewin._core.dtypes import FLOATS, arithmetic_type
from slidewin._core.memory import Layout
from slidewin._core.program import Buffer
from slidewin._cpu.convolution import runs_depthwise
from slidewin._cpu.jit.target import host_target
from slidewin._ops import conv, norm, pool
from slidewin._ops.formulas import multiply_add, operand
from slidewin._ops.reductions import norm_name
from slidewin.torch._backend.rules import LAYERS, Rule, Site, aten, require, rule_for
from slidewin.torch._backend.view_rules import dim_of, squeeze, transpose

Sizes = Sequence[int]
OnlyFirst = tuple[Buffer, None] | tuple[Buffer, None, None]


def _layouts(*arrays: Buffer) -> list[Layout]:
    return [array.layout() for array in arrays]


def _per_axis(sizes: Sizes | int, rank: int) -> tuple[int, ...]:
    sizes = [sizes] if isinstance(sizes, int) else sizes
    return tuple(sizes) * (rank if len(sizes) == 1 else 1)


def _add_conv(site: Site, op: conv.Conv, inputs: Sequence[Buffer]) -> Buffer:
    is_outrun = op.dtype in host_target().multiplies_natively and not runs_depthwise(op)
    require(not is_outrun, f"this CPU multiplies {op.dtype} itself, which only PyTorch's kernels use")
    return site.builder.conv(op, inputs)


@rule_for(aten.convolution.default, among=LAYERS)
def _convolution(
    site: Site,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Buffer:
    inputs, rank = [x, weight] if bias is None else [x, weight, bias], len(weight.shape) - 2
    steps, pads, spacings, extras = (_per_axis(each, rank) for each in (stride, padding, dilation, output_padding))
    if transposed:
        return _add_conv(site, conv.conv_transpose(_layouts(*inputs), steps, pads, extras, groups, spacings), inputs)
    return _add_conv(site, conv.conv(_layouts(*inputs), steps, pads, spacings, groups), inputs)


@rule_for(aten.mm.default, among=LAYERS)
def _matrix_product(site: Site, x: Buffer, weight: Buffer) -> Buffer:
    """A convolution of one tap, along the rows of x."""
    filters = transpose(site, weight)
    inputs = x, filters._replace(shape=(*filters.shape, 1), strides=(*filters.strides, filters.strides[-1]))
    return _add_conv(site, conv.conv(_layouts(*inputs), channel_axis=-1), inputs)


@rule_for(aten.addmm.default, among=LAYERS)
def _linear(site: Site, bias: Buffer, x: Buffer, weight: Buffer, beta: float = 1, alpha: float = 1) -> Buffer:
    require(beta == alpha == 1, "it scales its terms")
    return site.builder.pointwise(operand(0) + operand(1), [_matrix_product(site, x, weight), bias], site.dtype)


def _add_pool(site: Site, op: pool.Pool, x: Buffer) -> Buffer:
    require(x.dtype == site.dtype and x.dtype in FLOATS, "it changes the dtype, or pools a mask")
    return site.builder.pool(op, x)


def _max_pool(
    rank: int,
    site: Site,
    x: Buffer,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> OnlyFirst:
    sizes, steps, pads, spacings = (
        _per_axis(each, rank) for each in (kernel_size, stride or kernel_size, padding, dilation)
    )
    return _add_pool(site, pool.fixed_pool(_layouts(x), "max", sizes, steps, pads, spacings, ceil_mode), x), None


def _avg_pool(
    rank: int,
    site: Site,
    x: Buffer,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Buffer:
    window = [_per_axis(each, rank) for each in (kernel_size, stride or kernel_size, padding)]
    return _add_pool(site, pool.avg_pool(_layouts(x), count_include_pad, divisor_override, *window, 1, ceil_mode), x)


def _adaptive_avg_pool(rank: int, site: Site, x: Buffer, sizes: Sizes) -> Buffer:
    return _add_pool(site, pool.adaptive_pool(_layouts(x), "avg", _per_axis(sizes, rank)), x)


def _adaptive_max_pool(rank: int, site: Site, x: Buffer, sizes: Sizes) -> OnlyFirst:
    return _add_pool(site, pool.adaptive_pool(_layouts(x), "max", _per_axis(sizes, rank)), x), None


_POOLS: dict[str, Rule] = {
    "max_pool{}d_with_indices": _max_pool,
    "avg_pool{}d": _avg_pool,
    "_adaptive_avg_pool{}d": _adaptive_avg_pool,
    "adaptive_max_pool{}d": _adaptive_max_pool,
}
"""PyTorch gives a 1-D pool as a 2-D one."""
for (_name, _rule), _rank in product(_POOLS.items(), (2, 3)):
    rule_for(getattr(aten, _name.format(_rank)).default, among=LAYERS)(partial(_rule, _rank))


def _reduce(
    reduction: str, site: Site, x: Buffer, dim: Sizes | None = None, keepdim: bool = False, dtype: object = None
) -> Buffer:
    """A pool whose one window is the whole of these axes."""
    dims = sorted([dim_of(x, each) for each in dim or range(len(x.shape))])
    require(1 <= len(dims) <= min(3, len(x.shape)), "it reduces more than three axes, or none")
    op = pool.adaptive_pool(_layouts(x), "avg" if reduction == "sum" else reduction, (1,) * len(dims), tuple(dims))
    y = _add_pool(site, replace(op, divisor=1) if reduction == "sum" else op, x)
    return y if keepdim else squeeze(site, y, dims)


@rule_for(aten.linalg_vector_norm.default)
def _vector_norm(
    site: Site, x: Buffer, ord: float = 2, dim: Sizes | None = None, keepdim: bool = False, dtype: object = None
) -> Buffer:
    require(ord == 2, "it is not the Euclidean norm")
    return _reduce(norm_name(2), site, x, dim, keepdim)


rule_for(aten.mean.dim, aten.mean.default)(partial(_reduce, "avg"))
rule_for(aten.sum.dim_IntList)(partial(_reduce, "sum"))
rule_for(aten.amax.default)(partial(_reduce, "max"))
rule_for(aten.amin.default)(partial(_reduce, "min"))


def _add_group_norm(
    site: Site, x: Buffer, weight: Buffer | None, bias: Buffer | None, groups: int, eps: float
) -> Buffer:
    given = {name: array for name, array in {"x": x, "weight": weight, "bias": bias}.items() if array is not None}
    op = norm.group_norm(dict(zip(given, _layouts(*given.values()), strict=True)), groups, eps)
    return site.builder.norm(op, list(given.values()))


@rule_for(aten.native_group_norm.default, among=LAYERS)
def _group_norm(
    site: Site, x: Buffer, weight: Buffer | None, bias: Buffer | None, n: int, c: int, hw: int, groups: int, eps: float
) -> OnlyFirst:
    return _add_group_norm(site, x, weight, bias, groups, eps), None, None


@rule_for(aten._native_batch_norm_legit.no_stats, among=LAYERS)
def _instance_norm(
    site: Site, x: Buffer, weight: Buffer | None, bias: Buffer | None, training: bool, momentum: float, eps: float
) -> OnlyFirst:
    """PyTorch gives it as a batch norm of one sample."""
    require(x.shape[0] == 1, "it takes the statistics of a batch")
    return _add_group_norm(site, x, weight, bias, x.shape[1], eps), None, None


@rule_for(aten.native_layer_norm.default, among=LAYERS)
def _layer_norm(
    site: Site, x: Buffer, shape: Sizes, weight: Buffer | None, bias: Buffer | None, eps: float
) -> OnlyFirst:
    builder, length = site.builder, math.prod(shape)
    require(length > 1 and x.dtype in FLOATS, "it normalises single elements")
    affine = [array for array in (weight, bias) if array is not None]
    rows = builder.reshape(x, (*x.shape[: -len(shape)], length))
    y = builder.reshape(builder.layer_norm(rows, float(eps), arithmetic_type(x.dtype) if affine else x.dtype), x.shape)
    if len(affine) == 2:
        y = builder.pointwise(multiply_add(operand(0), operand(1), operand(2)), [y, *affine], x.dtype)
    elif affine:
        formula = operand(0) + operand(1) if weight is None else operand(0) * operand(1)
        y = builder.pointwise(formula, [y, *affine], x.dtype)
    return y, None, None
