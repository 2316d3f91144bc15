"""ONNX's own test cases: for each operator of our table on the kernels, and for all operators as users meet them."""

import re
import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnx_models import assert_close, runtime_session
from slidewin.onnx import InferenceSession
from slidewin.onnx._rules import RULES

OVERHANG = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
AS_ONNX_RUNTIME = re.compile(rf"{OVERHANG}|test_resize_downsample_scales_\w+_align_corners")
"""Here the standard's expected values differ from ONNX Runtime's and PyTorch's, which we give."""
UNCHECKED = re.compile(r"test_bernoulli|test_scan_sum$|test_\w+(float16|fp16).*_expanded")
"""These are random, of opset 8's Scan, or were computed in more bits than the expanded model has."""


@cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return [case for case in collect_testcases(None) if not UNCHECKED.match(case.name)]


def plain(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def assert_expected(actual, expected, case):
    if isinstance(expected, list):
        for got, wanted in zip(actual, expected, strict=True):
            assert_expected(got, wanted, case)
    elif expected is None:
        assert actual is None
    elif (expected := np.asarray(plain(expected))).dtype.kind in "OUS":
        np.testing.assert_array_equal(actual, expected, case.name)
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), case.name
        rtol = 2**-6 if actual.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, 1e-6, err_msg=case.name)


def run(case, fixed=(), outputs=None):
    """The `fixed` inputs become constants, as exporters write them. Only so many `outputs` are kept."""
    model, (inputs, expected) = onnx.ModelProto.FromString(case.model.SerializeToString()), case.data_sets[0]
    feeds = {value.name: plain(feed) for value, feed in zip(model.graph.input, inputs, strict=True)}
    for name in fixed:
        array = np.asarray(feeds.pop(name))
        model.graph.input.remove(next(value for value in model.graph.input if value.name == name))
        model.graph.initializer.append(
            numpy_helper.from_array(array.astype(np.int64) if name == "axes" else array, name)
        )
    del model.graph.output[outputs or len(expected) :]
    actual = InferenceSession(model.SerializeToString()).run(None, feeds)
    if AS_ONNX_RUNTIME.fullmatch(case.name):
        model.opset_import[0].version, model.ir_version = 19, 9
        assert_close(actual, runtime_session(model.SerializeToString()).run(None, feeds))
    else:
        assert_expected(actual, list(expected)[:outputs], case)


def cases_of(operator):
    return [case for case in cases() if [node.op_type for node in case.model.graph.node] == [operator]]


QUICK = {"Conv", "Resize", "Slice", "Gemm", "QuantizeLinear"}


@pytest.mark.parametrize(
    "operator", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in sorted(RULES)]
)
def test_an_operator_of_the_table_runs_on_kernels(operator, kernels):
    for case in cases_of(operator):
        arguments = case.model.graph.node[0].input[RULES[operator].arrays :]
        run(case, filter(None, arguments), outputs=1 if operator == "LayerNormalization" else None)
    assert kernels.networks or operator == "Equal"  # whose cases have no floats


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_every_case_of_the_standard(part):
    assert len(cases()) > 1500
    for case in cases()[part::4]:
        run(case)
