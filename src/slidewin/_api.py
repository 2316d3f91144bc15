"""These are the public functions. docs/interface.md has their exact semantics, and `_api.pyi` their types."""

from __future__ import annotations

from collections.abc import Sequence

from slidewin._arrays.kinds import caller_for
from slidewin._core.dtypes import name_of
from slidewin._ops.conv import CONV, CONV_TRANSPOSE
from slidewin._ops.norm import BATCH_NORM, GROUP_NORM
from slidewin._ops.options import ADAPTIVE_AVG_POOL, AVG_POOL, DEPTHWISE, EXTREME_POOL, LP_POOL, STATISTIC, SUM_POOL
from slidewin._ops.pool import ADAPTIVE_POOL
from slidewin._ops.shuffle import CHANNEL_SHUFFLE, PIXEL_SHUFFLE, PIXEL_UNSHUFFLE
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
    pad_mode: str | None = None,
    pad_value: float = 0,
    skipna: bool = False,
    min_count: int = 1,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Returns the largest element of each window, and with `return_indices` its flat index in the plane.

    `stride` defaults to the kernel size. NaN propagates, and the first of equal elements wins.

    `pad_mode` fills the padding as `numpy.pad` does: "reflect", "symmetric", "edge", "wrap", or "constant" with
    `pad_value`. With `skipna`, NaNs are left out, and a window with fewer than `min_count` values gives NaN.

    >>> max_pool([1, 5, 2, 4, 3], 2, stride=1)
    array([5, 5, 4, 4])
    >>> max_pool([[1, 5], [7, 2]], 2, return_indices=True)
    (array([[7]]), array([[2]]))
    """
    window = kernel_size, stride, padding, dilation, ceil_mode, axes, channel_axis, return_indices
    return caller_for(x)(EXTREME_POOL, ((pad_mode, pad_value), (skipna, min_count), "max", *window), (x,), out)


def min_pool(
    x: object,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    ceil_mode: bool = False,
    return_indices: bool = False,
    pad_mode: str | None = None,
    pad_value: float = 0,
    skipna: bool = False,
    min_count: int = 1,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Returns the smallest element of each window. All else is as in `max_pool`.

    >>> min_pool([4, 5, 2, 4, 3], 3, stride=1, padding="same")
    array([4, 2, 2, 2, 3])
    """
    window = kernel_size, stride, padding, dilation, ceil_mode, axes, channel_axis, return_indices
    return caller_for(x)(EXTREME_POOL, ((pad_mode, pad_value), (skipna, min_count), "min", *window), (x,), out)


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
    dtype: object = None,
    pad_mode: str | None = None,
    pad_value: float = 0,
    skipna: bool = False,
    min_count: int = 1,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Returns the mean of each window. Integers are summed exactly and rounded to nearest, ties to even.

    Declared padding counts in the divisor unless `count_include_pad` is false, and `divisor_override`
    replaces the divisor altogether. `dtype` is the result's. The other options are those of `max_pool`.

    >>> avg_pool([1.0, 2.0, 3.0, 4.0], 3, stride=2, padding=1, ceil_mode=True, count_include_pad=False)
    array([1.5, 3. , 4. ])
    """
    window = kernel_size, stride, padding, dilation, ceil_mode, axes, channel_axis
    options = (pad_mode, pad_value), (skipna, min_count), name_of(dtype), count_include_pad, divisor_override
    return caller_for(x)(AVG_POOL, (*options, *window), (x,), out)


def sum_pool(
    x: object,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    ceil_mode: bool = False,
    dtype: object = None,
    pad_mode: str | None = None,
    pad_value: float = 0,
    skipna: bool = False,
    min_count: int = 1,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Returns the sum of each window.

    Unless `dtype` names the result's, bool and integers give int64, and uint64 stays. All else is as in `max_pool`.

    >>> sum_pool([1.0, float("nan"), 4.0], 3, stride=1, padding=1, pad_mode="edge", skipna=True)
    array([2., 5., 8.])
    """
    window = kernel_size, stride, padding, dilation, ceil_mode, axes, channel_axis
    return caller_for(x)(SUM_POOL, ((pad_mode, pad_value), (skipna, min_count), name_of(dtype), *window), (x,), out)


