"""The rules for awkward values, each with an answer worked out by hand."""

from math import inf, nan

import numpy as np
import pytest
import torch

import accuracy
import geometry
import slidewin
from slidewin import avg_pool, lp_pool, max_pool, max_unpool, min_pool

CEIL = {"stride": 2, "padding": 1, "ceil_mode": True}
WHOLLY_PADDED = {"kernel_size": 2, "padding": ((2, 2),)}


@pytest.fixture(params=[np.asarray, geometry.to_tensor], ids=["array", "tensor"])
def make(request):
    return lambda values, dtype="float32": request.param(np.array(values, geometry.dtype_of(dtype)))


@pytest.mark.parametrize(
    ("function", "x", "options", "expected"),
    [
        (max_pool, [1, 2, 3, 4, 5], {"kernel_size": 2, **CEIL}, [1, 3, 5]),
        (avg_pool, [1, 2, 3, 4], {"kernel_size": 3, **CEIL}, [1, 3, 2]),
        (avg_pool, [1, 2, 3, 4], {"kernel_size": 3, **CEIL, "count_include_pad": False}, [1.5, 3, 4]),
        (avg_pool, [1, 2, 3, 4], {"kernel_size": 3, **CEIL, "divisor_override": -2}, [-1.5, -4.5, -2]),
        (max_pool, [1, 2, 3, 4, 5], {"kernel_size": 3, "stride": 1, "padding": 2, "dilation": 2}, [3, 4, 5, 4, 5]),
        (max_pool, [1, 2, 3], {"kernel_size": 2, "stride": 1, "padding": "same"}, [2, 3, 3]),
        (max_pool, [1, 2, 3], {"kernel_size": 2, "stride": 1, "padding": "same_lower"}, [1, 2, 3]),
        (min_pool, [1, 2, 3, 4], {"kernel_size": 3, "stride": 1, "padding": "causal"}, [1, 1, 1, 2]),
        (max_pool, [1, 2, 3, 4, 5], {"kernel_size": 1, "stride": 3, "padding": "same"}, [1, 4]),
        (avg_pool, [2, 4, 6], {"kernel_size": 2, "stride": 1, "padding": "same"}, [3, 5, 3]),
        (avg_pool, [1, 2, 3, 4], {"kernel_size": 2, "stride": 1, "dilation": 2}, [2, 3]),
        (avg_pool, [1, nan, 1, 1, 1, 1, 1], {"kernel_size": 3, "stride": 1}, [nan, nan, 1, 1, 1]),
        (avg_pool, [inf, -inf, 1, 1], {"kernel_size": 2, "stride": 1}, [nan, -inf, 1]),
        (avg_pool, [1, 3], WHOLLY_PADDED, [0, 2, 0]),
        (avg_pool, [1, 3], {**WHOLLY_PADDED, "count_include_pad": False}, [nan, 2, nan]),
        (lp_pool, [3, -4], WHOLLY_PADDED, [0, 5, 0]),
        (lp_pool, [3, -4], {**WHOLLY_PADDED, "p": inf}, [0, 4, 0]),
        (lp_pool, [0, 0, inf, 1, nan, inf], {"kernel_size": 2, "p": 2.5}, [0, inf, nan]),
        (slidewin.adaptive_avg_pool, [2, 4], {"output_size": 5}, [2, 2, 3, 4, 4]),
    ],
)
def test_results(make, function, x, options, expected):
    accuracy.assert_exact(function(make(x), **options), np.array(expected), np.float32)


@pytest.mark.parametrize("dtype", geometry.FLOATS)
@pytest.mark.parametrize(
    ("function", "x", "options", "values", "indices"),
    [
        (max_pool, [1, nan, 9, nan], {"kernel_size": 4}, [nan], [3]),
        (min_pool, [-nan, 1, nan, 0], {"kernel_size": 4}, [nan], [2]),
        (max_pool, [[-inf, -inf], [-inf, -inf]], {"kernel_size": 2}, [[-inf]], [[0]]),
        (max_pool, [-inf, -inf], {"kernel_size": 4, "padding": 1}, [-inf], [0]),
        (max_pool, [-0.0, 0.0, -1, 0.0], {"kernel_size": 4}, [0], [0]),
        (min_pool, [1, 0.0, -0.0, 1], {"kernel_size": 4}, [0], [1]),
        (max_pool, [1, 2], WHOLLY_PADDED, [-inf, 2, -inf], [-1, 1, -1]),
        (min_pool, [1, 2], WHOLLY_PADDED, [inf, 1, inf], [-1, 0, -1]),
    ],
)
def test_indices(make, dtype, function, x, options, values, indices):
    found = function(make(x, dtype), **options, return_indices=True)
    accuracy.assert_exact(found[0], np.array(values))
    accuracy.assert_exact(found[1], np.array(indices), np.int64)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (0, 2, 1), (2, 1, 0)], ids=str)
def test_ties_in_a_large_window_follow_the_logical_order_in_any_layout(order):
    x = np.full((20, 19, 37), -inf, np.float32)
    x[1, 3, 30] = x[1, 4, 2] = x[1, 18, 36] = 5
    x[2, 3, 30] = x[2, 4, 2] = nan
    x[2, 18, 36] = x[3, 18, 36] = inf
    x = np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order))
    values, indices = slidewin.adaptive_max_pool(x, (1, 1), return_indices=True)
    accuracy.assert_exact(values.ravel(), np.array([-inf, 5, nan, inf] + [-inf] * 16))
    assert indices.ravel().tolist() == [0, 3 * 37 + 30, 4 * 37 + 2, 18 * 37 + 36] + [0] * 16


