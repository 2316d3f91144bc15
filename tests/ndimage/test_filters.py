"""`slidewin.ndimage` beside SciPy, and beside the definitions where it does better."""

import doctest
import inspect
import subprocess
import sys
from fractions import Fraction

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage

import accuracy
import geometry
import slidewin
from fence import Fence
from filter_trials import windows_of
from ndimage.calls import FILTERS, MODES, assert_as_scipy, disk, random_dtype, random_input, random_options
from slidewin import ndimage

CROSS = [[0, 1, 0], [1, 1, 1], [0, 1, 0]]


@pytest.mark.parametrize("name", ndimage._OWN)
def test_signatures_are_scipys(name):
    def described(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    assert described(getattr(ndimage, name)) == described(getattr(scipy.ndimage, name))


def test_docstrings():
    results = [doctest.testmod(module) for module in {inspect.getmodule(getattr(ndimage, name)) for name in FILTERS}]
    assert all(attempted and not failed for failed, attempted in results)


def test_scipy_is_not_needed():
    code = "import sys; sys.modules['scipy'] = None; from slidewin import ndimage; ndimage.gaussian_filter([1.0], 1)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_cross():
    x = np.zeros((5, 5))
    x[2, 2] = 9
    accuracy.assert_exact(ndimage.maximum_filter(x, footprint=CROSS), np.pad(CROSS, 1) * 9.0)


@pytest.mark.parametrize("seed", geometry.seeds(3))
@pytest.mark.parametrize("name", FILTERS)
def test_random_calls(name, seed, any_plan):
    rng = geometry.generator("ndimage", name, seed)
    x = random_input(rng, random_dtype(rng, name))
    options, function = random_options(rng, name, x), getattr(ndimage, name)
    y = function(Fence(at_end=seed % 2).array(x) if x.flags.writeable else x, **options)
    assert_as_scipy(name, x, options, y)
    layout = geometry.pick(rng, ("dense", "sliced", "stepped", "reversed", "permuted"))
    out = Fence(at_end=seed % 2).array(geometry.arranged(rng, geometry.poisoned(x.shape, y.dtype.name), layout), True)
    assert function(x, **options | {"output": out}) is out
    assert_as_scipy(name, x, options, out)


@pytest.mark.parametrize("view", [np.s_[..., :3], np.s_[10:30, ::-1, :3], np.s_[:, 3:40], np.s_[..., 1:2]])
@pytest.mark.parametrize("axes", [(2, 0, 1), (0, 1, 2), (1, 0)])
def test_only_the_output_is_written(view, axes, any_plan):
    whole, expected = np.full((2, 40, 50, 4), 255, np.uint8)
    x = geometry.values(geometry.generator(), whole[view].shape, "uint8")
    ndimage.gaussian_filter(x, 1, output=whole[view], axes=axes)
    expected[view] = scipy.ndimage.gaussian_filter(x, 1, axes=axes)
    accuracy.assert_exact(whole, expected)


@pytest.mark.parametrize("taps", [7, 11, 21])
def test_weights_that_are_symmetric_only_to_rounding(taps):
    weights = np.exp(-(np.linspace(-1, 1, taps) ** 2))
    x, options = np.repeat(np.arange(256, dtype=np.uint8), 30), {"weights": weights / weights.sum()}
    assert_as_scipy("correlate1d", x, options, ndimage.correlate1d(x, **options))


@pytest.mark.slow
@pytest.mark.parametrize("seed", geometry.seeds(2))
@pytest.mark.parametrize("name", FILTERS)
def test_dask_has_the_borders_of_the_whole(name, seed):
    rng = geometry.generator("lazy ndimage", name, seed)
    x = random_input(rng, geometry.pick(rng, ("float32" if "gaussian_" in name else "uint8", "float32")), ["dense"])
    options = random_options(rng, name, x)
    lazy = da.from_array(x, [geometry.between(rng, -(-size // 3), size) for size in x.shape])
    y = getattr(ndimage, name)(lazy, **options)
    assert y.chunks == lazy.chunks
    assert_as_scipy(name, x, options, y.compute(scheduler="synchronous"))


@pytest.mark.parametrize("shape", [(301, 517), (120, 333, 3)], ids=["grey", "colour"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_images_of_many_tiles(shape, dtype):
    x = geometry.values(geometry.generator(shape), shape, dtype)
    x[:60, :100] = 200
    for name, options in [
        ("gaussian_filter", {"sigma": 3}),
        ("gaussian_filter", {"sigma": 40}),
        ("uniform_filter", {"size": 201}),
        ("uniform_filter", {"size": (7, 1003), "mode": "wrap"}),
        ("maximum_filter", {"size": (77, 1001)}),
        ("grey_erosion", {"footprint": disk(9)}),
    ]:
        options["axes"] = 0, 1
        y = getattr(ndimage, name)(x, **options)
        assert_as_scipy(name, x, options, y)
        threads = slidewin.get_num_threads()
        slidewin.set_num_threads(3)
        accuracy.assert_same_bits(getattr(ndimage, name)(x, **options), y)
        slidewin.set_num_threads(threads)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", geometry.FLOATS)
def test_a_nan_reaches_exactly_its_windows(mode, dtype):
    rng = geometry.generator(mode, dtype)
    x = geometry.coarse_values(rng, (40, 70), dtype)
    x[3, 5], x[30, 69], x[20, 30] = np.nan, -np.nan, np.inf
    taps = windows_of(x.astype(float), (11, 13), MODES[mode])
    footprint, weights = np.pad(disk(5), ((0, 0), (1, 1))), rng.random((11, 13))
    accuracy.assert_exact(ndimage.maximum_filter(x, (11, 13), mode=mode), taps.max((2, 3)), x.dtype)
    accuracy.assert_exact(ndimage.grey_erosion(x, footprint=footprint, mode=mode), taps[..., footprint].min(2))
    accuracy.assert_exact(ndimage.grey_erosion(x, structure=np.ones((11, 13)), mode=mode), taps.min((2, 3)) - 1)
    means = ndimage.uniform_filter(x, (11, 13), mode=mode, output="f4")
    accuracy.assert_rounded(means, taps.mean((2, 3)), abs(taps).mean((2, 3)), 30)
    sums, terms = ndimage.correlate(x, weights, mode=mode), taps * weights
    accuracy.assert_rounded(sums, terms.sum((2, 3)), abs(terms).sum((2, 3)), 150, x.dtype)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_64_bit_integers_stay_exact(dtype):
    x = geometry.values(geometry.generator(dtype), (50,), dtype)
    cval = int(x.max()) - 1
    taps = windows_of(x, (5,), "constant", constant_values=x.max() - x.dtype.type(1)).astype(object)
    sums, options = taps.sum(1), {"mode": "constant", "cval": cval}
    assert ndimage.maximum_filter(x, 5, **options).tolist() == taps.max(1).tolist()
    assert (
        ndimage.minimum_filter(x, footprint=[1, 0, 1, 1, 1], **options).tolist()
        == taps[:, [0, 2, 3, 4]].min(1).tolist()
    )
    assert ndimage.grey_dilation(x, structure=[1] * 5, **options).tolist() == (taps.max(1) + 1).tolist()
    assert ndimage.uniform_filter(x, 5, **options).tolist() == [int(Fraction(total, 5)) for total in sums]
    taps = windows_of(x // 16, (3,)).astype(object)
    assert ndimage.correlate1d(x // 16, [1, 2, 1]).tolist() == [a + 2 * b + c for a, b, c in taps]


@pytest.mark.parametrize(
    "name", ["gaussian_filter", "uniform_filter", "maximum_filter", "median_filter", "white_tophat"]
)
def test_in_place_empty_and_without_axes(name):
    x = geometry.values(geometry.generator(), (30, 40), "uint8")
    y = x.copy()
    assert getattr(ndimage, name)(y, 3, output=y) is y
    for given, found in [(x, y), *[(each, getattr(ndimage, name)(each, 3)) for each in (x[:0], x[0, 0])]]:
        accuracy.assert_exact(found, getattr(scipy.ndimage, name)(given, 3), x.dtype)


IMAGE = np.ones((4, 5))


@pytest.mark.parametrize(
    "call",
    [
        lambda module: module.uniform_filter(IMAGE, (3, 3, 3)),
        lambda module: module.uniform_filter(IMAGE, 3, origin=2),
        lambda module: module.uniform_filter(IMAGE, 3, mode="symmetric"),
        lambda module: module.uniform_filter(IMAGE, 3, axes=(0, -2)),
        lambda module: module.uniform_filter(IMAGE, 3, axes=1.0),
        lambda module: module.uniform_filter(IMAGE, 3, output=np.ones(3)),
        lambda module: module.uniform_filter(IMAGE.astype(object), 3),
        lambda module: module.uniform_filter1d(IMAGE, 0),
        lambda module: module.uniform_filter1d(IMAGE, 3, axis=2),
        lambda module: module.gaussian_filter(IMAGE, 1, radius=1.5),
        lambda module: module.gaussian_filter(IMAGE, 1, order=-1),
        lambda module: module.gaussian_filter1d(IMAGE, 0),
        lambda module: module.correlate(IMAGE, [1, 2]),
        lambda module: module.correlate(IMAGE, [[1]], mode=["wrap", "wrap"]),
        lambda module: module.convolve1d(IMAGE, []),
        lambda module: module.maximum_filter(IMAGE),
        lambda module: module.maximum_filter(IMAGE * 1j, 3),
        lambda module: module.maximum_filter(IMAGE, footprint=[[0]]),
        lambda module: module.grey_opening(IMAGE),
        lambda module: module.white_tophat(IMAGE),
        lambda module: module.morphological_gradient(IMAGE > 0, 3),
        lambda module: module.median_filter(IMAGE),
        lambda module: module.median_filter(IMAGE, footprint=[1, 1]),
        lambda module: module.median_filter(IMAGE, 3, mode=["wrap", "wrap"]),
        lambda module: module.median_filter(IMAGE, 3, origin=2),
        lambda module: module.median_filter(IMAGE * 1j, 3),
        lambda module: module.rank_filter(IMAGE, 9, 3),
        lambda module: module.rank_filter(IMAGE, 1.5, 3),
        lambda module: module.percentile_filter(IMAGE, 101, 3),
        lambda module: module.sobel(IMAGE, 2),
        lambda module: module.laplace(IMAGE, mode=["wrap"]),
        lambda module: module.binary_erosion(IMAGE, [1, 1]),
        lambda module: module.binary_erosion(IMAGE, iterations=1.0),
        lambda module: module.binary_dilation(IMAGE, mask=[1]),
    ],
)
def test_errors_are_of_scipys_types(call):
    with pytest.raises(Exception) as theirs:
        call(scipy.ndimage)
    with pytest.raises(theirs.type):
        call(ndimage)


def test_what_it_cannot_do_is_named():
    for options in ({"input": IMAGE * 1j}, {"weights": [1j]}, {"cval": 1j}, {"output": complex}):
        with pytest.raises(TypeError, match=f"{next(iter(options))} is complex"):
            ndimage.correlate1d(**{"input": IMAGE, "weights": [1]} | options)
    with pytest.raises(ValueError, match="exceeds the limit"):
        ndimage.gaussian_filter(IMAGE, 1e9)
    with pytest.raises(RuntimeError, match="incorrect shape"):
        ndimage.grey_erosion(IMAGE, footprint=CROSS, structure=[[1]])
    with pytest.raises(TypeError, match="lazy"):
        ndimage.uniform_filter(da.ones(4), output=np.ones(4))
