"""Gradients of pools that are spread one axis at a time, and those that are scattered without adding."""

import numpy as np
import pytest
import torch

import accuracy
import geometry
import slidewin
from slidewin._cpu.window.pool import spread_plan

WINDOWS = {
    "volume": ((5, 9, 21), {"kernel_size": (3, 3, 3), "stride": 1, "padding": 1}),
    "strided volume": ((9, 11, 23), {"kernel_size": (2, 4, 3), "stride": (2, 3, 2), "padding": 1, "ceil_mode": True}),
    "gaps": ((31, 53), {"kernel_size": (3, 2), "stride": (5, 7)}),
    "windows in padding": ((12, 35), {"kernel_size": (2, 5), "stride": (1, 4), "padding": [(5, 4), (6, 0)]}),
    "one column": ((40, 18), {"kernel_size": (7, 1), "stride": (1, 3), "padding": (3, 0)}),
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
    assert spread_plans or window == "volume"  # where a vector of pixels meets too many windows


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
@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1, 1e12, 1e30])
def test_small_powers_at_any_scale(p, scale):
    rng, options = geometry.generator(p, scale), {"kernel_size": (3, 3), "stride": 2, "p": p}
    x = geometry.to_tensor(geometry.values(rng, (2, 3, 9, 37), "float32") * np.float32(scale)).requires_grad_()
    y = slidewin.lp_pool(x, **options)
    dy = geometry.to_tensor(geometry.values(rng, y.shape, "float32"))
    y.backward(dy)
    accuracy.check_pool("lp_pool", x, options, y)
    accuracy.check_pool_backward("lp_pool", x, options, dy, x.grad)