def test_a_dilated_window_can_step_over_the_whole_input():
    y, indices = max_pool([7], 2, 1, 2, 3, return_indices=True)
    assert (y.tolist(), indices.tolist()) == ([np.iinfo(y.dtype).min] * 2, [-1, -1])


def test_bool(make):
    x = make([0, 1, 0, 0], "bool")
    accuracy.assert_exact(max_pool(x, 2, 1), np.array([1, 1, 0]), bool)
    accuracy.assert_exact(min_pool(x, 2, 1), np.array([0, 0, 0]), bool)
    accuracy.assert_same_bits(min_pool(x, **WHOLLY_PADDED), np.array([True, False, False, True]))


def test_a_norm_takes_magnitudes(make):
    assert float(lp_pool(make([-3, 1]), 2, p=3)[0]) == pytest.approx(3.0366, abs=5e-5)


@pytest.mark.parametrize("dtype", geometry.INTEGERS)
def test_integer_averages_are_exact_and_round_to_even(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([0, 1, 1, 2, 2, 3, high, high, high, high - 1, low, low, low, low + 1], dtype)
    assert avg_pool(x, 2).tolist() == [0, 2, 2, high, high - 1, low, low]
    assert avg_pool(x, 2, divisor_override=1).tolist() == [1, 3, 5, high, high, low, 1 if low == 0 else low]
    assert avg_pool(x[2:4], **WHOLLY_PADDED, count_include_pad=False).tolist() == [0, 2, 0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_pattern(dtype):
    patterns = np.arange(2**16, dtype=np.uint16).view(geometry.dtype_of(dtype))
    x = np.stack([patterns, geometry.generator(dtype).permutation(patterns)])
    options = {"kernel_size": (2, 1)}
    accuracy.check_pool("max_pool", x, options, max_pool(x, **options))
    accuracy.check_pool("min_pool", x, options, *min_pool(x, **options, return_indices=True))
    # The mean of neighbouring patterns is a tie, to be rounded to even.
    with np.errstate(invalid="ignore"):
        finite = patterns[np.isfinite(patterns.astype(np.float32))]
    exact = (finite[:-1].astype(np.float64) + finite[1:].astype(np.float64)) / 2
    accuracy.assert_exact(avg_pool(finite, 2, 1), exact.astype(finite.dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["max_pool", "min_pool"])
def test_nans_of_any_sign_and_payload(dtype, name):
    bits = f"u{np.dtype(dtype).itemsize}"
    infinities = np.array([inf, -inf], dtype).view(bits)
    payloads = np.array([1, 2 ** (np.finfo(dtype).nmant - 1), 2 ** np.finfo(dtype).nmant - 1], bits)
    x = geometry.values(geometry.generator(dtype), (6, 40), dtype)
    x[np.arange(6), np.arange(6) * 7] = (infinities[:, None] | payloads).ravel().view(dtype)
    options = {"kernel_size": (3,), "stride": 1}
    with np.errstate(invalid="ignore"):
        accuracy.check_pool(name, x, options, getattr(slidewin, name)(x, **options))
        accuracy.check_pool(name, x, options, *getattr(slidewin, name)(x, **options, return_indices=True))


def gradient_of_sum(function, values, dtype=torch.float32):
    x = torch.tensor(values, dtype=dtype, requires_grad=True)
    return torch.autograd.grad(function(x).sum(), x)[0]


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: max_unpool(*max_pool(x, 2, 1, return_indices=True), 3), [0, 9, 0], [0, 1, 0]),
        (lambda x: max_pool(x, 2, 1), [5, 5, 5], [1, 1, 0]),
        (lambda x: max_pool(x, 4), [1, nan, 9, nan], [0, 0, 0, 1]),
        (lambda x: max_pool(x, **WHOLLY_PADDED), [-inf, -inf], [1, 0]),
        (lambda x: avg_pool(x, **WHOLLY_PADDED, count_include_pad=False), [1, 3], [0.5, 0.5]),
        (lambda x: lp_pool(x, 2), [0, 0, 0, -2], [0, 0, 0, -1]),
        (lambda x: lp_pool(x, 2, p=0.5), [0, 0], [0, 0]),
        (lambda x: lp_pool(x, 2, p=inf), [0, 0, 1, -2], [0, 0, 0, -1]),
    ],
)
def test_gradients(function, x, expected):
    assert gradient_of_sum(function, x).tolist() == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_gradient_sums_961_terms_before_rounding(dtype):
    gradient = gradient_of_sum(lambda x: avg_pool(x, 31, 1), np.ones((1, 2, 70, 70)), dtype)
    assert (gradient[..., 30:40, 30:40] == 1).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_maximum_collects_its_gradients_before_rounding(dtype):
    x = np.zeros((127, 127))
    x[63, 63] = 1
    assert gradient_of_sum(lambda x: max_pool(x, 64, 1), x, dtype)[63, 63] == 64 * 64
