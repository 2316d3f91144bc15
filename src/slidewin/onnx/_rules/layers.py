"""Rules for convolutions, matrix products, pools, reductions, norms and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from slidewin._core import FLOATS, Buffer, arithmetic_type, views
from slidewin._graph import attention, layers, norms, shapes
from slidewin._graph.builder import require
from slidewin._ops import conv, norm, pool
from slidewin._ops.arguments import MAX_AXES, positive_per_axis
from slidewin._ops.softmax import Kind, softmax
from slidewin.onnx._numpy.layers import padding_of
from slidewin.onnx._rules.pointwise import apply
from slidewin.onnx._rules.table import Site, Sizes, dim_of, dims_of, rule_for


def _check_window(x: Buffer, kernel_shape: Sizes, weight: Buffer | None = None) -> None:
    if len(kernel_shape) != len(x.shape) - 2 or (weight and tuple(kernel_shape) != weight.shape[2:]):
        weights = f" and a weight of shape {weight.shape}" if weight else ""
        raise ValueError(f"a kernel of shape {tuple(kernel_shape)} does not fit an input of shape {x.shape}{weights}")
    require(len(kernel_shape) <= MAX_AXES, "its window has more than three axes")


def _convolve(site: Site, op: conv.Conv, *arrays: Buffer) -> Buffer:
    return layers.convolve(site.builder, replace(op, is_plain_sum=op.runs_depthwise), *arrays)


@rule_for("Conv", is_layer=True)
def _conv(
    site: Site,
    x: Buffer,
    *parameters: Buffer,
    auto_pad: str = "NOTSET",
    dilations: Sizes | int = 1,
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes | int = 1,
) -> Buffer:
    _check_window(x, kernel_shape or parameters[0].shape[2:], parameters[0])
    layouts = [each.layout() for each in (x, *parameters)]
    return _convolve(site, conv.conv(layouts, strides, padding_of(auto_pad, pads), dilations, group), x, *parameters)


@rule_for("ConvTranspose", is_layer=True)
def _conv_transpose(
    site: Site,
    x: Buffer,
    *parameters: Buffer,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Buffer:
    lengths, taps = x.shape[2:], parameters[0].shape[2:]
    _check_window(x, kernel_shape or taps, parameters[0])
    rank = len(taps)
    strides, dilations, extras = strides or [1] * rank, dilations or [1] * rank, list(output_padding or [0] * rank)
    padding = padding_of(auto_pad, pads)
    if output_shape or auto_pad.startswith("SAME"):
        sizes, padding = output_shape[-rank:] or [n * stride for n, stride in zip(lengths, strides, strict=True)], []
        for dim, size in enumerate(sizes):
            total = (lengths[dim] - 1) * strides[dim] + extras[dim] + (taps[dim] - 1) * dilations[dim] + 1 - size
            if total < 0:  # the result goes on past what the taps reach
                total, extras[dim] = 0, extras[dim] - total * bool(output_shape)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            padding.append((before, total - before))
    layouts = [each.layout() for each in (x, *parameters)]
    return _convolve(site, conv.conv_transpose(layouts, strides, padding, extras, group, dilations), x, *parameters)


def _with_one_window(
    x: Buffer, sizes: Sizes, strides: Sizes | int, pads: Sizes, dilations: Sizes | int
) -> list[tuple[int, int]]:
    """Returns a pool's padding. As in ONNX Runtime, an axis that is short by less than a stride has an output."""
    rank, padding = len(sizes), []
    steps, spacings = (positive_per_axis("strides or dilations", each, rank, x.shape) for each in (strides, dilations))
    for dim in range(rank):
        before, after = pads[dim::rank] or (0, 0)
        missing = (sizes[dim] - 1) * spacings[dim] + 1 - (x.shape[2 + dim] + before + after)
        padding.append((before, after + missing if 0 < missing < steps[dim] else after))
    return padding


