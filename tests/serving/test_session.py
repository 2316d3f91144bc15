"""A session's methods and settings, and what a server asks of it."""

import gc
import multiprocessing
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import slidewin.onnx as ort
from onnx_models import Sketch, assert_close, normal, runtime_session, small_network
from slidewin import _cli
from slidewin._core import cache

MODEL = small_network().SerializeToString()
X = normal(1, 3, 8, 10)


@pytest.fixture(scope="module")
def session():
    return ort.InferenceSession(MODEL, providers=["CPUExecutionProvider"])


def test_it_describes_the_model_as_onnx_runtime_does():
    model = onnx.shape_inference.infer_shapes(small_network((2, 3, "height", None)))
    model.producer_name, model.model_version = "test", 3
    onnx.helper.set_model_props(model, {"character": "a\nb"})
    ours, theirs = ort.InferenceSession(model.SerializeToString()), runtime_session(model.SerializeToString())
    for a, b in zip(ours.get_inputs() + ours.get_outputs(), theirs.get_inputs() + theirs.get_outputs(), strict=True):
        assert (a.name, a.type) == (b.name, b.type)
    assert ours.get_inputs()[0].shape == theirs.get_inputs()[0].shape == [2, 3, "height", None]
    for name in vars(ours.get_modelmeta()):
        assert getattr(ours.get_modelmeta(), name) == getattr(theirs.get_modelmeta(), name)
    assert ours.get_providers() == ort.get_available_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize(
    ("feeds", "error", "message"),
    [
        ({"image": X}, ValueError, "no input 'image'"),
        ({}, ValueError, "'x' is missing"),
        ({"x": X[0]}, ValueError, "'x' has 3 dimensions"),
        ({"x": X[:, :2]}, ValueError, "'x' has size 2 along axis 1, but the model takes 3"),
        ({"x": X.astype(float)}, TypeError, "'x' has dtype float64, but the model takes float32"),
        ({"x": [[1], [2, 3]]}, ValueError, "'x' is a list that makes no array"),
        ({"x": None}, TypeError, "'x' must be a NumPy array"),
        ({"x": np.ma.masked_less(X, 0)}, TypeError, "'x' is a masked array"),
        ([X], TypeError, "must be a dict"),
        ({"x": X[:, :, :0]}, ort.ModelError, "node"),
    ],
)
def test_a_bad_feed_is_named(session, feeds, error, message):
    with pytest.raises(error, match=message):
        session.run(None, feeds)


def test_outputs_by_name():
    s = Sketch()
    first, second = s.Neg(s.input("x", (2,))), s.Abs("x")
    session = ort.InferenceSession(s.model(first, second))
    assert [each.tolist() for each in session.run([second, first], {"x": [1, -2]})] == [[1, 2], [-1, 2]]
    with pytest.raises(ValueError, match="no output 'y'"):
        session.run(["y"], {"x": [1, -2]})


def test_a_feed_may_lie_in_memory_in_any_way(session):
    unaligned = np.frombuffer(b"\0" + X.tobytes(), X.dtype, offset=1).reshape(X.shape)
    backwards, spaced = X[:, ::-1, ::-1].copy()[:, ::-1, ::-1], np.repeat(X, 2, 3)[..., ::2]
    for x in unaligned, backwards, spaced, np.asfortranarray(X), X.astype(">f4"), X.tolist():
        assert_close(session.run(None, {"x": x}), session.run(None, {"x": X}))


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_a_result_is_the_callers_own(size):
    s = Sketch()
    y = s.Relu(s.input("x", (size,)))
    session = ort.InferenceSession(s.model("x", y, s.Identity(y), s.Shape(y), s.Neg(normal(3)), s.Reshape("x", [-1])))
    x = normal(size)
    results = session.run(None, {"x": x})
    expected = [each.copy() for each in results]
    for _ in range(4):
        for each in session.run(None, {"x": -x}):
            each[...] = 7
    assert_close(results + session.run(None, {"x": x}), expected * 2, 0)
    arrays = [x, *results]
    assert not any(np.shares_memory(a, b) for place, a in enumerate(arrays) for b in arrays[:place])


def test_settings():
    options = ort.SessionOptions()
    options.graph_optimization_level, options.enable_cpu_mem_arena = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, False
    options.add_free_dimension_override_by_name("h", 8)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    results = []
    for options.intra_op_num_threads in 1, 3:
        session = ort.InferenceSession(MODEL, options)
        results += session.run(None, {"x": normal(2, 3, 8, 500)}, ort.RunOptions())
    np.testing.assert_array_equal(*results)
    assert session.get_inputs()[0].shape == ["n", 3, 8, "w"]
    with pytest.raises(AttributeError):
        options.intra_op_threads = 2
    with pytest.warns(UserWarning, match="CUDAExecutionProvider is not available"):
        ort.InferenceSession(MODEL, providers=[("CUDAExecutionProvider", {}), "CPUExecutionProvider"])