def lp_pool(
    x: object,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    p: float = 2,
    ceil_mode: bool = False,
    pad_mode: str | None = None,
    pad_value: float = 0,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Returns the p-norm of each window, (sum |x|^p)^(1/p). `p=inf` gives the largest magnitude.

    >>> lp_pool([3.0, -4.0, 5.0, 12.0], 2)
    array([ 5., 13.])
    """
    window = kernel_size, stride, padding, dilation, ceil_mode, axes, channel_axis
    return caller_for(x)(LP_POOL, ((pad_mode, pad_value), p, *window), (x,), out)


def median_pool(
    x: object,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    ceil_mode: bool = False,
    dtype: object = None,
    pad_mode: str | None = None,
    pad_value: float = 0,
    skipna: bool = False,
    min_count: int = 1,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Returns `numpy.median` of each window, rounded to the dtype of `x` or to `dtype`. All else is as in `max_pool`.

    >>> median_pool([5, 1, 4, 2], 2, stride=1, dtype=float)
    array([3. , 2.5, 3. ])
    """
    window = kernel_size, stride, padding, dilation, ceil_mode, axes, channel_axis
    options = (pad_mode, pad_value), (skipna, min_count), name_of(dtype), "median", 0.5
    return caller_for(x)(STATISTIC, (*options, *window), (x,), out)


def quantile_pool(
    x: object,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    q: float,
    ceil_mode: bool = False,
    dtype: object = None,
    pad_mode: str | None = None,
    pad_value: float = 0,
    skipna: bool = False,
    min_count: int = 1,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Returns `numpy.quantile` of each window, for a `q` from 0 to 1. All else is as in `median_pool`.

    >>> quantile_pool([0.0, 4.0, 8.0, 2.0], 3, stride=1, q=0.25)
    array([2., 3.])
    """
    window = kernel_size, stride, padding, dilation, ceil_mode, axes, channel_axis
    options = (pad_mode, pad_value), (skipna, min_count), name_of(dtype), "quantile", q
    return caller_for(x)(STATISTIC, (*options, *window), (x,), out)


def var_pool(
    x: object,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    ddof: float = 0,
    ceil_mode: bool = False,
    dtype: object = None,
    pad_mode: str | None = None,
    pad_value: float = 0,
    skipna: bool = False,
    min_count: int = 1,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Returns `numpy.var` of each window, in float64 for integers unless `dtype` says otherwise.

    It is as exact whatever the mean, and 0 on a flat window. The other options are those of `max_pool`.

    >>> var_pool([1, 3, 3, 7], 2, stride=1)
    array([1., 0., 4.])
    """
    window = kernel_size, stride, padding, dilation, ceil_mode, axes, channel_axis
    options = (pad_mode, pad_value), (skipna, min_count), name_of(dtype), "var", ddof
    return caller_for(x)(STATISTIC, (*options, *window), (x,), out)


def std_pool(
    x: object,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    ddof: float = 0,
    ceil_mode: bool = False,
    dtype: object = None,
    pad_mode: str | None = None,
    pad_value: float = 0,
    skipna: bool = False,
    min_count: int = 1,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Returns the square root of what `var_pool` does, rounded only once.

    >>> std_pool([1e9, 1.0, 1.0, 1.0], 3, stride=1)[-1].item()
    0.0
    """
    window = kernel_size, stride, padding, dilation, ceil_mode, axes, channel_axis
    options = (pad_mode, pad_value), (skipna, min_count), name_of(dtype), "std", ddof
    return caller_for(x)(STATISTIC, (*options, *window), (x,), out)


def adaptive_max_pool(
    x: object,
    output_size: OutputSizes,
    *,
    return_indices: bool = False,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Max-pools to a given size: window i of O spans floor(i L / O) to ceil((i + 1) L / O). `None` keeps an axis.

    >>> adaptive_max_pool([1, 2, 3, 4, 5], 2)
    array([3, 5])
    """
    return caller_for(x)(ADAPTIVE_POOL, ("max", output_size, axes, channel_axis, return_indices), (x,), out)


def adaptive_avg_pool(
    x: object,
    output_size: OutputSizes,
    *,
    dtype: object = None,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Averages to a given size, over the windows of `adaptive_max_pool`. A size of 1 is global pooling.

    >>> adaptive_avg_pool([[1.0, 2.0], [3.0, 6.0]], 1)
    array([[3.]])
    """
    return caller_for(x)(ADAPTIVE_AVG_POOL, (name_of(dtype), output_size, axes, channel_axis), (x,), out)


def max_unpool(
    x: object,
    indices: object,
    output_size: Sizes,
    *,
    axes: Sizes | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Puts each value of `x` at its flat index in planes of zeros. Of duplicates the last wins, and -1 is skipped.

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
    pad_mode: str | None = None,
    pad_value: float = 0,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Correlate each channel with its own kernels, then add `bias` and apply `activation`.

    `x` is (N, C, *spatial) or (C, *spatial), or has its channels last with `channel_axis=-1`. `weight` is
    (C * multiplier, 1, *kernel). `activation` is None, "relu", "relu6", "hardswish", "silu" or "gelu".
    `pad_mode` and `pad_value` are those of `max_pool`.

    >>> depthwise_conv([[1.0, 2.0, 4.0, 8.0]], [[[-1.0, 1.0]]], padding="causal")
    array([[1., 1., 2., 4.]])
    """
    operands = (x, weight) if bias is None else (x, weight, bias)
    arguments = (pad_mode, pad_value), stride, padding, dilation, activation, channel_axis
    return caller_for(x)(DEPTHWISE, arguments, operands, out)


def conv(
    x: object,
    weight: object,
    bias: object = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Correlate each group of channels with its filters, then add `bias` and apply `activation`.

    `weight` is (out_channels, in_channels / groups, *kernel). The rest is as in `depthwise_conv`.

    >>> conv([[1.0, 2.0, 4.0], [10.0, 20.0, 40.0]], [[[1.0, 1.0], [0.0, 1.0]]])
    array([[23., 46.]])
    """
    operands = (x, weight) if bias is None else (x, weight, bias)
    return caller_for(x)(CONV, (stride, padding, dilation, groups, activation, channel_axis), operands, out)


def conv_transpose(
    x: object,
    weight: object,
    bias: object = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    activation: str | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Spread each element over a window of the result: the gradient of `conv`, with `bias` and `activation` after it.

    `weight` is (in_channels, out_channels / groups, *kernel). `padding` crops the result, and `output_padding` extends
    its end.

    >>> conv_transpose([[2.0, 4.0]], [[[0.5, 1.0, 0.5]]], stride=2, padding=1)  # linear interpolation
    array([[2., 3., 4.]])
    """
    operands = (x, weight) if bias is None else (x, weight, bias)
    arguments = stride, padding, output_padding, groups, dilation, activation, channel_axis
    return caller_for(x)(CONV_TRANSPOSE, arguments, operands, out)


def batch_norm(
    x: object,
    running_mean: object = None,
    running_var: object = None,
    weight: object = None,
    bias: object = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Normalise each channel, then apply `weight`, `bias` and `activation`.

    With `training` the mean and the variance are those of `x`, and any running ones are updated in place.

    >>> batch_norm([[9999.0], [10001.0]], training=True, eps=0)
    array([[-1.],
           [ 1.]])
    """
    function = BATCH_NORM[running_mean is not None, running_var is not None, weight is not None, bias is not None]
    operands = x, *[each for each in (running_mean, running_var, weight, bias) if each is not None]
    return caller_for(x)(function, (training, momentum, eps, activation, channel_axis), operands, out)


def group_norm(
    x: object,
    num_groups: int,
    weight: object = None,
    bias: object = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    channel_axis: int | None = None,
    out: object = None,
) -> object:
    """Normalise each group of channels of each sample, then apply each channel's `weight` and `bias`, and `activation`.

    A group for each channel is instance norm.

    >>> group_norm([[1.0, 3.0, 20.0, 10.0]], 2, eps=0)
    array([[-1.,  1.,  1., -1.]])
    """
    function = GROUP_NORM[weight is not None, bias is not None]
    operands = x, *[each for each in (weight, bias) if each is not None]
    return caller_for(x)(function, (num_groups, eps, activation, channel_axis), operands, out)


def channel_shuffle(x: object, groups: int, *, channel_axis: int | None = None, out: object = None) -> object:
    """Cut the channels into `groups`, and take one from each in turn.

    >>> channel_shuffle([[0, 1, 2, 3, 4, 5]], 2)
    array([[0, 3, 1, 4, 2, 5]])
    """
    return caller_for(x)(CHANNEL_SHUFFLE, (groups, channel_axis), (x,), out)


def pixel_shuffle(x: object, factor: int, *, channel_axis: int | None = None, out: object = None) -> object:
    """(..., C * factor², H, W) becomes (..., C, H * factor, W * factor): channels turn into squares of pixels.

    >>> pixel_shuffle([[[0]], [[1]], [[2]], [[3]]], 2)
    array([[[0, 1],
            [2, 3]]])
    """
    return caller_for(x)(PIXEL_SHUFFLE, (factor, channel_axis), (x,), out)


def pixel_unshuffle(x: object, factor: int, *, channel_axis: int | None = None, out: object = None) -> object:
    """Turns squares of pixels into channels, which undoes `pixel_shuffle`.

    >>> pixel_unshuffle([[[0], [1]], [[2], [3]]], 2, channel_axis=-1)
    array([[[0, 1, 2, 3]]])
    """
    return caller_for(x)(PIXEL_UNSHUFFLE, (factor, channel_axis), (x,), out)
