"""Windows whose taps are folded while staging or read in several bands, and strides that run backwards by phases."""

import numpy as np
import pytest

import accuracy
import geometry
import reference
import slidewin
import trials
from slidewin._cpu.window.pool import choice

FOLDED = {
    "rows": ((2, 3, 13, 37), {"kernel_size": (3, 3), "stride": 2, "padding": 1, "ceil_mode": True}),
    "slices": ((1, 19, 5, 6, 17), {"kernel_size": (3, 3, 3), "stride": 1, "padding": 1}),
    "both": ((2, 3, 7, 9, 33), {"kernel_size": (2, 2, 2), "stride": 2, "padding": ((1, 0), (0, 1), (1, 1))}),
}


@pytest.mark.parametrize("window", FOLDED)
def test_folded_taps(window, channels_last):
    (shape, axes), rng = geometry.in_layout(FOLDED[window][0], channels_last), geometry.generator(window)
    options = {**FOLDED[window][1], "axes": axes}
    trials.pool(rng, "avg_pool", shape, {**options, "count_include_pad": False}, "float32", "dense")
    trials.pool_backward(rng, "avg_pool", shape, options, "float32", "dense")
    trials.pool(rng, "avg_pool", shape, options, "int8", "dense")


@pytest.mark.parametrize("window", FOLDED)
def test_a_nan_in_any_folded_tap_reaches_its_windows(window, channels_last):
    shape, axes = geometry.in_layout(FOLDED[window][0], channels_last)
    options, rng = {**FOLDED[window][1], "axes": axes}, geometry.generator(window)
    for place in rng.integers(np.prod(shape), size=24):
        x = geometry.values(rng, shape, "float32")
        x.flat[place] = np.nan
        accuracy.check_pool("max_pool", x, options, slidewin.max_pool(x, **options))


@pytest.mark.parametrize(("size", "stride", "padding"), [(16, 8, 4), (13, 6, 9), (5, 5, 0)])
def test_a_large_stride_both_ways(size, stride, padding, channels_last):
    """The lengths leave the phases unequal."""
    rng, options = geometry.generator(size), {"stride": stride, "padding": padding}
    shape = geometry.in_layout((2, 21, 43, 50), channels_last)[0]
    options["channel_axis"] = -1 if channels_last else 1
    trials.conv_backward(rng, shape, (21, 1, size, size), options, "float32", "dense")


def test_a_transposed_large_stride_has_its_bias_and_activation_in_every_phase(channels_last):
    options = {"groups": 17, "stride": (7, 5), "padding": (3, 0), "output_padding": (6, 1), "activation": "relu"}
    shape = geometry.in_layout((1, 17, 4, 5), channels_last)[0]
    options["channel_axis"] = -1 if channels_last else 1
    for seed in range(2):
        trials.conv(geometry.generator(seed), shape, (17, 1, 9, 5), options, "float32", "dense")


@pytest.mark.parametrize(
    ("dtype", "large"), [("int64", 2**43), ("int64", -(2**43) - 1), ("int64", -(2**63)), ("uint64", 2**64 - 1)]
)
def test_one_large_integer_among_small_ones_is_averaged_exactly(dtype, large):
    options, rng = {"kernel_size": (3, 3), "stride": 2, "padding": 1}, geometry.generator(dtype)
    x = rng.integers(-(2**43) if dtype == "int64" else 0, 2**43, (2, 9, 21)).astype(dtype)
    accuracy.check_pool("avg_pool", x, options, slidewin.avg_pool(x, **options))
    for place in 0, 200, x.size - 1:
        changed = x.copy()
        changed.flat[place] = large
        accuracy.check_pool("avg_pool", changed, options, slidewin.avg_pool(changed, **options))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sparse_16_bit_gradients_that_collide_are_rounded_once(dtype, channels_last, monkeypatch):
    """A few peaks each win many windows. The plane is large enough to be cut, and has an odd number of channels."""
    schedules, plan_scatter = [], choice.plan_scatter

    def watched(target, *arguments, **options):
        plan = plan_scatter(target, *arguments, **options)
        schedules.append(plan.schedule)
        return plan

    monkeypatch.setattr(choice, "plan_scatter", watched)
    rng, (shape, axes) = geometry.generator(dtype), geometry.in_layout((1, 37, 101, 93), channels_last)
    options = {"kernel_size": (13, 13), "stride": 5, "axes": axes}
    x = geometry.to_tensor(geometry.values(rng, shape, dtype)).requires_grad_()
    y, _ = slidewin.max_pool(x, **options, return_indices=True)
    # Sums of these often cancel, and often need more digits than 16 bits have.
    dy = rng.choice([2048, -2048, 1, -1, 0.0, -0.0], y.shape)
    dy.flat[::97] = np.nan
    dy = geometry.to_tensor(dy.astype(geometry.dtype_of(dtype)))
    y.backward(dy)
    exact = reference.pool_backward("max_pool", geometry.to_array(x), geometry.to_array(dy), **options)
    accuracy.assert_exact(x.grad, exact.astype(geometry.dtype_of(dtype)))
    assert [(schedule.adds, schedule.direct) for schedule in schedules] == [(True, True)]
