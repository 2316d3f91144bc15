"""Binary morphology, filters of several terms, sums by runs, and the functions that stay SciPy's."""

import subprocess
import sys
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage

import accuracy
import geometry
from ndimage.calls import MODES, assert_as_scipy, disk
from slidewin import ndimage
from slidewin._arrays import ndarrays
from slidewin._core import Layout
from slidewin._cpu.lowering import lower


@pytest.mark.parametrize("width", [1, 7, 8, 63, 64, 65, 2100])
def test_a_seed_grows_through_its_mask_until_nothing_changes(width):
    rng = geometry.generator(width)
    mask, seed = rng.random((45, width)) < 0.7, rng.random((45, width)) < 0.002
    for border in 0, 1:
        options = {"iterations": 0, "mask": mask, "border_value": border}
        expected = scipy.ndimage.binary_dilation(seed, **options)
        accuracy.assert_exact(ndimage.binary_dilation(seed, **options), expected, np.dtype(bool))
        accuracy.assert_exact(ndimage.binary_dilation(da.from_array(seed), **options).compute(), expected)


@pytest.mark.parametrize("name", ["sobel", "prewitt", "laplace"])
def test_the_edges_of_a_mask(name):
    mask = geometry.generator(name).random((30, 70)) < 0.4
    assert_as_scipy(name, mask, {}, getattr(ndimage, name)(mask))


def test_iterations_that_never_end_are_an_error():
    with pytest.raises(RuntimeError, match="cycle"):
        ndimage.binary_dilation([0, 1, 0, 0], [1, 0, 1], iterations=0)
    with pytest.raises(ValueError, match="rechunk"):
        ndimage.binary_erosion(da.ones(8, chunks=4), iterations=0)


@pytest.mark.parametrize(("rank", "connectivity"), [(0, 1), (1, 0), (2, 1), (3, 2), (3, 9)])
def test_structures(rank, connectivity):
    expected = scipy.ndimage.generate_binary_structure(rank, connectivity)
    accuracy.assert_exact(ndimage.generate_binary_structure(rank, connectivity), expected, expected.dtype)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", "CF")
def test_terms_of_many_bands(mode, order):
    x = np.asarray(geometry.values(geometry.generator(mode), (1500, 700), "float32"), order=order)
    for name, options in [
        ("laplace", {}),
        ("gaussian_gradient_magnitude", {"sigma": 1.5}),
        ("white_tophat", {"size": (8, 5), "origin": (-4, 1)}),
        ("morphological_laplace", {"footprint": disk(1)}),
    ]:
        y, options = x.copy(order), options | {"mode": mode, "cval": 1.5}
        assert getattr(ndimage, name)(y, output=y, **options) is y
        assert_as_scipy(name, x, options, y)
        accuracy.assert_same_bits(getattr(ndimage, name)(x, **options), y)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "float32", "float64"])
@pytest.mark.parametrize("is_mean", [False, True])
def test_equal_weights_are_added_by_runs(dtype, is_mean, any_plan):
    rng = geometry.generator(dtype, is_mean)
    x, ring = geometry.values(rng, (70, 150, 3), dtype), disk(9) & ~np.pad(disk(2), 7)
    x[:30, :40] = 100
    options = {
        "weights": ring / (ring.sum() if is_mean else 1),
        "axes": (0, 1),
        "mode": geometry.pick(rng, list(MODES)),
    }
    assert_as_scipy("correlate", x, options, ndimage.correlate(x, **options))
    assert_as_scipy("correlate", x, options | {"output": "f4"}, ndimage.correlate(x, output="f4", **options))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
