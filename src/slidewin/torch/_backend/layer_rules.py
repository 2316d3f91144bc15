"""Rules for convolutions, linear layers, pools and reductions, and for their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torch.fx import Graph

from slidewin._core.dtypes import FLOATS
from slidewin._core.memory import Layout, contiguous
from slidewin._core.program import Buffer
from slidewin._cpu.convolution import runs_depthwise
from slidewin._cpu.jit.target import host_target
from slidewin._network import views
from slidewin._ops import conv, pool
from slidewin._ops.formulas import operand
from slidewin._ops.reductions import norm_name
from slidewin.torch._backend import functions
from slidewin.torch._backend.rules import LAYERS, Site, aten, rule_for
from slidewin.torch._backend.view_rules import dim_of, squeeze, transpose
from slidewin.torch._rules import Sizes, checked, require

ConvOptions = tuple[Sizes, Sizes, Sizes, bool, Sizes, int]
BackwardOptions = tuple[Sizes, Sizes, Sizes, bool, Sizes, int, Sequence[bool]]
_PLAIN_SUM = "slidewin_plain_sum"
"""A key of a node's `meta`."""

PoolMaker = Callable[..., pool.Pool]


def _layouts(*arrays: Buffer) -> list[Layout]:
    return [array.layout() for array in arrays]


def _per_axis(sizes: Sizes | int, rank: int) -> tuple[int, ...]:
    sizes = [sizes] if isinstance(sizes, int) else sizes
    return tuple(sizes) * (rank if len(sizes) == 1 else 1)


def _if_faster(op: conv.Conv) -> conv.Conv:
    is_outrun = op.dtype in host_target().multiplies_natively and not runs_depthwise(op)
    require(not is_outrun, f"this CPU multiplies {op.dtype} itself, which only PyTorch's kernels use")
    return op


