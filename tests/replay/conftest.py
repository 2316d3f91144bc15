"""Holds every replay to what the planner itself gives."""

from collections import Counter
from functools import cache

import pytest

from slidewin._core import cache as programs
from slidewin._core.recording import calls, replay
from slidewin._runtime import claims, compiler, executable, worker


@pytest.fixture
def replays(monkeypatch):
    """Counts the calls that were "replayed" and "planned", and the recordings that were "kept" and "dropped".

    A pattern records as soon as it can, and as often as it needs to.
    """
    counts, planned, checked_path = Counter(), replay.Pattern.planned, replay._checked_path

    def compared(pattern, plan, sizes):
        runs = []
        result = planned(pattern, lambda sizes: runs.append(sizes) or plan(sizes), sizes)
        counts["planned" if runs else "replayed"] += 1
        if not runs and not calls.under_way and result != plan(sizes):
            counts["wrong"] += 1
        return result

    def counted(*arguments):
        path = checked_path(*arguments)
        counts["kept" if path else "dropped"] += 1
        return path

    monkeypatch.setattr(replay.Pattern, "planned", compared)
    monkeypatch.setattr(replay.Pattern, "replayed", lambda pattern, sizes: None)  # the shortcut has no plan to compare
    monkeypatch.setattr(replay, "_checked_path", counted)
    monkeypatch.setattr(replay, "_PLANS_BEFORE_RECORDING", 1)
    monkeypatch.setattr(replay, "_RECORDING_COST", 0)
    monkeypatch.setattr(replay.Pattern, "_has_missed", lambda pattern, place: True)
    programs.clear()
    yield counts
    programs.clear()
    assert not counts["wrong"]


@pytest.fixture
def no_kernels(monkeypatch):
    """Nothing is compiled or run, so that thousands of plans can be tried. Each source has an address of its own."""

    class Unloaded:
        def __init__(self, source):
            self.source, self.address = source, id(self)

    compiler.load_routine(worker.work), compiler.load_routine(claims.claim)
    kernel_for = cache(Unloaded)
    monkeypatch.setattr(compiler, "load", lambda source, arguments: kernel_for(source))
    monkeypatch.setattr(executable.Executable, "run", lambda *_: 0)
    yield
    programs.clear()
