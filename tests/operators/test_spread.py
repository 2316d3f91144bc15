"""Gradients of pools that are spread one axis at a time, and those that are scattered without adding."""

import numpy as np
import pytest
import torch

import accuracy
import geometry
import slidewin
from operations import pool_op
from slidewin._cpu.lowering import lower
from slidewin._cpu.window.pool import spread_plan
from slidewin._ops.pool import PoolGradient

WINDOWS = {
    "volume": ((5, 9, 21), {"kernel_size": (3, 3, 3), "stride": 1, "padding": 1}),
    "strided volume": ((9, 11, 23), {"kernel_size": (2, 4, 3), "stride": (2, 3, 2), "padding": 1, "ceil_mode": True}),
    "gaps": ((31, 53), {"kernel_size": (3, 2), "stride": (5, 7)}),
    "windows in padding": ((12, 35), {"kernel_size": (2, 5), "stride": (1, 4), "padding": [(5, 4), (6, 0)]}),
    "one column": ((40, 18), {"kernel_size": (7, 1), "stride": (1, 3), "padding": (3, 0)}),
    "one window in a row": ((40, 7), {"kernel_size": (7, 2), "stride": (1, 7)}),
    "over 255 taps": ((41, 45), {"kernel_size": (17, 16), "stride": (6, 7), "padding": 2}),
    "adaptive": ((7, 38, 50), {"output_size": (3, 7, 9)}),
    "more windows than rows": ((5, 40), {"output_size": (8, 6)}),
}


@pytest.fixture(params=[False, True], ids=["as planned", "small tiles"])
def any_tiles(request, monkeypatch):
    if request.param:
        for name, value in ("_ROW_ELEMENTS", 1), ("_LEAST_CHANNELS", 1), ("_TILE_ELEMENTS", 1):
            monkeypatch.setattr(spread_plan, name, value)
        monkeypatch.setattr(spread_plan, "_LEAST_ROWS_PER_HALO", 0)


def check_gradient(rng, reduction, window, channels, channels_last, dtype, dy_layout="dense"):
    """Few distinct values make ties, which every stage must break alike."""
    plane, options = WINDOWS[window]
    shape, axes = geometry.in_layout((2, channels, *plane), channels_last)
    name, options = f"{'adaptive_' * ('output_size' in options)}{reduction}_pool", {**options, "axes": axes}
    if reduction == "avg" and "padding" in options:
        options["count_include_pad"] = window != "volume"
    levels = [0.0, -0.0, 1, 2, -np.inf, np.nan]
    x = geometry.to_tensor(rng.choice(levels, shape, p=[0.3, 0.3, 0.1, 0.05, 0.24, 0.01])).to(getattr(torch, dtype))
    y = getattr(slidewin, name)(x.requires_grad_(), **options)
    dy = geometry.to_tensor(geometry.arranged(rng, geometry.values(rng, y.shape, dtype), dy_layout))
    y.backward(dy)
    accuracy.check_pool_backward(name, x, options, dy, x.grad)


@pytest.mark.parametrize("window", WINDOWS)
def test_extremes(window, channels_last, any_tiles, spread_plans):
    rng = geometry.generator(window, channels_last)
    dtype, reduction = geometry.pick(rng, geometry.FLOATS), "min" if window in ("gaps", "strided volume") else "max"
    check_gradient(rng, reduction, window, 37 if channels_last else 3, channels_last, dtype)
    assert spread_plans


@pytest.mark.parametrize("window", WINDOWS)
def test_averages(window, any_tiles, spread_plans):
    rng = geometry.generator("averages", window)
    check_gradient(
        rng, "avg", window, 3, False, "float32" if window == "volume" else geometry.pick(rng, geometry.FLOATS)
    )
    assert spread_plans or window in ("volume", "one window in a row")  # a stride of 1 along rows has other kernels


@pytest.mark.parametrize("layout", geometry.TENSOR_LAYOUTS)
def test_any_layout_of_dy(layout, channels_last, spread_plans):
    for window in "volume", "gaps":
        check_gradient(geometry.generator(layout, window), "max", window, 5, channels_last, "float32", layout)
    assert spread_plans


def test_an_infinite_gradient_stays_with_its_winner(channels_last, spread_plans):
    x = torch.arange(2 * 6 * 6 * 20.0).reshape(1, 2, 6, 6, 20)
    x = (x.to(memory_format=torch.channels_last_3d) if channels_last else x).requires_grad_()
    dy = torch.ones(1, 2, 4, 4, 18)
    dy[0, 1, 2, 1, 7] = torch.inf
    slidewin.max_pool(x, (3, 3, 3), 1).backward(dy)
    expected = torch.nn.functional.pad(dy, (2, 0, 2, 0, 2, 0))  # each window's last element wins
    assert torch.equal(x.grad, expected)
    assert spread_plans


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_windows_that_share_no_element(dtype, channels_last):
    check_gradient(geometry.generator(dtype), "max", "gaps", 19, channels_last, dtype)


@pytest.mark.parametrize("p", [3, 4])
def test_small_powers(p):
    rng, options = geometry.generator(p), {"kernel_size": (3, 3), "stride": 2, "p": p}
    x = geometry.to_tensor(geometry.values(rng, (2, 3, 9, 37), "float32")).requires_grad_()
    y = slidewin.lp_pool(x, **options)
    y.backward(dy := geometry.to_tensor(geometry.values(rng, y.shape, "float32")))
    accuracy.check_pool("lp_pool", x, options, y)
    accuracy.check_pool_backward("lp_pool", x, options, dy, x.grad)


def test_a_row_between_windows_takes_nothing_from_an_earlier_launch(spread_plans):
    x = torch.randn(2, 3, 60, 100, generator=torch.Generator().manual_seed(0), requires_grad=True)
    results = [slidewin.max_pool(x, (height, 3), (5, 1)) for height in (4, 2, 3, 1)]
    expected = [torch.nn.functional.max_pool2d(x, (height, 3), (5, 1)) for height in (4, 2, 3, 1)]
    slidewin.set_num_threads(1)  # so that each launch finds the scratch of the one before
    gradients = [[torch.autograd.grad(y, x, torch.ones_like(y))[0] for y in each] for each in (results, expected)]
    assert all(map(torch.equal, *gradients))
    assert spread_plans


def test_scratch_stays_bounded():
    op = pool_op("max_pool", (1, 12, 16384, 127), "float32", {"kernel_size": (9, 3), "stride": 1, "axes": (1, 2)})
    gradient = PoolGradient(op.for_training())
    program = lower(gradient, *[[form.layout() for form in forms] for forms in (gradient.inputs(), gradient.results())])
    assert max([launch.kernel.scratch for launch in program.launches]) <= 32 << 20
