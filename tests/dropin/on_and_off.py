"""Runs the same thing with the drop-in off and on, and a small network to run."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import geometry
import slidewin.torch


def ran():
    """The operators that ran on slidewin."""
    return {record.op for record in slidewin.torch.report() if record.ran}


def reasons():
    return {record.reason for record in slidewin.torch.report() if not record.ran}


def outcome(function):
    """The result, or the type of the error."""
    try:
        return function()
    except Exception as error:
        return type(error)


def assert_same_on_and_off(function, **tolerances):
    expected = function()
    with slidewin.torch.enabled(force=True):
        assert_close(function(), expected, equal_nan=True, check_stride=True, **tolerances)


def forms(tensors):
    return [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]


def laid_out(rng, shape, dtype):
    """Quarters, so that sums are exact, in a layout that axes of size 1 often make ambiguous."""
    x = geometry.coarse_values(rng, shape, dtype)
    layout = geometry.pick(rng, (*geometry.TENSOR_LAYOUTS, "channels_last", "channels_last"))
    if layout == "channels_last":
        order = (0, *range(2, len(shape)), 1)[: len(shape)]
        return torch.empty_permuted(shape, order, dtype=getattr(torch, dtype)).copy_(geometry.to_tensor(x))
    return geometry.to_tensor(geometry.arranged(rng, x, layout))


class Block(nn.Module):
    """Pools and convolutions that the drop-in takes, as modules or functions."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 12, 3, padding=1)
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.depthwise = nn.Conv2d(12, 12, 3, padding=1, groups=12)
        self.head = nn.Linear(12, 5)

    def forward(self, x):
        x = F.avg_pool2d(self.depthwise(self.pool(self.stem(x))).tanh(), 2)
        return self.head(F.adaptive_avg_pool2d(x, 1).flatten(1))


FORWARD = {"max_pool2d", "convolution", "avg_pool2d", "adaptive_avg_pool2d"}
TRAINING = FORWARD | {"convolution_backward", "avg_pool2d_backward"}


def images(batch=2):
    return torch.randn(batch, 3, 16, 16)


def output_and_gradients(model, x):
    y = model(x)
    return y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))
