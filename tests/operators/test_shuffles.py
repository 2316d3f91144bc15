"""channel_shuffle, pixel_shuffle and pixel_unshuffle move every bit to its place."""

import numpy as np
import pytest
import torch

import accuracy
import geometry
import reference
import slidewin
import trials

NAMES = ("channel_shuffle", "pixel_shuffle", "pixel_unshuffle")
each_shuffle = pytest.mark.parametrize("name", NAMES)


def shape_for(name, number, channels=3, height=3, width=19, batch=2):
    """(N, C, H, W) that `number` divides where it must."""
    if name == "pixel_unshuffle":
        return batch, channels, height * number, width * number
    return batch, channels * number ** (1 + (name == "pixel_shuffle")), height, width


def run(trial, name, number, dtype, channels_last, layout="dense", **sizes):
    shape = geometry.in_layout(shape_for(name, number, **sizes), channels_last)[0]
    rng = geometry.generator(name, shape, layout)
    trial(rng, name, shape, number, dtype, layout, channel_axis=-1 if channels_last else None)


@each_shuffle
def test_every_factor(name, channels_last):
    for number in (*range(1, 9), 16, 37):
        run(trials.shuffle, name, number, "float32", channels_last)


@each_shuffle
def test_sizes_at_the_lanes_edges(name, channels_last):
    for size in (1, 2, *geometry.LANE_EDGES):
        run(trials.shuffle, name, 2, "float32", channels_last, width=size)
        run(trials.shuffle, name, 2, "float32", channels_last, channels=size, height=1, width=1)


@each_shuffle
@pytest.mark.parametrize(("dtype", "number"), [("bool", 2), ("int8", 4), ("bfloat16", 2), ("uint16", 3), ("int64", 2)])
def test_item_sizes(name, dtype, number, channels_last):
    run(trials.shuffle, name, number, dtype, channels_last, channels=35, width=35)


@each_shuffle
@pytest.mark.parametrize(
    "dtype",
    ["complex64", "complex128", "longdouble", "M8[ns]", "m8[s]", "S1", "S3", "U5", "S40", "i1,f4", ">i4", ">U2"],
)
def test_any_numpy_dtype(name, dtype):
    shape = shape_for(name, 2)
    x = geometry.generator(dtype).permutation(np.prod(shape)).reshape(shape).astype(dtype)
    x = x * (1 + 2j) if x.dtype.kind == "c" else x
    y = getattr(slidewin, name)(x, 2)
    assert y.dtype == x.dtype.newbyteorder("=")
    np.testing.assert_array_equal(y, reference.shuffle(name, x, 2))


@each_shuffle
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int64, torch.half, torch.cfloat, torch.cdouble], ids=str
)
def test_equal_to_pytorch(name, dtype):
    shape = shape_for(name, 2)
    x = torch.from_numpy(geometry.generator().integers(0, 2 if dtype == torch.bool else 127, shape)).to(dtype)
    x = x + 1j * x.flip(1) if x.is_complex() else x
    torch.testing.assert_close(getattr(slidewin, name)(x, 2), getattr(torch, name)(x, 2), rtol=0, atol=0)


@pytest.mark.parametrize("layout", geometry.LAYOUTS)
def test_every_stride_pattern_and_gradients(layout, channels_last):
    for name in NAMES:
        run(trials.shuffle, name, 2, "float32", channels_last, layout)
        if layout in geometry.TENSOR_LAYOUTS:
            run(trials.shuffle_backward, name, 2, "float32", channels_last, layout)


@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    [
        ("channel_shuffle", (5, 12), None),
        ("channel_shuffle", (2, 12, 3, 2, 5), None),
        ("channel_shuffle", (12, 5, 3), 0),
        ("channel_shuffle", (2, 3, 12, 5), -2),
        *((name, (8, 4, 12), axis) for name in NAMES[1:] for axis in (None, -1)),
        *((name, (2, 3, 1, 8, 4, 12), axis) for name in NAMES[1:] for axis in (None, -1)),
    ],
    ids=str,
)
def test_any_number_of_other_axes(name, shape, axis):
    trials.shuffle_backward(geometry.generator(shape), name, shape, 2, "float32", "dense", channel_axis=axis)


