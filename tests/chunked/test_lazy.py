"""Dask arrays give what the reference gives, however they are chunked, and compute nothing early."""

import dask
import dask.array as da
import numpy as np
import pytest

import accuracy
import fresh
import geometry
import reference
import slidewin
import trials


@pytest.fixture(autouse=True)
def _in_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def chunked(rng, x, whole=()):
    """`x` cut at up to three random places on each axis. Cuts may coincide, which leaves empty chunks."""
    most = 3 if x.ndim < 5 else 2
    cuts = [np.sort(rng.integers(0, size + 1, rng.integers(most + 1))) for size in x.shape]
    chunks = [tuple(np.diff([0, *cut, size]).tolist()) for cut, size in zip(cuts, x.shape, strict=True)]
    return da.from_array(x, tuple(-1 if dim in whole else sizes for dim, sizes in enumerate(chunks)))


def computed(lazy):
    """The array, once each block has shown the shape and dtype that was declared for it."""
    (blocks,) = dask.compute(lazy.to_delayed().ravel().tolist())
    for index, block in zip(np.ndindex(lazy.numblocks), blocks, strict=True):
        assert block.shape == tuple(sizes[at] for sizes, at in zip(lazy.chunks, index, strict=True))
        assert block.dtype == lazy.dtype
    return lazy.compute()


def unreadable(shape, chunks):
    def fail(block):
        raise AssertionError("computed too early")

    return da.zeros(shape, chunks=chunks).map_blocks(fail, meta=np.empty((0,) * len(shape)))


@pytest.mark.parametrize("name", geometry.POOL_DTYPES)
@pytest.mark.parametrize("seed", geometry.seeds(2))
def test_pools_over_any_chunking(name, seed):
    rng = geometry.generator("dask", name, seed)
    shape, options = geometry.pool_case(rng, name)
    x = geometry.hard_values(rng, shape, geometry.pick(rng, geometry.POOL_DTYPES[name]))
    x = geometry.arranged(rng, x, geometry.pick(rng, geometry.LAYOUTS))
    lazy = chunked(rng, x, options["axes"] if "adaptive" in name else ())
    if ("max" in name or "min" in name) and seed % 2:
        results = getattr(slidewin, name)(lazy, **options, return_indices=True)
    else:
        results = [getattr(slidewin, name)(lazy, **options)]
    accuracy.check_pool(name, x, options, *map(computed, results))


@pytest.mark.parametrize("chunk", [1, 2, 3, 5])
@pytest.mark.parametrize("padding", [0, 1, (0, 9), (9, 0), "causal"])
@pytest.mark.parametrize("stride", [1, 2, 5])
def test_halo_phase_and_divisor(chunk, padding, stride):
    x = geometry.values(geometry.generator(), (12,), "float32")
    options = {"kernel_size": (3,), "stride": stride, "padding": (padding,), "dilation": 2, "ceil_mode": True}
    lazy = da.from_array(x, chunk)
    accuracy.check_pool("avg_pool", x, options, slidewin.avg_pool(lazy, **options))
    accuracy.check_pool("max_pool", x, options, *slidewin.max_pool(lazy, **options, return_indices=True))


@pytest.mark.parametrize("seed", geometry.seeds(6))
def test_convolution_over_any_chunking(seed):
    rng = geometry.generator("dask", seed)
    shape, weight_shape, options = geometry.conv_case(rng)
    dtype = geometry.pick(rng, geometry.FLOATS)
    x, weight, bias = (geometry.values(rng, size, dtype) for size in (shape, weight_shape, weight_shape[:1]))
    bias = bias if seed % 3 else None
    y = slidewin.depthwise_conv(chunked(rng, x), chunked(rng, weight) if seed % 2 else weight, bias, **options)
    accuracy.check_conv(x, weight, bias, options, computed(y))


def test_unpooling_whole_planes():
    x = geometry.values(geometry.generator(), (4, 3, 6, 6), "float32")
    pooled = slidewin.max_pool(da.from_array(x, (3, 1, -1, -1)), 2, return_indices=True)
    expected = slidewin.max_unpool(*slidewin.max_pool(x, 2, return_indices=True), 6)
    accuracy.assert_exact(computed(slidewin.max_unpool(*pooled, 6)), expected, x.dtype)


