"""In a stream of sizes, each program is byte for byte the one that its planner gives."""

import math
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import scipy.ndimage
import torch

import accuracy
import geometry
import reference
import slidewin
from geometry import between, pick
from ndimage.calls import FILTERS, assert_as_scipy, random_dtype, random_input, random_options
from slidewin import ndimage
from slidewin._core import cache
from slidewin._cpu import lowering
from slidewin._runtime.machine import TARGETS

POOLS = "max_pool", "avg_pool", "lp_pool", "adaptive_avg_pool", "adaptive_max_pool"


@pytest.fixture(params=["avx512", *[pytest.param(name, marks=pytest.mark.slow) for name in ("avx2", "neon")]])
def any_target(request, monkeypatch, no_kernels):
    monkeypatch.setattr(lowering, "host_target", lambda: TARGETS[request.param])
    return request.param


def arrays_like(rng, shape, dims, dtype, count=25):
    """Yields arrays with other sizes along these dimensions. Their values mean nothing, and most take no memory."""
    most = round(pick(rng, (3e3, 3e4, 3e5, 4e6)) / math.prod(shape) + 2) ** (1 / len(dims))
    order, step = rng.permutation(len(shape)), pick(rng, (1, 1, 1, 1, 2, -1))
    is_permuted, gap = rng.random() < 0.15, pick(rng, (0, 0, 0, 3))
    for _ in range(count):
        sizes = [between(rng, 1, round(size * most)) if dim in dims else size for dim, size in enumerate(shape)]
        sizes = [sizes[dim] for dim in order] if is_permuted else sizes
        x = np.empty((*sizes[:-1], sizes[-1] * abs(step) + gap), dtype)[..., : sizes[-1] * abs(step)][..., ::step]
        yield x.transpose(np.argsort(order)) if is_permuted else x


def call_each(function, arrays, *operands, trains=False):
    for x in arrays:
        with suppress(ValueError):  # the window may not fit
            if not trains:
                function(x, *operands)
            elif min(x.strides) > 0:
                y = function(*[torch.from_numpy(each).requires_grad_() for each in (x, *operands)])
                y.backward(torch.empty_like(y))


@pytest.mark.parametrize("seed", geometry.seeds(2))
def test_pools(seed, any_target, replays):
    rng = geometry.generator("pool streams", seed, any_target)
    for name in POOLS * 2:
        shape, options = geometry.pool_case(rng, name, elements=600)
        dtype = pick(rng, ("float32", "float32", "float16", "float64", "float32" if name == "lp_pool" else "uint8"))
        trains = dtype == "float32" and rng.random() < 0.4
        if "max" in name and not trains and rng.random() < 0.3:
            options["return_indices"] = True
        if name in POOLS[:2] and rng.random() < 0.3:
            options["pad_mode"] = pick(rng, ("reflect", "edge", "wrap"))
        dims = options["axes"] if rng.random() < 0.7 else range(len(shape))
        call_each(partial(getattr(slidewin, name), **options), arrays_like(rng, shape, dims, dtype), trains=trains)
    assert replays["replayed"] > 10


@pytest.mark.parametrize("seed", geometry.seeds(2))
def test_convolutions(seed, any_target, replays):
    rng = geometry.generator("convolution streams", seed, any_target)
    for name in ("depthwise_conv", "conv", "conv_transpose") * 2:
        make = (
            geometry.conv_case if name == "depthwise_conv" else partial(geometry.dense_case, transposed=name != "conv")
        )
        shape, weight_shape, options = make(rng, elements=600)
        channel = len(shape) - 1 if options["channel_axis"] else len(shape) - len(weight_shape) + 1
        dims, dtype = set(range(len(shape))) - {channel}, pick(rng, ("float32", "float32", "float16", "float64"))
        function, weight = partial(getattr(slidewin, name), **options), np.empty(weight_shape, dtype)
        call_each(function, arrays_like(rng, shape, dims, dtype), weight, trains=rng.random() < 0.3)
    assert replays["replayed"] > 5


@pytest.mark.parametrize("seed", geometry.seeds(1))
def test_filters(seed, any_target, replays):
    rng = geometry.generator("filter streams", seed, any_target)
    for name in FILTERS:
        x = random_input(rng, random_dtype(rng, name), layouts=["dense"])
        function = partial(
            getattr(ndimage, name),
            **{key: value for key, value in random_options(rng, name, x).items() if key != "mask"},
        )
        shape = [min(size, 9) for size in x.shape]
        call_each(function, arrays_like(rng, shape, range(between(rng, 1, x.ndim)), x.dtype, count=15))
    assert replays["replayed"] > 10


@pytest.mark.parametrize("seed", geometry.seeds(2))
def test_norms_shuffles_and_out(seed, any_target, replays):
    rng = geometry.generator("other streams", seed, any_target)
    functions = [
        partial(slidewin.group_norm, num_groups=pick(rng, (1, 2, 12))),
        partial(slidewin.channel_shuffle, groups=3),
        lambda x: slidewin.pixel_shuffle(x, 2),
    ]
    for function in functions:
        call_each(function, arrays_like(rng, (2, 12, 5, 5), (0, 2, 3), "float32"), trains=rng.random() < 0.5)
    call_each(lambda x: slidewin.max_pool(x, 3, 1, 1, out=np.empty_like(x)), arrays_like(rng, (5, 5), (0, 1), "uint8"))
    assert replays["replayed"] > 10


