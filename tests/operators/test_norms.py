"""batch_norm and group_norm, forward and backward, against the reference and PyTorch."""

import itertools

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import accuracy
import geometry
import pytorch_peer
import reference
import slidewin
import trials
from geometry import pick, to_array, to_tensor

MODES = {"eval": {}, "train": {"training": True}, "group": {"num_groups": 3}}
STATISTICS = ("running_mean", "running_var")
SHAPE = (3, 21, 5, 7)

each_mode = pytest.mark.parametrize("mode", MODES)
with_statistics = pytest.mark.parametrize("mode", ["train", "group"])


def case(shape, mode, channels_last=False, **options):
    options = {**MODES[mode], **options, "channel_axis": -1 if channels_last else 1}
    return geometry.in_layout(shape, channels_last)[0], options


def cases(shape, channels_last, groups):
    """Both modes of batch norm, and group norm with each of `groups` that divides the channels."""
    yield case(shape, "eval", channels_last)
    yield case(shape, "train", channels_last)
    for count in sorted({count for count in groups if shape[1] % count == 0}):
        yield case(shape, "group", channels_last, num_groups=count)


def subsets(names):
    return [subset for size in range(len(names) + 1) for subset in itertools.combinations(names, size)]


def stored_channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


@each_mode
@pytest.mark.parametrize("seed", geometry.seeds(2))
def test_random_calls(mode, seed):
    rng = geometry.generator("norm", mode, seed)
    lengths = [pick(rng, (1, 2, 5, 9, 17)) for _ in range(geometry.between(rng, 0, 3))]
    shape = (geometry.between(rng, 2, 5), 3 * pick(rng, (1, 2, 7, 16)), *lengths)
    call = case(shape, mode, seed % 2 == 1, eps=pick(rng, (1e-5, 0.3)))
    dtype = pick(rng, geometry.FLOATS)
    trials.norm(rng, *call, dtype)
    trials.norm_backward(rng, *call, dtype)


@each_mode
@pytest.mark.parametrize(
    ("dtype", "parameter_dtype"),
    [("float64", None), ("float16", None), ("bfloat16", None), ("float16", "float32"), ("bfloat16", "float32")],
)
def test_dtypes(mode, dtype, parameter_dtype, channels_last):
    rng, call = geometry.generator(mode, dtype), case(SHAPE, mode, channels_last)
    trials.norm_backward(rng, *call, dtype, "dense", parameter_dtype=parameter_dtype)


@pytest.mark.parametrize(
    "shape",
    [(2, 1), (37, 1), (50, 3), (7, 70), (4, 6, 1, 1), (9, 40, 2), (5, 12, 2, 2), (1, 2, 45), (1, 6, 3, 4, 5)],
    ids=str,
)
def test_few_channels_tiny_planes_and_a_batch_of_one(shape, channels_last):
    for call in cases(shape, channels_last, (1, 2, shape[1])):
        trials.norm_backward(geometry.generator(shape), *call, "float32", "dense")


def test_sizes_at_the_lanes_edges(channels_last):
    rng = geometry.generator(channels_last)
    for size in (1, 2, *geometry.LANE_EDGES, 127, 128, 129):
        for shape in [(2, size, 5), (2, 3, size), (2, 3 * size, 3)]:
            for call in cases(shape, channels_last, (3, shape[1])):
                trials.norm_backward(rng, *call, "float32", "dense")


LARGE = [(1, 2, 301, 403), (40001, 6), (1500, 6, 5, 3), (3, 5002, 3, 3), (2, 70, 33, 37)]


