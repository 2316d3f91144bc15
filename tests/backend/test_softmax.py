"""Softmax, in a network and as a single call."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from slidewin._arrays.kinds import caller_for
from slidewin._ops.base import Function
from slidewin._ops.softmax import softmax
from slidewin.torch._backend import partition

SOFTMAX = Function(softmax, ("x",))


def reference(x, axis):
    with np.errstate(invalid="ignore"):
        growth = np.exp(x.astype(np.float64) - x.max(axis, keepdims=True))
    return growth / growth.sum(axis, keepdims=True)


def called(x, axis, out=None):
    return caller_for(x)(SOFTMAX, (axis,), (x,), out)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-3), ("float32", 4e-6), ("float64", 1e-14)])
def test_rows_around_every_lane_boundary(dtype, tolerance):
    rng = np.random.default_rng(0)
    for length in *range(1, 36), 63, 64, 65, 100_003:
        x = (rng.standard_normal((3, length)) * 3 + 1000).astype(dtype)
        y = called(x, 1, np.full_like(x, np.nan))
        np.testing.assert_allclose(y, reference(x, 1), rtol=tolerance, atol=np.finfo(dtype).smallest_subnormal)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_any_axis_of_any_layout(axis):
    x = np.random.default_rng(1).standard_normal((5, 19, 14)).astype("float32")
    for view in x, x.T, x[::-1, ::2], x[..., ::-1], x[:, :1], np.broadcast_to(x[:1], x.shape):
        np.testing.assert_allclose(called(view, axis), reference(view, axis), rtol=2e-6)


@pytest.mark.parametrize("order", "CF")
def test_infinities_nans_and_the_ends_of_the_range(order):
    x = np.zeros((9, 21), "float32", order)
    x[0, ::2], x[1], x[2, 20], x[3, 17], x[4, :2], x[5] = -math.inf, -math.inf, math.inf, math.nan, (3e38, -3e38), -3e38
    x[6], x[6, 3] = -math.inf, math.nan
    np.testing.assert_allclose(called(x, 1), reference(x, 1), rtol=1e-6)
    safe, logs = (caller_for(x)(SOFTMAX, (1, kind), (x,), None) for kind in ("safe", "log"))
    np.testing.assert_allclose(safe, np.where(np.arange(9)[:, None] == 1, 0, reference(x, 1)), rtol=1e-6)
    np.testing.assert_allclose(logs, torch.tensor(x).log_softmax(1), rtol=1e-6)


def test_the_smallest_shares_are_not_zero():
    x = np.array([0, -88, -95], "float32")
    np.testing.assert_allclose(np.log(called(x, 0)), x, atol=1e-3)


def test_the_gradient_of_a_single_call():
    x = torch.randn(3, 7, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: called(x, 0), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_it_takes_an_epilogue(dim, dtype, backend, monkeypatch):
    monkeypatch.setattr(partition, "LEAST_ELEMENTS", 0)
    backend.check(lambda x, z: x.softmax(dim) * 2 + z, *[torch.randn(4, 21, 9, dtype=dtype).movedim(-1, dim)] * 2)
    assert ("softmax", "mul", "add") in [step.names for step in backend.steps]


@pytest.mark.parametrize("channels", [2, 21])
@pytest.mark.parametrize("softmax", [nn.Softmax, nn.LogSoftmax])
def test_along_the_channels(softmax, channels, backend):
    backend.check(nn.Sequential(nn.Conv2d(3, channels, 3), softmax(1)), torch.randn(4, 3, 9, 40))


@pytest.mark.parametrize("softmax", [nn.Softmax, nn.LogSoftmax])
def test_a_training_step(softmax, backend):
    model = nn.Sequential(nn.Conv2d(3, 21, 3), softmax(-1), nn.Conv2d(21, 4, 1), softmax(1))
    backend.check_training(model, torch.randn(4, 3, 9, 8))