def test_an_empty_batch():
    assert computed(slidewin.max_pool(da.zeros((0, 3, 8, 8), chunks=4), 2)).shape == (0, 3, 4, 4)


def test_nothing_is_computed_early():
    x, weight = unreadable((2, 4, 8, 8), 2), unreadable((4, 1, 3, 3), 1)
    assert slidewin.depthwise_conv(x, weight, unreadable((4,), 3)).shape == (2, 4, 6, 6)
    assert [part.dtype for part in slidewin.max_pool(x, 2, return_indices=True)] == [np.float64, np.int64]


def test_a_weight_is_read_at_the_call():
    weight = np.ones((1, 1, 2))
    y = slidewin.depthwise_conv(da.ones((1, 4), chunks=2), weight)
    weight[...] = 0
    assert y.compute().tolist() == [[2, 2, 2]]


def test_different_calls_do_not_share_keys():
    x = da.arange(6.0, chunks=4)
    results = dask.compute(
        slidewin.avg_pool(x, 3),
        slidewin.avg_pool(x, 3, divisor_override=1),
        slidewin.min_pool(x, 3),
        slidewin.max_pool(x, 3),
        slidewin.max_pool(x, 3, return_indices=True)[0],
        *(slidewin.depthwise_conv(x[None], [[[1, 0, last]]], stride=3)[0] for last in (1, 2)),
    )
    assert [y.tolist() for y in results] == [[1, 4], [3, 12], [0, 3], [2, 5], [2, 5], [2, 8], [4, 13]]


def test_chunks_follow_the_input():
    x = da.zeros((20, 12), chunks=((8, 4, 8), (6, 6)))
    assert slidewin.max_pool(x, 5, stride=1, padding="same").chunks == x.chunks
    assert slidewin.max_pool(x, 2).chunks == ((4, 2, 4), (3, 3))


def test_an_aligned_block_reads_no_neighbour():
    x = da.concatenate([unreadable((4,), 4), da.arange(4.0), unreadable((4,), 4)])
    assert slidewin.max_pool(x, 2).blocks[1].compute().tolist() == [1, 3]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: slidewin.adaptive_avg_pool(x, 1), ValueError, r"lazily.*rechunk\(\{0: -1, 1: -1\}\)"),
        (lambda x: slidewin.max_unpool(x, x.astype(int), 16), ValueError, "max_unpool cannot be done lazily"),
        (lambda x: slidewin.max_pool(x, 2, out=np.empty((4, 4))), TypeError, "lazy.*out.*dask.array.store"),
        (lambda x: slidewin.max_pool(x[x[:, 0] > 0], 2), ValueError, "unknown chunk sizes.*compute_chunk_sizes"),
        (lambda x: slidewin.max_pool(da.ma.masked_less(x, 0), 2), TypeError, "masked"),
        (lambda x: slidewin.max_pool(x, 9), ValueError, r"kernel_size=9.*\(8, 8\)"),
    ],
)
def test_refusals_come_before_any_work(call, error, message):
    with pytest.raises(error, match=message):
        call(unreadable((8, 8), 4))


@pytest.mark.parametrize("spoil", [lambda block: block[:1], lambda block: block.astype(np.float16)])
def test_a_chunk_that_belies_its_array_reaches_no_kernel(spoil):
    x, weight = da.ones((4, 64), chunks=(4, 32)), da.ones((4, 1, 3))
    with pytest.raises(ValueError, match="a chunk of x gave shape"):
        slidewin.max_pool(x.map_blocks(spoil, dtype=x.dtype), 2).compute()
    with pytest.raises(ValueError, match="a chunk of weight gave shape"):
        slidewin.depthwise_conv(x, weight.map_blocks(spoil, dtype=x.dtype)).compute()


