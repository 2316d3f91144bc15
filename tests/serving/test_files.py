"""Files as users have them give the results of a clean one, and damaged ones an error that names the cause."""

import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnx_models import Sketch, assert_close, normal, runtime_session, small_network
from slidewin.onnx import InferenceSession, ModelError

FEEDS = {"x": normal(1, 3, 8, 10)}


def as_constant_nodes(model):
    nodes = [helper.make_node("Constant", [], [each.name], value=each) for each in model.graph.initializer]
    model.graph.node.extend(nodes)
    del model.graph.initializer[:]


def with_initializers_as_inputs(model):
    for each in model.graph.initializer:
        model.graph.input.append(helper.make_tensor_value_info(each.name, each.data_type, each.dims))


def of_the_third_format(model):
    with_initializers_as_inputs(model)
    model.ir_version = 3


def with_stale_shapes(model):
    model.CopyFrom(onnx.shape_inference.infer_shapes(small_network((4, 3, 32, 32))))
    for size in model.graph.input[0].type.tensor_type.shape.dim:
        size.dim_value = -1


def with_another_batch(model):
    model.CopyFrom(onnx.shape_inference.infer_shapes(small_network((4, 3, 8, 10))))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1


def of_unknown_rank(model):
    model.graph.input[0].type.tensor_type.ClearField("shape")


def in_a_function(model):
    relu = next(node for node in model.graph.node if node.op_type == "Relu")
    body = [helper.make_node("Constant", [], ["zero"], value_float=0.0), helper.make_node("Max", ["a", "zero"], ["b"])]
    model.functions.append(helper.make_function("own", "Rectify", ["a"], ["b"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("own", 1))
    relu.op_type, relu.domain = "Rectify", "own"


def with_the_domain_spelled_out(model):
    for each in *model.graph.node, *model.opset_import:
        each.domain = "ai.onnx"


def with_sparse_weights(model):
    weight = model.graph.initializer.pop(0)
    values = numpy_helper.to_array(weight).ravel()
    parts = numpy_helper.from_array(values, weight.name), numpy_helper.from_array(np.arange(values.size))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, weight.dims))


@pytest.fixture(scope="module")
def expected():
    return runtime_session(small_network().SerializeToString()).run(None, FEEDS)


@pytest.mark.parametrize(
    "change",
    [
        as_constant_nodes,
        with_initializers_as_inputs,
        of_the_third_format,
        with_stale_shapes,
        with_another_batch,
        of_unknown_rank,
        in_a_function,
        with_the_domain_spelled_out,
        with_sparse_weights,
    ],
)
def test_ways_to_write_one_model(change, expected, watched):
    change(model := small_network())
    session = InferenceSession(model.SerializeToString())
    assert_close(session.run(None, FEEDS), expected)
    assert [each.name for each in session.get_inputs()] == ["x"]
    assert not watched.in_numpy


@pytest.mark.parametrize("opset", [11, 15, onnx.defs.onnx_opset_version()])
def test_opsets(opset, expected):
    assert_close(InferenceSession(small_network(opset=opset).SerializeToString()).run(None, FEEDS), expected)


def test_an_initializer_that_is_an_input_can_be_replaced(expected):
    with_initializers_as_inputs(model := small_network())
    session, feeds = InferenceSession(model.SerializeToString()), FEEDS | {"c1": normal(24, seed=5)}
    assert_close(session.run(None, feeds), runtime_session(model.SerializeToString()).run(None, feeds))
    assert_close(session.run(None, FEEDS), expected)


@pytest.fixture
def external(tmp_path):
    """It is the path of a model whose weights are in the file `weights` beside it."""
    (folder := tmp_path / "modèle 1").mkdir()
    onnx.save(small_network(), folder / "a.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    return folder / "a.onnx"


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    for entry in [entry for tensor in model.graph.initializer for entry in tensor.external_data]:
        entry.value = location if entry.key == "location" else entry.value
    path.write_bytes(model.SerializeToString())


def test_external_data(external, expected):
    session = InferenceSession(external)
    external.with_name("weights").write_bytes(b"")
    assert_close(session.run(None, FEEDS), expected)


def test_external_data_in_a_hubs_cache_of_links(external, expected, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in "a.onnx", "weights":
        (snapshot / name).symlink_to(external.with_name(name))
    assert_close(InferenceSession(str(snapshot / "a.onnx")).run(None, FEEDS), expected)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(way, external, tmp_path):
    outside = external.with_name("weights").rename(tmp_path / "weights")
    if way == "link":
        external.with_name("weights").symlink_to(outside)
    else:
        relocate(external, "../weights" if way == "relative" else str(outside))
    with pytest.raises(ModelError, match="outside the model's folder"):
        InferenceSession(external)


def test_external_data_that_is_short_missing_or_out_of_reach(external):
    with pytest.raises(ModelError, match="must be given by its path"):
        InferenceSession(external.read_bytes())
    weights = external.with_name("weights")
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ModelError, match="weights, which has"):
        InferenceSession(external)
    weights.unlink()
    with pytest.raises(ModelError, match="'weights', which is no file"):
        InferenceSession(external)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no graph"),
        (small_network().SerializeToString()[:2000], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html>", "another kind of file"),
    ],
    ids=range(4),
)
def test_a_file_that_is_no_model(content, cause):
    with pytest.raises(ModelError, match=cause):
        InferenceSession(content)


