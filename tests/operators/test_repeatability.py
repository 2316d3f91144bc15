"""The same bits on every run and for every number of threads."""

import pytest
import torch

import accuracy
import geometry
import slidewin

THREADS = (2, 3, 7, 1)
SHAPES = [(1, 1, 700, 900), (5, 24, 61, 75)]
CALLS = {
    "max": lambda x, weight, bias: slidewin.max_pool(x, 3, 1, 1),
    "avg": lambda x, weight, bias: slidewin.avg_pool(x, 3, 2, 1),
    "box": lambda x, weight, bias: slidewin.avg_pool(x, 21, 1, "same"),
    "lp": lambda x, weight, bias: slidewin.lp_pool(x, 3, 2),
    "global": lambda x, weight, bias: slidewin.adaptive_avg_pool(x, 1),
    "adaptive": lambda x, weight, bias: slidewin.adaptive_avg_pool(x, (7, 11)),
    "conv": lambda x, weight, bias: slidewin.depthwise_conv(x, weight, bias, padding=1, activation="silu"),
}


def operands(shape, channels_last):
    rng = geometry.generator(shape)
    x, *rest = (geometry.values(rng, size, "float32") for size in (shape, (shape[1], 1, 3, 3), shape[1:2]))
    return (x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2) if channels_last else x), *rest


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_arrays(call, shape, channels_last):
    arrays = operands(shape, channels_last)
    slidewin.set_num_threads(1)
    expected = CALLS[call](*arrays)
    for threads in THREADS:
        slidewin.set_num_threads(threads)
        assert slidewin.get_num_threads() == threads
        accuracy.assert_same_bits(CALLS[call](*arrays), expected)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_tensors_and_their_gradients(call, shape, channels_last):
    tensors = [geometry.to_tensor(array).requires_grad_() for array in operands(shape, channels_last)]

    def run(threads):
        torch.set_num_threads(threads)
        y = CALLS[call](*tensors)
        return y, *torch.autograd.grad(y, tensors if call == "conv" else tensors[0], y.detach())

    expected = run(1)
    for threads in THREADS:
        for found, wanted in zip(run(threads), expected, strict=True):
            accuracy.assert_same_bits(found, wanted)
