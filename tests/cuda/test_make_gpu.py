"""The whole path of `make gpu`, on the stand-in and with one small case."""

import importlib
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")
pytest.importorskip("triton", reason="the CUDA kernels need Triton")

import torch
import triton

from slidewin._bench import machine, suites
from slidewin._bench.case import parse_case
from slidewin._bench.results import Results
from slidewin._bench.trial import Storage

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("stand_in", "public")]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("gpu")


@pytest.fixture
def command(script, monkeypatch, tmp_path):
    """Runs the script on a small case, and returns its exit status and its file."""
    small = parse_case("small", "depthwise_conv", "1x4x8", "3", "1", "1", "")
    monkeypatch.setattr(script, "cases", lambda: [small])
    monkeypatch.setitem(suites.SUITES, "workloads", suites.SUITES["workloads"]._replace(cases=lambda request: [small]))
    monkeypatch.setattr(machine, "cuda_obstacle", lambda: None)
    monkeypatch.setattr("slidewin._bench.peers.keep_freed_memory", lambda: None)
    backends = SimpleNamespace(cudnn=SimpleNamespace())  # PyTorch's own test helpers freeze the real flags
    monkeypatch.setattr("slidewin._bench.gpu.torch", SimpleNamespace(cuda=torch.cuda, backends=backends))
    adopt = Storage.adopt
    monkeypatch.setattr(Storage, "adopt", lambda self, *values: adopt(Storage("cpu", self.layout), *values))

    def run(*arguments):
        status = script.main(["--json", str(tmp_path / "gpu.json"), *arguments])
        return status, Results.load(tmp_path / "gpu.json")

    return run


def test_it_covers_the_table_and_the_pools(script):
    names = [case.name for case in script.cases()]
    assert names[:14] == [f"table-{number}" for number in range(14)]
    assert {"resnet-stem-128", "poolformer"} < set(names)


def test_it_tests_compiles_and_times(command, monkeypatch):
    compiled_late = []
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda cache_hit, **_: compiled_late.append(not cache_hit)
    )
    status, results = command("--tests", "test_temporaries_lie_apart")
    assert status == 0
    assert (
        results.remarks[0].startswith("1 tests passed and 0 failed") and results.remarks[-1] == "8 of 8 cases were run."
    )
    assert len({(row.layout, row.dtype, row.direction) for row in results.rows}) == 8
    assert all(row.seconds.keys() == row.launch.keys() == {"slidewin", "torch", "copy"} for row in results.rows)
    assert compiled_late and not any(compiled_late)


def test_it_says_what_the_time_limit_cut_short(command):
    status, results = command("--seconds", "0")
    assert (status, results.rows) == (1, [])
    assert results.remarks == ["0 tests passed and 0 failed (their time ran out).", "0 of 8 cases were run."]