def _conv_of(
    inputs: Sequence[Buffer],
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> conv.Conv:
    rank = len(inputs[1].shape) - 2
    stride, padding, dilation = (_per_axis(each, rank) for each in (stride, padding, dilation))
    if transposed:
        output_padding = _per_axis(output_padding, rank)
        options = stride, padding, output_padding, groups, dilation
        return _if_faster(checked(conv.conv_transpose, _layouts(*inputs), *options))
    return _if_faster(checked(conv.conv, _layouts(*inputs), stride, padding, dilation, groups))


@rule_for(aten.convolution.default, among=LAYERS)
def _convolution(site: Site, x: Buffer, weight: Buffer, bias: Buffer | None, *options: *ConvOptions) -> Buffer:
    inputs = [x, weight] if bias is None else [x, weight, bias]
    op = replace(_conv_of(inputs, *options), is_plain_sum=_PLAIN_SUM in site.node.meta)
    return site.builder.conv(op, inputs)


def keep_plain_sums(graph: Graph) -> None:
    """Rules out Winograd's method for its convolutions."""
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        node.meta[_PLAIN_SUM] = True


@rule_for(aten.convolution_backward.default, among=LAYERS)
def _convolution_backward(
    site: Site, dy: Buffer, x: Buffer, weight: Buffer, bias_shape: Sizes | None, *options: *BackwardOptions
) -> Sequence[Buffer | None]:
    builder, op = site.builder, _conv_of([x, weight], *options[:-1])
    wants_x, wants_weight, wants_bias = options[-1]
    require((dy.dtype, dy.shape) == (op.dtype, op.out_shape), "the shapes do not fit")
    if runs_depthwise(op):
        dy = builder.with_lanes_of(x, dy)
    dx = dweight = dbias = None
    if wants_weight:
        builder.names = ("convolution_backward (weight)",)
        dweight = builder.weight_gradient(op, dy, x)
    if wants_bias:
        builder.names = ("convolution_backward (bias)",)
        dbias = _sum(site, dy, [dim for dim in range(len(dy.shape)) if dim != op.channel_dim])
    if wants_x:
        builder.names = ("convolution_backward",)
        dx = builder.conv(replace(op, transposed=not op.transposed), [dy, weight])
    return dx, dweight, dbias


def _along_rows(x: Buffer, filters: Buffer) -> tuple[conv.Conv, Buffer]:
    """The product of x and the transposed filters is a convolution of one tap. Also gives its weight."""
    weight = filters._replace(shape=(*filters.shape, 1), strides=(*filters.strides, filters.strides[-1]))
    return _if_faster(checked(conv.conv, _layouts(x, weight), channel_axis=-1)), weight


@rule_for(aten.mm.default, among=LAYERS)
def _matrix_product(site: Site, a: Buffer, b: Buffer) -> Buffer:
    """If the terms of a sum lie in separate rows of both, as a batch's samples do, it is a weight's gradient."""
    shape = a.shape[0], b.shape[1]
    if (views.lane_dim(a), views.lane_dim(b)) == (0, 1) and min(a.shape) > 1 and a.shape[1] == b.shape[0]:
        op, _ = _along_rows(b, Buffer(0, *contiguous(a.dtype, shape).layout()))
        return site.builder.reshape(site.builder.weight_gradient(op, transpose(site, a), b), shape)
    op, weight = _along_rows(a, transpose(site, b))
    return site.builder.conv(op, [a, weight])


@rule_for(aten.addmm.default, among=LAYERS)
def _linear(site: Site, bias: Buffer, x: Buffer, weight: Buffer, beta: float = 1, alpha: float = 1) -> Buffer:
    require(beta == alpha == 1, "it scales its terms")
    return site.builder.pointwise(operand(0) + operand(1), [_matrix_product(site, x, weight), bias], site.dtype)


def _max_pool(
    rank: int,
    x: Buffer,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> pool.Pool:
    window = kernel_size, stride or kernel_size, padding, dilation
    kernel_size, stride, padding, dilation = (_per_axis(each, rank) for each in window)
    return checked(pool.fixed_pool, _layouts(x), "max", kernel_size, stride, padding, dilation, ceil_mode)


def _avg_pool(
    rank: int,
    x: Buffer,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> pool.Pool:
    window = [_per_axis(each, rank) for each in (kernel_size, stride or kernel_size, padding)]
    return checked(pool.avg_pool, _layouts(x), count_include_pad, divisor_override, *window, 1, ceil_mode)


def _adaptive_pool(reduction: str, rank: int, x: Buffer, sizes: Sizes) -> pool.Pool:
    return checked(pool.adaptive_pool, _layouts(x), reduction, _per_axis(sizes, rank))


def _of_each_rank(makers: dict[str, PoolMaker]) -> dict[str, PoolMaker]:
    """PyTorch gives a 1-D pool as a 2-D one."""
    return {name.format(rank): partial(make, rank) for name, make in makers.items() for rank in (2, 3)}


MAX_POOLS = _of_each_rank(
    {"max_pool{}d_with_indices": _max_pool, "adaptive_max_pool{}d": partial(_adaptive_pool, "max")}
)
_AVERAGES = _of_each_rank({"avg_pool{}d": _avg_pool, "_adaptive_avg_pool{}d": partial(_adaptive_pool, "avg")})


def _add_pool(site: Site, op: pool.Pool, x: Buffer) -> Buffer:
    require(x.dtype == site.dtype and x.dtype in FLOATS, "it changes the dtype, or pools a mask")
    return site.builder.pool(op, x)


def _pool(make: PoolMaker, site: Site, x: Buffer, *options: object, **named: object) -> Buffer | tuple[Buffer, None]:
    op = make(x, *options, **named)
    y = _add_pool(site, op, x)
    return (y, None) if op.definition.selects else y


def _pool_gradient(site: Site, op: pool.Pool, dy: Buffer, x: Buffer) -> Buffer:
    require((dy.dtype, dy.shape) == (op.dtype, op.out_shape), "the shapes do not fit")
    return site.builder.pool_gradient(op, site.builder.with_lanes_of(x, dy), x)


def _average_backward(make: PoolMaker, rank: int, site: Site, dy: Buffer, x: Buffer, *options: object) -> Buffer:
    """That of an adaptive pool is not told the output's sizes."""
    return _pool_gradient(site, make(x, *(options or [dy.shape[-rank:]])), dy, x)


@rule_for(functions.max_pool_backward, among=LAYERS)
def _max_pool_backward(site: Site, name: str, dy: Buffer, x: Buffer, *options: object) -> Buffer:
    return _pool_gradient(site, MAX_POOLS[name](x, *options), dy, x)


for _name, _make in (MAX_POOLS | _AVERAGES).items():
    rule_for(getattr(aten, _name).default, among=LAYERS)(partial(_pool, _make))
for _name, _make in _AVERAGES.items():
    rule_for(getattr(aten, f"{_name}_backward").default, among=LAYERS)(
        partial(_average_backward, _make, 3 if _name.endswith("3d") else 2)
    )


def _reduce(
    reduction: str, site: Site, x: Buffer, dim: Sizes | None = None, keepdim: bool = False, dtype: object = None
) -> Buffer:
    """A pool whose one window is the whole of these axes."""
    dims = sorted([dim_of(x, each) for each in dim or range(len(x.shape))])
    require(1 <= len(dims) <= min(3, len(x.shape)), "it reduces more than three axes, or none")
    op = checked(pool.adaptive_pool, _layouts(x), reduction, (1,) * len(dims), tuple(dims))
    y = _add_pool(site, op, x)
    return y if keepdim else squeeze(site, y, dims)


@rule_for(aten.sum.dim_IntList, aten.sum.default)
def _sum(site: Site, x: Buffer, dim: Sizes | None = None, keepdim: bool = False, dtype: object = None) -> Buffer:
    require(x.dtype == site.dtype and x.dtype in FLOATS and x.shape, "it changes the dtype, or sums a mask or a number")
    dims = [dim_of(x, each) for each in dim or range(len(x.shape))]
    (total,) = site.builder.sums(operand(0), [x], dims, x.dtype)
    return total if keepdim else squeeze(site, total, dims)


@rule_for(aten.linalg_vector_norm.default)
def _vector_norm(
    site: Site, x: Buffer, ord: float = 2, dim: Sizes | None = None, keepdim: bool = False, dtype: object = None
) -> Buffer:
    require(ord == 2, "it is not the Euclidean norm")
    return _reduce(norm_name(2), site, x, dim, keepdim)


rule_for(aten.mean.dim, aten.mean.default)(partial(_reduce, "avg"))
rule_for(aten.amax.default)(partial(_reduce, "max"))
rule_for(aten.amin.default)(partial(_reduce, "min"))