@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_work_that_is_cut_into_parts_is_right_and_the_same_on_any_threads(shape, channels_last):
    rng = geometry.generator(shape)
    for size, options in cases(shape, channels_last, [2]):
        operands, dy = trials.norm_operands(rng, size, options, "float32"), geometry.values(rng, size, "float32")

        def step(threads, operands=operands, options=options, dy=dy):
            torch.set_num_threads(threads)
            slidewin.set_num_threads(threads)
            arrays = {name: array.copy() for name, array in operands.items()}
            tensors = {name: to_tensor(array).requires_grad_(name not in STATISTICS) for name, array in arrays.items()}
            y = trials.norm_function(options)(**tensors, **options)
            y.backward(torch.from_numpy(dy))
            after = {name: tensor if name in STATISTICS else tensor.grad for name, tensor in tensors.items()}
            return {"y": y, "array": trials.norm_function(options)(**arrays, **options), **after}

        expected = step(1)
        accuracy.check_norm(operands, options, expected["y"], expected)
        accuracy.check_norm_backward(operands, options, dy, expected)
        accuracy.assert_same_bits(expected["array"], expected["y"])
        for threads in (2, 5):
            for name, found in step(threads).items():
                assert to_array(found).tobytes() == to_array(expected[name]).tobytes(), (name, threads, options)


@each_mode
@pytest.mark.parametrize("axis", [0, 2, -2, 3])
def test_channels_on_any_axis(mode, axis):
    """At axis 0 they make one sample."""
    options = {**MODES[mode], "channel_axis": axis}
    trials.norm_backward(geometry.generator(mode, axis), (6, 4, 9, 21), options, "float32", "dense")


@pytest.mark.slow
@pytest.mark.parametrize("layout", geometry.LAYOUTS)
def test_every_stride_pattern(layout, channels_last):
    for mode in MODES:
        rng, call = geometry.generator(layout, mode, channels_last), case(SHAPE, mode, channels_last)
        trials.norm(rng, *call, "float32", layout)
        if layout in geometry.TENSOR_LAYOUTS:
            trials.norm_backward(rng, *call, "float32", layout)


@each_mode
def test_the_result_lies_like_the_input(mode):
    operands = trials.norm_operands(geometry.generator(), SHAPE, MODES[mode], "float32")
    for x in (operands["x"], stored_channels_last(operands["x"]), np.asfortranarray(operands["x"])):
        assert trials.norm_function(MODES[mode])(**{**operands, "x": x}, **MODES[mode]).strides == x.strides


@each_mode
def test_dy_in_the_other_layout_or_broadcast(mode, channels_last):
    rng = geometry.generator(mode)
    operands, dy = trials.norm_operands(rng, SHAPE, MODES[mode], "float32"), geometry.values(rng, SHAPE, "float32")
    if channels_last:
        operands["x"] = stored_channels_last(operands["x"])
    else:
        dy = stored_channels_last(dy)
    for each in (dy, dy[:1, :1, :1, :1], dy[:, :, :1, :1]):
        trials.norm_step(operands, MODES[mode], np.broadcast_to(each, SHAPE))


def test_a_costly_activation_whose_gradient_waits_in_dx(channels_last):
    """dx may also hold dy, transposed; and a block in parts has a launch between the writing and the reading."""
    options = {"training": True, "activation": "silu"}
    for shape in (SHAPE, (1, 3, 150, 150)):
        rng = geometry.generator(shape)
        operands, dy = trials.norm_operands(rng, shape, options, "float32"), geometry.values(rng, shape, "float32")
        if channels_last:
            operands["x"] = stored_channels_last(operands["x"])
        for each in (dy, stored_channels_last(dy)):
            trials.norm_step(operands, options, each)


def test_running_statistics_that_are_also_the_parameters():
    """They are read as they were before the call."""
    options, rng = MODES["train"], geometry.generator()
    for shape in (SHAPE, (2, 3, 150, 150)):
        before = trials.norm_operands(rng, shape, options, "float32")
        before |= {"bias": before["running_mean"], "weight": before["running_var"]}
        live = {"x": before["x"], **{name: before[name].copy() for name in STATISTICS}}
        live |= {"bias": live["running_mean"], "weight": live["running_var"]}
        accuracy.check_norm(before, options, slidewin.batch_norm(**live, **options), live)


@each_mode
@pytest.mark.parametrize("place", ["other layout", "x", "shifted", "reversed"])
def test_out(mode, place):
    operands = trials.norm_operands(geometry.generator(mode), SHAPE, MODES[mode], "float32")
    memory = np.concatenate([operands["x"], operands["x"][:1]])
    live = {name: array.copy() for name, array in operands.items()} | {"x": memory[:-1]}
    out = {
        "other layout": stored_channels_last(geometry.poisoned(SHAPE, "float32")),
        "x": live["x"],
        "shifted": memory[1:],
        "reversed": live["x"][:, ::-1],
    }[place]
    assert trials.norm_function(MODES[mode])(**live, **MODES[mode], out=out) is out
    accuracy.check_norm(operands, MODES[mode], out, live)


