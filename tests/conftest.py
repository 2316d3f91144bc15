"""Keeps the tests out of the user's kernel cache. Workers and subprocesses inherit the one temporary directory."""

import os
import tempfile

import pytest

pytest.register_assert_rewrite("accuracy", "trials")


def pytest_addoption(parser):
    parser.addoption("--graphs", metavar="FIRST:END", help="the seeds of the back end's random graphs")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        return
    directory = tempfile.TemporaryDirectory(prefix="slidewin-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(directory.cleanup)
    os.environ["SLIDEWIN_CACHE_DIR"] = directory.name


@pytest.fixture(params=["as planned", "small tiles", "sliding", "histogram or network"])
def any_statistics_plan(request, monkeypatch):
    """Runs a test with each of the kernels for ranks that can serve it, and with many tiles."""
    from slidewin._core import cache
    from slidewin._cpu.statistics import lowering, tile_search

    if request.param == "sliding":
        monkeypatch.setattr(lowering, "plan_histogram", lambda *_: None)
        monkeypatch.setattr(lowering.network, "plan_network", lambda *_: None)
    elif request.param != "as planned":
        plan_sliding = lowering.plan_sliding
        monkeypatch.setattr(lowering, "_OUTPUTS_PER_SQUARED_TAP", 0)
        monkeypatch.setattr(lowering.network, "MOST_TAPS", 40)
        if request.param == "small tiles":
            monkeypatch.setattr(tile_search, "_searched", tile_search._Search.best)
            monkeypatch.setattr(tile_search, "_MOST_BYTES", 0)
        else:
            monkeypatch.setattr(lowering, "plan_sliding", lambda *given: plan_sliding(*given)._replace(cycles=1e12))
    cache.clear()
    request.addfinalizer(cache.clear)
    return request.param


@pytest.fixture
def pairs(request, monkeypatch):
    """Multiplies bfloat16 in pairs, by the expansion if this CPU has no instruction. Lists the planned kernels."""
    from slidewin._core import cache
    from slidewin._cpu import lowering
    from slidewin._cpu.jit import CpuProgram
    from slidewin._runtime.machine import host_target
    from slidewin.onnx import _weights
    from slidewin.torch._backend import layer_rules, region
    from slidewin.torch._dropin import thresholds

    host, plans, launch = host_target(), [], CpuProgram.launch
    target = host._replace(multiplies_pairs=True, features=host.features.replace("+amx-", "-amx-"))
    for module in lowering, _weights, layer_rules, region, thresholds:
        monkeypatch.setattr(module, "host_target", lambda: target)
    monkeypatch.setattr(CpuProgram, "launch", lambda self, plan, *rest: plans.append(plan) or launch(self, plan, *rest))
    cache.clear()
    request.addfinalizer(cache.clear)
    return plans


@pytest.fixture
def spread_plans(request, monkeypatch):
    """Gives `spread` every gradient of a pool that it can serve, and lists the schedules that are planned."""
    from slidewin._core import cache
    from slidewin._cpu.window.pool import choice
    from slidewin._cpu.window.pool.spread_plan import SpreadPlan

    schedules, kernel_plan = [], SpreadPlan.kernel_plan

    def listing(self):
        plan = kernel_plan(self)
        schedules.append(plan.schedule)
        return plan

    monkeypatch.setattr(SpreadPlan, "cycles", 0.0)
    monkeypatch.setattr(SpreadPlan, "kernel_plan", listing)
    monkeypatch.setattr(choice, "_has_large_cells", lambda target, problem: True)
    cache.clear()
    request.addfinalizer(cache.clear)
    return schedules