def ones(*shape):
    return np.ones(shape, np.float32)


def image(channels, height, width, channels_last):
    return ones(1, height, width, channels).transpose(0, 3, 1, 2) if channels_last else ones(1, channels, height, width)


COMMON = {
    "gaussian": lambda x: ndimage.gaussian_filter(x[0, 0].copy(), 2),
    "uniform": lambda x: ndimage.uniform_filter(x[0, 0].copy(), 5),
    "maximum": lambda x: ndimage.maximum_filter(x[0, 0].copy(), 5),
    "max pool": lambda x: slidewin.max_pool(x, 3, 2, 1),
    "global average": lambda x: slidewin.adaptive_avg_pool(x, 1),
    "depthwise": lambda x: slidewin.depthwise_conv(x, ones(32, 1, 3, 3), padding=1),
    "pointwise": lambda x: slidewin.conv(x, ones(48, 32, 1, 1)),
    "dense": lambda x: slidewin.conv(torch.from_numpy(x), torch.ones(32, 32, 3, 3), stride=2, padding=1),
}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", COMMON)
def test_a_common_stream_needs_few_paths(name, channels_last, no_kernels, replays):
    for height, width in geometry.generator("common").integers(40, 121, (80, 2)).tolist():
        COMMON[name](image(32, height, width, channels_last))
    assert 0 < replays["kept"] <= 12
    assert not replays["dropped"]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("sigma", [1, 2.5, (0, 1, 0), (1, 1, 0)], ids=str)
def test_a_stream_of_small_volumes_needs_few_paths(sigma, order, replays):
    rng = geometry.generator("volumes", order)
    for shape in rng.integers(18, 40, (60, 3)).tolist():
        x = np.asarray(geometry.values(rng, shape, "float32"), order=order)
        assert_as_scipy("gaussian_filter", x, {"sigma": sigma}, ndimage.gaussian_filter(x, sigma))
        assert_as_scipy("maximum_filter", x, {"size": 3}, ndimage.maximum_filter(x, 3))
    assert replays["replayed"] >= 90
    assert not replays["dropped"]


def test_replayed_programs_are_right(replays):
    rng = geometry.generator("replayed values")
    weight = geometry.values(rng, (5, 1, 3, 3), "float32")
    for height, width in rng.integers(66, 130, (12, 2)).tolist():
        x = geometry.values(rng, (1, 5, height, width), "float32")
        options = {"kernel_size": (3, 3), "stride": 2, "padding": 1, "count_include_pad": False}
        accuracy.check_pool("avg_pool", x, options, slidewin.avg_pool(x, **options))
        expected = reference.conv(x.astype(float), weight.astype(float), padding=1, groups=5)
        np.testing.assert_allclose(slidewin.depthwise_conv(x, weight, padding=1), expected, rtol=0, atol=1e-4)
        assert_as_scipy("gaussian_filter", x[0, 0], {"sigma": 2}, ndimage.gaussian_filter(x[0, 0], 2))
    assert replays["replayed"] >= 24


def test_results_do_not_depend_on_what_ran_before():
    rng = geometry.generator("history")
    crops = [geometry.values(rng, shape, "float32") for shape in rng.integers(20, 121, (40, 2))]

    def results(x):
        return ndimage.uniform_filter(x, 11).tobytes(), slidewin.avg_pool(x, 9, 1, 4).tobytes()

    in_a_stream = list(map(results, crops))
    assert [cache.clear() or results(x) for x in crops] == in_a_stream


@pytest.mark.parametrize("mode", ["reflect", "mirror", "nearest", "wrap", "constant"])
def test_borders_around_the_length_of_an_axis(mode, replays):
    for length in [*range(1, 24), *range(24, 1, -1)]:
        x = np.arange(length, dtype=np.float32) ** 2 % 17
        for origin in -4, 0, 4:
            expected = scipy.ndimage.correlate1d(x, np.arange(9.0), mode=mode, cval=3, origin=origin)
            np.testing.assert_array_equal(
                ndimage.correlate1d(x, np.arange(9.0), mode=mode, cval=3, origin=origin), expected
            )
    assert replays["replayed"]


def test_a_replay_refuses_what_the_checks_do(replays):
    weight = ones(4, 1, 5, 5)
    for size in range(30, 38):
        slidewin.depthwise_conv(ones(1, 4, size, size + 1), weight, out=ones(1, 4, size - 4, size - 3))
    assert replays["replayed"]
    with pytest.raises(ValueError, match="does not fit"):
        slidewin.depthwise_conv(ones(1, 4, 4, 30), weight, out=ones(1, 4, 1, 26))
    with pytest.raises(ValueError, match="out has shape"):
        slidewin.depthwise_conv(ones(1, 4, 40, 41), weight, out=ones(1, 4, 36, 36))
    with pytest.raises(ValueError, match="multiple of the input's 3"):
        slidewin.depthwise_conv(ones(1, 3, 40, 41), weight, out=ones(1, 4, 36, 37))
