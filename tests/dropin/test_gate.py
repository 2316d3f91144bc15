"""Calls that PyTorch is to run go back to it without entering Python, and are counted all the same."""

import re
import sys

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import slidewin.torch
from slidewin._arrays.tensors import versions
from slidewin._runtime import compiler
from slidewin._runtime.machine import TARGETS
from slidewin.torch import Record
from slidewin.torch._dropin import abi, gate, kernel, thresholds

needs_gates = pytest.mark.skipif(not abi.is_known(), reason="this PyTorch has no gates")
expects_no_gates = pytest.mark.filterwarnings("ignore:slidewin cannot read the C")


@pytest.fixture(
    params=[pytest.param(True, marks=needs_gates), pytest.param(False, marks=expects_no_gates)], ids=["gates", "python"]
)
def with_and_without_gates(request, monkeypatch):
    monkeypatch.setattr(abi, "is_known", lambda: request.param)


def declined_calls():
    x = torch.ones(1, 4, 6, 6)
    return (
        F.conv2d(x, torch.ones(3, 4, 3, 3)),
        F.conv2d(x, torch.ones(4, 2, 3, 3), groups=2),
        F.adaptive_avg_pool2d(x, 1),
        F.batch_norm(x, torch.zeros(4), torch.ones(4)),
        F.group_norm(x, 2),
    )


def trips_through_python(function):
    files = []
    sys.setprofile(lambda frame, event, _: files.append(frame.f_code.co_filename) if event == "call" else None)
    try:
        function()
    finally:
        sys.setprofile(None)
    return sum(file == kernel.__file__ for file in files)


@needs_gates
def test_a_declined_call_enters_python_once():
    slidewin.torch.enable()
    declined_calls()
    assert trips_through_python(declined_calls) == 0
    assert trips_through_python(lambda: F.max_pool2d(torch.ones(1, 64, 30, 30), 3)) > 0


@needs_gates
def test_a_slot_passes_from_one_reason_to_another():
    """Among 1200 shapes, several pairs fall in the same one."""

    def pool(length, dtype):
        return lambda: F.avg_pool2d(torch.ones(1, 1, length, dtype=dtype), 1)

    slidewin.torch.enable()
    for dtype in (torch.int64, torch.float32):
        for length in range(1, 601):
            pool(length, dtype)()
            assert trips_through_python(pool(length, dtype)) == 0
    counts = {record.reason: record.count for record in slidewin.torch.report()}
    assert counts == {"dtype int64": 1200, "too small to gain": 1200}


