"""conv and conv_transpose refuse a bad argument before anything is written, and show it beside the input's shape."""

import numpy as np
import pytest

import accuracy
import geometry
import slidewin

SHAPE = (2, 4, 6, 8)
BOTH = ("conv", "conv_transpose")
SHARED = [
    ("stride", 0, ValueError),
    ("stride", (1, 1, 1), ValueError),
    ("stride", 2.0, TypeError),
    ("stride", None, TypeError),
    ("dilation", 0, ValueError),
    ("dilation", 2**40, ValueError),
    ("padding", -1, ValueError),
    ("padding", "full", ValueError),
    ("padding", ((1, 1, 1), 0), ValueError),
    ("padding", 2**40, ValueError),
    ("groups", 0, ValueError),
    ("groups", 3, ValueError),
    ("groups", 1.0, TypeError),
    ("groups", True, TypeError),
    ("groups", None, TypeError),
    ("activation", "tanh", ValueError),
    ("channel_axis", 2, ValueError),
]
BAD_ARGUMENTS = [
    *((name, *bad) for name in BOTH for bad in SHARED),
    ("conv", "dilation", 3, ValueError),
    ("conv_transpose", "padding", 4, ValueError),
    ("conv_transpose", "stride", 2**40, ValueError),
    *(("conv_transpose", "output_padding", value, ValueError) for value in (-1, 1, (0, 1), (0, 0, 0))),
    *(("conv_transpose", "output_padding", value, TypeError) for value in (0.0, None, "same")),
]


def ones(*shape):
    return np.ones(shape, np.float32)


def refusal(error, name, **changes):
    """The message that a call earns when `changes` spoil it. The same call without them has just succeeded."""
    arguments = {"x": ones(*SHAPE), "weight": ones(4, 4, 3, 3)}
    out = geometry.poisoned(getattr(slidewin, name)(**arguments).shape, "float32")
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
    ("name", "shape", "groups"),
    [
        *((name, shape, 1) for name in BOTH for shape in [(4, 4), (4, 4, 3), (4, 4, 0, 3), (0, 4, 3, 3), (4, 0, 3, 3)]),
        ("conv", (4, 3, 3, 3), 1),
        ("conv", (4, 4, 3, 3), 2),
        ("conv", (3, 2, 3, 3), 2),
        ("conv_transpose", (3, 4, 3, 3), 1),
        ("conv_transpose", (2, 4, 3, 3), 2),
    ],
    ids=str,
)
def test_a_weight_that_does_not_fit_shows_both_shapes(name, shape, groups):
    message = refusal(ValueError, name, weight=ones(*shape), groups=groups)
    assert str(shape) in message
    assert str(SHAPE) in message


def test_the_bias_has_an_element_for_each_output_channel():
    assert "must be (6,)" in refusal(ValueError, "conv", weight=ones(6, 2, 3, 3), bias=ones(4), groups=2)
    assert "must be (6,)" in refusal(ValueError, "conv_transpose", weight=ones(4, 3, 3, 3), bias=ones(4), groups=2)


@pytest.mark.parametrize("name", BOTH)
def test_dtypes_and_out(name):
    assert "x has dtype int32" in refusal(TypeError, name, x=np.ones(SHAPE, np.int32))
    assert "float64" in refusal(TypeError, name, weight=np.ones((4, 4, 3, 3)))
    assert "float64" in refusal(TypeError, name, bias=np.ones(4))
    assert refusal(ValueError, name, out=ones(*SHAPE)).startswith("out")
    assert "(2, 4, 0, 8)" in refusal(ValueError, name, x=ones(2, 4, 0, 8))
