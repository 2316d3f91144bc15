"""The shapes that take a way of their own through the kernels: transposed planes, reversed strides, single axes."""

import math

import numpy as np
import pytest
import torch

import accuracy
import geometry
import reference
import slidewin
import trials
from slidewin._core import cache
from slidewin._core.program import Program
from slidewin._cpu.window.pool import choice

pytestmark = pytest.mark.slow


@pytest.fixture
def kernels(monkeypatch):
    """The names of the kernels that are planned from now on."""
    names, launch = [], Program.launch

    def noted(program, plan, *operands):
        names.append(plan.generator.__name__)
        launch(program, plan, *operands)

    monkeypatch.setattr(Program, "launch", noted)
    cache.clear()
    return names


# Rows of one or two elements are narrow for vectors of any width.
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 16, 2, 1), "float32"),
        ((3, 17, 9, 2), "float32"),
        ((6, 250, 17, 1), "float32"),
        ((2, 33, 3, 11, 1), "float64"),
        ((2, 47, 15, 2), "bfloat16"),
    ],
    ids=str,
)
def test_narrow_planes(kernels, shape, dtype):
    rng, size = geometry.generator(shape), (3,) * (len(shape) - 2)
    window = {"stride": 1, "padding": 1}
    trials.pool(rng, "max_pool", shape, {"kernel_size": size, **window}, dtype, "dense")
    trials.pool_backward(
        rng, "avg_pool", shape, {"kernel_size": size, "count_include_pad": False, **window}, dtype, "dense"
    )
    trials.conv_backward(rng, shape, (shape[1], 1, *size), {**window, "activation": "relu"}, dtype, "dense")
    assert set(kernels) == {"transposed", "mend", "clear", "add_partial_sums"}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("width", [7, 17])
def test_planes_of_a_network(dtype, width):
    rng, shape = geometry.generator(dtype, width), (2, 40, width, width)
    trials.pool_backward(rng, "max_pool", shape, {"kernel_size": (3, 3), "stride": 1, "padding": 1}, dtype, "dense")
    trials.pool_backward(rng, "adaptive_avg_pool", shape, {"output_size": (4, 4)}, dtype, "dense")
    trials.conv_backward(rng, shape, (40, 1, 5, 5), {"stride": width // 8 or 1, "padding": 2}, dtype, "dense")


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
def test_a_change_of_layout(kernels, dtype, channels_last):
    def laid_out(array, last):
        return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1) if last else array

    x, options = geometry.values(geometry.generator(dtype), (2, 35, 9, 31), dtype), {"kernel_size": (2, 2), "stride": 1}
    out = laid_out(geometry.poisoned(reference.pool_shape(x.shape, **options), dtype), not channels_last)
    accuracy.check_pool("max_pool", x, options, slidewin.max_pool(laid_out(x, channels_last), **options, out=out))
    assert kernels == ["transposed"]


def test_transposed_planes_give_the_same_bits_on_any_threads():
    x, weight = torch.randn(6, 250, 7, 7, requires_grad=True), torch.randn(250, 1, 5, 5, requires_grad=True)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            y = slidewin.depthwise_conv(x, weight, padding=2)
            results.append((y, *torch.autograd.grad(y, (x, weight), y)))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 2, 1), (2, 2, 0), (1, 2, 0), (5, 3, 4), (3, 4, 0)])
def test_a_stride_run_backwards_in_place(size, stride, padding):
    """The sizes end a block at each phase of the stride."""
    rng, window = geometry.generator(size, stride), {"stride": stride, "padding": padding}
    for height, width in [(6, 29), (7, 30), (9, 31)]:
        shape, pool = (1, height, width, 32), {"kernel_size": (size, size), "axes": (1, 2), **window}
        trials.pool_backward(rng, "max_pool", shape, pool, "float32", "dense")
        trials.pool_backward(rng, "avg_pool", shape, pool, "float32", "dense")
        options = {"channel_axis": -1, **window}
        trials.conv_backward(rng, shape, (32, 1, size, size), options, "float32", "dense", (True, False, False))


