"""conv and conv_transpose, forward and backward, against the reference and PyTorch."""

import itertools

import numpy as np
import pytest
import torch

import accuracy
import geometry
import pair_trials
import pytorch_peer
import reference
import slidewin
import trials
from geometry import layer, to_tensor

ACTIVATIONS = [name for name in reference.ACTIVATIONS if name]
LANE_SIZES = (*range(1, 18), 31, 32, 33, 47, 48, 49, 63, 64, 65, 96)

both_ways = pytest.mark.parametrize("transposed", [False, True], ids=["conv", "conv_transpose"])


def step(case, dtype="float32"):
    """Forward and backward, on tensors without gaps."""
    trials.conv_backward(geometry.generator(case, dtype), *case, dtype, "dense")


def leaves(case, values=geometry.values):
    rng = geometry.generator(case)
    return [to_tensor(values(rng, shape, "float32")).requires_grad_() for shape in geometry.conv_shapes(*case)]


def with_gradients(function, operands, options, dy=None):
    y = function(*operands, **options)
    return y, *torch.autograd.grad(y, operands, y.detach() if dy is None else dy)


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("seed", geometry.seeds(4))
def test_random_geometry(transposed, channels_last, seed):
    rng = geometry.generator("dense", transposed, channels_last, seed)
    case = geometry.dense_case(rng, transposed, 1 + (seed + transposed) % 3, channels_last)
    dtype = geometry.FLOATS[(seed + channels_last) % 4]
    trials.conv(rng, *case, dtype)
    trials.conv_backward(rng, *case, dtype)


def test_bfloat16_in_pairs(pairs):
    pair_trials.check_convolutions()
    assert pair_trials.in_pairs(pairs) == {"correlate", "sum_products"}


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("seed", geometry.seeds(3))
def test_pairs_in_any_layout(transposed, channels_last, seed, pairs):
    rng = geometry.generator("pairs", transposed, channels_last, seed)
    inputs, filters = (2 * geometry.pick(rng, LANE_SIZES) for _ in range(2))
    options = {"stride": geometry.between(rng, 1, 2), "padding": 1} | ({"output_padding": 0} if transposed else {})
    case = layer((2, inputs, 5, geometry.pick(rng, LANE_SIZES) + 2), filters, (3, 2), channels_last, **options)
    trials.conv(rng, *case, "bfloat16")
    trials.conv_backward(rng, *case, "bfloat16")
    assert pair_trials.in_pairs(pairs) == {"correlate", "sum_products"}


def test_pairs_keep_groups_samples_and_windows_apart(channels_last, pairs):
    x, weight = torch.ones(2, 4, 6, 6).bfloat16(), torch.ones(4, 2, 3, 3).bfloat16()
    x[1, 1, 2, 2] = torch.nan
    x = x.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    expected = torch.nn.functional.conv2d(x.double(), weight.double(), padding=1, groups=2)
    torch.testing.assert_close(slidewin.conv(x, weight, padding=1, groups=2).double(), expected, equal_nan=True)
    assert pair_trials.in_pairs(pairs)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [(1, 1), (3, 3)], ids=str)
@pytest.mark.parametrize("varied", ["inputs", "outputs", "width"])
def test_sizes_at_the_lanes_edges(varied, kernel, channels_last):
    for size in LANE_SIZES:
        sizes = {"inputs": 19, "outputs": 21, "width": 11, varied: size}
        step(layer((2, sizes["inputs"], 3, sizes["width"]), sizes["outputs"], kernel, channels_last, padding="same"))


