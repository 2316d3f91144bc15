"""`median_pool`, `quantile_pool`, `var_pool` and `std_pool`."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

import accuracy
import geometry
import slidewin
from fence import Fence
from statistics_trials import NAMES, check, random_call

DTYPES = (*geometry.FLOATS, "float32", "float64", "uint8", "bool", *geometry.INTEGERS)


def test_the_defining_examples():
    accuracy.assert_exact(slidewin.median_pool([5, 1, 4, 2], 2, 1, dtype=float), np.array([3, 2.5, 3]))
    accuracy.assert_exact(slidewin.median_pool([5, 2, 3, 4], 2, 1), np.array([4, 2, 4]))
    causal = slidewin.median_pool([2, np.nan, 8, 3], 3, 1, "causal", skipna=True)
    accuracy.assert_exact(causal, np.array([2, 2, 5, 5.5]))
    assert slidewin.std_pool([1e9, 1.0, 1.0, 1.0], 3, 1)[-1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", geometry.seeds(4))
@pytest.mark.parametrize("name", NAMES)
def test_random_calls(name, seed, any_statistics_plan):
    rng, function = geometry.generator(name, seed, any_statistics_plan), getattr(slidewin, name)
    dtype, fence = geometry.pick(rng, DTYPES), Fence(at_end=seed % 2)
    shape, options = random_call(rng, name, dtype)
    x = geometry.arranged(rng, geometry.hard_values(rng, shape, dtype), geometry.pick(rng, geometry.LAYOUTS))
    y = function(fence.array(x) if x.flags.writeable else x, **options)
    check(name, x, options, y)
    layout = geometry.pick(rng, ("dense", "sliced", "stepped", "reversed", "permuted"))
    out = fence.array(geometry.arranged(rng, geometry.poisoned(y.shape, y.dtype.name), layout), True)
    assert function(x, **options, out=out) is out
    check(name, x, options, out)


@pytest.mark.parametrize("seed", geometry.seeds(3))
@pytest.mark.parametrize("name", NAMES)
def test_dask_tensors_and_standard_operators(name, seed):
    rng, function = geometry.generator("other kinds", name, seed), getattr(slidewin, name)
    dtype = geometry.pick(rng, ("float32", "float64", "int16"))
    shape, options = random_call(rng, name, dtype, elements=600)
    x = geometry.values(rng, shape, dtype)
    if dtype != "int16":
        x[rng.random(shape) < 0.02] = np.nan
    lazy = da.from_array(x, [geometry.between(rng, -(-size // 3), size) for size in shape])
    check(name, x, options, function(lazy, **options).compute(scheduler="synchronous"))
    check(name, x, options, y := function(geometry.to_tensor(x), **options))
    (standard,) = torch.func.vmap(lambda each: function(each, **options))(geometry.to_tensor(x)[None])
    torch.testing.assert_close(standard, y, equal_nan=True)


@pytest.mark.parametrize("size", [2, 9, 100, 1001])
@pytest.mark.parametrize("name", NAMES)
def test_series_beside_numpy(name, size):
    x = geometry.generator(size).standard_normal(5000).cumsum()
    x[[70, 3000, 3001, 4500]] = np.nan
    options, peer = {"q": 0.9} if name == "quantile_pool" else {}, name.removesuffix("_pool")
    for prefix in "", "nan":
        y = getattr(slidewin, name)(x[:3001] if size == 2 else x, size, 1, skipna=bool(prefix), **options)
        expected = getattr(np, prefix + peer)(sliding_window_view(x, size)[: len(y)], axis=-1, **options)
        np.testing.assert_allclose(y, expected, rtol=0 if "n_" in name or options else 1e-10)


@pytest.mark.parametrize("size", [2, 10, 1000, (4, 30)])
def test_a_large_mean_costs_no_digits_and_a_spike_leaves_nothing(size):
    x = np.resize(np.float32([101324, 101326]), (40, 3000))
    x[0, 0], x[20:] = 3e38, 101325.3
    y = slidewin.std_pool(x, size if isinstance(size, tuple) else (1, size), 1)
    np.testing.assert_allclose(y[:10, 1:], 1, rtol=1e-7)
    assert 1e36 < y[0, 0] < np.inf
    assert not y[20:].any()


def test_values_at_the_ends_of_the_range():
    most, inf = np.finfo(float).max, np.inf
    accuracy.assert_exact(slidewin.median_pool([most, most, -most, inf, inf], 2, 1), np.array([most, 0, inf, inf]))
    wide = np.array([2**64 - 1, 2**64 - 3, 2**64 - 4, 0], np.uint64)
    assert slidewin.median_pool(wide, 2, 1).tolist() == [2**64 - 2, 2**64 - 4, 2**63 - 2]
    accuracy.assert_exact(slidewin.var_pool([most, most, 1, inf], 2, 1), np.array([0, inf, np.nan]))


def test_the_slow_axis_of_a_cube_and_a_very_long_window():
    cube = geometry.values(geometry.generator(), (90, 33, 70), "float32")
    windows = sliding_window_view(cube, 31, axis=0)
    accuracy.assert_exact(slidewin.median_pool(cube, 31, 1, axes=0), np.median(windows, -1))
    np.testing.assert_allclose(slidewin.var_pool(cube, 31, 1, axes=0), windows.var(-1, float), rtol=2**-23)
    series = geometry.values(geometry.generator(), (400_000,), "float32")
    tracemalloc.start()
    y = slidewin.median_pool(series, 100_001, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 << 20
    accuracy.assert_exact(y[::9999], np.median(sliding_window_view(series, 100_001)[::9999], -1))


@pytest.mark.parametrize(("name", "peer"), [("median_pool", np.median), ("std_pool", np.std)])
def test_a_long_window_over_many_channels_takes_little_memory(name, peer):
    x = geometry.values(geometry.generator(), (20_100, 64), "float32")
    getattr(slidewin, name)(x[:-1], 20_001, 1, axes=0)
    slidewin.release_memory()
    tracemalloc.start()
    y = getattr(slidewin, name)(x, 20_001, 1, axes=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (4 << 20) * (1 + slidewin.get_num_threads())
    np.testing.assert_allclose(y[::33], peer(sliding_window_view(x.astype(float), 20_001, 0)[::33], -1), rtol=2**-23)


@pytest.mark.parametrize("options", [{}, {"pad_mode": "reflect"}, {"skipna": True, "min_count": 0}])
@pytest.mark.parametrize("name", NAMES)
def test_gradients(name, options):
    options = options | ({"q": 0.3} if name == "quantile_pool" else {})
    x = geometry.to_tensor(geometry.values(geometry.generator(name), (2, 5, 4), "float64")).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: getattr(slidewin, name)(x, (3, 2), 1, (1, 0), **options), x)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"pad_mode": "edge"}])
def test_one_graph_serves_all_sizes_in_training(options):
    def both(x):
        return slidewin.median_pool(x, 3, 1, 1, **options) + slidewin.std_pool(x, 3, 1, 1, **options)

    torch.compiler.reset()
    compiled = torch.compile(both, dynamic=True, fullgraph=True, backend="aot_eager")
    for size in range(9, 13):
        x = torch.randn(size, size + 12, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if size > 9 else "default"):
            torch.testing.assert_close(*[torch.autograd.grad(each(x).sum(), x) for each in (compiled, both)])


@pytest.mark.parametrize("seed", geometry.seeds(3))
@pytest.mark.parametrize("name", ["median_pool", "var_pool"])
def test_large_dilations(name, seed):
    rng = geometry.generator("dilations", name, seed)
    x = geometry.hard_values(rng, (geometry.between(rng, 30, 60), 47, 2), geometry.pick(rng, ("float32", "uint8")))
    options = {
        "kernel_size": (3, 2),
        "stride": (1, 1),
        "dilation": tuple(rng.integers(4, 15, 2).tolist()),
        "axes": (0, 1),
    }
    options["padding"] = geometry.pick(rng, ("same", "causal", 0)), tuple(rng.integers(0, 40, 2).tolist())
    check(name, x, options, getattr(slidewin, name)(Fence(at_end=seed % 2).array(x), **options))


def test_a_flat_window_and_a_skipped_nan_have_no_gradient():
    x = torch.tensor([2.0, 2, 2, torch.nan, 1, 3], requires_grad=True)
    slidewin.std_pool(x, 3, skipna=True).sum().backward()
    assert x.grad.tolist() == [0, 0, 0, 0, -0.5, 0.5]


def test_concurrent_callers():
    images = [geometry.values(geometry.generator(seed), (150, 170), "uint16") for seed in range(8)]

    def both(x):
        return slidewin.median_pool(x, 17, 1).tobytes(), slidewin.std_pool(x, 17, 1).tobytes()

    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(both, images)) == list(map(both, images))


@pytest.mark.parametrize(
    ("name", "options", "error", "text"),
    [
        ("quantile_pool", {"q": 50}, ValueError, "q=50"),
        ("quantile_pool", {"q": np.nan}, ValueError, "q=nan"),
        ("quantile_pool", {"q": [0.1, 0.9]}, TypeError, "must be a number"),
        ("var_pool", {"ddof": "1"}, TypeError, "ddof='1'"),
        ("std_pool", {"dtype": "int32"}, TypeError, "dtype='int32'"),
        ("median_pool", {"min_count": 2}, ValueError, "needs skipna"),
        ("median_pool", {"min_count": 3, "skipna": True, "padding": 1}, ValueError, "cannot be NaN"),
        ("median_pool", {"dilation": 2**24, "padding": 2**24}, ValueError, "limit"),
    ],
)
def test_errors(name, options, error, text):
    with pytest.raises(error, match=text):
        getattr(slidewin, name)(np.arange(9), 3, **options)
