"""depthwise_conv, forward and backward, against the reference and PyTorch."""

import itertools

import numpy as np
import pytest
import torch

import accuracy
import geometry
import pytorch_peer
import reference
import slidewin
import trials


def case(shape, kernel, channels_last, multiplier=1, **options):
    options["channel_axis"] = -1 if channels_last else None
    return geometry.in_layout(shape, channels_last)[0], (shape[1] * multiplier, 1, *kernel), options


@pytest.mark.slow
@pytest.mark.parametrize("dtype", geometry.FLOATS)
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("seed", geometry.seeds(1))
def test_random_geometry(dtype, rank, channels_last, seed):
    rng = geometry.generator("conv", dtype, rank, channels_last, seed)
    call = geometry.conv_case(rng, rank, channels_last)
    trials.conv(rng, *call, dtype)
    trials.conv_backward(rng, *call, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [(1, 1), (6, 1), (1, 6), (4, 4), (5, 5), (7, 7), (31, 31), (4,), (31,)], ids=str)
def test_kernel_sizes(kernel, channels_last):
    rng = geometry.generator(kernel, channels_last)
    call = case((1, 9, 12, 35) if len(kernel) == 2 else (2, 19, 75), kernel, channels_last, padding="same")
    trials.conv_backward(rng, *call, "float32", "dense")


@pytest.mark.slow
@pytest.mark.parametrize("stride", [1, 2])
def test_sizes_at_the_lanes_edges(stride, channels_last):
    rng = geometry.generator(stride, channels_last)
    for size in (1, *geometry.LANE_EDGES):
        shape = (2, size, 5, 6) if channels_last else (1, 3, 9, size)
        trials.conv_backward(rng, *case(shape, (3, 3), channels_last, stride=stride, padding=1), "float32", "dense")


@pytest.mark.parametrize("layout", trials.OUT_LAYOUTS)
def test_every_stride_pattern(layout, channels_last):
    rng, call = geometry.generator(layout, channels_last), case((2, 11, 9, 21), (3, 3), channels_last, padding=1)
    trials.conv(rng, *call, "float32", layout)
    if layout in geometry.TENSOR_LAYOUTS:
        trials.conv_backward(rng, *call, "float32", layout)


def test_broadcast_operands_and_gradient(channels_last):
    for seed in geometry.seeds(4):
        call = case((2, 11, 9, 21), (3, 3), channels_last, padding=1)
        trials.conv_backward(geometry.generator(seed), *call, "float32", "broadcast")


@pytest.mark.parametrize(("multiplier", "dtype"), [(12, "float32"), (16, "bfloat16")])
def test_a_multiplier_of_one_vector_over_a_large_window(multiplier, dtype):
    """With AVX-512 the depthwise kernel runs this forwards, and the dense ones give the gradients."""
    call = case((2, 3, 9, 11), (5, 5), channels_last=True, multiplier=multiplier, padding=2, activation="relu")
    trials.conv_backward(geometry.generator(multiplier), *call, dtype, "dense")


def test_a_weights_gradient_over_long_rows_is_summed_in_blocks():
    """Equal terms round alike, so the error grows with the length of a sum in float32."""
    x, weight = torch.full((1, 16, 8192, 16), 1.1), torch.ones(16, 1, 1, 3, requires_grad=True)
    y = slidewin.depthwise_conv(x, weight, channel_axis=-1)
    y.backward(torch.full_like(y, 1.3))
    np.testing.assert_allclose(weight.grad, 16 * 8190 * 1.1 * 1.3, rtol=8e-6)


@pytest.mark.parametrize("activation", [name for name in reference.ACTIVATIONS if name])
def test_activations(activation, channels_last):
    call = case((2, 9, 6, 19), (3, 3), channels_last, multiplier=2, padding=1, activation=activation)
    rng = geometry.generator(activation, channels_last)
    trials.conv(rng, *call, "float32", "dense")
    trials.conv_backward(rng, *call, "float32", "dense")