@pytest.mark.parametrize(
    "setting",
    [
        {"intra_op_num_threads": -1},
        {"precision": "int8"},
        {"enable_profiling": True},
        {"optimized_model_filepath": "a"},
    ],
)
def test_a_setting_that_cannot_be_honoured_is_an_error(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        ort.InferenceSession(MODEL, ort.SessionOptions(**setting))


def test_denormal_weights_count_unless_asked():
    s, options, x = Sketch(), ort.SessionOptions(), np.full((1, 4, 5, 5), 1e30, np.float32)
    model = s.model(s.Conv(s.input("x", x.shape), np.full((8, 4, 1, 1), 1e-40, np.float32)))
    np.testing.assert_allclose(ort.InferenceSession(model, options).run(None, {"x": x})[0], 4e-10, rtol=1e-4)
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    assert not ort.InferenceSession(model, options).run(None, {"x": x})[0].any()


def test_threads_share_a_session_while_it_plans():
    session, theirs = ort.InferenceSession(MODEL), runtime_session(MODEL)
    all_feeds = [{"x": normal(1, 3, 20, 30 + number % 23, seed=number)} for number in range(120)]
    with ThreadPoolExecutor(6) as pool:
        for feeds, results in zip(all_feeds, pool.map(lambda feeds: session.run(None, feeds), all_feeds), strict=True):
            assert_close(results, theirs.run(None, feeds))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_runs_old_and_new_sizes(session):
    all_feeds = [{"x": normal(1, 3, 200, width)} for width in (200, 210)]
    session.run(None, all_feeds[0])
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    worker = context.Process(target=lambda: results.put([session.run(None, feeds)[0] for feeds in all_feeds]))
    worker.start()
    assert_close(results.get(timeout=60), [session.run(None, feeds)[0] for feeds in all_feeds], 0)
    worker.join()


def test_weights_are_packed_once_and_programs_stay_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 50)
    session, sizes = ort.InferenceSession(MODEL), []
    for width in range(100, 500):
        session.run(None, {"x": np.zeros((1, 3, 12, width), np.float32)})
        sizes.append((session._weights.memory.nbytes, len(session._weights.numbered.layouts)))
    assert sizes[20] == sizes[-1]
    assert len(cache._entries) <= 50


def test_a_session_that_is_dropped_frees_its_weights():
    s = Sketch()
    y = s.Conv(s.input("x", (1, 3, 8, "w")), normal(8, 3, 1, 1))
    session = ort.InferenceSession(s.model(s.Add(y, s.Slice(normal(500), [0], s.Shape(y, start=3)))))
    for width in range(20, 30):
        session.run(None, {"x": normal(1, 3, 8, width)})
    constants = session._runners[frozenset()].graph.constants
    references = [weakref.ref(session._weights.memory), weakref.ref(constants["c0"]), weakref.ref(constants["c1"])]
    del session, constants
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_explain_lists_steps_and_what_numpy_runs():
    s = Sketch()
    y = s.ArgMax(s.Relu(s.Conv(s.input("x", (1, 3, 8, 10)), normal(8, 3, 3, 3))), axis=1)
    explanation = ort.InferenceSession(s.model(y)).explain({"x": X})
    steps = [(step.operators, step.reason) for step in explanation[1:-1]]
    assert steps == [(("Conv", "Relu"), ""), (("ArgMax",), "no kernel for this operator")]
    assert explanation[1].seconds > 0 < explanation[1].floor
    assert "left to NumPy" in str(explanation)


def test_the_explain_command(tmp_path, capsys):
    (path := tmp_path / "model.onnx").write_bytes(MODEL)
    assert _cli.main(["explain", str(path), "--shape", "x=2x3x8x10"]) == 0
    assert "2x24x8x10" in capsys.readouterr().out
    assert _cli.main(["explain", str(path)]) == 2
    assert "--shape x=" in capsys.readouterr().err


@pytest.mark.slow
def test_it_imports_no_framework_and_not_the_reference(tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL)
    script = """
import sys, numpy, slidewin.onnx
slidewin.onnx.InferenceSession("model.onnx").run(None, {"x": numpy.ones((1, 3, 8, 8), "f")})
print({"torch", "onnxruntime", "onnx.reference"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "set()\n"
