"""Timing by graph replay: its arithmetic against a scripted device, and the whole command on a real one."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from slidewin._bench import gpu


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

    def current_stream(self):
        return "side stream"

    @contextmanager
    def graph(self, graph, stream):
        self.capture = graph
        yield
        self.capture = None


@pytest.mark.parametrize("milliseconds", [0.002, 0.3, 40])
def test_a_replay_gives_the_time_of_one_call(monkeypatch, milliseconds):
    device = ScriptedDevice()
    monkeypatch.setattr(gpu, "torch", SimpleNamespace(cuda=device))
    stopwatch = gpu.replay_stopwatch(lambda: device.kernel(milliseconds))
    assert stopwatch() == pytest.approx(milliseconds / 1000)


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
