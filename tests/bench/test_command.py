"""The command, end to end on tiny cases. Nothing here asserts on speed."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import slidewin
from slidewin import _cli
from slidewin._bench import floor

pytestmark = pytest.mark.slow

RUNTIMES = {name for name in ("onnxruntime", "openvino") if find_spec(name)}
OWN = "--shape 1x2x8x8 --kernel 2"

# Each case, and the runtimes that have its operator.
CASES = {
    "max_pool --shape 2x16x10x12 --kernel 3 --stride 2 --padding 1x0 --options ceil_mode": RUNTIMES,
    "max_pool --shape 2x3x5x5 --kernel 2 --stride 2 --padding 1 --options ceil_mode": RUNTIMES,
    "max_pool --shape 2x3x31 --kernel 3 --options dilation=2": RUNTIMES,
    "max_pool --shape 2x3x9x8 --kernel 3 --stride 2 --padding 1 --options return_indices": set(),
    "min_pool --shape 1x3x9x8 --kernel 2": set(),
    "avg_pool --shape 1x5x4x6x7 --kernel 3 --stride 1 --padding 1 --options count_include_pad=False": RUNTIMES,
    "lp_pool --shape 1x3x9x8 --kernel 3 --stride 2 --options p=3": RUNTIMES - {"openvino"},
    "adaptive_avg_pool --shape 2x16x7x7 --kernel 1": RUNTIMES,
    "adaptive_avg_pool --shape 2x3x12x6 --kernel 3": RUNTIMES,
    "adaptive_max_pool --shape 2x3x11x9 --kernel 4": RUNTIMES - {"onnxruntime"},
    "max_unpool --shape 2x3x4x5 --kernel 8x10": set(),
    "depthwise_conv --shape 2x16x9x8 --kernel 2x3 --padding 1 --options bias activation=silu": RUNTIMES,
    "depthwise_conv --shape 2x3x20 --kernel 4 --stride 2 --options multiplier=2 dilation=2 activation=relu6": RUNTIMES,
    "depthwise_conv --shape 2x8x6x6 --kernel 3 --options channels=2:5": set(),
    "depthwise_conv --shape 2x16x9x8 --kernel 3 --options bias activation=gelu": RUNTIMES,
    "conv --shape 2x5x9x8 --kernel 1 --options out=19": RUNTIMES,
    "conv --shape 1x6x9x8 --kernel 3x2 --stride 2 --padding 1 --options out=4 groups=2 bias activation=relu": RUNTIMES,
    "conv --shape 2x3x20 --kernel 4 --options out=5 dilation=2": RUNTIMES,
    "conv_transpose --shape 2x4x5x6 --kernel 3 --stride 2 --padding 1 --options out=3 output_padding=1x0": RUNTIMES,
    "conv_transpose --shape 2x4x9 --kernel 2 --stride 3 --options out=6 groups=2 output_padding=2 bias": RUNTIMES,
    "conv_transpose --shape 1x3x3x4x5 --kernel 2 --padding 1 --options groups=3 dilation=2": RUNTIMES,
}


@pytest.mark.parametrize("case", CASES)
def test_every_peer_computes_the_same(bench, case):
    status, rows, _ = bench(f"--op {case}")
    assert [row.get("notes") for row in rows] == [None, None]
    assert status == 0
    for row in rows:
        assert row["seconds"].keys() - {"multiply"} == {"slidewin", "slidewin out=", "torch", "copy", *CASES[case]}
        assert ("multiply" in row["seconds"]) == ("conv" in case)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("how", ["--numpy", "--pass backward both"])
def test_arrays_and_gradients_are_checked_and_timed(bench, case, how):
    status, rows, _ = bench(f"--op {case} {how} --layout last --peers torch")
    assert not any(row.get("notes") for row in rows)
    assert status == 0
    assert {"torch" in row["seconds"] for row in rows} == {how != "--numpy"}


@pytest.mark.parametrize(
    ("case", "peer", "module"),
    [
        ("max_pool --shape 1x1x40x50 --kernel 5x7 --padding 2x3", "opencv", "cv2"),
        ("avg_pool --shape 1x1x40x50 --kernel 5x7 --padding 2x3", "opencv", "cv2"),
        ("max_pool --shape 1x1x500 --kernel 15 --padding 7", "scipy", "scipy"),
    ],
)
def test_filters_compute_the_same(bench, case, peer, module):
    pytest.importorskip(module)
    _, rows, _ = bench(f"--op {case} --stride 1 --numpy --layout first --dtype float32 uint8 --peers {peer}")
    assert [(peer in row["seconds"], row.get("notes")) for row in rows] == [(True, None)] * 2


def test_dtypes_are_compared_with_float32(bench):
    status, rows, printed = bench(f"{OWN} --layout first --dtype float32 float16 bfloat16 --peers none")
    assert status == 0
    assert [row["bytes"] for row in rows] == [640, 320, 320]
    assert "vs float32" in printed.out and "PyTorch" not in printed.out
    assert printed.err.startswith("[1/1] own first forward")


@pytest.mark.parametrize("arguments", ["sweep -k sweep-0", "conv-sweep -k one-channel-0"])
def test_a_sweep_runs_both_passes(bench, arguments):
    status, rows, _ = bench(arguments)
    assert (status, [row["direction"] for row in rows]) == (0, ["forward", "backward"])


def test_the_drop_in_is_timed_only_where_it_takes_a_call(bench):
    status, rows, printed = bench("drop-in -k sweep-23 few-channels-2")
    assert (status, [(row["name"], row["direction"]) for row in rows]) == (
        0,
        [("few-channels-2", "forward"), ("few-channels-2", "both")],
    )
    assert set(rows[0]["seconds"]) == {"torch", "slidewin"}
    assert "left to PyTorch" in printed.err


@pytest.mark.parametrize("how", ["", "--numpy"])
@pytest.mark.parametrize("error", [1e-3, np.nan])
@pytest.mark.parametrize("op", ["max_pool", "avg_pool", "conv", "conv_transpose"])
def test_one_wrong_element_is_not_timed(bench, monkeypatch, op, error, how):
    right = getattr(slidewin, op)

    def wrong(*arguments, **keywords):
        y = right(*arguments, **keywords)
        y[-1, -1, -1, -1] += error
        return y

    monkeypatch.setattr(slidewin, op, wrong)
    status, rows, printed = bench(f"--op {op} {OWN} {how}")
    assert status == 1
    assert not any("seconds" in row for row in rows)
    assert "wrong: result 0 is off by" in printed.out


@pytest.mark.parametrize("op", ["depthwise_conv", "conv", "conv_transpose"])
def test_a_wrong_gradient_is_not_timed(bench, monkeypatch, op):
    right = getattr(slidewin, op)
    monkeypatch.setattr(slidewin, op, lambda x, w, **keywords: right(x, 2 * w - w.detach(), **keywords))
    status, _, printed = bench(f"--op {op} {OWN} --pass both")
    assert status == 1
    assert "wrong: result 2 is off by" in printed.out


def test_a_case_that_pytorch_refuses_points_to_numpy(bench):
    status, _, printed = bench(f"{OWN} --padding 2")
    assert status == 1 and "--numpy" in printed.out
    assert bench(f"{OWN} --padding 2 --numpy --peers none")[0] == 0


def test_a_model_is_timed_by_operator(bench, monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.setattr("slidewin._bench.networks.drop_in._PROFILES", 1)
    status, (row,), printed = bench("--model shufflenet_v2_x0_5")
    assert status == 0
    assert row["seconds"].keys() == {"torch", "slidewin"}
    assert row["operators"].keys() == {"max_pool2d", "depthwise convolution", "dense convolution", "norm", "the rest"}
    assert all(off > 0 and on > 0 for off, on in row["operators"].values())
    assert "speed-up" in printed.out


def test_streams_set_fresh_results_beside_out(bench):
    status, (row,), printed = bench("streams -k fresh-numpy-1")
    assert status == 0 and row["seconds"].keys() == {"slidewin", "slidewin out="}
    assert "times out=" in printed.out


def test_startup_runs_in_fresh_processes(bench):
    status, (row,), printed = bench("startup -k first-call")
    assert status == 0 and row["seconds"]["slidewin"] > 0
    assert "import and first call" in printed.out


@pytest.mark.parametrize("device", ["numpy", "cpu"])
@pytest.mark.parametrize("total", [8_000, 12_000_000])
def test_every_copy_moves_the_bytes_asked_for(device, total):
    for copy in floor.copies(total, device, threads=3):
        target = floor._buffers(device, 1 << (total // 8 - 1).bit_length())[1]
        target[:] = 0
        copy.call()
        assert 2 * 4 * float(target.sum()) == total


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shape 1x2x8x8", "needs --shape and --kernel"),
        ("--shape 8x8 --kernel 2", "must be NxC"),
        ("--shape 1x2x8x8 --kernel 9", "does not fit"),
        ("--shape 1x2x8x8 --kernel 2x2x2", "has 3 entries"),
        (f"{OWN} --options bias", "no option 'bias'"),
        (f"{OWN} --options ceil_mode=perhaps", "not a value"),
        (f"--op conv {OWN} --options out=0", "needs a positive out"),
        (f"--op conv {OWN} --options out=3 groups=2", "does not divide"),
        (f"--op conv {OWN} --options output_padding=1", "no option 'output_padding'"),
        (f"--op conv_transpose {OWN} --options output_padding=1", "below the stride"),
        (f"{OWN} --stride 0", "must be positive"),
        (f"--op lp_pool {OWN} --options p=0", "needs a positive p"),
        ("--op batch_norm", "needs --shape"),
        (f"--op batch_norm {OWN}", "has no window"),
        ("--op batch_norm --shape 8", "must be NxC"),
        ("--op batch_norm --shape 1x8 --options training", "more than one value per channel"),
        ("--op batch_norm --shape 2x8 --options activation=tanh", "tanh"),
        ("--op group_norm --shape 2x8", "needs a positive num_groups"),
        ("--op group_norm --shape 2x8 --options num_groups=3", "does not divide"),
        ("--op channel_shuffle --shape 2x8x3 --options groups=0", "needs a positive groups"),
        ("--op channel_shuffle --shape 2x8x3 --options groups=3", "does not divide"),
        ("--op pixel_shuffle --shape 2x8x3 --options factor=2", "NxCxHxW"),
        ("--op pixel_shuffle --shape 2x6x3x3 --options factor=2", "does not divide"),
        ("--op pixel_unshuffle --shape 2x8x4x3 --options factor=2", "does not divide"),
        (f"max {OWN}", "no other suite"),
        ("max -k nothing", "no case matches"),
        ("max --batch 2", "models suite"),
        ("large --pass both", "no gradients"),
        ("max --pass both --dtype uint8", "no gradients"),
        ("--chart leads.txt", "--chart"),
        ("--model no_such_net", "torchvision"),
    ],
)
def test_a_bad_request_is_refused_before_any_measurement(bench, arguments, message):
    status, rows, printed = bench(arguments)
    assert (status, rows) == (2, None)
    assert message in printed.err and "[1/" not in printed.err


def test_runs_with_only_numpy(tmp_path):
    absent = ["torch", "onnx", "onnxruntime", "openvino", "cv2", "scipy", "matplotlib"]
    script = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent})); runpy.run_module('slidewin')"
    arguments = f"bench --op depthwise_conv {OWN} --layout first --time 0.001 --json run.json".split()
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, check=True)
    (row,) = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert row["seconds"].keys() == {"slidewin", "slidewin out=", "copy", "multiply"}


def test_info_prepares_the_peers_and_describes_the_cpu(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("SLIDEWIN_CACHE_DIR", str(tmp_path))  # other workers add kernels to the shared one
    monkeypatch.delitem(sys.modules, "openvino_telemetry")
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    assert _cli.main(["info"]) == 0
    printed = capsys.readouterr().out
    assert all(fact in printed for fact in (slidewin.__version__, *_cli.describe_cpu().values()))
    assert os.environ["THP_MEM_ALLOC_ENABLE"] == os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    assert sys.modules["openvino_telemetry"] is None
