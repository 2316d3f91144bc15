"""The convolution kernels against the reference."""

import itertools
import math

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("triton", reason="the CUDA kernels need Triton")

import accuracy
import geometry
from operations import conv_op
from slidewin._cuda import correlation_backward, launch, slots
from slidewin._cuda.schedule import SCHEDULES
from slidewin._ops.conv import ConvGradient

pytestmark = pytest.mark.triton


@pytest.fixture
def check(run, place, blank):
    """Checks a convolution forward, and the gradients that are `wanted` of x, the weight and the bias."""

    def checked(x, weight, bias, options, wanted=(True, True, True), offset=0, dy_layout=None, slopes=None):
        rng, dtype = geometry.generator(x.shape), x.dtype.name
        op = conv_op(x.shape, weight.shape, dtype, options, bias is not None)
        inputs = [place(array, offset) for array in (x, weight, bias)]
        y = blank(op.out_shape, dtype, inputs[0])
        run(op, *inputs, y)
        accuracy.check_conv(x, weight, bias, options, y)

        slopes = geometry.values(rng, op.out_shape, dtype) if slopes is None else slopes
        dy = place(geometry.arranged(rng, slopes, dy_layout)) if dy_layout else y.copy_(place(slopes))
        results = (
            blank(x.shape, dtype, inputs[0]),
            blank(weight.shape, dtype, inputs[1]),
            place(geometry.poisoned(len(weight), dtype)),
        )
        gradients = [result if needed else None for result, needed in zip(results, wanted, strict=True)]
        run(ConvGradient(op, *wanted), dy, *inputs, *gradients)
        accuracy.check_conv_backward(x, weight, bias, options, dy, *gradients)

    return checked


def operands(shape, weight_shape, dtype="float32", channels_last=False):
    rng = geometry.generator(shape, weight_shape)
    x, weight, bias = (geometry.coarse_values(rng, size, dtype) for size in (shape, weight_shape, weight_shape[:1]))
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if channels_last else x, weight, bias


@pytest.mark.parametrize("seed", geometry.seeds(20))
def test_random_geometry(check, seed):
    rng = geometry.generator("cuda conv", seed)
    channels_last = rng.random() < 0.5
    shape, weight_shape, options = geometry.conv_case(rng, channels_last=channels_last, elements=100)
    while math.prod(weight_shape) > 200:  # the time to compile and execute grows with the taps
        shape, weight_shape, options = geometry.conv_case(rng, channels_last=channels_last, elements=100)
    dtype = geometry.pick(rng, geometry.FLOATS)
    values = geometry.coarse_values if options["activation"] else geometry.values
    x, weight, bias = (
        geometry.arranged(rng, values(rng, size, dtype), geometry.pick(rng, ("dense", *geometry.TENSOR_LAYOUTS)))
        for size in (shape, weight_shape, weight_shape[:1])
    )
    dy_layout = geometry.pick(rng, (None, geometry.pick(rng, geometry.TENSOR_LAYOUTS)))
    bias = bias if rng.random() < 0.7 else None
    check(x, weight, bias, options, offset=geometry.pick(rng, (0, 0, 1)), dy_layout=dy_layout)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("shape", "kernel", "dtype", "options"),
    [
        ((2, 4, 9, 16), (3, 3), "float32", dict(padding=1)),
        ((1, 8, 8, 16), (3, 3), "bfloat16", dict(stride=2, padding=1, activation="silu")),
        ((1, 2, 6, 16), (5, 5), "float16", dict(padding=2)),
        ((1, 2, 7, 8), (7, 7), "float32", dict(padding=3)),
        ((1, 8, 5, 9), (7, 7), "float16", dict(padding=3)),
        ((1, 2, 2, 4), (11, 11), "float32", dict(padding=5)),
        ((3, 8, 24), (4,), "float16", dict(padding=3)),
        ((1, 2, 40), (34,), "float32", dict(stride=2, padding="causal")),
        ((1, 2, 80), (64,), "float32", dict(stride=2, padding="same")),
        ((1, 2, 3, 4, 8), (3, 3, 3), "float32", dict(padding=1)),
        ((1, 2, 12, 12), (2, 2), "float64", dict(stride=6, padding=2)),
    ],
)
def test_aligned_layers(check, shape, kernel, dtype, options, channels_last):
    """Shapes that allow the widest accesses, and windows that take several rounds."""
    check(*operands(shape, (shape[1], 1, *kernel), dtype, channels_last), options)


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:])
def test_any_choice_of_gradients(check, wanted):
    check(*operands((2, 2, 12), (2, 1, 3)), dict(padding=4), wanted)


