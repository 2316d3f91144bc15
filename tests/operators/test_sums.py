"""Long sums stay accurate, and a wild value spoils only the sums that hold it."""

import numpy as np
import pytest
import torch

import accuracy
import geometry
import slidewin

FEW_ULPS = 8
"""Roundings of the result itself, where a sum added up in one run would be off by thousands."""


def positive(shape):
    return geometry.generator(shape).random(shape, np.float32) + np.float32(0.1)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((10**7,), (0,)),
        ((3200, 3200), (0, 1)),
        ((210, 220, 230), (0, 1, 2)),
        ((10**6, 9), (0,)),
        ((2000, 2000, 3), (0, 1)),
    ],
    ids=str,
)
def test_a_global_average_of_ten_million_values(shape, axes):
    x = positive(shape)
    exact = x.mean(axes, np.float64, keepdims=True)
    accuracy.assert_rounded(slidewin.adaptive_avg_pool(x, 1, axes=axes), exact, exact, FEW_ULPS)


def test_long_uneven_windows_and_norms():
    x = positive((4_000_001,))
    halves = np.array([x[:2_000_001].mean(dtype=np.float64), x[2_000_000:].mean(dtype=np.float64)])
    accuracy.assert_rounded(slidewin.adaptive_avg_pool(x, 2), halves, halves, FEW_ULPS)
    norm = np.linalg.norm(x.astype(np.float64), keepdims=True)
    accuracy.assert_rounded(slidewin.lp_pool(x, x.size), norm, norm, FEW_ULPS)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", *geometry.INTEGERS])
def test_a_sum_may_pass_the_range_of_its_dtype(dtype):
    value = np.iinfo(dtype).max if "int" in dtype else 49152
    assert slidewin.adaptive_avg_pool(np.full((700, 900), value, geometry.dtype_of(dtype)), 1).item() == value


def test_a_sum_of_bytes_may_pass_32_bits():
    assert slidewin.adaptive_avg_pool(np.full((4200, 4200), 255, np.uint8), 1).item() == 255


@pytest.mark.parametrize("shape", [(1, 2, 1500, 1500), (500, 8, 48, 48), (1, 2, 3_000_000)], ids=str)
def test_parameter_gradients_over_millions_of_terms(shape, channels_last):
    """Blocks of up to a few thousand terms in float32 leave an error near the root of their length."""
    x, dy = torch.from_numpy(positive(shape)), torch.from_numpy(positive(shape)).flip(-1)
    if channels_last:
        x, dy = (tensor.movedim(1, -1).contiguous().movedim(-1, 1) for tensor in (x, dy))
    weight = torch.ones(shape[1], 1, *[3] * (x.ndim - 2), requires_grad=True)
    bias = torch.zeros(shape[1], requires_grad=True)
    slidewin.depthwise_conv(x, weight, bias, padding=1).backward(dy)
    summed = (0, *range(2, x.ndim))
    for found, terms in (
        (weight.grad.flatten(1)[:, 3 ** (x.ndim - 2) // 2], x.double() * dy),
        (bias.grad, dy.double()),
    ):
        exact = terms.sum(summed).numpy()
        accuracy.assert_rounded(found, exact, exact, 64)


WILD = [np.nan, np.inf, 1e18]


def spoiled(shape, wild):
    """Ordinary values, but for one at each end of memory and one within."""
    x = geometry.values(geometry.generator(shape), shape, "float32")
    x.flat[[0, x.size // 2 + 3, -1]] = wild
    return x


@pytest.mark.parametrize("name", ["max_pool", "avg_pool", "lp_pool"])
@pytest.mark.parametrize("size", [3, 13])
def test_a_wild_value_stays_in_its_windows(name, size, channels_last):
    shape, axes = geometry.in_layout((2, 3, 19, 30), channels_last)
    options = {"kernel_size": size, "stride": 1, "padding": "same", "axes": axes}
    for wild in WILD:
        x = spoiled(shape, wild)
        accuracy.check_pool(name, x, options, getattr(slidewin, name)(x, **options))


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize("size", [3, 13])
def test_a_wild_gradient_stays_in_its_window(name, size, channels_last):
    shape, axes = geometry.in_layout((2, 3, 19, 30), channels_last)
    options = {"kernel_size": size, "stride": 1, "padding": "same", "axes": axes}
    for wild in WILD:
        x, dy = geometry.to_tensor(spoiled(shape, 0)).requires_grad_(), geometry.to_tensor(spoiled(shape, wild))
        getattr(slidewin, name)(x, **options).backward(dy)
        accuracy.check_pool_backward(name, x, options, dy, x.grad)


@pytest.mark.parametrize("shape", [(2, 3, 7, 7), (2, 9, 10, 21)], ids=str)
@pytest.mark.parametrize("window", [{"padding": 1}, {"stride": 2}, {"dilation": 2, "padding": 2}], ids=str)
def test_a_wild_value_stays_in_its_convolution_windows(shape, window, channels_last):
    weight = geometry.values(geometry.generator(shape), (shape[1], 1, 3, 3), "float32")
    shape, options = geometry.in_layout(shape, channels_last)[0], {**window, "channel_axis": -1 if channels_last else 1}
    for wild in WILD:
        x, leaf = (geometry.to_tensor(array).requires_grad_() for array in (spoiled(shape, wild), weight))
        y = slidewin.depthwise_conv(x, leaf, **options)
        accuracy.check_conv(x, weight, None, options, y)
        dy = geometry.to_tensor(spoiled(y.shape, 1))
        accuracy.check_conv_backward(x, weight, None, options, dy, *torch.autograd.grad(y, (x, leaf), dy, True))
        dy = geometry.to_tensor(spoiled(y.shape, wild))
        accuracy.check_conv_backward(x, weight, None, options, dy, *torch.autograd.grad(y, x, dy))
