"""With `precision="bfloat16"`, dense products round their float32 operands. Nothing else does, and nothing unasked."""

import ml_dtypes
import numpy as np
import pytest

import pair_trials
import slidewin.onnx as ort
from onnx_models import Sketch, assert_close, normal, runtime_session
from slidewin._runtime.machine import host_target


def rounded(array):
    return array.astype(ml_dtypes.bfloat16).astype(np.float32)


def convolution(weight):
    s = Sketch()
    return s.model(s.Conv(s.input("x", ("n", 22, "h", "w")), weight, normal(34), strides=[2, 1], pads=[1] * 4))


def session_of(model, precision):
    return ort.InferenceSession(model, ort.SessionOptions(precision=precision))


@pytest.mark.parametrize("kernel", [(1, 1), (3, 3)], ids=str)
def test_the_operands_are_rounded_and_the_sums_are_not(kernel, kernels, pairs):
    weight = normal(34, 22, *kernel)
    ours, theirs = session_of(convolution(weight), "bfloat16"), runtime_session(convolution(rounded(weight)))
    for width in range(9, 20):
        x = normal(2, 22, 7, width)
        x.view(np.uint32)[0, 0, 1, 1] = 0x7FFF_FFFF  # rounding would carry this NaN into the sign
        assert_close(ours.run(None, {"x": x}), theirs.run(None, {"x": rounded(x)}))
    assert pair_trials.in_pairs(pairs) == {"correlate"}


@pytest.mark.parametrize("precision", [None, "float32"])
def test_nothing_is_rounded_unasked(precision, kernels, pairs):
    model, feeds = convolution(normal(34, 22, 3, 3)), {"x": normal(2, 22, 7, 9)}
    session_of(model, "bfloat16").run(None, feeds)
    assert_close(session_of(model, precision).run(None, feeds), runtime_session(model).run(None, feeds))


@pytest.mark.skipif(host_target().multiplies_pairs, reason="this CPU has the instruction")
def test_a_cpu_that_would_gain_nothing_stays_in_float32(kernels):
    model, feeds = convolution(normal(34, 22, 3, 3)), {"x": normal(2, 22, 7, 9)}
    assert_close(session_of(model, "bfloat16").run(None, feeds), runtime_session(model).run(None, feeds))


def test_attention(kernels, pairs):
    s, feeds = Sketch(), {name: normal(2, 3, 51, 18, seed=seed) for seed, name in enumerate("qkv")}
    q, k, v = (s.input(name, array.shape) for name, array in feeds.items())
    model = s.model(s.MatMul(s.Softmax(s.Mul(s.MatMul(q, s.Transpose(k, perm=[0, 1, 3, 2])), 0.25), axis=3), v))
    expected = runtime_session(model).run(None, {name: rounded(array) for name, array in feeds.items()})
    assert_close(session_of(model, "bfloat16").run(None, feeds), expected, tolerance=2**-8)
    assert pair_trials.in_pairs(pairs) == {"attend"}