@pytest.mark.parametrize(("size", "stride", "dilation"), [(9, 2, 2), (13, 3, 1), (8, 4, 3)])
def test_a_strided_gradient_in_bands(size, stride, dilation):
    options = {"stride": stride, "padding": 5, "dilation": dilation}
    trials.conv_backward(geometry.generator(size), (1, 2, 41, 37), (2, 1, size, 3), options, "float32", "dense")


@pytest.fixture
def one_axis_at_a_time(monkeypatch, kernels):
    """Small windows go the way of huge ones, a few planes at a time. Gives the names of the kernels."""
    monkeypatch.setattr(choice, "MOST_SCRATCH", 0)
    monkeypatch.setattr(choice, "_MOST_TEMPORARIES_PER_SCRATCH", math.inf)
    monkeypatch.setattr(choice, "_beats_boxes", lambda plan: True)
    monkeypatch.setattr(choice, "_PIECE_BYTES", 8000)
    yield kernels
    cache.clear()


UNEVEN = {
    "kernel_size": (9, 24),
    "stride": (2, 1),
    "dilation": (1, 2),
    "padding": ((12, 3), (20, 9)),
    "ceil_mode": True,
}
"""Its first row of windows lies wholly in padding."""


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("max_pool", "float32", {}),
        ("min_pool", "bfloat16", {}),
        ("max_pool", "bool", {}),
        ("avg_pool", "float32", {}),
        ("avg_pool", "float16", {"count_include_pad": False}),
        ("avg_pool", "uint8", {"count_include_pad": False}),
        ("avg_pool", "int8", {"divisor_override": -7}),
        ("avg_pool", "int32", {}),
        ("avg_pool", "uint64", {"count_include_pad": False}),
        ("lp_pool", "float16", {"p": 2}),
        ("lp_pool", "float32", {"p": 3}),
        ("lp_pool", "bfloat16", {"p": math.inf}),
    ],
    ids=str,
)
def test_a_pool_by_axes(one_axis_at_a_time, channels_last, name, dtype, options):
    shape, axes = geometry.in_layout((2, 7, 13, 37), channels_last)
    trials.pool(geometry.generator(name, dtype), name, shape, {**UNEVEN, **options, "axes": axes}, dtype)
    assert one_axis_at_a_time.count("pool") >= 2 + trials.has_indices(name)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 7, 13, 37), UNEVEN),
        ((1, 17, 6, 7, 20), {"kernel_size": (7, 5, 11), "stride": 1, "padding": ((1, 0), (2, 2), (8, 8))}),
        ((3, 2, 9, 4, 20), {"kernel_size": (5, 1, 6), "stride": (3, 1, 2), "padding": (2, 0, 3)}),
    ],
    ids=["uneven", "one output deep", "an idle axis"],
)
def test_an_average_and_its_gradient_by_axes(one_axis_at_a_time, channels_last, shape, options, dtype):
    shape, axes = geometry.in_layout(shape, channels_last)
    options = {**options, "count_include_pad": False, "axes": axes}
    trials.pool_backward(geometry.generator(shape, dtype), "avg_pool", shape, options, dtype)
    assert set(one_axis_at_a_time) == {"pool", "mend"}
    assert one_axis_at_a_time.count("pool") >= 4


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_nothing_is_rounded_between_axes(one_axis_at_a_time, dtype):
    """Every row's sum and mean is a number that `dtype` cannot hold, and all but a little cancels."""
    x = np.zeros((2, 64), geometry.dtype_of(dtype))
    x[0], x[1], x[0, 0] = 127, -127, 126
    y = slidewin.avg_pool(x, (2, 40), 1, divisor_override=1)
    assert y.astype(float).tolist() == [[-1] + [0] * 24]
    launches = ["pool", "pool"] * 2  # a piece's launches are noted as they are planned, and again as they are placed
    assert one_axis_at_a_time == launches + ["mend"] * (dtype == "bfloat16")  # float16 cannot overflow
