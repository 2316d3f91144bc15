"""The reference is only worth comparing with if it is right: here it meets PyTorch and exact fractions."""

from fractions import Fraction

import numpy as np
import pytest
import torch

import accuracy
import geometry
import pytorch_peer
import reference
import trials
from geometry import to_array, to_tensor


@pytest.mark.parametrize("name", pytorch_peer.POOLS)
def test_pools_and_their_gradients(name):
    for seed in geometry.seeds(40):
        rng = geometry.generator(name, seed)
        shape, options = pytorch_peer.shared_case(rng, name)
        x = to_tensor(geometry.hard_values(rng, shape, "float64")).requires_grad_()
        if "max" in name:
            y, indices = pytorch_peer.pool(name, x, **options, return_indices=True)
        else:
            y, indices = pytorch_peer.pool(name, x, **options), None
        accuracy.check_pool(name, x, options, y, indices)
        dy = to_tensor(geometry.values(rng, y.shape, "float64"))
        accuracy.check_pool_backward(name, x, options, dy, *torch.autograd.grad(y, x, dy))


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, np.inf])
def test_norms_and_their_gradients(p):
    rng = geometry.generator(p)
    x = to_tensor(geometry.values(rng, (3, 20), "float64")).requires_grad_()
    y = torch.linalg.vector_norm(x.unfold(-1, 4, 3), p, -1)
    dy = to_tensor(geometry.values(rng, y.shape, "float64"))
    options = {"kernel_size": (4,), "stride": 3, "p": p}
    accuracy.check_pool("lp_pool", x, options, y)
    accuracy.check_pool_backward("lp_pool", x, options, dy, *torch.autograd.grad(y, x, dy))


def test_convolution_and_its_gradients():
    for seed in geometry.seeds(60):
        rng = geometry.generator(seed)
        shape, weight_shape, options = geometry.conv_case(rng, channels_last=False)
        shape = (2, *shape)[-len(weight_shape) :]
        shapes = (shape, weight_shape, weight_shape[:1])
        operands = [to_tensor(geometry.coarse_values(rng, size, "float64")).requires_grad_() for size in shapes]
        stride, dilation = options["stride"], options["dilation"]
        spans = [(size - 1) * step + 1 for size, step in zip(weight_shape[2:], dilation, strict=True)]
        pairs = list(map(reference.padding_pair, options["padding"], shape[2:], spans, stride))
        y = pytorch_peer.conv(*operands, pairs, stride, dilation, options["activation"])
        dy = to_tensor(geometry.values(rng, y.shape, "float64"))
        accuracy.check_conv(*operands, options, y)
        accuracy.check_conv_backward(*operands, options, dy, *torch.autograd.grad(y, operands, dy))


@pytest.mark.parametrize("transposed", [False, True], ids=["conv", "conv_transpose"])
def test_grouped_convolutions_and_their_gradients(transposed):
    for seed in geometry.seeds(40):
        rng = geometry.generator(transposed, seed)
        case = pytorch_peer.shared_conv_case(rng, transposed)
        shapes = geometry.conv_shapes(*case)
        operands = [to_tensor(geometry.coarse_values(rng, size, "float64")).requires_grad_() for size in shapes]
        y = pytorch_peer.same_conv(*operands, **case[2])
        dy = to_tensor(geometry.values(rng, y.shape, "float64"))
        accuracy.check_conv(*operands, case[2], y)
        accuracy.check_conv_backward(*operands, case[2], dy, *torch.autograd.grad(y, operands, dy))


@pytest.mark.parametrize("padding", ["same", "same_lower", "causal", "valid", (2, 0), (0, 3)], ids=str)
@pytest.mark.parametrize("size", [1, 4, 6])
def test_a_transposed_convolution_is_the_gradient_under_every_padding(padding, size):
    rng, options = geometry.generator(padding, size), {"stride": 3, "padding": (padding,), "groups": 2}
    x, weight = (geometry.coarse_values(rng, shape, "float64") for shape in ((2, 4, 5), (4, 3, size)))
    y = reference.conv(x, weight, **options, output_padding=0)
    assert y.shape[-1] == 15 or padding not in ("same", "same_lower", "causal")
    accuracy.assert_exact(y, reference.conv_backward(y, weight, None, x, **options)[0])


@pytest.mark.parametrize("options", [{}, {"training": True, "momentum": 0.3}, {"num_groups": 2, "eps": 0.5}], ids=str)
@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_batch_and_group_norms_and_their_gradients(options, activation):
    rng, options = geometry.generator(options, activation), {**options, "activation": activation}
    for shape in [(5, 6), (3, 4, 7), (2, 6, 3, 5)]:
        operands, dy = trials.norm_operands(rng, shape, options, "float64"), geometry.values(rng, shape, "float64")
        trials.norm_step(operands, options, dy, function=pytorch_peer.norm)


@pytest.mark.parametrize("name", ["channel_shuffle", "pixel_shuffle", "pixel_unshuffle"])
def test_shuffles(name):
    x = torch.arange(2 * 18 * 6 * 9).view(2, 18, 6, 9)
    accuracy.assert_exact(reference.shuffle(name, x.numpy(), 3), getattr(torch, name)(x, 3))


def test_unpooling_and_its_gradient():
    rng = geometry.generator()
    x, indices = torch.max_pool1d_with_indices(to_tensor(geometry.values(rng, (2, 3, 12), "float64")), 3)
    y = torch.nn.functional.max_unpool1d(x.requires_grad_(), indices, 3)
    dy = geometry.values(rng, y.shape, "float64")
    (dx,) = torch.autograd.grad(y, x, to_tensor(dy))
    accuracy.assert_exact(y, reference.unpool(to_array(x), to_array(indices), (12,)))
    accuracy.assert_exact(dx, reference.unpool_backward(to_array(indices), dy, (12,)))


@pytest.mark.parametrize("dtype", geometry.INTEGERS)
@pytest.mark.parametrize("divisor", [4, 1, -6])
def test_integer_averages(dtype, divisor):
    x, info = geometry.values(geometry.generator(dtype), (50, 4), dtype), np.iinfo(dtype)
    expected = [[min(max(round(Fraction(sum(row), divisor)), info.min), info.max)] for row in x.tolist()]
    assert reference.pool("avg_pool", x, kernel_size=(4,), divisor_override=divisor).tolist() == expected


def test_a_sum_kept_in_16_bits_is_caught():
    x = np.ones(512, geometry.dtype_of("bfloat16"))
    with pytest.raises(AssertionError, match="1 of 1 elements are wrong"):
        accuracy.check_pool("avg_pool", x, {"kernel_size": (512,)}, (np.cumsum(x)[-1:] / 512).astype(x.dtype))


@pytest.mark.parametrize("layout", geometry.TENSOR_LAYOUTS)
def test_tensors_keep_values_and_strides(layout):
    rng = geometry.generator(layout)
    x = geometry.arranged(rng, geometry.hard_values(rng, (2, 3, 4), "bfloat16"), layout)
    assert to_array(to_tensor(x)).strides == x.strides
    accuracy.assert_same_bits(to_tensor(x), x)