@pytest.mark.parametrize("activation", [name for name in reference.ACTIVATIONS if name])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_activations_far_from_zero_and_at_nan(activation, dtype):
    magnitudes = np.array([0, 1e-30, 1e-3, 3, 6, 20, 87, 89, 104, 700, 750, 1e30], dtype)
    x = np.concatenate([magnitudes, -magnitudes, np.array([np.nan, np.inf], dtype)])[None]
    weight, options = np.ones((1, 1, 1), dtype), {"activation": activation}
    accuracy.check_conv(x, weight, None, options, slidewin.depthwise_conv(x, weight, **options))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gelu_and_its_slope_over_a_wide_range(dtype):
    """The approximation by tanh is off by thousands of these roundings."""
    magnitudes = np.concatenate([np.linspace(0, 10, 4001), np.geomspace(1e-35, 1e38, 2000)])
    x = torch.from_numpy(np.concatenate([magnitudes, -magnitudes]).astype(dtype)[None]).requires_grad_()
    y = slidewin.depthwise_conv(x, x.new_ones(1, 1, 1), activation="gelu")
    z, (gelu, slope) = geometry.to_array(x).astype(float), reference.ACTIVATIONS["gelu"]
    accuracy.assert_rounded(y, gelu(z), z, accuracy.ELEMENTARY, dtype)
    accuracy.assert_rounded(*torch.autograd.grad(y.sum(), x), slope(z), np.ones_like(z), accuracy.ELEMENTARY, dtype)


@pytest.mark.parametrize(
    "wanted", [flags for flags in itertools.product([False, True], repeat=3) if any(flags)], ids=str
)
@pytest.mark.parametrize("activation", [None, "hardswish"])
def test_any_subset_of_gradients(wanted, activation, channels_last):
    call = case((2, 9, 6, 19), (3, 3), channels_last, padding=1, activation=activation)
    trials.conv_backward(geometry.generator(wanted, activation), *call, "float32", "dense", wanted)


def test_a_causal_convolution_of_a_transposed_slice():
    rng = geometry.generator("sequence")
    projected = geometry.to_tensor(geometry.coarse_values(rng, (2, 50, 48), "float32")).requires_grad_()
    weight = geometry.to_tensor(geometry.coarse_values(rng, (24, 1, 4), "float32"))
    x = projected.transpose(1, 2)[:, :24]
    y = slidewin.depthwise_conv(x, weight, padding="causal", activation="relu")
    expected = pytorch_peer.conv(x, weight, None, [(3, 0)], activation="relu")
    assert y.stride(1) == 1
    assert torch.equal(y, expected)
    assert torch.equal(*(torch.autograd.grad(result.sum(), projected)[0] for result in (y, expected)))


@pytest.mark.parametrize("kernel", [(5,), (3, 2), (2, 3, 3)], ids=str)
def test_equal_to_pytorch_where_sums_are_exact(kernel):
    rng = geometry.generator(kernel)
    shapes = [(2, 5, *(7, 8, 19)[-len(kernel) :]), (15, 1, *kernel), (15,)]
    operands = [geometry.to_tensor(geometry.coarse_values(rng, shape, "float32")).requires_grad_() for shape in shapes]
    pairs = [(1, 2)] * len(kernel)
    y, expected = slidewin.depthwise_conv(*operands, 2, pairs, 2), pytorch_peer.conv(*operands, pairs, 2, 2)
    dy = geometry.to_tensor(geometry.coarse_values(rng, y.shape, "float32"))
    assert torch.equal(y, expected)
    for ours, theirs in zip(*(torch.autograd.grad(result, operands, dy) for result in (y, expected)), strict=True):
        assert torch.equal(ours, theirs)


def test_a_weight_changed_in_place_is_read_afresh(channels_last):
    shape, weight_shape, options = case((1, 16, 8, 8), (3, 3), channels_last)
    x, weight = np.ones(shape, np.float32), np.ones(weight_shape, np.float32)
    for value in (1, 2):
        weight[...] = value
        assert (slidewin.depthwise_conv(x, weight, **options) == 9 * value).all()
