"""The public functions. docs/interface.md has their exact semantics, and `_api.pyi` their types."""

from __future__ import annotations

from collections.abc import Sequence

from slidewin._arrays.kinds import caller_for
from slidewin._ops.depthwise import DEPTHWISE
from slidewin._ops.pool import ADAPTIVE_POOL, AVG_POOL, FIXED_POOL, LP_POOL
from slidewin._ops.unpool import UNPOOL

Sizes = int | Sequence[int]
OutputSizes = int | Sequence[int | None] | None
Padding = int | str | Sequence[int | str | Sequence[int]]


def max_pool(
    x: object,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    ceil_mode: bool = False,
    return_indices: bool = False,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """The largest element of each window, and with `return_indices` its flat index in the plane.

    `stride` defaults to the kernel size. NaN propagates, and the first of equal elements wins.

    >>> max_pool([1, 5, 2, 4, 3], 2, stride=1)
    array([5, 5, 4, 4])
    >>> max_pool([[1, 5], [7, 2]], 2, return_indices=True)
    (array([[7]]), array([[2]]))
    """
    arguments = "max", kernel_size, stride, padding, dilation, ceil_mode, axes, channel_axis, return_indices
    return caller_for(x)(FIXED_POOL, arguments, (x,), out)


def min_pool(
    x: object,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    ceil_mode: bool = False,
    return_indices: bool = False,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """The smallest element of each window; otherwise as `max_pool`.

    >>> min_pool([4, 5, 2, 4, 3], 3, stride=1, padding="same")
    array([4, 2, 2, 2, 3])
    """
    arguments = "min", kernel_size, stride, padding, dilation, ceil_mode, axes, channel_axis, return_indices
    return caller_for(x)(FIXED_POOL, arguments, (x,), out)


def avg_pool(
    x: object,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """The mean of each window. Integers are summed exactly and rounded to nearest, ties to even.

    Declared padding counts in the divisor unless `count_include_pad` is false, and `divisor_override`
    replaces the divisor altogether.

    >>> avg_pool([1.0, 2.0, 3.0, 4.0], 3, stride=2, padding=1, ceil_mode=True, count_include_pad=False)
    array([1.5, 3. , 4. ])
    """
    window = kernel_size, stride, padding, dilation, ceil_mode, axes, channel_axis
    return caller_for(x)(AVG_POOL, (count_include_pad, divisor_override, *window), (x,), out)


def lp_pool(
    x: object,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    p: float = 2,
    ceil_mode: bool = False,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """The p-norm of each window, (sum |x|^p)^(1/p). `p=inf` gives the largest magnitude.

    >>> lp_pool([3.0, -4.0, 5.0, 12.0], 2)
    array([ 5., 13.])
    """
    return caller_for(x)(LP_POOL, (p, kernel_size, stride, padding, dilation, ceil_mode, axes, channel_axis), (x,), out)


def adaptive_max_pool(
    x: object,
    output_size: OutputSizes,
    *,
    return_indices: bool = False,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Max pooling to a given size: window i of O spans floor(i L / O) to ceil((i + 1) L / O). `None` keeps an axis.

    >>> adaptive_max_pool([1, 2, 3, 4, 5], 2)
    array([3, 5])
    """
    return caller_for(x)(ADAPTIVE_POOL, ("max", output_size, axes, channel_axis, return_indices), (x,), out)


def adaptive_avg_pool(
    x: object,
    output_size: OutputSizes,
    *,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Average pooling to a given size, over the windows of `adaptive_max_pool`. A size of 1 is global pooling.

    >>> adaptive_avg_pool([[1.0, 2.0], [3.0, 6.0]], 1)
    array([[3.]])
    """
    return caller_for(x)(ADAPTIVE_POOL, ("avg", output_size, axes, channel_axis), (x,), out)


def max_unpool(
    x: object,
    indices: object,
    output_size: Sizes,
    *,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Planes of zeros, with each value of `x` at its flat index. Of duplicates the last wins, and -1 is skipped.

    >>> max_unpool(*max_pool([1, 5, 4, 2], 2, return_indices=True), 4)
    array([0, 5, 4, 0])
    """
    return caller_for(x)(UNPOOL, (output_size, axes, channel_axis), (x, indices), out)


def depthwise_conv(
    x: object,
    weight: object,
    bias: object = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    activation: str | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Correlate each channel with its own kernels, then add `bias` and apply `activation`.

    `x` is (N, C, *spatial) or (C, *spatial), or has its channels last with `channel_axis=-1`. `weight` is
    (C * multiplier, 1, *kernel). `activation` is None, "relu", "relu6", "hardswish" or "silu".

    >>> depthwise_conv([[1.0, 2.0, 4.0, 8.0]], [[[-1.0, 1.0]]], padding="causal")
    array([[1., 1., 2., 4.]])
    """
    operands = (x, weight) if bias is None else (x, weight, bias)
    return caller_for(x)(DEPTHWISE, (stride, padding, dilation, activation, channel_axis), operands, out)