LAYERS = {
    "groups of 2": ((2, 38, 7, 19), 38, (3, 3), {"groups": 19, "padding": 1}),
    "groups of 4": ((2, 36, 7, 19), 36, (3, 3), {"groups": 9, "padding": 1}),
    "groups of 8": ((2, 40, 7, 19), 40, (3, 3), {"groups": 5, "padding": 1, "stride": 2}),
    "grouped pointwise": ((2, 60, 7, 7), 51, (1, 1), {"groups": 3}),
    "one output in each group": ((2, 20, 7, 19), 5, (3, 3), {"groups": 5}),
    "strided pointwise": ((2, 19, 8, 20), 21, (1, 1), {"stride": 2}),
    "padded pointwise": ((2, 19, 4, 9), 21, (1, 1), {"padding": ((0, 2), (1, 0))}),
    "one pixel": ((3, 70, 1, 1), 21, (1, 1), {}),
    "window of the whole plane": ((3, 19, 5, 5), 21, (5, 5), {}),
    "one window, short of the edges": ((3, 19, 7, 9), 21, (5, 8), {"stride": 4, "padding": ((1, 0), (0, 0))}),
    "windows wholly in padding": ((1, 19, 2, 3), 21, (2, 2), {"padding": ((5, 0), (4, 20))}),
    "atrous": ((1, 19, 9, 14), 21, (3, 3), {"padding": 12, "dilation": 12}),
    "many inputs": ((1, 1100, 5, 7), 21, (1, 1), {}),
    "many inputs and taps": ((1, 611, 4, 5), 21, (3, 3), {"padding": 1, "activation": "relu"}),
    "many outputs": ((1, 19, 4, 5), 650, (3, 3), {"padding": 1}),
    "many samples": ((150, 5, 2, 3), 7, (2, 2), {}),
    "large plane": ((1, 5, 130, 141), 7, (3, 3), {"padding": 1}),
    "large pointwise plane": ((2, 19, 90, 101), 21, (1, 1), {}),
    "long sequence": ((1, 5, 20011), 7, (4,), {"padding": "causal", "dilation": 3}),
    "volume": ((2, 5, 6, 9, 19), 7, (3, 3, 3), {"padding": 1, "stride": (2, 1, 1)}),
    "stem": ((2, 3, 45, 51), 21, (7, 7), {"padding": 3, "stride": 2}),
    "patch embedding": ((2, 3, 64, 83), 40, (16, 16), {"stride": 16}),
    "depthwise patch embedding": ((2, 3, 64, 83), 192, (16, 16), {"stride": 16, "groups": 3}),
    "filter bank": ((2, 2, 3000), 130, (512,), {"stride": 128, "groups": 2, "padding": 256}),
    "long filter bank": ((1, 1, 9000), 9, (4500,), {"stride": 1500}),
    "large multiplier": ((2, 5, 7, 19), 165, (3, 3), {"groups": 5, "padding": 1}),
    "depthwise": ((2, 19, 7, 19), 19, (3, 3), {"groups": 19, "padding": 1}),
}
TRANSPOSED_LAYERS = {
    "doubling": ((2, 19, 5, 19), 21, (2, 2), {"stride": 2}),
    "overlapping": ((2, 19, 5, 19), 21, (4, 4), {"stride": 2, "padding": 1}),
    "uneven phases": ((2, 19, 5, 19), 21, (3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
    "kernel below the stride": ((2, 19, 4, 9), 21, (1, 2), {"stride": 3, "output_padding": (2, 0)}),
    "dilation that skips phases": ((2, 19, 4, 9), 21, (3, 3), {"stride": (2, 4), "dilation": 2}),
    "output padding past the stride": ((2, 19, 4, 9), 21, (2, 3), {"stride": 2, "dilation": 5, "output_padding": 4}),
    "one pixel": ((3, 19, 1, 1), 21, (4, 4), {"stride": 5, "output_padding": (0, 4)}),
    "inputs that are cropped away": ((2, 19, 9, 9), 21, (3, 3), {"stride": 2, "padding": ((7, 0), (5, 9))}),
    "only output padding is left": ((2, 19, 1), 21, (2,), {"stride": 5, "padding": ((3, 0),), "output_padding": 4}),
    "phases as far apart as staged rows": ((1, 8, 20, 4), 4, (5, 5), {"stride": (2, 1), "padding": 2}),
    "narrow image": ((1, 8, 30, 3), 4, (7, 7), {"stride": 2, "padding": 3}),
    "image": ((2, 19, 5, 19), 3, (4, 4), {"stride": 2, "padding": 1}),
    "groups of 4": ((2, 36, 5, 9), 36, (4, 4), {"stride": 2, "padding": 1, "groups": 9}),
    "many inputs": ((1, 611, 3, 5), 21, (3, 3), {"stride": 2}),
    "large plane": ((1, 5, 70, 75), 7, (3, 3), {"stride": 2}),
    "volume": ((1, 5, 3, 4, 9), 7, (2, 3, 4), {"stride": 2}),
    "overlap-add": ((2, 66, 20), 1, (512,), {"stride": 128}),
    "depthwise": ((2, 19, 5, 19), 19, (4, 4), {"stride": 2, "padding": 1, "groups": 19}),
    "depthwise with a multiplier": ((2, 5, 5, 19), 15, (3, 3), {"stride": 2, "groups": 5}),
    "depthwise that adds channels up": ((2, 15, 5, 19), 5, (3, 3), {"stride": 2, "groups": 5}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, channels_last):
    *sizes, options = LAYERS[name]
    step(layer(*sizes, channels_last, **options))


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSPOSED_LAYERS)
def test_transposed_layers(name, channels_last):
    *sizes, options = TRANSPOSED_LAYERS[name]
    step(layer(*sizes, channels_last, transposed=True, **options))


def test_a_16_bit_sum_over_many_channels_is_rounded_once(channels_last):
    step(layer((1, 611, 4, 5), 601, (3, 1), channels_last, padding="same"), "bfloat16")


@pytest.mark.parametrize("padding", ["same", "same_lower", "causal"])
@pytest.mark.parametrize("kernel", [(1, 2), (4, 4)], ids=str)
def test_named_padding_multiplies_the_length_by_the_stride(padding, kernel):
    case = layer((2, 19, 5, 19), 21, kernel, False, True, stride=(3, 2), padding=padding, output_padding=(0, 1))
    assert slidewin.conv_transpose(*leaves(case), **case.options).shape == (2, 21, 15, 39)
    step(case)


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("layout", geometry.LAYOUTS)
def test_every_stride_pattern(layout, transposed, channels_last):
    rng = geometry.generator(layout, transposed, channels_last)
    case = layer((2, 19, 3, 11), 21, (3, 3), channels_last, transposed, stride=1 + transposed, padding=1)
    if layout in trials.OUT_LAYOUTS:
        trials.conv(rng, *case, "float32", layout)
    if layout in geometry.TENSOR_LAYOUTS:
        trials.conv_backward(rng, *case, "float32", layout)


@both_ways
@pytest.mark.parametrize("kernel", [(1, 1), (3, 3)], ids=str)
def test_slices_of_channels_with_a_channels_last_weight(kernel, transposed, channels_last):
    case = layer((2, 19, 3, 11), 21, kernel, channels_last, transposed, padding="same")
    x, weight, bias = map(geometry.to_array, leaves(case))
    weight = np.moveaxis(np.moveaxis(weight, 1, -1).copy(), -1, 1)
    whole = geometry.poisoned(geometry.in_layout((2, 50, 3, 11), channels_last)[0], "float32")
    before, inputs, between, out, after = np.split(whole, [3, 22, 24, 45], -1 if channels_last else 1)
    inputs[...] = x
    trials.conv_function(case.options)(inputs, weight, bias, **case.options, out=out)
    accuracy.check_conv(x, weight, bias, case.options, out)
    accuracy.assert_same_bits(inputs, x)
    for gap in (before, between, after):
        accuracy.assert_same_bits(gap, geometry.poisoned(gap.shape, "float32"))


@pytest.mark.parametrize("margin", range(1, 8))
def test_out_may_be_the_inside_of_a_padded_array(margin, channels_last):
    """At one of these margins, its rows are as far apart as those of the staged input."""
    case = layer((1, 8, 20, 20), 4, (3, 3), channels_last, padding=1)
    x, weight, bias = map(geometry.to_array, leaves(case))
    whole = geometry.poisoned(geometry.in_layout((1, 4, 20, 20 + margin), channels_last)[0], "float32")
    out, gap = np.split(whole, [20], 2 if channels_last else 3)
    slidewin.conv(x, weight, bias, **case.options, out=out)
    accuracy.check_conv(x, weight, bias, case.options, out)
    accuracy.assert_same_bits(gap, geometry.poisoned(gap.shape, "float32"))


@both_ways
def test_out_may_be_the_input(transposed, channels_last):
    case = layer((2, 19, 3, 11), 19, (3, 3), channels_last, transposed, padding=1)
    x, weight, bias = map(geometry.to_array, leaves(case))
    y = x.copy()
    trials.conv_function(case.options)(y, weight, bias, **case.options, out=y)
    accuracy.check_conv(x, weight, bias, case.options, y)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation, channels_last):
    step(layer((2, 19, 3, 11), 21, (3, 3), channels_last, padding=1, activation=activation))


@pytest.mark.parametrize("groups", [1, 19])
def test_outputs_that_no_tap_reaches_get_the_bias_and_the_activation(groups, channels_last):
    options = {"stride": 3, "output_padding": 1, "groups": groups, "activation": "silu"}
    case = layer((2, 19, 3, 11), 19, (2, 4), channels_last, True, **options)
    operands = leaves(case, geometry.coarse_values)
    y, *gradients = with_gradients(slidewin.conv_transpose, operands, case.options)
    accuracy.check_conv(*operands, case.options, y)
    accuracy.check_conv_backward(*operands, case.options, y, *gradients)


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("activation", [None, "hardswish"])
def test_any_subset_of_gradients(activation, transposed, channels_last):
    case = layer((2, 19, 3, 11), 21, (3, 3), channels_last, transposed, padding=1, activation=activation)
    for wanted in filter(any, itertools.product([False, True], repeat=3)):
        trials.conv_backward(geometry.generator(wanted, activation), *case, "float32", "dense", wanted)


@both_ways
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_an_empty_batch(groups, transposed, channels_last):
    case = layer((0, 6, 3, 11), 12, (3, 3), channels_last, transposed, groups, padding=1)
    function, operands = trials.conv_function(case.options), leaves(case)
    y, dx, dweight, dbias = with_gradients(function, operands, case.options)
    assert y.shape == geometry.in_layout((0, 12, 3, 11), channels_last)[0]
    assert function(*map(geometry.to_array, operands), **case.options).shape == y.shape
    assert dx.shape == case.shape
    accuracy.assert_exact(dweight, np.zeros(case.weight_shape))
    accuracy.assert_exact(dbias, np.zeros(12))


@both_ways
@pytest.mark.parametrize("spoilt", ["x", "dy"])
@pytest.mark.parametrize(
    ("channels", "kernel", "options"),
    [
        (19, (1, 1), {}),
        (19, (3, 3), {"padding": 1}),
        (19, (3, 2), {"stride": (2, 3)}),
        (36, (3, 3), {"padding": 1, "groups": 9}),
    ],
    ids=["pointwise", "padded", "strided", "grouped"],
)
def test_a_wild_value_stays_in_its_windows_and_its_group(channels, kernel, options, spoilt, transposed, channels_last):
    case = layer((2, channels, 6, 12), channels, kernel, channels_last, transposed, **options)
    function, rng = trials.conv_function(case.options), geometry.generator(case)
    for wild, (row, column) in itertools.product([np.nan, -np.inf], [(0, 0), (1, 2), (-1, -1)]):
        x, weight, bias = leaves(case)
        dy = to_tensor(geometry.values(rng, function(x, weight, **case.options).shape, "float32"))
        target = x.detach() if spoilt == "x" else dy
        target.movedim(-1 if channels_last else 1, 1)[0, 5, row, column] = wild
        y, dx, dweight, dbias = with_gradients(function, (x, weight, bias), case.options, dy)
        # What is multiplied by padding is unspecified, and in the weight's gradient that is dy, or x if transposed.
        if "padding" in options and spoilt == ("x" if transposed else "dy") and row != 1:
            dweight = None
        accuracy.check_conv(x, weight, bias, case.options, y)
        accuracy.check_conv_backward(x, weight, bias, case.options, dy, dx, dweight, dbias)


@both_ways
def test_a_nan_weight_stays_in_its_filter(transposed, channels_last):
    case = layer((2, 36, 6, 12), 36, (1, 1), channels_last, transposed, groups=9)
    x, weight, bias = leaves(case)
    weight.detach()[5, 2] = np.nan
    dy = torch.ones_like(x)
    y, *gradients = with_gradients(trials.conv_function(case.options), (x, weight, bias), case.options, dy)
    accuracy.check_conv(x, weight, bias, case.options, y)
    accuracy.check_conv_backward(x, weight, bias, case.options, dy, *gradients)


@both_ways
@pytest.mark.parametrize("ones", [np.ones, torch.ones], ids=["array", "tensor"])
def test_a_weight_changed_in_place_is_read_afresh(ones, transposed, channels_last):
    shape, weight_shape, options = layer((2, 19, 3, 11), 21, (1, 1), channels_last, transposed)
    x, weight, bias = ones(shape), ones(weight_shape), ones(21)
    for value in (1, 2, 3):
        geometry.to_array(weight)[...] = geometry.to_array(bias)[...] = value
        assert (trials.conv_function(options)(x, weight, bias, **options) == 20 * value).all()


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        (((5, 67, 29, 31), 85, (1, 1)), {}),
        (((1, 611, 7, 7), 213, (3, 3)), {"padding": 1, "activation": "hardswish"}),
        (((3, 36, 61, 75), 36, (3, 3)), {"padding": 1, "groups": 9}),
        (((3, 19, 41, 43), 21, (4, 4)), {"padding": 1, "stride": 2, "transposed": True}),
        (((3, 19, 61, 75), 19, (4, 4)), {"padding": 1, "stride": 2, "groups": 19, "transposed": True}),
    ],
    ids=["pointwise", "deep", "grouped", "transposed", "transposed depthwise"],
)
def test_the_same_bits_on_any_number_of_threads(sizes, options, channels_last):
    case = layer(*sizes, channels_last, **options)
    function, operands = trials.conv_function(case.options), leaves(case)

    def run(threads):
        torch.set_num_threads(threads)
        slidewin.set_num_threads(threads)
        from_arrays = function(*map(geometry.to_array, operands), **case.options)
        return from_arrays, *with_gradients(function, operands, case.options)

    expected = run(1)
    for threads in (2, 3, 7, 1):
        for found, wanted in zip(run(threads), expected, strict=True):
            accuracy.assert_same_bits(found, wanted)


