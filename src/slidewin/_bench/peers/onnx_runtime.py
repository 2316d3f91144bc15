"""ONNX Runtime, on a model of one operator with bound buffers, or on a whole network."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort
from onnx import NodeProto, TensorProto, helper, numpy_helper

from slidewin._bench.feeds import Feeds
from slidewin._bench.peers.buffers import Buffers, buffers, is_global, is_uneven, window_attributes
from slidewin._bench.peers.exporting import exported
from slidewin._bench.trial import Trial

if TYPE_CHECKING:
    from torch import Tensor, nn

_POOLS = {"max": "MaxPool", "avg": "AveragePool", "lp": "LpPool"}
_OPSET, _IR_VERSION = 17, 8


def calls(trial: Trial) -> Iterator[Callable[[], object]]:
    """Yields calls with its blocked layout, which absorbs channels-last transposes but is only 2-D, and without."""
    case, bound = trial.case, buffers(trial)
    if bound is None or is_uneven(case):
        return
    if case.op == "lp_pool" and (case.p % 1 or case.ceil_mode):
        return
    model, levels = _model(trial, bound), ort.GraphOptimizationLevel
    if case.rank == 2:
        yield _bound_call(model, bound, levels.ORT_ENABLE_ALL, trial.threads)
    yield _bound_call(model, bound, levels.ORT_ENABLE_EXTENDED, trial.threads)
    if is_global(case):  # it moves transposes through a reduction, where they cancel
        yield _bound_call(_model(trial, bound, as_reduction=True), bound, levels.ORT_ENABLE_ALL, trial.threads)


def network(model: nn.Module, x: Tensor, threads: int) -> Iterator[Callable[[], object]]:
    return file(exported(model, x), {"x": x.numpy()}, threads)


def file(model: str | bytes, feeds: Feeds, threads: int) -> Iterator[Callable[[], object]]:
    """Yields calls with its blocked layout and without."""
    for level in ort.GraphOptimizationLevel.ORT_ENABLE_ALL, ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED:
        yield partial(_session(model, level, threads).run, None, feeds)


def _session(model: str | bytes, level: ort.GraphOptimizationLevel, threads: int) -> ort.InferenceSession:
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level, options.log_severity_level = threads, level, 3
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _bound_call(model: bytes, bound: Buffers, level: ort.GraphOptimizationLevel, threads: int) -> Callable[[], object]:
    session = _session(model, level, threads)
    binding = session.io_binding()
    for bind, name, array in ((binding.bind_input, "x", bound.source), (binding.bind_output, "y", bound.target)):
        bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)

    def call() -> object:
        session.run_with_iobinding(binding)
        return bound.result

    return call


def _model(trial: Trial, bound: Buffers, as_reduction: bool = False) -> bytes:
    case = trial.case
    nodes: list[NodeProto] = []
    constants: list[TensorProto] = []

    def add(op: str, *inputs: Any, **attributes: Any) -> str:
        """Appends a node, whose inputs are names or constant arrays, and returns the name of its output."""
        names = []
        for value in inputs:
            if not isinstance(value, str):
                constants.append(numpy_helper.from_array(np.asarray(value, trial.dtype), f"c{len(constants)}"))
            names.append(value if isinstance(value, str) else constants[-1].name)
        nodes.append(helper.make_node(op, names, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    kernel, stride = window_attributes(case)
    window: dict[str, Any] = {"kernel_shape": kernel, "strides": stride, "pads": list(case.padding) * 2}
    y = add("Transpose", "x", perm=bound.to_first) if bound.to_first else "x"
    if case.family == "convolution":
        if case.transposed:
            window["output_padding"] = case.output_padding
        operator = "ConvTranspose" if case.transposed else "Conv"
        y = add(operator, y, *bound.parameters, group=case.groups, dilations=case.dilation, **window)
    elif as_reduction:
        y = add("ReduceMax" if case.reduction == "max" else "ReduceMean", y, axes=list(range(2, 2 + case.rank)))
    elif is_global(case):
        y = add(f"Global{_POOLS[case.reduction]}", y)
    else:
        own: dict[str, Any] = {
            "max": {"dilations": case.dilation, "ceil_mode": int(case.ceil_mode)},
            "avg": {"count_include_pad": int(case.count_include_pad), "ceil_mode": int(case.ceil_mode)},
            "lp": {"p": int(case.p)},
        }
        y = add(_POOLS[case.reduction], y, **window, **own[case.reduction])
    if case.activation == "silu":
        y = add("Mul", y, add("Sigmoid", y))
    elif case.activation == "gelu":  # as PyTorch exports it, which is the pattern that is fused
        y = add("Mul", add("Mul", y, add("Add", add("Erf", add("Div", y, 2**0.5)), 1)), 0.5)
    elif case.activation == "relu6":
        y = add("Clip", y, 0, 6)
    elif case.activation:
        y = add({"relu": "Relu", "hardswish": "HardSwish"}[case.activation], y)
    if bound.to_last:
        add("Transpose", y, perm=bound.to_last)
    nodes[-1].output[0] = "y"

    element = helper.np_dtype_to_tensor_dtype(bound.source.dtype)
    source = helper.make_tensor_value_info("x", element, bound.source.shape)
    target = helper.make_tensor_value_info("y", element, bound.target.shape)
    graph = helper.make_graph(nodes, case.name, [source], [target], constants)
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION
    ).SerializeToString()