@pytest.mark.slow
@each_mode
def test_any_subset_of_operands_and_of_gradients(mode, channels_last):
    rng, call = geometry.generator(mode), case(SHAPE, mode, channels_last)
    for affine in subsets(("weight", "bias")):
        for statistics in [STATISTICS, ()] if mode == "train" else [STATISTICS]:
            trials.norm_backward(rng, *call, "float32", "dense", given=statistics + affine)
    for wanted in subsets(("x", "weight", "bias"))[1:]:
        trials.norm_backward(rng, *call, "float32", "dense", wanted)


@pytest.mark.slow
@pytest.mark.parametrize("activation", [name for name in reference.ACTIVATIONS if name])
def test_activations(activation, channels_last):
    for mode in MODES:
        call = case(SHAPE, mode, channels_last, activation=activation)
        trials.norm_backward(geometry.generator(mode, activation), *call, "float32", "dense")


@each_mode
def test_an_activation_saves_nothing_extra(mode):
    operands = trials.norm_operands(geometry.generator(), SHAPE, MODES[mode], "float32")
    tensors = {name: to_tensor(array).requires_grad_(name not in STATISTICS) for name, array in operands.items()}
    given = {tensor.data_ptr() for tensor in tensors.values()}

    def saved_bytes(activation):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            trials.norm_function(MODES[mode])(**tensors, **MODES[mode], activation=activation)
        assert tensors["x"].data_ptr() in {tensor.data_ptr() for tensor in saved}
        return sum(tensor.nbytes for tensor in saved if tensor.data_ptr() not in given)

    assert saved_bytes("relu") == saved_bytes("gelu") == saved_bytes(None) < tensors["x"].nbytes / 8


@pytest.mark.parametrize("momentum", [0, 0.75, 1])
def test_momentum(momentum):
    trials.norm(geometry.generator(), *case(SHAPE, "train", momentum=momentum), "float32", "dense")


@pytest.mark.parametrize("name", geometry.hard_norms())
def test_inputs_that_pytorch_gets_wrong(name):
    x, options = geometry.hard_norms()[name]
    y = trials.norm_step({"x": x}, options, geometry.values(geometry.generator(), x.shape, x.dtype))
    assert_close(y.abs(), torch.ones_like(y), atol=0.02 if x.itemsize == 2 else 1e-4, rtol=0)


@with_statistics
@pytest.mark.parametrize(
    ("dtype", "mean", "scale", "eps"),
    [
        ("float32", 1e7, 1, 1e-5),
        ("float32", -1e30, 1e25, 1e-5),
        ("float32", 0, 3.4e38, 1e-5),
        ("float32", 3.3e38, 1e36, 1e-5),
        ("float32", 0, 1e-30, 0),
        ("float32", 1e-35, 1e-37, 0),
        ("float32", 0, 1e-42, 0),
        ("float32", 0, 1e-30, 1e-5),
        ("float64", 1e12, 1, 1e-5),
        ("float64", 0, 1e100, 1e-5),
        ("float64", 0, 1e-100, 0),
        ("float16", 0, 65000, 1e-5),
        ("float16", 2000, 4, 1e-5),
        ("bfloat16", 0, 3e38, 1e-5),
    ],
)
def test_extreme_means_and_scales(mode, dtype, mean, scale, eps, channels_last):
    """`dy` grows with the scale, to keep the gradient of `x` in range."""
    rng, (shape, options) = geometry.generator(mean, scale), case(SHAPE, mode, channels_last, eps=eps)
    operands = trials.norm_operands(rng, shape, options, dtype)
    operands["x"] = (mean + scale * rng.uniform(-1, 1, shape)).astype(operands["x"].dtype)
    dy = (rng.standard_normal(shape) * scale**0.25).astype(operands["x"].dtype)
    trials.norm_step(operands, options, dy)