def test_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        InferenceSession(tmp_path / "none.onnx")


def test_inconsistent_models_are_refused_at_load():
    def refused(model, cause):
        with pytest.raises(ModelError, match=cause):
            InferenceSession(model.SerializeToString())

    refused(small_network((1, 4, 8, 8)), "Conv|channels")
    (model := small_network()).graph.initializer[0].raw_data = b"short"
    refused(model, "the tensor 'c0'")
    (model := small_network()).graph.node[0].input[0] = model.graph.node[2].output[0]
    refused(model, "cycle")
    (model := small_network()).graph.node[1].input[0] = "nothing"
    refused(model, "nothing")
    (model := small_network()).graph.node[1].domain = "own"
    model.opset_import.append(helper.make_opsetid("own", 1))
    refused(model, "own.Relu")
    s = Sketch()
    refused(s.proto(s.Resize(s.input("x", ("n", 2)), "", [1.0, 2.0], mode="bilinear")), "mode='bilinear'")
    s = Sketch()
    refused(s.proto(s.BatchNormalization(s.input("x", (1, 2, 3)), *[normal(1)] * 4)), "shapes|Dimension")


@pytest.mark.parametrize("length", [6, 100_000])
def test_parts_that_do_not_add_up_are_refused(length):
    s = Sketch()
    session = InferenceSession(s.model(*s.Split(s.input("x", ("n",)), [1, 2], outputs=2)))
    with pytest.raises(ModelError, match="cannot be split"):
        session.run(None, {"x": normal(length)})


@pytest.mark.parametrize("operator", ["Expand", "Tile", "Pad", "Resize", "ConstantOfShape", "Conv"])
@pytest.mark.parametrize("is_in_region", [False, True])
def test_a_size_past_the_limit_is_refused_at_once(operator, is_in_region):
    s, huge = Sketch(), [1, 1, 2**20, 2**20]
    x = s.input("x", ("n", 1, 1, 1))
    x = s.Conv(x, normal(1, 1, 1, 1)) if is_in_region else x
    y = {
        "Pad": lambda: s.Pad(x, huge * 2),
        "Resize": lambda: s.Resize(x, "", "", huge),
        "ConstantOfShape": lambda: s.ConstantOfShape(huge),
        "Conv": lambda: s.Conv(x, normal(1, 1, 1, 1), pads=[2**20] * 4),
    }.get(operator, lambda: getattr(s, operator)(x, huge))()
    with pytest.raises(ModelError, match="limit"):
        InferenceSession(s.model(y)).run(None, {"x": normal(1, 1, 1, 1)})


def damaged(rng):
    model = small_network()
    node, tensor = rng.choice(model.graph.node), rng.choice(model.graph.initializer)
    number, kind = rng.choice([-(2**40), -3, -1, 0, 1, 2, 3, 5, 24, 2**40, 2**62]), rng.randrange(7)
    if kind == 0:
        tensor.dims[:] = rng.sample(list(tensor.dims), len(tensor.dims))[rng.randrange(2) :]
    elif kind == 1 and tensor.data_type == TensorProto.INT64:
        tensor.raw_data = np.int64(number).tobytes()
    elif kind == 2 and node.attribute:
        attribute = rng.choice(node.attribute)
        attribute.ints[:] = [rng.choice([each, number]) for each in attribute.ints][rng.random() < 0.2 :]
        attribute.i = number if attribute.type == attribute.INT else 0
    elif kind == 3:
        node.input[rng.randrange(len(node.input))] = rng.choice([tensor.name, "x", "", *model.graph.node[0].output])
    elif kind == 4:
        node.op_type = rng.choice(["Conv", "Add", "Gemm", "Concat", "ConvTranspose", "Resize", "LayerNormalization"])
    else:
        content = bytearray(model.SerializeToString())
        content[rng.choice([rng.randrange(600), -rng.randrange(1, 150)])] = rng.randrange(256)
        return bytes(content)
    return model.SerializeToString()


@pytest.mark.parametrize("seed", [0, *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5)]])
def test_a_damaged_model_is_refused_or_runs_as_in_onnx_runtime(seed, kernels):
    rng, outcomes = random.Random(seed), set()
    for _ in range(150):
        model = damaged(rng)
        try:
            session = InferenceSession(model)
            actual = session.run(None, FEEDS)
        except (ValueError, TypeError) as error:
            assert isinstance(error, ModelError) or "input" in str(error)
            outcomes.add("refused")
            continue
        try:
            expected = runtime_session(model).run(None, FEEDS)
        except Exception:  # it is stricter in some ways, such as about padding
            continue
        assert_close(actual, expected, 1e-4)
        outcomes.add("ran")
    assert outcomes == {"refused", "ran"}
