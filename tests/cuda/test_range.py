"""Averages and the gradients of norms, on values near the ends of their type's range."""

import pytest

pytest.importorskip("torch")
pytest.importorskip("triton", reason="the CUDA kernels need Triton")

import numpy as np

import geometry
import range_trials
from operations import pool_op
from slidewin._ops.pool import PoolGradient

pytestmark = pytest.mark.triton
STEM = {"kernel_size": (3, 3), "stride": 2, "padding": 1, "axes": (1, 2)}


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "options"),
    [
        ("avg_pool", (3, 9, 8), "float32", STEM),
        ("adaptive_avg_pool", (3, 9, 8), "float64", {"output_size": (4, 3), "axes": (1, 2)}),
        ("adaptive_avg_pool", (3, 40000), "bfloat16", {"output_size": (1,), "axes": (1,)}),
    ],
    ids=["tiled", "looped", "in pieces"],
)
def test_averages(run, place, blank, name, shape, dtype, options):
    op = pool_op(name, shape, dtype, options)
    x = range_trials.extreme_values(geometry.generator(name, dtype), shape, dtype)
    x[0] = -abs(x).max()
    y = blank(op.out_shape, dtype, place(x))
    run(op, place(x), y)
    range_trials.check(name, x, options, y)


@pytest.mark.parametrize(("dtype", "p"), [("float32", 2), ("float64", 100)])
def test_the_gradient_of_a_norm(run, place, blank, dtype, p):
    rng, shape, options = geometry.generator(dtype), (6, 9, 8), {**STEM, "p": p}
    op = pool_op("lp_pool", shape, dtype, options)
    x = range_trials.extreme_values(rng, shape, dtype) / 16
    x[0] = 1e-4 * rng.uniform(-1, 1, shape[1:])
    dy = rng.uniform(-1, 1, op.out_shape).astype(np.dtype(dtype))
    y, dx = blank(op.out_shape, dtype, place(x)), blank(shape, dtype, place(x))
    run(op, place(x), y)
    run(PoolGradient(op), place(dy), y, place(x), dx)
    range_trials.check_norm_gradient(x, options, dy, dx)


@pytest.mark.parametrize(("p", "beside"), [(0.5, np.inf), (2, 0), (2.5, 0)])
def test_an_infinite_element_shows_in_the_gradient_of_a_norm(run, place, blank, p, beside):
    x = np.float32([[np.inf, 1, np.inf, 0, 2]])
    op = pool_op("lp_pool", x.shape, "float32", {"kernel_size": (2,), "stride": 3, "axes": (1,), "p": p})
    y, dx = blank(op.out_shape, "float32", place(x)), blank(x.shape, "float32", place(x))
    run(op, place(x), y)
    run(PoolGradient(op), place(np.ones(op.out_shape, np.float32)), y, place(x), dx)
    np.testing.assert_allclose(dx.cpu(), [[np.nan, beside, 0, 0, 1]], rtol=1e-5)