@pytest.mark.parametrize("activation", ["relu", "relu6", "hardswish", "silu", "gelu"])
def test_activations_at_their_corners(check, activation):
    x = np.arange(-8, 8, 0.5, np.float32)[None, None]
    check(x, np.ones((1, 1, 1), np.float32), None, dict(activation=activation))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("poisoned", ["x", "dy"])
def test_a_nan_reaches_only_what_depends_on_it(check, poisoned, channels_last):
    x, weight, bias = operands((1, 2, 5, 7), (2, 1, 3, 3), channels_last=channels_last)
    padding = 0 if poisoned == "x" else 1
    slopes = np.ones((1, 2, 3 + 2 * padding, 5 + 2 * padding), np.float32)
    array = x if poisoned == "x" else slopes
    array[0, 0, 0, 0] = array[0, 1, -1, -1] = np.nan
    check(x, weight, bias, dict(padding=padding), slopes=slopes)


def test_a_warp_walks_over_many_tiles(check, monkeypatch):
    monkeypatch.setattr(correlation_backward, "MAX_WARPS", 2)
    check(*operands((5, 1, 20, 36), (1, 1, 2, 2)), {})


@pytest.mark.parametrize("length", [601, 3001], ids=["one level", "two levels"])
def test_more_slots_than_are_added_at_once(check, monkeypatch, length):
    monkeypatch.setattr(slots, "SLOTS_AT_ONCE", 2)
    check(*operands((1, 12, length), (12, 1, 2)), {})


@pytest.mark.parametrize(
    ("shape", "kernel", "dtype", "options", "channels_last"),
    [
        ((2, 2, 9, 16), (3, 3), "float32", dict(padding=1, activation="silu"), False),
        ((1, 4, 9, 9), (5, 5), "float32", dict(padding=2), True),
        ((1, 8, 7, 9), (3, 5), "float16", dict(stride=2, padding=2), True),
    ],
)
def test_every_schedule_gives_the_same_bits(run, place, blank, shape, kernel, dtype, options, channels_last):
    rng = geometry.generator(shape)
    x, weight, bias = operands(shape, (shape[1], 1, *kernel), dtype, channels_last)
    op = conv_op(shape, weight.shape, dtype, options)
    for array in (x, weight):
        array[...] = geometry.values(rng, array.shape, dtype)
    inputs = [place(array) for array in (x, weight, bias)]
    dy = blank(op.out_shape, dtype, inputs[0]).copy_(place(geometry.values(rng, op.out_shape, dtype)))
    outcomes, variants = [], set()
    for schedule in SCHEDULES:
        y, *gradients = [blank(like.shape, dtype, like) for like in (dy, *inputs)]
        programs = [run(op, *inputs, y, schedule=schedule)]
        programs.append(run(ConvGradient(op, True, True, True), dy, *inputs, *gradients, schedule=schedule))
        variants.add(tuple(call.variant for program in programs for call, _ in program.launches))
        outcomes.append([y, *gradients])
    assert len(variants) > 1
    for outcome in outcomes[1:]:
        for actual, expected in zip(outcome, outcomes[0], strict=True):
            accuracy.assert_same_bits(actual, expected)


@pytest.mark.parametrize(("far", "rows"), [("x", 2047), ("dy", 2049)])
def test_padding_that_lies_2_to_the_31_elements_away(run, place, blank, far, rows):
    """The tensors are small, but a tile's corner is in the padding, thousands of long rows from its real sources."""
    x, weight, _ = operands((1, 1, 2, 4), (1, 1, 3, 1))
    spread = np.zeros((1, 1, 2, 2**20), np.float32)[..., :4]
    spread[...] = x
    options = dict(dilation=(rows, 1), padding=(rows, 0))
    op = conv_op(x.shape, weight.shape, "float32", options, has_bias=False)
    result = blank(x.shape, "float32", place(x))
    if far == "x":
        run(op, place(spread), place(weight), None, result)
        accuracy.check_conv(x, weight, None, options, result)
    else:
        run(ConvGradient(op, True, False, False), place(spread), place(x), place(weight), result)
        accuracy.check_conv_backward(x, weight, None, options, x, result, None, None)


def test_64_bit_offsets(check, monkeypatch):
    monkeypatch.setattr(launch, "NARROW_LIMIT", 0)
    check(*operands((2, 2, 6, 8), (4, 1, 3, 3)), dict(padding=1, stride=2))