def test_the_mean_of_flat_areas_is_truncated_as_in_scipy(dtype, any_plan):
    rng, weights = geometry.generator(dtype), disk(9) / disk(9).sum()
    levels = rng.integers(0, 4, (4, 8)) * 64 + rng.integers(1, 9, (4, 8))  # many share a slot of the kernel's memory
    x = levels.astype(dtype).repeat(40, 0).repeat(47, 1)
    x[20::80, 21::47] += 1  # these leave the sums whole, though the areas are not flat
    x[20::80, 23::47] -= 1
    y = ndimage.correlate(x, weights)
    assert_as_scipy("correlate", x, {"weights": weights}, y)
    assert len(np.unique(y[60::80, 23::47] == x[60::80, 23::47])) == 2


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(300,), (3, 200), (130, 67), (90, 70, 3), (20, 30, 65)])
@pytest.mark.parametrize("dtype", ["uint8", "int32", "float32"])
def test_terms_that_share_a_tile_are_each_rounded_as_in_scipy(shape, dtype, any_plan):
    rng = geometry.generator(shape, dtype)
    x, modes = geometry.values(rng, shape, dtype), [geometry.pick(rng, list(MODES)) for _ in shape]
    if dtype == "int32":
        x >>= 3
    for view in x, x.T, x[::-1]:
        accuracy.assert_exact(ndimage.laplace(view, mode=modes), scipy.ndimage.laplace(view, mode=modes), x.dtype)
    options = {"sigma": [0.8, 2, 0][: len(shape)], "mode": modes[0], "output": "float32"}
    for name in "gaussian_laplace", "gaussian_gradient_magnitude":
        assert_as_scipy(name, x, options, getattr(ndimage, name)(x, **options))


@pytest.mark.parametrize(("sigma", "order"), [((15, 100), "C"), ((15, 500), "C"), ((200, 1), "F")])
def test_the_scratch_of_terms_stays_bounded(sigma, order, monkeypatch):
    scratch = []

    def lower_only(recipe, x, *_):
        op = recipe.for_shape(x.shape)
        program = lower(op, [Layout(recipe.dtype, x.shape, x.strides)], [form.layout() for form in op.results()])
        scratch.extend(launch.kernel.scratch for launch in program.launches)
        raise InterruptedError

    monkeypatch.setattr(ndarrays, "run_filter", lower_only)
    with pytest.raises(InterruptedError):
        ndimage.gaussian_laplace(np.empty((64, 256, 256), "float32", order), sigma, axes=(0, 1))
    assert max(scratch) <= 32 << 20


def test_a_mean_over_a_disk_keeps_markers_and_nans_in_their_windows():
    x, weights = np.ones((60, 90)), disk(8) / disk(8).sum()
    x[:25, :25], x[40, 60] = -1e308, np.nan
    np.testing.assert_allclose(ndimage.correlate(x, weights), scipy.ndimage.correlate(x, weights), rtol=1e-13)


def test_other_functions_are_scipys():
    assert ndimage.label is scipy.ndimage.label
    names = {}
    exec("from slidewin.ndimage import *", names)
    assert names.keys() >= set(scipy.ndimage.__all__)
    assert (names["zoom"], names["sobel"]) == (scipy.ndimage.zoom, ndimage.sobel)
    assert set(dir(ndimage)) >= set(scipy.ndimage.__all__)
    assert not hasattr(ndimage, "no_such_filter")


def test_without_scipy_the_error_says_so(monkeypatch):
    others = {name for name in scipy.ndimage.__all__ if callable(getattr(scipy.ndimage, name))} - set(ndimage._OWN)
    monkeypatch.setitem(sys.modules, "scipy.ndimage", None)
    for name in others:
        with pytest.raises(ImportError, match=f"{name} is SciPy's own"):
            exec(f"from slidewin.ndimage import {name}")
    assert not hasattr(ndimage, "no_such_filter")
    assert ndimage.__all__ == sorted(ndimage._OWN)


@pytest.mark.slow
def test_the_example_gives_what_it_does_with_scipy():
    script = (Path(__file__).parents[2] / "examples" / "segment_nuclei.py").read_text("utf-8")
    scripts = script, script.replace("from slidewin import ndimage", "from scipy import ndimage")
    ours, theirs = (
        subprocess.check_output([sys.executable, "-c", each, "--depth", "24"], text=True) for each in scripts
    )
    assert scripts[0] != scripts[1]
    assert ours.splitlines()[0] == theirs.splitlines()[0]
    assert int(ours.split()[0]) > 10
