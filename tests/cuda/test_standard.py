"""Standard operators in the kernels' place, against the reference. Each call here is cut into its samples."""

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("triton", reason="the stand-in needs Triton")

import torch

import accuracy
import geometry
from operations import conv_op, pool_op
from slidewin._cuda import standard
from slidewin._ops.conv import ConvGradient
from slidewin._ops.pool import PoolGradient

pytestmark = pytest.mark.triton
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def small_pieces(device, monkeypatch):
    monkeypatch.setattr(standard, "MOST_ELEMENTS", 30)


def results_of(op, *inputs):
    results = [geometry.to_tensor(geometry.poisoned(form.shape, form.dtype), DEVICE) for form in op.results()]
    standard.run_standard(op, inputs, results)
    return results


def tensor(array):
    return geometry.to_tensor(array, DEVICE)


@pytest.mark.parametrize("seed", geometry.seeds(30))
def test_convolutions(seed):
    rng = geometry.generator("standard conv", seed)
    shape, weight_shape, options = geometry.conv_case(rng, channels_last=rng.random() < 0.5, elements=200)
    dtype = geometry.pick(rng, geometry.FLOATS)
    x, weight, bias = (
        tensor(geometry.coarse_values(rng, each, dtype)) for each in (shape, weight_shape, weight_shape[:1])
    )
    op = conv_op(shape, weight_shape, dtype, options)
    accuracy.check_conv(x, weight, bias, options, *results_of(op, x, weight, bias))
    dy = tensor(geometry.values(rng, op.out_shape, dtype))
    with torch.inference_mode():
        gradients = results_of(ConvGradient(op, True, True, True), dy.clone(), x, weight, bias)
    accuracy.check_conv_backward(x, weight, bias, options, dy, *gradients)


@pytest.mark.parametrize("seed", geometry.seeds(15))
@pytest.mark.parametrize("name", geometry.POOL_DTYPES)
def test_pools(name, seed):
    rng = geometry.generator("standard pool", name, seed)
    shape, options = geometry.pool_case(rng, name, elements=200)
    dtype = geometry.pick(rng, geometry.POOL_DTYPES[name])
    x = tensor(geometry.values(rng, shape, dtype))
    op = pool_op(name, shape, dtype, options).for_training()
    y, *argmax = results_of(op, x)
    accuracy.check_pool(name, x, options, y)
    if dtype in geometry.FLOATS and (argmax or op.reduction == "avg" or (dtype == "float64" and op.p < np.inf)):
        dy = tensor(geometry.values(rng, op.out_shape, dtype))
        saved = (y, x) if name == "lp_pool" else argmax
        accuracy.check_pool_backward(name, x, options, dy, *results_of(PoolGradient(op), dy, *saved))
