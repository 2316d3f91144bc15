"""Dask arrays give what the reference gives, however they are chunked, and compute nothing early."""

import ast
import pickle
import re

import dask
import dask.array as da
import numpy as np
import pytest
from dask.core import flatten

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
    blocks = dask.get(lazy.__dask_graph__(), list(flatten(lazy.__dask_keys__())))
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


@pytest.mark.parametrize("transposed", [False, True], ids=["conv", "conv_transpose"])
@pytest.mark.parametrize("seed", geometry.seeds(3))
def test_any_groups_over_any_chunking(transposed, seed):
    rng = geometry.generator("dask", transposed, seed)
    case = geometry.dense_case(rng, transposed)
    x, weight, bias = (geometry.values(rng, shape, "float32") for shape in geometry.conv_shapes(*case))
    bias = bias if seed % 3 else None
    lazy = chunked(rng, x), chunked(rng, weight) if seed % 2 else weight, bias
    y = trials.conv_function(case.options)(*lazy, **case.options)
    accuracy.check_conv(x, weight, bias, case.options, computed(y))


@pytest.mark.slow
@pytest.mark.parametrize("padding", [0, 1, (0, 5), (5, 0), "same"], ids=str)
@pytest.mark.parametrize(("size", "stride", "dilation"), [(4, 1, 1), (3, 2, 3), (2, 5, 1)], ids=str)
def test_halo_and_phase_of_a_transposed_convolution(size, stride, dilation, padding):
    options = {"stride": stride, "padding": (padding,), "dilation": dilation}
    case = geometry.layer((1, 2, 7), 3, (size,), False, output_padding=max(stride, dilation) - 1, **options)
    x, weight, bias = (geometry.values(geometry.generator(), shape, "float32") for shape in geometry.conv_shapes(*case))
    for chunk in (1, 3):
        y = slidewin.conv_transpose(da.from_array(x, chunk), weight, bias, **case.options)
        accuracy.check_conv(x, weight, bias, case.options, computed(y))


def test_a_convolution_moves_only_the_edges_that_cut_a_group():
    x = unreadable((2, 12, 10), ((1, 1), (3, 4, 5), (4, 6)))
    assert slidewin.conv(x, np.ones((5, 12, 3)), padding=1).chunks == ((1, 1), (5,), (4, 6))
    assert slidewin.conv(x, np.ones((8, 3, 2)), stride=2, groups=4).chunks == ((1, 1), (2, 4, 2), (2, 3))
    y = slidewin.conv_transpose(x, unreadable((12, 5, 4), 2), unreadable((20,), 3), 2, 1, groups=4)
    assert y.chunks == ((1, 1), (5, 10, 5), (8, 12))


def test_an_aligned_block_of_a_transposed_convolution_reads_no_neighbour():
    x = da.concatenate([unreadable((2,), 2), da.arange(1.0, 3.0), unreadable((2,), 2)])[None]
    assert slidewin.conv_transpose(x, [[[1, 10]]], stride=2).blocks[0, 1].compute().tolist() == [[1, 10, 2, 20]]


def test_convolutions_of_an_empty_batch():
    x, weight = da.zeros((0, 4, 8), chunks=3), np.ones((4, 2, 3))
    assert computed(slidewin.conv(x, weight, groups=2)).shape == (0, 4, 6)
    assert computed(slidewin.conv_transpose(x, weight)).shape == (0, 2, 10)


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


