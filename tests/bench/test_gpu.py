"""Timing by graph replay: its arithmetic against a scripted device, and the whole command on a real one."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from slidewin._bench import gpu, machine
from slidewin._bench.trial import Storage


class ScriptedDevice:
    """As much of torch.cuda as the stopwatch uses. A kernel advances the clock, or joins the graph being captured."""

    def __init__(self):
        self.milliseconds, self.capture = 0.0, None

    def kernel(self, milliseconds):
        if self.capture is None:
            self.milliseconds += milliseconds
        else:
            self.capture.kernels.append(milliseconds)

    def Event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None, elapsed_time=lambda end: end.time - event.time)
        event.record = lambda: setattr(event, "time", self.milliseconds)
        return event

    def CUDAGraph(self):
        graph = SimpleNamespace(kernels=[], replay=lambda: self.kernel(sum(graph.kernels)))
        return graph

    def Stream(self):
        return "side stream"

    def set_stream(self, stream):
        self.current_stream = lambda: stream

    def synchronize(self):
        assert self.capture is None

    empty_cache = synchronize

    @contextmanager
    def graph(self, graph, stream):
        assert stream == "side stream"
        self.capture = graph
        yield
        self.capture = None


@pytest.fixture
def device(monkeypatch):
    device = ScriptedDevice()
    monkeypatch.setattr(gpu, "torch", SimpleNamespace(cuda=device, backends=SimpleNamespace(cudnn=SimpleNamespace())))
    return device


@pytest.mark.parametrize("milliseconds", [0.002, 0.3, 40])
def test_a_replay_gives_the_time_of_one_call(device, milliseconds):
    gpu.prepare()
    stopwatch = gpu.replay_stopwatch(lambda: device.kernel(milliseconds))
    assert stopwatch() == pytest.approx(milliseconds / 1000)


def test_the_command_runs_on_a_scripted_device(bench, device, monkeypatch):
    adopt = Storage.adopt
    monkeypatch.setattr(Storage, "adopt", lambda self, *values: adopt(Storage("cpu", self.layout), *values))
    monkeypatch.setattr(machine, "cuda_obstacle", lambda: None)
    monkeypatch.setattr(machine, "gpu", lambda: "a scripted device")
    case = "--op depthwise_conv --shape 2x4x9 --kernel 3 --layout last"
    status, rows, printed = bench(f"{case} --device cuda --dtype float32 float16 --pass forward backward --peers torch")
    assert (status, len(rows)) == (0, 4)
    assert all(row["seconds"].keys() == row["launch"].keys() == {"slidewin", "torch", "copy"} for row in rows)
    assert "on a scripted device" in printed.out and "launch cost" in printed.out


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_device_is_reported(bench):
    status, rows, printed = bench("--device cuda")
    assert (status, rows) == (2, None)
    assert "--device cuda" in printed.err


@pytest.mark.triton
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_every_pass_is_captured_and_timed(bench):
    with torch.cuda.stream(torch.cuda.current_stream()), torch.backends.cudnn.flags(enabled=True):
        status, rows, printed = bench(
            "--device cuda -k table-12 inception-14 --pass forward backward both --peers torch"
        )
    assert status == 0
    assert all(row["seconds"].keys() == row["launch"].keys() == {"slidewin", "torch", "copy"} for row in rows)
    assert "launch cost" in printed.out