@with_statistics
@pytest.mark.parametrize("kind", ["constant", "first is far", "last is far", "drifting"])
def test_long_sums_that_no_single_value_represents(mode, kind, channels_last):
    rng, (shape, options) = geometry.generator(kind), case((2, 3, 20011), mode, channels_last)
    x = np.full((2, 3, 20011), 1000.1) + (kind != "constant") * rng.standard_normal((2, 3, 20011))
    if kind == "drifting":
        x += np.arange(20011)
    if "far" in kind:
        x[:, :, 0 if "first" in kind else -1] = -1e6
    x = np.moveaxis(x, 1, options["channel_axis"]).astype("float32", order="C")
    trials.norm_step({"x": x}, options, geometry.values(rng, shape, "float32"))


@pytest.mark.parametrize(
    ("dtype", "value"), [("float32", 1e20), ("float32", 1e30), ("float32", 3e38), ("bfloat16", 1e38), ("float64", 1e30)]
)
def test_a_huge_constant_has_no_variance(dtype, value):
    """Whether its sum rounds depends on the length."""
    for length in range(2, 200):
        x = np.full((length, 1), value).astype(geometry.dtype_of(dtype))
        mean, variance = np.ones((2, 1), x.dtype)
        y = slidewin.batch_norm(x, mean, variance, training=True, momentum=1)
        assert (mean[0], variance[0], y.any()) == (x[0, 0], 0, False)


def test_a_large_running_mean_is_subtracted_first(channels_last):
    rng, (shape, options) = geometry.generator(), case(SHAPE, "eval", channels_last)
    operands = trials.norm_operands(rng, shape, options, "float32")
    operands["x"] += 1e6
    operands["running_mean"] += 1e6
    trials.norm_step(operands, options, geometry.values(rng, shape, "float32"))


@each_mode
@pytest.mark.parametrize("shape", [SHAPE, (4, 3, 50), (6, 21, 2)], ids=str)
def test_a_nan_stays_in_its_own_channel_or_group(mode, shape, channels_last):
    rng, (shape, options) = geometry.generator(mode), case(shape, mode, channels_last)
    for place in (0, -1):
        operands = trials.norm_operands(rng, shape, options, "float32")
        operands["x"].flat[place] = np.nan
        y = trials.norm_step(operands, options, geometry.values(rng, shape, "float32"))
        assert 0 < y.isnan().sum() <= y.numel() / 3


def test_a_group_of_one_value_gives_the_bias():
    operands = trials.norm_operands(geometry.generator(), (5, 19), MODES["group"], "float32")
    accuracy.assert_exact(slidewin.group_norm(**operands, num_groups=19), np.broadcast_to(operands["bias"], (5, 19)))


@each_mode
@pytest.mark.parametrize("shape", [(0, 6), (0, 6, 4, 4), (2, 6, 0)], ids=str)
def test_empty_inputs_change_no_statistics_and_give_zero_gradients(mode, shape):
    operands = trials.norm_operands(geometry.generator(), shape, MODES[mode], "float32")
    arrays = {name: array.copy() for name, array in operands.items()}
    tensors = {name: torch.tensor(array, requires_grad=name not in STATISTICS) for name, array in operands.items()}
    for given in (arrays, tensors):
        y = trials.norm_function(MODES[mode])(**given, **MODES[mode])
        assert y.shape == shape
        for name, array in operands.items():
            accuracy.assert_exact(given[name], array)
    y.sum().backward()
    assert tensors["x"].grad.shape == shape
    assert tensors["weight"].grad.tolist() == tensors["bias"].grad.tolist() == [0] * 6


def test_lists_take_the_dtype_of_x():
    x = np.float32([[1, 2], [3, 6]])
    y = slidewin.batch_norm(x, [1, 2], [4.0, 16.0], [2, 4], [0.5, 0], eps=0)
    accuracy.assert_exact(y, [[0.5, 0], [2.5, 4]], "float32")


