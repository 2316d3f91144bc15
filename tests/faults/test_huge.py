"""More than 2^31 elements. Inputs are untouched zeros but for their last corner; results need up to 8 GB."""

import math

import numpy as np
import pytest
import torch

import accuracy
import geometry
import reference
import slidewin

pytestmark = pytest.mark.huge

SIDE = 32
# (N, C, H, W), and whether the channels lie last in memory.
SHAPES = {
    "one-plane": ((1, 1, 46400, 46400), False),
    "many-planes": ((1030, 32, 256, 256), False),
    "channels-last": ((1, 16, 11600, 11600), True),
}


def corner(array, side=SIDE):
    return array[-1:, :, -side:, -side:]


@pytest.fixture(params=SHAPES)
def zeros(request):
    shape, channels_last = SHAPES[request.param]

    def make(dtype):
        x = np.zeros(geometry.in_layout(shape, channels_last)[0], dtype)
        x = np.moveaxis(x, -1, 1) if channels_last else x
        corner(x)[...] = geometry.generator().integers(1, 100, corner(x).shape)
        assert x.size > 2**31
        return x

    return make


def assert_zero_elsewhere(array, side):
    corner(array, side)[...] = 0
    assert not array.view(f"u{array.itemsize}").any()


def test_maximum_with_indices_and_its_inverse(zeros):
    x = zeros(np.uint8)
    y, indices = slidewin.max_pool(x, 8, return_indices=True)
    options, (height, width) = {"kernel_size": (8, 8)}, x.shape[2:]
    rows, columns = np.divmod(reference.indices("max_pool", corner(x), **options), SIDE)
    accuracy.check_pool("max_pool", corner(x), options, corner(y, 4))
    accuracy.assert_exact(corner(indices, 4), (rows + height - SIDE) * width + columns + width - SIDE)
    restored = slidewin.max_unpool(y, indices, (height, width))
    accuracy.assert_exact(corner(restored), reference.unpool(corner(y, 4), rows * SIDE + columns, (SIDE, SIDE)))
    assert_zero_elsewhere(restored, SIDE)


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize("size", [3, 21])
def test_a_result_as_large_as_the_input(zeros, name, size):
    x, options = zeros(np.uint8), {"kernel_size": (size, size), "stride": 1, "padding": "same"}
    y = getattr(slidewin, name)(x, **options)
    accuracy.check_pool(name, corner(x, 2 * SIDE), options, corner(y, 2 * SIDE))
    assert_zero_elsewhere(y, 2 * SIDE)


def test_global_pooling(zeros):
    x = zeros(np.uint8)
    x[-1, -1, -1, -2] = 255
    y, indices = slidewin.adaptive_max_pool(x, 1, return_indices=True)
    assert (y[-1, -1].item(), indices[-1, -1].item()) == (255, math.prod(x.shape[2:]) - 2)
    assert slidewin.avg_pool(x, x.shape[2:], divisor_override=1024)[-1, -1].item() == round(
        corner(x)[0, -1].sum() / 1024
    )


def test_one_axis():
    x = np.zeros(2**31 + 4096, np.uint8)
    x[-3] = 9
    y, indices = slidewin.max_pool(x, 64, return_indices=True)
    assert (y[-1], indices[-1], indices[-2]) == (9, x.size - 3, x.size - 128)
    assert slidewin.max_pool(x, 2, 1)[-4:].tolist() == [0, 9, 9, 0]


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
def test_pool_gradients(zeros, name):
    x, options = torch.from_numpy(zeros(np.float16)).requires_grad_(), {"kernel_size": (4, 4)}
    y = getattr(slidewin, name)(x, **options)
    (dx,) = torch.autograd.grad(y, x, y.detach())
    accuracy.check_pool_backward(name, corner(x), options, corner(y, 8), corner(dx))
    assert_zero_elsewhere(dx.numpy(), SIDE)


def test_convolution_and_its_gradients(zeros):
    x, options = torch.from_numpy(zeros(np.float16)).requires_grad_(), {"stride": 2, "padding": 1}
    weight = torch.full((x.shape[1], 1, 3, 3), 2.0**-8, dtype=torch.float16, requires_grad=True)
    y = slidewin.depthwise_conv(x, weight, **options)
    dx, dweight = torch.autograd.grad(y, (x, weight), y.detach())
    small = (corner(x, 2 * SIDE), weight, None, options)
    accuracy.check_conv(*small, corner(y))
    accuracy.check_conv_backward(*small, corner(y), corner(dx, 2 * SIDE), dweight)
