"""Rules for convolutions, linear layers, pools and reductions, and for their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torch.fx import Graph

from slidewin._core import Buffer, DType
from slidewin._graph import layers
from slidewin._ops.conv import Conv
from slidewin._ops.pool import Pool
from slidewin._runtime.machine import host_target
from slidewin.torch import _aten
from slidewin.torch._aten import ConvOptions, Sizes, require
from slidewin.torch._backend import functions
from slidewin.torch._backend.rules import LAYERS, Site, aten, dim_of, rule_for

BackwardOptions = tuple[Sizes, Sizes, Sizes, bool, Sizes, int, Sequence[bool]]
PoolReader = Callable[..., Pool]

_PLAIN_SUM = "slidewin_plain_sum"
"""A convolution's node has this key in its `meta` if Winograd's method is ruled out."""


def require_faster_products(dtype: DType) -> None:
    is_outrun = dtype in host_target().matrix_unit_types
    require(not is_outrun, f"this CPU multiplies {dtype} in a matrix unit, which only PyTorch's kernels use")


def _conv_of(site: Site, x: Buffer, weight: Buffer, bias: Buffer | None, *options: *ConvOptions) -> Conv:
    op = _aten.convolution(x.layout(), weight.layout(), bias and bias.layout(), *options)
    if not op.runs_depthwise:
        require_faster_products(op.dtype)
    return replace(op, is_plain_sum=op.runs_depthwise or _PLAIN_SUM in site.node.meta)


@rule_for(aten.convolution.default, among=LAYERS)
def _convolution(site: Site, x: Buffer, weight: Buffer, bias: Buffer | None, *options: *ConvOptions) -> Buffer:
    op = _conv_of(site, x, weight, bias, *options)
    return layers.convolve(site.builder, op, x, *filter(None, [weight, bias]))


def keep_plain_sums(graph: Graph) -> None:
    """Rules out Winograd's method for the graph's convolutions, and for their gradients."""
    for node in graph.nodes:
        if node.target in (aten.convolution.default, aten.convolution_backward.default):
            node.meta[_PLAIN_SUM] = True


@rule_for(aten.convolution_backward.default, among=LAYERS)
def _convolution_backward(
    site: Site, dy: Buffer, x: Buffer, weight: Buffer, bias_shape: Sizes | None, *options: *BackwardOptions
) -> Sequence[Buffer | None]:
    return layers.conv_gradients(
        site.builder, _conv_of(site, x, weight, None, *options[:-1]), dy, x, weight, options[-1]
    )


@rule_for(aten.mm.default, among=LAYERS)
def _matrix_product(site: Site, a: Buffer, b: Buffer) -> Buffer:
    return _linear(site, None, a, b)


@rule_for(aten.addmm.default, among=LAYERS)
def _linear(site: Site, bias: Buffer | None, a: Buffer, b: Buffer, beta: float = 1, alpha: float = 1) -> Buffer:
    require(beta == alpha == 1, "it scales its terms")
    require_faster_products(a.dtype)
    return layers.matrix_product(site.builder, a, b, bias)


def _of_each_rank(readers: dict[str, PoolReader]) -> dict[str, PoolReader]:
    """PyTorch traces a 1-D pool as a 2-D one."""
    return {name.format(rank): partial(read, rank) for name, read in readers.items() for rank in (2, 3)}


MAX_POOLS = _of_each_rank(
    {"max_pool{}d_with_indices": _aten.max_pool, "adaptive_max_pool{}d": partial(_aten.adaptive_pool, "max")}
)
_AVERAGES = _of_each_rank({"avg_pool{}d": _aten.avg_pool, "_adaptive_avg_pool{}d": partial(_aten.adaptive_pool, "avg")})


def _pool(read: PoolReader, site: Site, x: Buffer, *options: object, **named: object) -> Buffer | tuple[Buffer, None]:
    op = read(x.layout(), *options, **named)
    y = layers.pool(site.builder, op, x)
    return (y, None) if op.definition.selects else y


def _average_backward(read: PoolReader, rank: int, site: Site, dy: Buffer, x: Buffer, *options: object) -> Buffer:
    """An adaptive pool's gradient is not told the output's sizes."""
    return layers.pool_gradient(site.builder, read(x.layout(), *(options or [dy.shape[-rank:]])), dy, x)


@rule_for(functions.max_pool_backward, among=LAYERS)
def _max_pool_backward(site: Site, name: str, dy: Buffer, x: Buffer, *options: object) -> Buffer:
    return layers.pool_gradient(site.builder, MAX_POOLS[name](x.layout(), *options), dy, x)


for _name, _read in (MAX_POOLS | _AVERAGES).items():
    rule_for(getattr(aten, _name).default, among=LAYERS)(partial(_pool, _read))
for _name, _read in _AVERAGES.items():
    _rule = partial(_average_backward, _read, 3 if _name.endswith("3d") else 2)
    rule_for(getattr(aten, f"{_name}_backward").default, among=LAYERS)(_rule)


def _reduce(
    reduction: str, site: Site, x: Buffer, dim: Sizes | None = None, keepdim: bool = False, dtype: object = None
) -> Buffer:
    require(x.dtype == site.dtype, "it changes the dtype")
    dims = [dim_of(x, each) for each in dim or range(len(x.shape))]
    return layers.reduce(site.builder, reduction, x, dims, keepdim)


@rule_for(aten.linalg_vector_norm.default)
def _vector_norm(
    site: Site, x: Buffer, ord: float = 2, dim: Sizes | None = None, keepdim: bool = False, dtype: object = None
) -> Buffer:
    require(ord == 2, "it is not the Euclidean norm")
    return _reduce("l2", site, x, dim, keepdim)


rule_for(aten.sum.dim_IntList, aten.sum.default)(partial(_reduce, "sum"))
rule_for(aten.mean.dim, aten.mean.default)(partial(_reduce, "avg"))
rule_for(aten.amax.default)(partial(_reduce, "max"))
rule_for(aten.amin.default)(partial(_reduce, "min"))