@each_mode
def test_close_to_pytorch_over_several_steps(mode):
    rng = geometry.generator(mode)
    operands = trials.norm_operands(rng, SHAPE, MODES[mode], "float64")
    batches = to_tensor(geometry.values(rng, (3, *SHAPE), "float64"))

    def run(function):
        tensors = {name: to_tensor(array).requires_grad_(name not in STATISTICS) for name, array in operands.items()}
        start = tensors.pop("x")
        results = [function(start + batch, **tensors, **MODES[mode]) for batch in batches]
        torch.stack(results).sin().sum().backward()
        return results, tensors, [tensor.grad for tensor in (start, *tensors.values())]

    assert_close(run(trials.norm_function(MODES[mode])), run(pytorch_peer.norm))


def ones(shape, dtype="float32"):
    return np.ones(shape, dtype)


ERRORS = [
    # The mode, what is changed in a good call on (2, 6, 5), the error, and a word of its message.
    *(("train", {name: ones(5)}, ValueError, name) for name in geometry.NORM_PARAMETERS),
    *(("train", {name: ones(6, "float64")}, TypeError, "float64") for name in geometry.NORM_PARAMETERS),
    ("train", {"weight": ones((6, 1))}, ValueError, "weight"),
    ("train", {"running_mean": None}, ValueError, "running_mean"),
    ("train", {"running_var": None}, ValueError, "running_var"),
    ("train", {"running_var": [1.0] * 6}, (TypeError, ValueError), "running_var"),
    ("train", {"x": ones((1, 6)), "out": None}, ValueError, "value"),
    ("train", {"x": ones((1, 6, 1, 1)), "out": None}, ValueError, "value"),
    ("train", {"x": ones(6), "out": None}, ValueError, r"\(6,\)"),
    ("train", {"x": ones((2, 6, 5), "int32"), "out": None}, TypeError, "int32"),
    ("train", {"x": ones((2, 6, 5), "float64"), "out": None}, TypeError, "float"),
    ("train", {"x": ones((2, 6, 5), "float16"), "bias": ones(6, "float16"), "out": None}, TypeError, "float"),
    ("train", {"eps": -1e-5}, ValueError, "eps"),
    ("train", {"eps": float("nan")}, ValueError, "eps"),
    ("train", {"momentum": "fast"}, TypeError, "momentum"),
    ("train", {"activation": "tanh"}, ValueError, "activation"),
    ("train", {"channel_axis": 3}, ValueError, "channel_axis"),
    ("train", {"out": ones((2, 6, 4))}, ValueError, "out"),
    ("train", {"out": ones((2, 6, 5), "float64")}, (TypeError, ValueError), "out"),
    ("eval", {"running_mean": None, "running_var": None}, ValueError, "running_mean"),
    *(("group", {"num_groups": count}, ValueError, "num_groups") for count in (0, -2, 4, 12)),
    ("group", {"num_groups": 2.0}, TypeError, "num_groups"),
    ("group", {"bias": ones(3)}, ValueError, "bias"),
    ("group", {"eps": -1}, ValueError, "eps"),
]


@pytest.mark.parametrize("convert", [np.copy, to_tensor], ids=["array", "tensor"])
@pytest.mark.parametrize(("mode", "changes", "error", "word"), ERRORS)
def test_errors_come_before_anything_is_written(mode, changes, error, word, convert):
    operands = trials.norm_operands(geometry.generator(), (2, 6, 5), MODES[mode], "float32")
    before = {**operands, **MODES[mode], "out": geometry.poisoned((2, 6, 5), "float32"), **changes}
    arrays = {name: convert(value) for name, value in before.items() if isinstance(value, np.ndarray)}
    with pytest.raises(error, match=word):
        trials.norm_function(MODES[mode])(**before | arrays)
    for name, array in arrays.items():
        accuracy.assert_same_bits(array, before[name])


def test_statistics_that_cannot_be_updated():
    x, mean, read_only = ones((2, 6)), np.zeros(6, "float32"), ones(6)
    read_only.flags.writeable = False
    for var in (read_only, np.lib.stride_tricks.as_strided(ones(1), (6,), (0,))):
        with pytest.raises(ValueError, match="running_var"):
            slidewin.batch_norm(x, mean, var, training=True)
    for var in (torch.ones(1).expand(6), torch.ones(6, requires_grad=True)):
        with pytest.raises(ValueError, match="running_var"):
            slidewin.batch_norm(torch.from_numpy(x), torch.from_numpy(mean), var, training=True)
    assert not mean.any()
