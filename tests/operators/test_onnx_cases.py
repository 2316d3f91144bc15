"""The pooling cases of ONNX's conformance suite."""

import importlib
import math

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.case import node

import accuracy
import slidewin

FUNCTIONS = {
    "MaxPool": "max_pool",
    "AveragePool": "avg_pool",
    "LpPool": "lp_pool",
    "GlobalMaxPool": "adaptive_max_pool",
    "GlobalAveragePool": "adaptive_avg_pool",
    "GlobalLpPool": "lp_pool",
    "MaxUnpool": "max_unpool",
}
NAMED_PADDING = {b"SAME_UPPER": "same", b"SAME_LOWER": "same_lower", b"VALID": "valid"}
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def generated_cases():
    """Importing a module generates its cases, from NumPy's global generator."""
    np.random.seed(0)
    for operator in FUNCTIONS:
        importlib.import_module(f"{node.__name__}.{operator.lower()}")
    return {case.name: case for case in node._NodeTestCases if case.model.graph.node[0].op_type in FUNCTIONS}


CASES = generated_cases()


def window_options(attributes):
    rank = len(attributes["kernel_shape"])
    pads = attributes.get("pads", [0] * 2 * rank)
    return {
        "kernel_size": attributes["kernel_shape"],
        "stride": attributes.get("strides", 1),
        "padding": NAMED_PADDING.get(attributes.get("auto_pad"), list(zip(pads[:rank], pads[rank:], strict=True))),
        "dilation": attributes.get("dilations", 1),
        "ceil_mode": bool(attributes.get("ceil_mode", 0)),
    }


def run_max_pool_with_indices(attributes, x):
    """ONNX's indices run over the whole tensor, and with storage_order=1 each plane is column-major."""
    y, indices = slidewin.max_pool(x, **window_options(attributes), return_indices=True)
    if attributes.get("storage_order"):
        indices = np.ravel_multi_index(np.unravel_index(indices, x.shape[2:]), x.shape[2:], order="F")
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * (x.ndim - 2))
    return y, indices + planes * math.prod(x.shape[2:])


def run_unpool(attributes, x, indices, output_shape=None):
    axes = zip(x.shape[2:], attributes["strides"], attributes["kernel_shape"], strict=True)
    inferred = [(length - 1) * stride + size for length, stride, size in axes]
    return slidewin.max_unpool(x, indices, inferred if output_shape is None else output_shape[2:])


def assert_matches(case, expected):
    (operator,), (inputs, _) = case.model.graph.node, case.data_sets[0]
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in operator.attribute}
    name, x = FUNCTIONS[operator.op_type], inputs[0]
    attributes.setdefault("kernel_shape", x.shape[2:])
    if name == "max_unpool":
        return accuracy.assert_exact(run_unpool(attributes, *inputs), expected[0])
    if len(expected) == 2:
        y, indices = run_max_pool_with_indices(attributes, x)
        accuracy.assert_exact(indices, expected[1])
        return accuracy.assert_exact(y, expected[0])
    options = {"output_size": (1,) * (x.ndim - 2)} if "adaptive" in name else window_options(attributes)
    if name == "avg_pool":
        options["count_include_pad"] = bool(attributes.get("count_include_pad", 0))
    if name == "lp_pool":
        options["p"] = attributes.get("p", 2)
    y = getattr(slidewin, name)(x, **options)
    if "max" in name:
        return accuracy.assert_exact(y, expected[0], x.dtype)
    accuracy.check_pool(name, x, options, y)
    return np.testing.assert_allclose(y, expected[0], case.rtol, case.atol)


def test_every_operator_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES.values()} == set(FUNCTIONS)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name != DISPUTED])
def test_generated_case(name):
    assert_matches(CASES[name], CASES[name].data_sets[0][1])


def test_the_disputed_case_follows_onnx_runtime():
    """ONNX's generated answer for this one differs from those of PyTorch and ONNX Runtime."""
    case = CASES[DISPUTED]
    inputs, generated = case.data_sets[0]
    session = onnxruntime.InferenceSession(case.model.SerializeToString(), providers=["CPUExecutionProvider"])
    assert_matches(case, session.run(None, {session.get_inputs()[0].name: inputs[0]}))
    with pytest.raises(AssertionError):
        assert_matches(case, generated)
