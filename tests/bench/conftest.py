import json
import os
import sys

import pytest

import slidewin
from slidewin import _cli
from slidewin._bench import floor, peers, timing


@pytest.fixture(autouse=True)
def _leave_no_settings(monkeypatch):
    """The command sets thread counts, environment variables and the allocator for its whole process."""
    import torch

    environment, threads = dict(os.environ), (slidewin.get_num_threads(), torch.get_num_threads())
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    monkeypatch.setattr(peers, "keep_freed_memory", lambda: None)  # cannot be undone
    yield
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    slidewin.set_num_threads(threads[0])
    torch.set_num_threads(threads[1])


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch):
    """Runs `slidewin bench` in haste, and gives its exit status, its saved rows and what it printed."""
    monkeypatch.setattr(timing, "let_threads_sleep", lambda: None)
    monkeypatch.setattr(floor, "multiply_rate", lambda dtype, threads: 1e11)

    def run(arguments):
        path = tmp_path / "run.json"
        status = _cli.main(["bench", *arguments.split(), "--time", "1e-4", "--json", str(path)])
        return status, json.loads(path.read_text())["rows"] if path.exists() else None, capsys.readouterr()

    return run