def with_query_planning():
    """The number of results that agree with NumPy's, from an input that the planner would rewrite."""
    assert type(da.zeros(1)).__module__ != "dask.array.core"
    x = geometry.values(geometry.generator("planning"), (4, 20, 30), "float32")
    weight = x[:, None, :3, :3]
    calls = [
        lambda x: [slidewin.avg_pool(x, (3, 3), 2, 1)],
        lambda x: slidewin.max_pool(x, (3, 3), 2, 1, return_indices=True),
        lambda x: [slidewin.depthwise_conv(x, weight, weight[:, 0, 0, 0], padding=1) * 2],
        lambda x: [slidewin.max_unpool(*slidewin.adaptive_max_pool(x[:, :5, :7], (2, 2), return_indices=True), (5, 7))],
    ]
    lazy = (-da.from_array(-x, chunks=(2, 20, 30))).rechunk((2, 7, 11))
    pairs = [pair for call in calls for pair in zip(call(lazy), call(x), strict=True)]
    for found, expected in pairs:
        assert isinstance(found, da.Array)
        np.testing.assert_allclose(found.compute(), expected, atol=1e-5)
    return len(pairs)


def test_query_planning():
    assert fresh.run(with_query_planning, DASK_ARRAY__QUERY_PLANNING=True) == 5


@pytest.mark.parametrize(
    ("options", "whole"),
    [
        ({}, ()),
        ({"channel_axis": -1, "activation": "relu"}, ()),
        ({"training": True}, (0, 2, 3)),
        ({"training": True, "channel_axis": -1}, (0, 1, 2)),
        ({"num_groups": 3}, (1, 2, 3)),
    ],
    ids=str,
)
@pytest.mark.parametrize("seed", geometry.seeds(2))
def test_norms_whose_sums_stay_within_a_chunk(options, whole, seed):
    rng, function = geometry.generator("dask", options, seed), trials.norm_function(options)
    given = ("weight", "bias") if options.get("training") else geometry.NORM_PARAMETERS
    operands = trials.norm_operands(rng, (5, 6, 4, 9), options, "float32", given)
    lazy = {**operands, "x": chunked(rng, operands["x"], whole)}
    if seed % 2:
        lazy["weight"] = chunked(rng, operands["weight"])
    accuracy.check_norm(operands, options, computed(function(**lazy, **options)))


@pytest.mark.parametrize("name", ["channel_shuffle", "pixel_shuffle", "pixel_unshuffle"])
@pytest.mark.parametrize("seed", geometry.seeds(4))
def test_shuffles_over_any_chunking(name, seed):
    rng, axis = geometry.generator("dask", name, seed), -1 if seed % 2 else None
    x = geometry.values(rng, (2, 12, 6, 8), "float32")
    lazy = getattr(slidewin, name)(chunked(rng, x), 2, channel_axis=axis)
    accuracy.assert_same_bits(computed(lazy), reference.shuffle(name, x, 2, axis))


def test_norms_and_shuffles_compute_nothing_early():
    x, ones = unreadable((4, 8, 6, 6), 3), np.ones(8)
    results = [
        slidewin.batch_norm(x, ones, ones),
        slidewin.batch_norm(x.rechunk((-1, 3, -1, -1)), training=True),
        slidewin.group_norm(x.rechunk((3, -1, -1, -1)), 2),
        slidewin.channel_shuffle(x, 2),
        slidewin.pixel_unshuffle(slidewin.pixel_shuffle(x, 2), 2),
    ]
    assert all(isinstance(y, da.Array) and y.shape == x.shape for y in results)


def test_norms_that_cannot_be_lazy():
    for axis in range(3):
        x = unreadable((4, 4, 4), tuple(2 if dim == axis else 4 for dim in range(3)))
        for options, free_axis in [({"training": True}, 1), ({"num_groups": 2}, 0)]:
            if axis != free_axis:
                with pytest.raises(ValueError, match="rechunk"):
                    trials.norm_function(options)(x, **options)
    with pytest.raises(ValueError, match="running"):
        slidewin.batch_norm(unreadable((4, 4), -1), np.zeros(4), np.ones(4), training=True)