def _pool(
    site: Site,
    x: Buffer,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes | int = 1,
    p: float = 2,
    pads: Sizes = (),
    storage_order: int = 0,
    strides: Sizes | int = 1,
) -> Buffer:
    _check_window(x, kernel_shape)
    padding = padding_of(auto_pad, pads)
    if not ceil_mode and auto_pad in ("", "NOTSET", "VALID"):
        padding = _with_one_window(x, kernel_shape, strides, () if auto_pad == "VALID" else pads, dilations)
    window = kernel_shape, strides, padding, dilations, bool(ceil_mode)
    if site.node.operator == "AveragePool":
        return layers.pool(site.builder, pool.avg_pool([x.layout()], bool(count_include_pad), None, *window), x)
    if site.node.operator == "LpPool":
        return layers.pool(site.builder, pool.lp_pool([x.layout()], p, *window), x)
    largest = layers.pool(site.builder, pool.fixed_pool([x.layout()], "max", *window), x)
    if integers := site.carried.get(site.node.inputs[0]):  # a dilated window may hold only padding, and give -inf
        return apply(site, "clamp", largest, int(np.iinfo(integers).min), None)
    return largest


def _global_pool(reduction: str, site: Site, x: Buffer) -> Buffer:
    return layers.reduce(site.builder, reduction, x, range(2, len(x.shape)), keeps_dims=True)


