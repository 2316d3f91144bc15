"""The public functions. docs/interface.md has their exact semantics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from slidewin._arrays import kind_of
from slidewin._core.requests import ConvRequest, PoolRequest, UnpoolRequest

Sizes = int | Sequence[int]
OutputSizes = int | Sequence[int | None] | None
Padding = int | str | Sequence[int | str | Sequence[int]]


def max_pool(
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    ceil_mode: bool = False,
    return_indices: bool = False,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: Any = None,
) -> Any:
    """The largest element of each window, and with `return_indices` its flat index in the plane.

    `stride` defaults to the kernel size. NaN propagates, and the first of equal elements wins.

    >>> max_pool([1, 5, 2, 4, 3], 2, stride=1)
    array([5, 5, 4, 4])
    >>> max_pool([[1, 5], [7, 2]], 2, return_indices=True)
    (array([[7]]), array([[2]]))
    """
    request = PoolRequest(
        "max", False, kernel_size, axes, channel_axis, return_indices, stride, padding, dilation, ceil_mode
    )
    return kind_of(x).pool(request, x, out)


def min_pool(
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    ceil_mode: bool = False,
    return_indices: bool = False,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: Any = None,
) -> Any:
    """The smallest element of each window; otherwise as `max_pool`.

    >>> min_pool([4, 5, 2, 4, 3], 3, stride=1, padding="same")
    array([4, 2, 2, 2, 3])
    """
    request = PoolRequest(
        "min", False, kernel_size, axes, channel_axis, return_indices, stride, padding, dilation, ceil_mode
    )
    return kind_of(x).pool(request, x, out)


def avg_pool(
    x: Any,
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
    out: Any = None,
) -> Any:
    """The mean of each window. Integers are summed exactly and rounded to nearest, ties to even.

    Declared padding counts in the divisor unless `count_include_pad` is false, and `divisor_override`
    replaces the divisor altogether.

    >>> avg_pool([1.0, 2.0, 3.0, 4.0], 3, stride=2, padding=1, ceil_mode=True, count_include_pad=False)
    array([1.5, 3. , 4. ])
    """
    request = PoolRequest(
        "avg",
        False,
        kernel_size,
        axes,
        channel_axis,
        False,
        stride,
        padding,
        dilation,
        ceil_mode,
        count_include_pad,
        divisor_override,
    )
    return kind_of(x).pool(request, x, out)


def lp_pool(
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    p: float = 2,
    ceil_mode: bool = False,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: Any = None,
) -> Any:
    """The p-norm of each window, (sum |x|^p)^(1/p). `p=inf` gives the largest magnitude.

    >>> lp_pool([3.0, -4.0, 5.0, 12.0], 2)
    array([ 5., 13.])
    """
    request = PoolRequest(
        "lp", False, kernel_size, axes, channel_axis, False, stride, padding, dilation, ceil_mode, p=p
    )
    return kind_of(x).pool(request, x, out)


def adaptive_max_pool(
    x: Any,
    output_size: OutputSizes,
    *,
    return_indices: bool = False,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: Any = None,
) -> Any:
    """Max pooling to a given size: window i of O spans floor(i L / O) to ceil((i + 1) L / O). `None` keeps an axis.

    >>> adaptive_max_pool([1, 2, 3, 4, 5], 2)
    array([3, 5])
    """
    return kind_of(x).pool(PoolRequest("max", True, output_size, axes, channel_axis, return_indices), x, out)


def adaptive_avg_pool(
    x: Any, output_size: OutputSizes, *, axes: Sizes | None = None, channel_axis: int | None = None, out: Any = None
) -> Any:
    """Average pooling to a given size, over the windows of `adaptive_max_pool`. A size of 1 is global pooling.

    >>> adaptive_avg_pool([[1.0, 2.0], [3.0, 6.0]], 1)
    array([[3.]])
    """
    return kind_of(x).pool(PoolRequest("avg", True, output_size, axes, channel_axis), x, out)


def max_unpool(
    x: Any,
    indices: Any,
    output_size: Sizes,
    *,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: Any = None,
) -> Any:
    """Planes of zeros, with each value of `x` at its flat index. Of duplicates the last wins, and -1 is skipped.

    >>> max_unpool(*max_pool([1, 5, 4, 2], 2, return_indices=True), 4)
    array([0, 5, 4, 0])
    """
    return kind_of(x).unpool(UnpoolRequest(output_size, axes, channel_axis), x, indices, out)


def depthwise_conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    activation: str | None = None,
    channel_axis: int | None = None,
    out: Any = None,
) -> Any:
    """Correlate each channel with its own kernels, then add `bias` and apply `activation`.

    `x` is (N, C, *spatial) or (C, *spatial), or has its channels last with `channel_axis=-1`. `weight` is
    (C * multiplier, 1, *kernel). `activation` is None, "relu", "relu6", "hardswish" or "silu".

    >>> depthwise_conv([[1.0, 2.0, 4.0, 8.0]], [[[-1.0, 1.0]]], padding="causal")
    array([[1., 1., 2., 4.]])
    """
    return kind_of(x).conv(ConvRequest(stride, padding, dilation, activation, channel_axis), x, weight, bias, out)
