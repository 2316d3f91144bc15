"""enable, disable, enabled and report."""

import itertools
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("torch")

import torch
from torch.nn import functional as F

import fresh
import slidewin.torch
from dropin.on_and_off import TRAINING, Block, assert_same_on_and_off, images, output_and_gradients, ran, reasons
from slidewin._arrays.tensors import versions
from slidewin.torch import Record
from slidewin.torch._dropin import abi, dispatch, formats, overrides


def small_pool():
    return F.max_pool2d(torch.ones(1, 1, 4, 4), 2)


def dispatch_tables():
    return [torch._C._dispatch_dump_table(override.operator.name()) for override in overrides.OVERRIDES]


def test_a_model_runs_on_our_kernels_forward_and_backward():
    model, x = Block(), images()
    assert_same_on_and_off(lambda: output_and_gradients(model, x))
    assert ran() == TRAINING
    assert not reasons()


@pytest.mark.filterwarnings("error")
def test_repeated_enables_and_one_disable_leave_no_trace():
    model = Block()
    tables, pickled = dispatch_tables(), pickle.dumps(model.pool)
    for settings in [{}, {}, {"force": True, "cuda": True}]:
        slidewin.torch.enable(**settings)
    model(images())
    assert dispatch_tables() != tables
    assert pickle.dumps(model.pool) == pickled
    slidewin.torch.disable()
    records = slidewin.torch.report()
    model(images())
    assert dispatch_tables() == tables
    assert slidewin.torch.report() == records


@pytest.mark.parametrize("cuda", [None, False, True])
def test_cuda_is_opt_in(cuda):
    def cuda_entries():
        return [line for line in torch._C._dispatch_dump_table("aten::_convolution").split("\n") if "CUDA:" in line]

    before = cuda_entries()
    slidewin.torch.enable(cuda=cuda)
    assert (cuda_entries() != before) == (bool(cuda) and torch.backends.cuda.is_built())


def test_norms_and_shuffles_keep_pytorchs_cuda_kernels():
    def cuda_entries():
        names = "native_batch_norm", "native_group_norm_backward", "channel_shuffle", "pixel_shuffle"
        tables = "".join(torch._C._dispatch_dump_table(f"aten::{name}") for name in names)
        return [line for line in tables.split("\n") if line.startswith("CUDA:")]

    before = cuda_entries()
    slidewin.torch.enable(cuda=True)
    assert cuda_entries() == before


def test_enabled_restores_the_earlier_settings_even_after_an_error():
    slidewin.torch.enable()
    with pytest.raises(KeyError), slidewin.torch.enabled(force=True):
        small_pool()
        raise KeyError
    small_pool()
    assert slidewin.torch.report()[:2] == [
        Record("max_pool2d", True, "", 1),
        Record("max_pool2d", False, "too small to gain", 1),
    ]


def test_the_report_counts_since_the_last_enable_and_prints_as_a_table():
    slidewin.torch.enable(force=True)
    small_pool()
    slidewin.torch.enable(force=True)
    assert slidewin.torch.report() == []
    for _ in range(3):
        small_pool()
    F.avg_pool2d(torch.ones(1, 4, 4, dtype=torch.int64), 2)
    assert str(slidewin.torch.report()).splitlines() == [
        "op          calls  ran on    reason",
        "avg_pool2d      1  PyTorch   dtype int64",
        "max_pool2d      3  slidewin",
    ]


def test_a_large_call_needs_no_force():
    slidewin.torch.enable()
    F.max_pool2d(torch.ones(1, 64, 112, 112), 3, 2, 1)
    assert ran() == {"max_pool2d"}


def test_other_threads_are_covered():
    slidewin.torch.enable(force=True)
    thread = threading.Thread(target=small_pool)
    thread.start()
    thread.join()
    assert ran() == {"max_pool2d"}


def changed_schema(monkeypatch):
    changed = overrides.Override("avg_pool2d", lambda x, kernel_size: None)
    monkeypatch.setattr(overrides, "OVERRIDES", [changed])


def vanished_operator(monkeypatch):
    monkeypatch.setattr(overrides, "OVERRIDES", [overrides.Override("_vanished_pool2d", lambda x: None)])


def changed_layout(monkeypatch):
    monkeypatch.setattr(versions, "NEWEST_TESTED", (2, 0))
    monkeypatch.setattr(formats, "looks_channels_last", lambda x: False)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda monkeypatch: monkeypatch.setattr(torch, "__version__", "2.10.0"), r"2\.10\.0.*too old.*2\.11 to"),
        (lambda monkeypatch: monkeypatch.delattr(torch.library, "get_kernel"), "get_kernel"),
        (lambda monkeypatch: monkeypatch.delattr(torch._C, "_select_conv_backend"), "_select_conv_backend"),
        (lambda monkeypatch: monkeypatch.setattr(torch._C, "_ConvBackend", object), "Slow2d"),
        (vanished_operator, "_vanished_pool2d"),
        (changed_schema, "arguments of aten::avg_pool2d"),
        (changed_layout, "memory layout"),
    ],
)
def test_a_pytorch_that_does_not_fit_is_refused(monkeypatch, spoil, message):
    tables = dispatch_tables()
    with monkeypatch.context() as patch:
        spoil(patch)
        with pytest.raises(RuntimeError, match=message):
            slidewin.torch.enable()
    assert dispatch_tables() == tables


def test_new_settings_need_no_second_check(monkeypatch):
    slidewin.torch.enable()
    changed_schema(monkeypatch)
    slidewin.torch.enable(force=True)
    small_pool()
    assert ran() == {"max_pool2d"}