@both_ways
@pytest.mark.parametrize("seed", geometry.seeds(3))
def test_equal_to_pytorch_where_sums_are_exact(transposed, seed):
    rng = geometry.generator("peer", transposed, seed)
    case = pytorch_peer.shared_conv_case(rng, transposed)
    operands, options = leaves(case, geometry.coarse_values), {**case[2], "activation": None}
    dy = to_tensor(geometry.coarse_values(rng, pytorch_peer.same_conv(*operands, **options).shape, "float32"))
    ours = with_gradients(trials.conv_function(options), operands, options, dy)
    theirs = with_gradients(pytorch_peer.same_conv, operands, options, dy)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        (((3, 48, 95, 97), 80, (1, 1)), {}),
        (((1, 260, 13, 11), 300, (3, 3)), {"padding": 1}),
        (((2, 16, 13, 53, 51), 16, (3, 3, 3)), {"padding": 1}),
        (((2, 144, 45, 47), 32, (4, 4)), {"padding": 1, "stride": 2, "transposed": True}),
    ],
    ids=["wide", "deep", "volume", "transposed"],
)
def test_layers_that_outgrow_the_cache(sizes, options, channels_last):
    """Only these prefetch, keep several views, and pack their weights in turns."""
    case = layer(*sizes, False, **options)
    operands = leaves(case, lambda rng, shape, dtype: rng.integers(-2, 3, shape).astype(dtype))
    if channels_last:
        operands[:2] = [each.movedim(1, -1).contiguous().movedim(-1, 1) for each in operands[:2]]
    options = {**case.options, "activation": None}
    dy = pytorch_peer.same_conv(*operands, **options).detach() % 5 - 2
    ours = with_gradients(trials.conv_function(options), operands, options, dy)
    torch.testing.assert_close(ours, with_gradients(pytorch_peer.same_conv, operands, options, dy), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("channels", "filters", "kernel", "options"),
    [
        (24, 7, (1, 1), {}),
        (6, 16, (3, 2), {"padding": 1, "stride": 2}),
        (166, 15, (3, 3), {"padding": 2, "dilation": 2}),
        (48, 24, (3, 3), {"padding": 1, "groups": 3}),
        (16, 14, (4, 4), {"stride": 2, "transposed": True}),
    ],
)
def test_one_vector_of_filters_takes_channels_in_pairs(channels, filters, kernel, options):
    case, rng = layer((2, channels, 9, 11), filters, kernel, True, **options), geometry.generator(channels)
    trials.conv(rng, *case, "float32", "dense")
    trials.conv_backward(rng, *case, "float32", "dense")


