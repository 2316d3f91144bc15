"""A bad argument is refused before anything is written, with its name, its value and the shape that it met."""

import numpy as np
import pytest
import scipy.sparse

import accuracy
import geometry
import slidewin

SHAPE = (2, 4, 6, 8)
VALID = {
    "max_pool": {"kernel_size": 2},
    "min_pool": {"kernel_size": 2},
    "avg_pool": {"kernel_size": 2},
    "lp_pool": {"kernel_size": 2},
    "adaptive_max_pool": {"output_size": (3, 4)},
    "adaptive_avg_pool": {"output_size": (3, 4)},
    "max_unpool": {"indices": np.zeros(SHAPE, np.int64), "output_size": (3, 4)},
    "depthwise_conv": {"weight": np.ones((4, 1, 2, 2), np.float32), "stride": 2},
}
STEPS = [
    ("stride", 0, ValueError),
    ("stride", (1, 1, 1), ValueError),
    ("stride", 2.0, TypeError),
    ("dilation", -1, ValueError),
    ("dilation", 9, ValueError),
    ("dilation", None, TypeError),
    ("padding", -1, ValueError),
    ("padding", "full", ValueError),
    ("padding", (1, 1, 1, 1), ValueError),
    ("padding", ((1, 1, 1), 0), ValueError),
    ("padding", 0.5, TypeError),
    ("channel_axis", 4, ValueError),
]
BAD_ARGUMENTS = [
    *((name, *bad) for name in ("max_pool", "avg_pool", "depthwise_conv") for bad in STEPS),
    *(("min_pool", "kernel_size", size, ValueError) for size in (0, -2, (), (2, 2, 2, 2), (7, 2))),
    *(("min_pool", "kernel_size", size, TypeError) for size in (2.0, (2, 2.0), True, "2", None)),
    *(("max_pool", "axes", axes, ValueError) for axes in (4, -5, (), (2, -2), (0, 1, 2, 3))),
    ("max_pool", "axes", 1.0, TypeError),
    ("max_pool", "ceil_mode", "yes", TypeError),
    ("max_pool", "return_indices", None, TypeError),
    ("avg_pool", "count_include_pad", 2, TypeError),
    ("avg_pool", "divisor_override", 0, ValueError),
    ("avg_pool", "divisor_override", 1.5, TypeError),
    *(("lp_pool", "p", p, ValueError) for p in (0, -1, float("nan"))),
    ("lp_pool", "p", "2", TypeError),
    *((name, "output_size", 0, ValueError) for name in ("adaptive_max_pool", "adaptive_avg_pool", "max_unpool")),
    ("adaptive_avg_pool", "output_size", (3, 4.0), TypeError),
    ("depthwise_conv", "activation", "tanh", ValueError),
    ("depthwise_conv", "channel_axis", 2, ValueError),
]


def refusal(error, name, **changes):
    """The message that a call earns when `changes` spoil it. The same call without them has just succeeded."""
    arguments = {"x": np.ones(SHAPE, np.float32), **VALID[name]}
    getattr(slidewin, name)(**arguments)
    out = geometry.poisoned((2, 4, 3, 4), "float32")
    with pytest.raises(error) as caught:
        getattr(slidewin, name)(**{**arguments, "out": out, **changes})
    accuracy.assert_same_bits(out, geometry.poisoned(out.shape, "float32"))
    return str(caught.value)


@pytest.mark.parametrize(("name", "argument", "value", "error"), BAD_ARGUMENTS)
def test_bad_argument(name, argument, value, error):
    message = refusal(error, name, **{argument: value})
    assert f"{argument}={value!r}" in message
    assert str(SHAPE) in message


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("max_pool", "complex64"),
        ("max_pool", "object"),
        ("max_pool", "datetime64[s]"),
        ("max_unpool", "<U1"),
        ("avg_pool", "bool"),
        ("adaptive_avg_pool", "bool"),
        ("lp_pool", "int32"),
        ("depthwise_conv", "uint8"),
    ],
)
def test_unsupported_dtype(name, dtype):
    assert f"x has dtype {np.dtype(dtype).name}" in refusal(TypeError, name, x=np.zeros(SHAPE, dtype))