def test_settings_that_pytorch_refuses_leave_the_earlier_ones(monkeypatch):
    register = dispatch._Replacement.register

    def refusing(replacement, settings):
        if not settings.force and replacement.override.name == "_convolution":
            raise RuntimeError("refused")
        return register(replacement, settings)

    monkeypatch.setattr(dispatch._Replacement, "register", refusing)
    slidewin.torch.enable(force=True)
    small_pool()
    with pytest.raises(RuntimeError, match="refused"):
        slidewin.torch.enable()
    small_pool()
    assert slidewin.torch.report() == [Record("max_pool2d", True, "", 2)]


@pytest.mark.filterwarnings("ignore:slidewin cannot read the C")
def test_a_newer_pytorch_that_fits_is_accepted(monkeypatch):
    monkeypatch.setattr(versions, "NEWEST_TESTED", (2, 0))
    assert_same_on_and_off(small_pool)
    assert ran() == {"max_pool2d"}


def test_a_slow_change_of_layout_is_left_to_pytorch():
    x, weight = torch.randn(2, 8, 20, 20), torch.randn(8, 1, 3, 3).to(memory_format=torch.channels_last)
    with slidewin.torch.enabled():
        torch.conv2d(x, weight, groups=8)
        torch.conv2d(x.to(memory_format=torch.channels_last), weight, groups=8)
    assert {(record.ran, record.count) for record in slidewin.torch.report()} == {(True, 1), (False, 1)}
    assert any("layout" in record.reason for record in slidewin.torch.report())


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("forcing", range(3))
def test_blocks_that_overlap_end_in_any_order(order, forcing):
    """As those of several threads do. The latest that is still open decides."""

    def is_forced():
        before = [record for record in slidewin.torch.report() if record.ran]
        small_pool()
        return [record for record in slidewin.torch.report() if record.ran] != before

    tables, blocks = dispatch_tables(), [slidewin.torch.enabled(force=number == forcing) for number in range(3)]
    for block in blocks:
        block.__enter__()
    for step, number in enumerate(order):
        assert dispatch_tables() != tables
        assert is_forced() == (max(order[step:]) == forcing)
        blocks[number].__exit__(None, None, None)
    assert dispatch_tables() == tables


def switch_while_models_run(gates):
    if not gates:
        abi.is_known = lambda: False
    sys.setswitchinterval(1e-4)
    torch.set_num_threads(1)
    model, x, tables, done = Block(), images(), dispatch_tables(), threading.Event()
    expected = output_and_gradients(model, x)
    with slidewin.torch.enabled(force=True):
        output_and_gradients(model, x)

    def run_models():
        steps = 0
        while not done.is_set():
            torch.testing.assert_close(output_and_gradients(model, x), expected)
            steps += 1
        return steps

    def switch(force):
        for _ in range(60):
            with slidewin.torch.enabled(force=force):
                time.sleep(0.002)
            time.sleep(0.002)

    with ThreadPoolExecutor(4) as executor:
        runners = [executor.submit(run_models) for _ in range(2)]
        try:
            list(executor.map(switch, [True, False]))
        finally:
            done.set()
    return all(runner.result() for runner in runners) and dispatch_tables() == tables


@pytest.mark.slow
@pytest.mark.parametrize("gates", [True, False], ids=["gates", "python"])
def test_switching_while_models_run(gates):
    assert fresh.run(switch_while_models_run, gates)


def test_pooling_from_a_finalizer_at_exit():
    script = """if True:
        import torch, slidewin.torch
        class Late:
            def __del__(self, pool=torch.max_pool2d, x=torch.ones(1, 1, 4, 4), print=print):
                print(pool(x, [2, 2]).tolist())
        late = Late()
        slidewin.torch.enable(force=True)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=fresh.PATIENCE)
    assert (done.stdout, done.stderr) == ("[[[[1.0, 1.0], [1.0, 1.0]]]]\n", "")


def test_a_channels_last_pool_of_few_channels_is_taken():
    with slidewin.torch.enabled():
        torch.nn.functional.max_pool2d(torch.zeros(1, 3, 256, 256).contiguous(memory_format=torch.channels_last), 2)
    assert list(slidewin.torch.report()) == [Record("max_pool2d", True, "", 1)]


def test_calls_that_pytorch_runs_as_fast_as_a_copy_are_passed_on():
    def channels_last(*shape):
        return torch.ones(shape).to(memory_format=torch.channels_last)

    slidewin.torch.enable()
    F.adaptive_avg_pool2d(torch.ones(1, 16, 256, 256), 1)
    F.pixel_shuffle(channels_last(1, 256, 32, 32), 2)
    F.pixel_shuffle(channels_last(1, 64, 64, 64), 2)
    F.max_pool2d(channels_last(4, 64, 56, 56), 2, return_indices=True)
    F.adaptive_max_pool2d(torch.ones(1, 64, 56, 56, requires_grad=True), 1).sum().backward()
    assert {(record.op, record.reason): record.count for record in slidewin.torch.report()} == {
        ("adaptive_avg_pool2d", "PyTorch is as fast"): 1,
        ("pixel_shuffle", ""): 1,
        ("pixel_shuffle", "too small to gain"): 1,
        ("max_pool2d_with_indices", "too small to gain"): 1,
        ("adaptive_max_pool2d", ""): 1,
        ("adaptive_max_pool2d_backward", "too small to gain"): 1,
    }