@each_shuffle
@pytest.mark.parametrize("sizes", [(1, 301, 203, 1), (3, 2, 3, 3001), (3001, 3, 3, 2)], ids=str)
def test_work_that_is_cut_into_parts(name, sizes, channels_last):
    for threads in (1, 2, 5):
        slidewin.set_num_threads(threads)
        named = dict(zip(("channels", "height", "width", "batch"), sizes, strict=True))
        run(trials.shuffle, name, 2, "float32", channels_last, **named)


@each_shuffle
def test_results_lie_like_the_input_unless_out_differs(name):
    first = geometry.values(geometry.generator(), shape_for(name, 2), "float32")
    last, function = first.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2), getattr(slidewin, name)
    results = function(first, 2), function(last, 2)
    assert results[0].flags.c_contiguous and results[1].transpose(0, 2, 3, 1).flags.c_contiguous
    for x, out in zip((last, first), results, strict=True):
        out[...] = np.nan
        accuracy.assert_same_bits(function(x, 2, out=out), reference.shuffle(name, first, 2))


@each_shuffle
@pytest.mark.parametrize("number", [1, 2])
def test_out_may_be_the_input_but_a_fresh_result_never_is(name, number):
    x = geometry.values(geometry.generator(), shape_for(name, number), "float32")
    expected = reference.shuffle(name, x, number)
    assert not np.shares_memory(getattr(slidewin, name)(x, number), x)
    accuracy.assert_same_bits(getattr(slidewin, name)(x, number, out=x.reshape(expected.shape)), expected)


@each_shuffle
def test_an_empty_batch(name):
    x = np.ones(shape_for(name, 2, batch=0), np.float32)
    leaf = torch.tensor(x, requires_grad=True)
    y = getattr(slidewin, name)(leaf, 2)
    assert y.shape == getattr(slidewin, name)(x, 2).shape == reference.shuffle(name, x, 2).shape
    assert torch.autograd.grad(y.sum(), leaf)[0].shape == x.shape


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["array", "tensor"])
@pytest.mark.parametrize(
    ("name", "shape", "number", "error"),
    [
        *((name, (2, 8, 4, 4), number, ValueError) for name in NAMES for number in (0, -2, 3, 2**70)),
        *((name, (2, 8, 4, 4), number, TypeError) for name in NAMES for number in (2.0, None)),
        ("channel_shuffle", (8,), 2, ValueError),
        ("pixel_shuffle", (2, 6, 4, 4), 2, ValueError),
        ("pixel_shuffle", (4, 4), 2, ValueError),
        ("pixel_unshuffle", (4, 4), 2, ValueError),
        ("pixel_unshuffle", (2, 4, 5), 2, ValueError),
        ("pixel_unshuffle", (2, 5, 4), 2, ValueError),
    ],
    ids=str,
)
def test_bad_numbers_and_shapes(name, shape, number, error, convert):
    with pytest.raises(error) as caught:
        getattr(slidewin, name)(convert(np.ones(shape)), number)
    assert str(shape) in str(caught.value)


@each_shuffle
@pytest.mark.filterwarnings("ignore:.*quantize")
def test_bad_arrays(name):
    function, x = getattr(slidewin, name), np.ones((2, 8, 4, 4), np.float32)
    quantized = torch.quantize_per_tensor(torch.from_numpy(x), 1, 0, torch.quint8)
    for refused in (x.astype(object), x.astype("i4,O"), quantized):
        with pytest.raises(TypeError):
            function(refused, 2)
    with pytest.raises(ValueError, match="channel_axis"):
        function(x, 2, channel_axis=4)
    for out in (np.zeros((2, 8, 4, 5), np.float32), np.zeros(function(x, 2).shape, np.int32)):
        with pytest.raises((TypeError, ValueError), match="out"):
            function(x, 2, out=out)
        assert not out.any()