def _reduce(
    reduction: str, site: Site, x: Buffer, axes: Sizes | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Buffer:
    require(axes or not noop_with_empty_axes, "it reduces no axis")
    return layers.reduce(site.builder, reduction, x, dims_of(x, axes or range(len(x.shape))), bool(keepdims))


@rule_for("MatMul", is_layer=True)
def _matmul(site: Site, a: Buffer, b: Buffer) -> Buffer:
    return attention.matmul(site.builder, a, b)


@rule_for("Gemm", is_layer=True)
def _gemm(
    site: Site,
    a: Buffer,
    b: Buffer,
    c: Buffer | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Buffer:
    require(len(a.shape) == len(b.shape) == 2, "an input is no matrix")
    a, b = views.transposed(a) if transA else a, views.transposed(b) if transB else b
    y = layers.matrix_product(site.builder, a, b)
    y = y if alpha == 1 else apply(site, "mul", y, alpha)
    return y if c is None or beta == 0 else apply(site, "add", y, shapes.expand(c, y.shape), beta)


def _per_channel(site: Site, x: Buffer, vector: Buffer) -> Buffer:
    require(vector.shape == x.shape[1:2])
    return site.builder.reshape(vector, (*vector.shape, *[1] * (len(x.shape) - 2)))


@rule_for("BatchNormalization", is_layer=True)
def _batch_norm(
    site: Site,
    x: Buffer,
    *parameters: Buffer,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Buffer:
    require(spatial and not training_mode, "it is training")
    weight, bias, *statistics = parameters
    require(len({each.shape for each in parameters}) == 1)
    folded = norms.folded_coefficients(site.builder, arithmetic_type(x.dtype), statistics, weight, bias, epsilon)
    return norms.normalised(site.builder, x, None, *[_per_channel(site, x, each) for each in folded])


def _grouped(site: Site, x: Buffer, groups: int, parameters: Sequence[Buffer], eps: float) -> Buffer:
    """The weight and the bias have an entry for each channel or for each group."""
    builder, channels = site.builder, x.shape[1]
    with builder.unnamed():
        spread = [
            shapes.expand(builder.reshape(p, (*p.shape, 1)), (*p.shape, channels // p.shape[0])) for p in parameters
        ]
        weight, bias = [builder.reshape(each, (channels,)) for each in spread]
    op = norm.group_norm({"x": x.layout(), "weight": weight.layout(), "bias": bias.layout()}, groups, eps)
    return builder.apply(op, x, weight, bias)[0]


@rule_for("InstanceNormalization", is_layer=True)
def _instance_norm(site: Site, x: Buffer, *parameters: Buffer, epsilon: float = 1e-5) -> Buffer:
    """PyTorch exports a group norm as this, between two reshapes. The image need not be copied for those."""
    require(all([each.shape == x.shape[1:2] for each in parameters]))
    image = site.builder.before_reshape(x)
    if len(image.shape) < 2 or image.shape[0] != x.shape[0] or image.shape[1] % x.shape[1]:
        image = x
    return site.builder.reshape(_grouped(site, image, x.shape[1], parameters, epsilon), x.shape)


@rule_for("GroupNormalization", is_layer=True)
def _group_norm(
    site: Site, x: Buffer, *parameters: Buffer, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Buffer:
    require(all([each.shape == (x.shape[1] if site.node.opset >= 21 else num_groups,) for each in parameters]))
    return _grouped(site, x, num_groups, parameters, epsilon)


@rule_for("LayerNormalization", is_layer=True)
def _layer_norm(
    site: Site,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Buffer:
    weight, bias = shapes.expand(weight, x.shape), bias and shapes.expand(bias, x.shape)
    return norms.layer_norm(site.builder, x, len(x.shape) - dim_of(x, axis), weight, bias, epsilon)


@rule_for("LRN", is_layer=True)
def _local_response_norm(
    site: Site, x: Buffer, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Buffer:
    require(bias > 0 and alpha >= 0 and x.dtype in FLOATS, "its base may be negative")
    return norms.local_response_norm(site.builder, x, size, alpha, beta, bias)


def _softmax(kind: Kind, site: Site, x: Buffer, axis: int | None = None) -> Buffer:
    """Before opset 13, all axes from `axis` on count as one."""
    is_old = site.node.opset < 13
    dim = dim_of(x, (1 if is_old else -1) if axis is None else axis)
    rows = site.builder.reshape(x, (*x.shape[:dim], math.prod(x.shape[dim:]))) if is_old else x
    return site.builder.reshape(site.builder.apply(softmax([rows.layout()], dim, kind), rows)[0], x.shape)


@rule_for("Attention", is_layer=True)
def _attention(
    site: Site,
    q: Buffer,
    k: Buffer,
    v: Buffer,
    mask: Buffer | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0,
) -> Buffer:
    """Tensors of three axes have their heads side by side in the last."""
    builder, has_heads = site.builder, len(q.shape) == 4
    require(not softcap, "it caps its scores")

    def by_head(x: Buffer, heads: int) -> Buffer:
        return views.permuted(builder.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))

    if not has_heads:
        q, k, v = by_head(q, q_num_heads), by_head(k, kv_num_heads), by_head(v, kv_num_heads)
    require(len(k.shape) == 4)
    require(q.dtype == v.dtype and (mask is None or mask.shape[-1:] == k.shape[2:3]), "it converts v or pads its mask")
    mask = mask and shapes.expand(mask, (*q.shape[:3], k.shape[2]))
    factor = 1 / math.sqrt(q.shape[3]) if scale is None else scale
    (y,) = attention.attention(builder, q, k, v, factor, mask, bool(is_causal))
    return (
        y if has_heads else builder.reshape(views.permuted(y, (0, 2, 1, 3)), (*q.shape[:3:2], q.shape[1] * v.shape[3]))
    )


rule_for("MaxPool", is_layer=True, integers="moved")(_pool)
rule_for("AveragePool", "LpPool", is_layer=True)(_pool)
rule_for("GlobalAveragePool", is_layer=True)(partial(_global_pool, "avg"))
rule_for("GlobalMaxPool", is_layer=True)(partial(_global_pool, "max"))
rule_for("Softmax", is_layer=True)(partial(_softmax, "plain"))
rule_for("LogSoftmax", is_layer=True)(partial(_softmax, "log"))
for _name, _reduction in {"Mean": "avg", "Sum": "sum", "Max": "max", "Min": "min", "L2": "l2"}.items():
    rule_for(f"Reduce{_name}", arrays=1)(partial(_reduce, _reduction))