@needs_gates
def test_a_small_norm_of_a_new_size_never_enters_python():
    def normalise(length, training):
        return lambda: F.batch_norm(torch.randn(2, 64, length), torch.zeros(64), torch.ones(64), training=training)

    slidewin.torch.enable()
    for training, least in [
        (False, thresholds.MIN_EVAL_BATCH_NORM_SIZE),
        (True, thresholds.MIN_TRAINING_BATCH_NORM_SIZE),
    ]:
        assert trips_through_python(normalise(least // 128 - 1, training)) == 0
        assert trips_through_python(normalise(least // 128, training)) > 0
    assert {record.reason: record.count for record in slidewin.torch.report()} == {"": 2, "too small to gain": 2}


def test_every_call_is_counted(with_and_without_gates):
    expected = declined_calls()
    for _ in range(2):
        slidewin.torch.enable()
        for _ in range(3):
            assert_close(declined_calls(), expected)
            slidewin.torch.report()
        declined_calls()
    slidewin.torch.disable()
    assert slidewin.torch.report() == [
        Record("adaptive_avg_pool2d", False, "too small to gain", 4),
        Record("convolution", False, "too small to gain", 8),
        Record("native_batch_norm", False, "too small to gain", 4),
        Record("native_group_norm", False, "too small to gain", 4),
    ]


def test_a_call_that_differs_from_a_declined_one_is_judged_afresh(with_and_without_gates):
    x = torch.ones(1, 8, 40, 40)
    slidewin.torch.enable()
    for _ in range(2):
        F.avg_pool2d(x, 2)
        F.avg_pool2d(x, 2, 1)
        F.avg_pool2d(x.long(), 2)
        F.avg_pool2d(x.repeat(3, 1, 1, 1), 2)
        F.avg_pool2d(x.contiguous(memory_format=torch.channels_last), 2, 1)
    assert {record.reason: record.count for record in slidewin.torch.report()} == {
        "": 4,
        "dtype int64": 2,
        "too small to gain": 4,
    }
    slidewin.torch.enable(force=True)
    F.avg_pool2d(x, 2)
    assert slidewin.torch.report() == [Record("avg_pool2d", True, "", 1)]


def test_a_call_is_judged_afresh_in_the_other_grad_mode(with_and_without_gates):
    x = torch.ones(1, 16, 64, 64, requires_grad=True)
    slidewin.torch.enable()
    for is_enabled in (True, False, True, False, True):
        with torch.set_grad_enabled(is_enabled):
            assert F.max_pool2d(x, 8).requires_grad == is_enabled
    counts = {record.reason: record.count for record in slidewin.torch.report() if record.op == "max_pool2d"}
    assert counts == {"": 2, "too small to gain": 3}


def test_calls_that_differ_only_in_a_float_are_told_apart(with_and_without_gates):
    x = torch.randn(2, 8, 4, 4)
    slidewin.torch.enable(force=True)
    for eps in (0.0, 0.0, 0.5, 0.0):
        torch.native_batch_norm(x, None, None, None, None, True, 0.1, eps)
    assert {record.ran: record.count for record in slidewin.torch.report()} == {True: 1, False: 3}


@pytest.mark.parametrize(
    "call", [lambda x: F.conv2d(x, torch.ones(3, 5, 3, 3)), lambda x: F.max_pool2d(x, 9)], ids=["dense", "pool"]
)
def test_pytorchs_errors_come_through_whole(with_and_without_gates, call):
    def message():
        with pytest.raises(RuntimeError) as caught:
            call(torch.ones(1, 4, 6, 6))
        return str(caught.value)

    expected = message()
    slidewin.torch.enable()
    assert message() == message() == expected


def test_enable_is_silent_even_if_pytorch_warns_always(capfd):
    torch.set_warn_always(True)
    try:
        slidewin.torch.enable()
        assert torch.is_warn_always_enabled()
    finally:
        torch.set_warn_always(False)
    assert capfd.readouterr().err == ""


@needs_gates
@pytest.mark.parametrize(("name", "jump"), [("neon", r"\bbr\s+x"), ("sse2", r"\bjmpq?\s+\*")])
def test_a_gate_leaves_by_a_jump_on_every_architecture(name, jump):
    module = compiler.build_module(compiler.Source(TARGETS[name], gate.gate, None, ""), None)
    assert re.search(jump, compiler.target_machine(TARGETS[name]).emit_assembly(module))


@needs_gates
@pytest.mark.parametrize(
    ("fact", "wrong"),
    [("VALUE_BYTES", 24), ("TAG_OFFSET", 0), ("INT", 4), ("DOUBLE", 2), ("LIST", 13), ("LIST_ITEMS_OFFSET", 8)],
)
def test_layouts_are_checked_before_a_gate_is_trusted(monkeypatch, request, fact, wrong):
    expected = declined_calls()
    monkeypatch.setattr(abi, fact, wrong)
    abi._passes_trial.cache_clear()
    request.addfinalizer(abi._passes_trial.cache_clear)
    with pytest.warns(RuntimeWarning, match="cannot read the C"):
        slidewin.torch.enable()
    assert_close(declined_calls(), expected)
    assert trips_through_python(declined_calls) > 0


@needs_gates
def test_a_missing_symbol_is_an_error_that_names_it(monkeypatch, request):
    monkeypatch.setattr(abi, "_NEW_LIBRARY", "aoti_torch_vanished")
    abi._passes_trial.cache_clear()
    request.addfinalizer(abi._passes_trial.cache_clear)
    with pytest.raises(RuntimeError, match=r"aoti_torch_vanished.*supports PyTorch 2\.11 to"):
        slidewin.torch.enable()


@needs_gates
def test_a_newer_pytorch_is_told_that_it_has_no_gates(monkeypatch):
    monkeypatch.setattr(versions, "NEWEST_TESTED", (2, 0))
    with pytest.warns(RuntimeWarning, match=re.escape(torch.__version__)) as caught:
        slidewin.torch.enable()
    assert [warning.filename for warning in caught if warning.category is RuntimeWarning] == [__file__]


def test_the_tested_versions_pass_the_trial():
    assert abi.is_known() == (sys.platform == "linux" and versions.version() <= versions.NEWEST_TESTED)
