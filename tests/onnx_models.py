"""Small ONNX models, written node by node, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import slidewin.onnx


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


class Sketch:
    """`sketch.Conv(x, weight, pads=...)` adds a node and returns its output's name. An array becomes an initializer."""

    def __init__(self, opset=17, prefix=""):
        self.opset, self.prefix = opset, prefix
        self.nodes, self.inputs, self.initializers = [], [], []

    def input(self, name, shape, dtype=np.float32):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def constant(self, value):
        array = np.asarray(value, None if hasattr(value, "dtype") else np.int64 if _is_whole(value) else np.float32)
        self.initializers.append(numpy_helper.from_array(array, f"{self.prefix}c{len(self.initializers)}"))
        return self.initializers[-1].name

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, **attributes):
            names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            results = [f"{self.prefix}v{len(self.nodes)}_{number}" for number in range(outputs)]
            self.nodes.append(helper.make_node(operator, names, results, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def graph(self, *outputs):
        values = [helper.make_value_info(name, onnx.TypeProto()) for name in outputs]
        return helper.make_graph(self.nodes, "sketch", self.inputs, values, self.initializers)

    def proto(self, *outputs):
        return helper.make_model(
            self.graph(*outputs), opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9
        )

    def model(self, *outputs):
        return self.proto(*outputs).SerializeToString()


def _is_whole(value):
    return np.asarray(value).dtype.kind == "i"


def small_network(shape=("n", 3, "h", "w"), opset=17):
    """It has a dense, a depthwise and a linear layer, and sizes that the graph computes."""
    s = Sketch(opset)
    y = s.Relu(s.Conv(s.input("x", shape), normal(24, 3, 3, 3) / 5, normal(24), pads=[1] * 4))
    y = s.MaxPool(s.Conv(y, normal(24, 1, 3, 3) / 3, group=24, pads=[1] * 4), kernel_shape=[2, 2], strides=[2, 2])
    rows = s.Reshape(y, s.Concat(s.Slice(s.Shape(y), [0], [2]), [-1], axis=0))
    y = s.Softmax(s.MatMul(s.Transpose(rows, perm=[0, 2, 1]), normal(24, 10) / 5), axis=2)
    return s.proto(y)


def runtime_session(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, options)


def assert_close(actual, expected, tolerance=2e-5):
    """The tolerance is a share of each result's largest magnitude."""
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        largest = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=0)
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol=0, atol=tolerance * largest)


def check(model, *all_feeds, tolerance=2e-5):
    """Returns our session, once it has given ONNX Runtime's results for each of the feeds."""
    model = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    ours, theirs = slidewin.onnx.InferenceSession(model), runtime_session(model)
    for feeds in all_feeds:
        assert_close(ours.run(None, feeds), theirs.run(None, feeds), tolerance)
    return ours