@pytest.mark.parametrize(
    "spoil",
    [
        lambda block: block[:1],
        lambda block: np.concatenate([block, block]),
        lambda block: block[0],
        lambda block: block.astype(np.float16),
    ],
    ids=["short", "long", "fewer axes", "dtype"],
)
def test_a_chunk_that_belies_its_array_reaches_no_kernel(spoil):
    def spoilt(shape, chunks):
        return da.ones(shape, chunks=chunks).map_blocks(spoil, meta=np.empty((0,) * len(shape)))

    x, bad, ones = da.ones((4, 4, 4), chunks=(2, 4, 4)), spoilt((4, 4, 4), (2, 4, 4)), np.ones(4)
    for name, lazy in [
        ("x", slidewin.max_pool(bad, (2, 2))),
        ("x", slidewin.batch_norm(bad, ones, ones)),
        ("x", slidewin.group_norm(bad, 2)),
        ("x", slidewin.channel_shuffle(bad, 2, channel_axis=0)),
        ("x", slidewin.pixel_shuffle(bad, 2)),
        ("x", slidewin.pixel_unshuffle(bad, 2)),
        ("weight", slidewin.depthwise_conv(x, spoilt((4, 1, 3), -1))),
        ("running_var", slidewin.batch_norm(x, ones, spoilt((4,), 2))),
        ("bias", slidewin.group_norm(x, 2, bias=spoilt((4,), -1))),
    ]:
        with pytest.raises(ValueError, match=f"a chunk of {name} gave shape"):
            lazy.compute()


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
        lambda x: [slidewin.batch_norm(x, x[0, :, 0], abs(x[1, :, 0]), [2] * 20) * 2],
        lambda x: [slidewin.batch_norm(x[:2, :, :11], bias=x[0, :, 0], training=True)],
        lambda x: [slidewin.group_norm(x[:, :7, :11], 7, x[0, :7, 0])],
        lambda x: [slidewin.channel_shuffle(x, 4), slidewin.channel_shuffle(x[:0], 4)],
        lambda x: [slidewin.pixel_shuffle(x, 2), slidewin.pixel_unshuffle(x, 5)],
    ]
    lazy = (-da.from_array(-x, chunks=(2, 20, 30))).rechunk((2, 7, 11))
    pairs = [pair for call in calls for pair in zip(call(lazy), call(x), strict=True)]
    for found, expected in pairs:
        assert isinstance(found, da.Array)
        np.testing.assert_allclose(found.compute(), expected, atol=1e-5)
    return len(pairs)


@pytest.mark.slow
def test_query_planning():
    assert fresh.run(with_query_planning, DASK_ARRAY__QUERY_PLANNING=True) == 12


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
        slidewin.batch_norm(x, *[unreadable((8,), 5)] * 4),
        slidewin.batch_norm(x.rechunk((-1, 3, -1, -1)), training=True),
        slidewin.group_norm(x.rechunk((3, -1, -1, -1)), 2),
        slidewin.channel_shuffle(x, 2),
        slidewin.pixel_unshuffle(slidewin.pixel_shuffle(x, 2), 2),
    ]
    assert all(isinstance(y, da.Array) and y.shape == x.shape for y in results)


def test_norms_that_cannot_be_lazy():
    for axis in range(3):
        x = unreadable((4, 4, 4), tuple(2 if dim == axis else 4 for dim in range(3)))
        for options, free_axis in [({"training": True}, 1), ({"num_groups": 1}, 0)]:
            if axis != free_axis:
                with pytest.raises(ValueError, match="rechunk"):
                    trials.norm_function(options)(x, **options)
    with pytest.raises(ValueError, match="cannot update the running statistics"):
        slidewin.batch_norm(unreadable((4, 4), -1), np.zeros(4), np.ones(4), training=True)


@pytest.mark.parametrize(
    ("options", "chunks", "advice"),
    [
        ({"training": True}, (2, 5, 6), {0: -1}),
        ({"training": True, "channel_axis": -1}, (2, 5, 1), {0: -1, 1: -1}),
        ({"num_groups": 4}, (1, 7, 6), {1: 6}),
        ({"num_groups": 4}, (1, 2, 3), {1: 3, 2: -1}),
        ({"num_groups": 2, "channel_axis": 0}, (2, 5, 6), {1: -1}),
    ],
    ids=str,
)
def test_the_rechunk_that_an_error_names_is_enough(options, chunks, advice):
    operands = trials.norm_operands(geometry.generator(), (4, 12, 6), options, "float32", ("weight", "bias"))
    function, x = trials.norm_function(options), da.from_array(operands["x"], chunks)
    with pytest.raises(ValueError, match="lazily") as error:
        function(x, **options)
    assert ast.literal_eval(re.search(r"x\.rechunk\((.*?)\)", str(error.value))[1]) == advice
    accuracy.check_norm(operands, options, computed(function(**{**operands, "x": x.rechunk(advice)}, **options)))


@pytest.mark.parametrize("options", [{}, {"training": True}, {"num_groups": 4, "activation": "gelu"}], ids=str)
def test_empty_chunks_cut_no_sum(options):
    given = ("weight", "bias") if options else geometry.NORM_PARAMETERS
    operands = trials.norm_operands(geometry.generator(), (3, 8, 5), options, "float32", given)
    lazy = {name: da.from_array(array, ((3, 0, 5),)) for name, array in operands.items() if name != "x"}
    x = da.from_array(operands["x"], ((0, 3), (2, 0, 6, 0), (0, 5, 0)))
    y = trials.norm_function(options)(x, **lazy, **options)
    assert y.chunks == ((3,), (2, 6), (5,))
    accuracy.check_norm(operands, options, computed(y))