def test_positional_arguments_are_in_pytorchs_order():
    x, weight, bias = leaves(layer((2, 6, 9, 11), 6, (3, 3), False, groups=3), geometry.coarse_values)
    assert torch.equal(slidewin.conv(x, weight, bias, 1, 4, 2, 3), torch.conv2d(x, weight, bias, 1, 4, 2, 3))
    arguments = x, weight, bias, 2, 0, 1, 3, 4
    assert torch.equal(slidewin.conv_transpose(*arguments), torch.conv_transpose2d(*arguments))


@pytest.mark.parametrize(("filters", "dtype"), [(1, "float32"), (2, "bfloat16"), (3, "float64"), (5, "float32")])
def test_a_few_filters_take_dot_products(filters, dtype, pairs):
    rng = geometry.generator("few filters", filters)
    for channels, pixels, groups in (80, 6, 1), (97, 65, 2), (111, 1031, 1), (1041, 17, 1):
        case = layer((1, groups * channels, pixels), groups * filters, (1,), True, groups=groups, activation="relu")
        trials.conv(rng, *case, dtype, "dense")
    assert {plan.generator.__name__ for plan in pairs} == {"multiply_few_rows"}
    trials.conv(rng, *case, dtype)


@pytest.mark.parametrize(("rows", "channels"), [(2, 15), (5, 8)])
def test_a_few_rows_of_short_sums_with_many_filters(rows, channels):
    trials.conv(geometry.generator(rows), *layer((rows, channels, 1), 4100, (1,), False), "float32", "dense")


def test_a_few_rows_that_no_tap_reaches():
    step(layer((1, 32, 2), 32, (1,), True, transposed=True, stride=2))
