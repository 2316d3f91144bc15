"""Seeded random layers, and the patterns that exporters write, against ONNX Runtime."""

import random

import numpy as np
import pytest
from onnx import TensorProto

from onnx_models import Sketch, assert_close, check, normal, runtime_session, small_network
from slidewin.onnx import InferenceSession

SEEDS = [0, 1, *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 20)]]


def random_window(rng, rank, is_transposed=False):
    sizes = [rng.choice([1, 2, 3, 5]) for _ in range(rank)]
    window = {"kernel_shape": sizes, "strides": [rng.choice([1, 2, 3]) for _ in sizes]}
    if rng.random() < 0.3 and (is_transposed or all(map(int.__ge__, sizes, window["strides"]))):
        return window | {"auto_pad": rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    pads = [rng.randrange(size) for size in sizes * 2]
    return window | {"pads": pads, "dilations": [rng.choice([1, 1, 2]) for _ in sizes]}


def random_image(rng, channels, rank):
    x = normal(rng.choice([1, 2]), channels, *[rng.randint(10, 19) for _ in range(rank)])
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if rng.random() < 0.5 else x


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
def test_random_windows(operator, seed, kernels):
    rng, s = random.Random(f"{operator}{seed}"), Sketch(19)
    rank, groups, channels, filters = (
        rng.randint(1, 3),
        rng.choice([1, 1, 2, 17]),
        rng.choice([1, 3]),
        rng.choice([1, 9]),
    )
    x, window = random_image(rng, groups * channels, rank), random_window(rng, rank, operator == "ConvTranspose")
    if operator.endswith("Pool"):
        own = {"count_include_pad": rng.randint(0, 1)} if operator == "AveragePool" else {}
        y = getattr(s, operator)(s.input("x", x.shape), **window, **own, ceil_mode=int("pads" in window and seed % 2))
    else:
        shape = (groups * filters, channels) if operator == "Conv" else (groups * channels, filters)
        weight, bias = normal(*shape, *window["kernel_shape"]), normal(groups * filters)
        y = getattr(s, operator)(s.input("x", x.shape), weight, bias, group=groups, **window)
    check(s.model(y), {"x": x})
    assert not kernels.in_numpy


@pytest.mark.parametrize("auto_pad", ["", "NOTSET", "VALID"])
def test_a_pool_whose_input_is_short_by_less_than_a_stride(auto_pad):
    s, x = Sketch(19), normal(1, 3, 4, 9)
    y = s.MaxPool(s.input("x", x.shape), kernel_shape=[5, 2], strides=[3, 2], auto_pad=auto_pad)
    check(s.model(y), {"x": x})


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_an_integer_maximum_of_padding_alone_is_the_lowest_value(dtype):
    s, x = Sketch(19), np.full((1, 2, 2, 4), 7, dtype)
    y = s.MaxPool(s.input("x", x.shape, dtype), kernel_shape=[2, 1], dilations=[3, 1], pads=[1, 0, 1, 0])
    (result,) = InferenceSession(s.model(y)).run(None, {"x": x})
    assert result.dtype == dtype and result.size and (result == np.iinfo(dtype).min).all()


@pytest.mark.parametrize("exponent", [0.5, -0.5])
def test_a_root_by_pow_ignores_the_sign_of_infinity_and_zero(exponent, kernels):
    s, x = Sketch(19), np.resize(np.float32([-np.inf, np.inf, -0.0, 0.0, 4, -4]), (1, 2, 6, 6))
    y = s.Pow(s.MaxPool(s.input("x", x.shape), kernel_shape=[1, 1]), np.float32(exponent))
    (result,) = InferenceSession(s.model(y)).run(None, {"x": x})
    expected = [np.inf, np.inf, 0, 0, 2, np.nan] if exponent > 0 else [0, 0, np.inf, np.inf, 0.5, np.nan]
    np.testing.assert_array_equal(result, np.resize(expected, x.shape))
    assert not kernels.in_numpy


@pytest.mark.parametrize("seed", SEEDS)
def test_random_resizes(seed, kernels):
    rng = random.Random(seed)
    for _ in range(6):
        s, x, mode = Sketch(18), random_image(rng, 3, 2), rng.choice(["nearest", "linear", "cubic"])
        attributes = {
            "coordinate_transformation_mode": rng.choice(
                ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
            ),
            "nearest_mode": rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
        }
        scales = [1.0, 1.0, *[rng.choice([0.4, 0.5, 1.5, 2.0, 3.0]) for _ in range(2)]]
        sizes = [*x.shape[:2], rng.randint(1, 40), rng.randint(20, 40)]
        how = ("", sizes) if rng.random() < 0.5 else (scales,)
        check(s.model(s.Resize(s.input("x", x.shape), "", *how, mode=mode, **attributes)), {"x": x})
    assert not kernels.in_numpy


@pytest.mark.parametrize("opset", [11, 12, 13, 18, 21])
def test_arguments_that_moved_between_opsets(opset, kernels):
    s = Sketch(opset)

    def with_axes(operator, x, axes, since):
        return getattr(s, operator)(x, axes) if opset >= since else getattr(s, operator)(x, axes=axes)

    x = s.input("x", (2, 6, 5, 4))
    mean = with_axes("Squeeze", with_axes("ReduceMean", x, [1], 18), [1], 13)
    total = with_axes("Unsqueeze", with_axes("ReduceSum", x, [0, -1], 13), [0, -1], 13)
    parts = s.Split(x, [1, 5], axis=1, outputs=2) if opset >= 13 else s.Split(x, split=[1, 5], axis=1, outputs=2)
    outputs = mean, total, *parts, s.Softmax(x, axis=1), s.LogSoftmax(x), s.Clip(x, "", 0.3)
    check(s.model(*outputs, s.Hardmax(x, axis=2)), {"x": normal(2, 6, 5, 4)})
    assert kernels.in_numpy == ["Hardmax"]


def test_a_dynamic_model_is_one_program_at_every_size(kernels):
    check(small_network(), *[{"x": normal(n, 3, h, w)} for n, h, w in [(1, 8, 9), (2, 17, 6), (1, 2, 33)]])
    assert not kernels.in_numpy


def test_replayed_sizes_give_what_planned_ones_do(watched):
    s = Sketch()
    y = s.Conv(s.input("x", (1, 3, 8, "w")), normal(16, 3, 3, 3), pads=[1] * 4)
    width = s.Gather(s.Shape(y), 3)
    ramp = s.Cast(s.Range(0, width, 1), to=TensorProto.FLOAT)
    half = s.Cast(s.Floor(s.Mul(s.Cast(width, to=TensorProto.FLOAT), 0.75)), to=TensorProto.INT64)
    y = s.Slice(s.Add(y, ramp), [0], s.Unsqueeze(half, [0]), [3])
    model = s.model(s.Resize(y, "", "", s.Concat([1, 16, 8], s.Unsqueeze(s.Div(width, 2), [0]), axis=0)), width)
    check(model, *[{"x": normal(1, 3, 8, width)} for width in range(200, 260)])
    assert len(watched.networks) < 30
    assert not watched.in_numpy


def test_a_channels_last_model_in_transposes_copies_nothing(kernels):
    s = Sketch()
    y = s.input("x", (1, 20, 21, 16))
    for _ in range(2):
        y = s.Conv(s.Transpose(y, perm=[0, 3, 1, 2]), normal(16, 16, 1, 1))
        y = s.Relu(s.Add(s.Transpose(y, perm=[0, 2, 3, 1]), normal(16)))
    check(s.model(y), {"x": normal(1, 20, 21, 16)})
    assert [step.names for step in kernels.networks[0].steps] == [("Conv", "Add", "Relu")] * 2


def test_an_exported_group_norm_is_not_transposed(kernels):
    s = Sketch()
    y = s.Conv(s.input("x", (2, 3, 9, 10)), normal(32, 3, 1, 1))
    grouped = s.InstanceNormalization(s.Reshape(y, [0, 4, -1]), normal(4), normal(4, seed=1))
    check(s.model(s.Conv(s.Reshape(grouped, s.Shape(y)), normal(16, 32, 1, 1))), {"x": normal(2, 3, 9, 10)})
    assert not any(step.op.is_copy and step.output.shape[1:] == (32, 9, 10) for step in kernels.networks[0].steps)


def test_spelled_out_attention_is_one_step(kernels):
    s = Sketch()
    q, k, v = (s.input(name, (2, 3, 50, 16)) for name in "qkv")
    shares = s.Softmax(s.Div(s.MatMul(q, s.Transpose(k, perm=[0, 1, 3, 2])), 3.7), axis=-1)
    check(s.model(s.MatMul(shares, v)), {name: normal(2, 3, 50, 16, seed=ord(name)) for name in "qkv"})
    assert len(kernels.networks[0].steps) == 1


def test_float16_is_near_float32(kernels):
    def model(dtype):
        s = Sketch()
        y = s.Conv(s.input("x", (1, 8, 12, 13), dtype), normal(20, 8, 3, 3).astype(np.float16).astype(dtype))
        return s.model(s.GlobalAveragePool(s.Sigmoid(y)))

    x = normal(1, 8, 12, 13, dtype=np.float16)
    (expected,) = runtime_session(model(np.float32)).run(None, {"x": x.astype(np.float32)})
    assert_close(InferenceSession(model(np.float16)).run(None, {"x": x}), [expected.astype(np.float16)], 2e-3)
    assert not kernels.in_numpy


def test_an_image_of_bytes_is_converted_inside_the_program(kernels):
    s = Sketch()
    y = s.Cast(s.Transpose(s.input("x", (1, 9, 8, 3), np.uint8), perm=[0, 3, 1, 2]), to=TensorProto.FLOAT)
    x = np.random.default_rng(0).integers(0, 256, (1, 9, 8, 3), np.uint8)
    check(s.model(s.Conv(s.Gather(s.Div(y, 255.0), [2, 1, 0], axis=1), normal(8, 3, 3, 3))), {"x": x})
    assert not kernels.in_numpy


def test_bytes_wrap_round(kernels):
    s = Sketch()
    x = s.input("x", (300,), np.uint8)
    check(s.model(s.Add(x, x), s.Mul(x, x)), {"x": np.arange(300).astype(np.uint8)})


@pytest.mark.parametrize("rows", [8000, 20000])
def test_small_and_large_tensors_saturate_and_sum_alike(rows):
    s, feeds = (
        Sketch(),
        {"x": np.resize(np.float32([np.inf, 3e38, -1e8, 1]), rows), "y": np.ones((rows, 2), np.float16)},
    )
    total = s.ReduceSum(s.input("y", (rows, 2), np.float16), [0])
    check(s.model(total), {"y": feeds["y"]}, tolerance=0)
    check(s.model(s.QuantizeLinear(s.input("x", (rows,)), 0.02)), feeds, tolerance=0)


def test_edges_at_which_we_follow_onnx_runtime(kernels):
    s = Sketch()
    x = s.input("x", (1, 2, 7, 1))
    pools = [getattr(s, name)(x, kernel_shape=[3, 2], strides=[3, 2]) for name in ("MaxPool", "AveragePool")]
    backwards = s.Slice(x, [-1], [2**63 - 1], [2], [-1])
    check(s.model(*pools, backwards, backwards), {"x": normal(1, 2, 7, 1)})


def test_operators_that_the_reference_lacks():
    s, x = Sketch(12), (normal(2, 3, 9, 8) * 50).astype(np.int32)
    boxes = np.float32([[0, 1, 2, 9, 12], [1, -3, 4, 5, 5], [1, 30, 30, 40, 41]])
    how = {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
    resized = s.Resize(s.input("x", x.shape, np.int32), np.float32([]), [1.0, 1.0, 1.5, 0.5], **how)
    pooled = s.MaxRoiPool(s.Cast("x", to=TensorProto.FLOAT), boxes, pooled_shape=[2, 3], spatial_scale=0.5)
    check(s.model(resized, pooled), {"x": x})
    (draws,) = InferenceSession(s.model(s.Multinomial(np.log(np.float32([[1, 3]])), sample_size=4000, seed=1.0))).run(
        None, {"x": x}
    )
    assert draws.dtype == np.int32 and abs(draws.mean() - 0.75) < 0.03


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(mode, padding_mode):
    s = Sketch(20)
    x, how = s.input("x", (2, 3, 6, 7)), {"mode": mode, "padding_mode": padding_mode}
    results = [s.GridSample(x, normal(2, 9, 8, 2), align_corners=align, **how) for align in (0, 1)]
    check(s.model(*results), {"x": normal(2, 3, 6, 7)})


def test_a_deformable_convolution_agrees_with_torchvision():
    import torch
    from torchvision.ops import deform_conv2d

    s, x, window = Sketch(19), normal(2, 12, 9, 10), {"strides": [2, 1], "pads": [1, 2, 1, 2], "dilations": [1, 2]}
    weight, offsets, bias, mask = normal(4, 6, 3, 2), normal(2, 36, 5, 12), normal(4), normal(2, 18, 5, 12)
    y = s.DeformConv(s.input("x", x.shape), weight, offsets, bias, mask, group=2, offset_group=3, **window)
    expected = deform_conv2d(*map(torch.tensor, (x, offsets, weight, bias)), (2, 1), (1, 2), (1, 2), torch.tensor(mask))
    assert_close(InferenceSession(s.model(y)).run(None, {"x": x}), [expected.numpy()])


def test_what_the_reference_or_the_checker_gets_wrong(kernels):
    s = Sketch(18)
    x, integers = s.input("x", (2, 4, 3, 5)), s.input("n", (3,), np.int32)
    sequence = s.SequenceInsert(s.SequenceInsert(s.SequenceEmpty(), x, 0), s.Neg(x), 1)
    wrapped = s.Mul(s.Cast(s.Shape(x), to=TensorProto.INT32), np.int32(2**30))
    outputs = [
        s.ConcatFromSequence(sequence, axis=0),
        s.Cast(wrapped, to=TensorProto.INT64),
        s.ReduceSumSquare(integers),
        s.CumSum(integers, [0], exclusive=1, reverse=1),
        s.OneHot(s.Cast(integers, to=TensorProto.INT64), [4], [0.5, 2.0], axis=0),
        s.GroupNormalization(x, normal(2), normal(2, seed=1), num_groups=2),
        s.MeanVarianceNormalization(x),
        s.Pad(s.Slice(x, [0], [0]), [0, 0, 1, 1] * 2, mode="reflect"),
    ]
    check(s.model(*outputs), {"x": normal(2, 4, 3, 5), "n": np.int32([1, -1, 7])})


def test_a_quantised_lstm_is_near_onnx_runtimes(tmp_path):
    from onnx import save, shape_inference
    from onnxruntime import quantization

    s, path = Sketch(), tmp_path / "lstm.onnx"
    y = s.LSTM(s.input("x", (4, 1, 5)), normal(1, 24, 5) / 3, normal(1, 24, 6) / 3, normal(1, 48), hidden_size=6)
    save(shape_inference.infer_shapes(s.proto(y)), path)
    quantization.quantize_dynamic(path, path, reduce_range=True)
    assert b"DynamicQuantizeLSTM" in path.read_bytes()
    check(str(path), {"x": normal(4, 1, 5)}, tolerance=0.03)  # we do not round its activations to 8 bits


def test_a_branch_that_is_not_taken_may_be_wrong():
    s, taken, wrong = Sketch(), Sketch(prefix="a"), Sketch(prefix="b")
    branches = {"then_branch": taken.graph(taken.Neg("x")), "else_branch": wrong.graph(wrong.Gather(normal(2), [7]))}
    s.input("x", (1,))
    check(s.model(s.If(s.input("c", (), bool), **branches)), {"c": np.array(True), "x": normal(1)})


def test_spelled_out_gelu_is_one_operator_and_a_lookalike_is_not(kernels):
    s = Sketch()
    x = s.input("x", (3, 40))
    gates = [s.Add(s.Erf(s.Div(x, root)), 1.0) for root in (2**0.5, 1.5)]
    check(s.model(s.Mul(s.Mul(x, gates[0]), 0.5), s.Mul(s.Mul(x, 0.5), gates[1])), {"x": normal(3, 40)})
    names = [name for step in kernels.networks[0].steps for name in step.names]
    assert (names.count("Gelu"), names.count("Erf")) == (1, 1)


def test_an_empty_batch(kernels):
    s = Sketch()
    y = s.Relu(s.Conv(s.input("x", ("n", 4, 7, 7)), normal(8, 4, 3, 3), normal(8), pads=[1] * 4))
    y = s.ConvTranspose(s.BatchNormalization(y, *[abs(normal(8))] * 4), normal(8, 4, 2, 2), strides=[2, 2])
    y = s.AveragePool(s.MaxPool(y, kernel_shape=[2, 2]), kernel_shape=[2, 2])
    y = s.Softmax(s.Gemm(s.Flatten(s.GlobalAveragePool(y)), normal(4, 5)))
    check(s.model(y), *[{"x": normal(n, 4, 7, 7)} for n in (2, 0, 1)])


@pytest.mark.parametrize("operator", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("is_variant", [0, 1])
def test_recurrent_layers_honour_lengths_and_clipping(operator, is_variant):
    s, gates = Sketch(), {"RNN": 1, "GRU": 3, "LSTM": 4}[operator] * 6
    own = {"RNN": {}, "GRU": {"linear_before_reset": is_variant}, "LSTM": {"input_forget": is_variant}}[operator]
    parameters = normal(2, gates, 5), normal(2, gates, 6), normal(2, 2 * gates), np.array([7, 2, 5], np.int32)
    results = getattr(s, operator)(
        s.input("x", (7, 3, 5)),
        *parameters,
        normal(2, 3, 6),
        outputs=3 if operator == "LSTM" else 2,
        hidden_size=6,
        direction="bidirectional",
        clip=1.5,
        **own,
    )
    check(s.model(*results), {"x": normal(7, 3, 5)})


def test_what_detectors_do_with_boxes():
    s, corners = Sketch(), abs(normal(2, 300, 4)) * 12
    boxes = np.concatenate([corners[..., :2], corners[..., :2] + corners[..., 2:]], -1)
    kept = s.NonMaxSuppression(s.input("boxes", boxes.shape), s.input("scores", (2, 3, 300)), [50], [0.4], [0.1])
    aligned = [
        s.RoiAlign(normal(2, 5, 20, 21), boxes[0], np.arange(300) % 2, output_height=3, output_width=4, **attributes)
        for attributes in ({"sampling_ratio": 2}, {"coordinate_transformation_mode": "output_half_pixel"})
    ]
    check(s.model(kept, *aligned), {"boxes": boxes, "scores": normal(2, 3, 300)})


def test_a_pool_with_indices_and_its_inverse():
    s, window = Sketch(), {"kernel_shape": [2, 2], "strides": [2, 2]}
    y, indices = s.MaxPool(s.input("x", (2, 3, 9, 7)), outputs=2, **window)
    check(s.model(indices, s.MaxUnpool(y, indices, [2, 3, 9, 7], **window)), {"x": normal(2, 3, 9, 7)})


def test_a_branch_on_a_size_stays_in_the_program_and_one_on_data_runs_on_kernels(kernels):
    s = Sketch()
    x = s.input("x", ("n", 4, 6, 6))

    def branches(prefix, y):
        one, other = Sketch(prefix=f"{prefix}a"), Sketch(prefix=f"{prefix}b")
        return {"then_branch": one.graph(one.Conv(y, normal(4, 4, 1, 1))), "else_branch": other.graph(other.Neg(y))}

    y = s.If(s.Equal(s.Gather(s.Shape(x), 0), 1), **branches("size", s.Relu(x)))
    check(s.model(y), *[{"x": normal(n, 4, 6, 6)} for n in (1, 2)])
    assert len(kernels.networks) == 2
    z = s.If(s.Greater(s.ReduceSum(x, keepdims=0), 0.0), **branches("data", y))
    check(s.model(z), *[{"x": normal(1, 4, 6, 6) + shift} for shift in (-9, 9)])
    assert not kernels.in_numpy


@pytest.mark.parametrize("turns", [0, 3])
def test_a_loop_carries_and_stacks(turns):
    s, body = Sketch(), Sketch(prefix="body")
    body.input("turn", (), np.int64)
    goes_on = body.Identity(body.input("goes_on", (), bool))
    y = body.Conv(body.input("state", (1, 4, 5, 5)), s.constant(normal(4, 4, 3, 3) / 6), pads=[1] * 4)
    graph = body.graph(goes_on, y, body.Relu(y))
    last, stacked = s.Loop(s.input("turns", (), np.int64), "", s.input("x", (1, 4, 5, 5)), body=graph, outputs=2)
    check(s.model(last, stacked), {"turns": np.array(turns), "x": normal(1, 4, 5, 5)})


class _Calibration:
    def __init__(self, feeds):
        self._feeds = iter([feeds])

    def get_next(self):
        return next(self._feeds, None)


@pytest.mark.parametrize("kind", ["QDQ", "QOperator", "dynamic"])
def test_a_quantised_model_runs_as_one_program(kind, kernels, tmp_path):
    from onnx import save, shape_inference
    from onnxruntime import quantization

    s, feeds, path = Sketch(), {"x": normal(1, 8, 12, 12)}, tmp_path / "quantised.onnx"
    y = s.Relu(s.Conv(s.input("x", (1, 8, 12, 12)), normal(16, 8, 3, 3), normal(16), pads=[1] * 4))
    y = s.MaxPool(s.Add(y, s.Conv(y, normal(16, 1, 3, 3), group=16, pads=[1] * 4)), kernel_shape=[2, 2])
    y = s.Gemm(s.Flatten(s.GlobalAveragePool(s.Concat(y, s.Sigmoid(y), axis=1))), normal(10, 32), normal(10), transB=1)
    save(shape_inference.infer_shapes(s.proto(y)), path)
    if kind == "dynamic":
        quantization.quantize_dynamic(path, path, weight_type=quantization.QuantType.QUInt8)
    else:
        options = {"quant_format": quantization.QuantFormat[kind], "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(path, path, _Calibration(feeds), per_channel=True, reduce_range=True, **options)
    check(str(path), feeds, tolerance=2.01 / 255)  # a tie may round either way, by one step of the result's range
    assert len(kernels.networks) == 1
    assert not kernels.in_numpy