@pytest.mark.parametrize("shape", [(0, 4, 2, 2), (2, 0, 2, 2), (2, 4, 0, 2), (0, 0, 0, 0)], ids=str)
def test_empty_norms_and_shuffles(shape):
    ones = np.ones(shape[1])
    for call in [
        lambda x: slidewin.batch_norm(x, ones, ones, ones),
        lambda x: slidewin.batch_norm(x, ones, ones, training=True),  # which updates nothing
        lambda x: slidewin.group_norm(x, 2, ones),
        lambda x: slidewin.channel_shuffle(x, 2),
        lambda x: slidewin.pixel_shuffle(x, 2),
        lambda x: slidewin.pixel_unshuffle(x, 2),
    ]:
        accuracy.assert_same_bits(computed(call(da.zeros(shape, chunks=1))), call(np.zeros(shape)))


@pytest.mark.parametrize(("dtype", "parameter_dtype"), [("float16", "float32"), ("float16", None), (">f4", None)])
def test_the_dtypes_of_a_norm(dtype, parameter_dtype):
    x = geometry.values(geometry.generator(), (2, 4, 6), "float32").astype(dtype)
    mean, variance = [1, 2, 3, 4], [4.0, 3.0, 2.0, 1.0]
    if parameter_dtype is not None:
        mean, variance = np.array([mean, variance], parameter_dtype)
    lazy = slidewin.batch_norm(da.from_array(x, 3), mean, variance)
    accuracy.assert_same_bits(computed(lazy), slidewin.batch_norm(x, mean, variance))


@pytest.mark.parametrize("name", ["channel_shuffle", "pixel_shuffle", "pixel_unshuffle"])
@pytest.mark.parametrize("dtype", ["bool", ">i2", "complex128", "M8[s]", "S3", "U5", "u1,>f4"])
def test_shuffles_move_any_plain_dtype(name, dtype):
    rng = geometry.generator(name, dtype)
    x = rng.integers(0, 99, (18, 6, 3)).astype(dtype)
    y = computed(getattr(slidewin, name)(chunked(rng, x), 3))
    assert y.dtype == x.dtype.newbyteorder("=")
    np.testing.assert_array_equal(y, reference.shuffle(name, x, 3).astype(y.dtype))


def test_shuffles_refuse_objects():
    with pytest.raises(TypeError, match="dtype object"):
        slidewin.channel_shuffle(unreadable((2, 4), 2).astype(object), 2)


def test_a_shuffle_moves_only_the_edges_that_it_must():
    x = da.zeros((3, 16, 6, 6), chunks=((2, 1), (4, 6, 6), (2, 4), (3, 3)))
    assert slidewin.channel_shuffle(x, 2).chunks == x.chunks
    assert slidewin.channel_shuffle(x, 4).chunks == ((2, 1), (4, 8, 4), (2, 4), (3, 3))
    assert slidewin.pixel_shuffle(x, 2).chunks == ((2, 1), (1, 2, 1), (4, 8), (6, 6))
    assert slidewin.pixel_unshuffle(x, 2).chunks == ((2, 1), (16, 24, 24), (1, 2), (2, 1))


def test_a_channel_shuffle_reads_only_the_chunks_that_hold_its_channels():
    x = da.concatenate([da.arange(2.0), unreadable((2,), 2), da.arange(4.0, 6.0), unreadable((2,), 2)])
    assert slidewin.channel_shuffle(x, 2, channel_axis=0)[:4].compute().tolist() == [0, 4, 1, 5]


def test_norms_and_shuffles_are_named_by_their_arguments_and_can_be_pickled():
    def calls(x):
        ones, twos = [1] * 4, [2] * 4
        return [
            slidewin.batch_norm(x, ones, twos),
            slidewin.batch_norm(x, twos, ones),
            slidewin.batch_norm(x, ones, twos, eps=1),
            slidewin.batch_norm(x, ones, twos, weight=twos),
            slidewin.batch_norm(x, ones, twos, bias=twos),
            slidewin.batch_norm(x, training=True),
            slidewin.group_norm(x, 2),
            slidewin.group_norm(x, 4),
            slidewin.group_norm(x, 4, activation="relu"),
            slidewin.channel_shuffle(x, 2),
            slidewin.channel_shuffle(x, 2, channel_axis=-1),
            slidewin.pixel_shuffle(x, 2),
            slidewin.pixel_unshuffle(x, 2),
        ]

    x = geometry.values(geometry.generator(), (2, 4, 2, 4), "float64")
    first, second = (calls(da.from_array(x, (2, 2, 2, 4))) for _ in range(2))
    assert [set(y.__dask_graph__()) for y in first] == [set(y.__dask_graph__()) for y in second]
    for found, expected in zip(dask.compute(*pickle.loads(pickle.dumps(first))), calls(x), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)
