"""The network suites, end to end on small models. Nothing here asserts on speed."""

import os
import platform

import pytest
import torch
from torch import nn

from onnx_models import small_network
from slidewin._bench import peers, suites
from slidewin._bench.bench import Worker
from slidewin._bench.networks import architectures, cases, costs, speed
from slidewin._bench.results import OURS, OURS_PROGRAM, OURS_SESSION, OURS_UNFROZEN
from slidewin.torch._backend import rules

SMALL = "--model squeezenet1_1 --batch 1"


@pytest.fixture
def tiny(monkeypatch):
    """Whatever its name, a network is a tiny one, and is measured in this process."""

    def build(name):
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
        return architectures.Architecture(nn.Sequential(*layers).eval(), (3, 12, 12))

    monkeypatch.setattr(architectures, "build", build)
    for name in ("networks", "zoo"):
        monkeypatch.setitem(suites.SUITES, name, suites.SUITES[name]._replace(runs_apart=False))


def test_networks_run_at_each_batch_size(bench, tiny):
    status, rows, printed = bench("networks --model resnet18 --batch 1 3 --peers torch")
    assert status == 0
    assert [row["what"] for row in rows] == ["batch 1", "batch 3"]
    assert all(row["seconds"].keys() == {OURS, OURS_PROGRAM, OURS_UNFROZEN, "torch"} for row in rows)
    assert "not frozen vs eager" in printed.out


@pytest.mark.slow
def test_a_network_also_runs_as_a_session(bench, tiny):
    status, (row,), printed = bench(f"networks {SMALL} --peers onnxruntime")
    assert status == 0 and {OURS_SESSION, "onnxruntime"} <= row["seconds"].keys()
    assert "session vs best runtime" in printed.out


def test_an_onnx_file_is_checked_and_timed(bench, tiny, tmp_path, monkeypatch):
    (path := tmp_path / "small.onnx").write_bytes(small_network().SerializeToString())
    status, (row,), printed = bench(f"--model {path} --shape x=2x3x9x10 --peers onnxruntime")
    assert (status, row["name"], row["what"], set(row["seconds"])) == (0, "small", "2x3x9x10", {OURS, "onnxruntime"})
    assert "ONNX files as sessions" in printed.out
    monkeypatch.setattr("slidewin.onnx.InferenceSession.run", lambda *_: [torch.zeros(2, 20, 10).numpy()])
    status, _, printed = bench(f"--model {path} --shape 2x3x9x10 --peers none")
    assert status == 1 and "off by 1 of its norm" in printed.out


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="memory is read from /proc")
def test_the_costs_of_an_onnx_file(bench, tmp_path, monkeypatch):
    monkeypatch.setattr("slidewin._bench.networks.sessions._STARTS", 1)
    (path := tmp_path / "small.onnx").write_bytes(small_network().SerializeToString())
    status, (start, sizes), printed = bench(f"network-costs --model {path} --shape x=1x3x8x24")
    assert status == 0 and start["seconds"].keys() == {OURS, "onnxruntime", cases.EMPTY_CACHE}
    assert min(start["memory"].values()) > 1 << 20 and len(sizes["seconds"]) == 4
    assert "first result" in printed.out and "lead in the later half" in printed.out


@pytest.mark.parametrize("wrong_if_frozen", [True, False])
def test_a_wrong_network_is_not_timed(bench, tiny, monkeypatch, wrong_if_frozen):
    def compiled(model, freeze):
        return (lambda x: 1.01 * model(x)) if freeze == wrong_if_frozen else model

    monkeypatch.setattr(speed, "compiled", compiled)
    status, (row,), printed = bench(f"networks {SMALL} --peers none")
    assert status == 1 and "seconds" not in row
    assert "off by 0.01 of its norm" in printed.out and ("not frozen," in printed.out) != wrong_if_frozen


@pytest.mark.slow
def test_a_training_step_is_checked_and_meets_eager_in_both_layouts(bench, tiny, monkeypatch):
    status, (row,), printed = bench(f"networks {SMALL} --pass both --peers torch")
    assert (status, set(row["seconds"])) == (0, {"slidewin", "torch", cases.EAGER_LAST})
    assert "A training step" in printed.out
    monkeypatch.setitem(rules.RULES, torch.ops.aten.threshold_backward.default, lambda site, dy, *_: dy)
    status, (row,), _ = bench(f"networks {SMALL} --pass both --peers none")
    assert status == 1
    assert "the gradient is off" in row["notes"]["slidewin"]


@pytest.mark.slow
def test_every_peer_computes_the_same_network(bench, tiny):
    status, (row,), _ = bench(f"networks {SMALL} --peers all")
    assert (status, row.get("notes")) == (0, None)
    assert row["seconds"].keys() >= set(filter(peers.installed, cases.PEER_TITLES))


def test_the_zoo_takes_a_kind_and_gives_the_share_left(bench, tiny):
    status, rows, _ = bench("zoo -k video")
    assert status == 0
    assert [row["name"] for row in rows] == list(cases.ZOO["video"])
    assert all(0 <= row["share_left"] <= 1 for row in rows)


@pytest.mark.slow
def test_bfloat16_is_raced_against_float32_and_judged_by_eagers_error(bench, tiny):
    status, (row,), _ = bench("bfloat16 --model resnet18 --peers torch")
    assert status == 0
    assert row["seconds"].keys() >= {"torch", "slidewin", "slidewin, float32"}
    assert row["errors"]["slidewin, float32"] < 1e-5 < row["errors"]["slidewin"]


def test_every_name_in_the_zoo_exists():
    pytest.importorskip("timm")
    for name in cases.KINDS:
        architectures.check_name(name)


@pytest.mark.slow
def test_a_crash_costs_only_its_job(bench, monkeypatch):
    class Crash:
        def __reduce__(self):
            return os._exit, (1,)

    call = Worker.call
    monkeypatch.setattr(Worker, "call", lambda self, method, number: call(self, method, number or Crash()))
    monkeypatch.setitem(suites.SUITES, "own", suites.SUITES["own"]._replace(runs_apart=True))
    status, (crashed, next_one), _ = bench("--shape 1x2x8x8 --kernel 2 --numpy --peers none")
    assert status == 1 and "crashed" in crashed["notes"]["slidewin"]
    assert next_one["seconds"]["slidewin"] > 0


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="memory is measured only with glibc")
def test_costs_come_from_fresh_processes(bench, monkeypatch):
    monkeypatch.setattr(costs, "SIZE_COUNTS", (0, 2, 4))
    status, (first_call, sizes, peak), _ = bench(f"network-costs {SMALL} --peers torch")
    assert status == 0
    assert first_call["seconds"].keys() == {"slidewin"}
    assert sizes["memory"].keys() == {"0", "2", "4"} and sizes["graphs"] >= 1
    assert peak["memory"].keys() == {"slidewin", "torch", "weights", "packed"}
    assert peak["memory"]["torch"] > torch.empty(64, 111, 111).nbytes  # the first layer's output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("networks --model no_such_net", "no_such_net"),
        ("networks --model raft_small", "pairs of frames"),
        ("zoo --pass both", "inference in float32"),
        ("networks --pass forward backward", "training steps"),
        ("zoo --dtype bfloat16", "inference in float32"),
        ("zoo --numpy", "needs PyTorch"),
        ("zoo -k nothing", "no case matches"),
        ("network-costs --layout last", "channels-first"),
        ("networks --compile", "models suite"),
    ],
)
def test_a_bad_request_for_networks_is_refused(bench, arguments, message):
    status, rows, printed = bench(arguments)
    assert (status, rows) == (2, None) and message in printed.err