@pytest.mark.parametrize("name", VALID)
def test_a_masked_array(name):
    assert "mask" in refusal(TypeError, name, x=np.ma.ones(SHAPE, np.float32))


def test_a_sparse_array():
    assert "sparse" in refusal(TypeError, "max_pool", x=scipy.sparse.eye_array(4))


def test_a_scalar_and_an_empty_plane():
    assert "shape ()" in refusal(ValueError, "max_pool", x=np.float32(1))
    assert "(2, 4, 0, 8)" in refusal(ValueError, "max_pool", x=np.ones((2, 4, 0, 8), np.float32), padding=1)


def test_an_integer_size_for_three_dimensions_shows_both_meanings():
    message = refusal(ValueError, "max_pool", x=np.ones((4, 6, 8), np.float32))
    assert all(part in message for part in ("ambiguous", "kernel_size=(2,)", "kernel_size=(2, 2)", "(4, 6, 8)"))


@pytest.mark.parametrize("name", VALID)
@pytest.mark.parametrize(
    ("out", "error", "words"),
    [
        (np.empty((2, 4, 3, 5), np.float32), ValueError, "(2, 4, 3, 5)"),
        (np.empty((2, 4, 3, 4), np.float64), TypeError, "float64"),
        (np.broadcast_to(np.float32(0), (2, 4, 3, 4)), ValueError, "read-only"),
        (np.ndarray((2, 4, 3, 4), np.float32, bytearray(64), strides=(4, 4, 4, 4)), ValueError, "share memory"),
        ([], TypeError, "list"),
    ],
    ids=["shape", "dtype", "read-only", "self-overlap", "list"],
)
def test_bad_out(name, out, error, words):
    message = refusal(error, name, out=out)
    assert message.startswith("out")
    assert words in message


@pytest.mark.parametrize(
    "shape", [(3, 1, 2, 2), (6, 1, 2, 2), (0, 1, 2, 2), (4, 4, 2, 2), (4, 1), (4, 1, 2), (4, 1, 0, 2)]
)
def test_a_weight_that_does_not_fit_shows_both_shapes(shape):
    message = refusal(ValueError, "depthwise_conv", weight=np.ones(shape, np.float32))
    assert str(shape) in message
    assert str(SHAPE) in message


def test_parameters_of_another_dtype_or_length():
    for changes in ({"weight": np.ones((4, 1, 2, 2))}, {"bias": np.ones(4)}):
        message = refusal(TypeError, "depthwise_conv", **changes)
        assert "float64" in message
        assert "float32" in message
    assert "bias has shape (3,)" in refusal(ValueError, "depthwise_conv", bias=np.ones(3, np.float32))


def test_indices_that_do_not_fit():
    assert "indices has shape (2, 4)" in refusal(ValueError, "max_unpool", indices=np.zeros((2, 4), int))
    assert "indices has dtype float64" in refusal(TypeError, "max_unpool", indices=np.zeros(SHAPE))


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError), ("2", TypeError)])
def test_bad_thread_count(count, error):
    before = slidewin.get_num_threads()
    with pytest.raises(error):
        slidewin.set_num_threads(count)
    assert slidewin.get_num_threads() == before


def test_the_advice_for_an_ambiguous_window_covers_images():
    with pytest.raises(ValueError, match=r"kernel_size=\(2, 2\) with channel_axis=-1"):
        slidewin.max_pool(np.zeros((480, 640, 3), np.uint8), 2)


def test_masked_elements_inside_a_list():
    plane = np.ma.masked_equal([[1.0, -9999], [1, 1]], -9999)
    with pytest.raises(TypeError, match=r"x has masked elements.*filled"):
        slidewin.avg_pool([plane, plane], (2, 2))
