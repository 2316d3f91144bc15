"""The description of the machine, from made-up systems, and what follows from it."""

import ctypes
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fresh
import slidewin
import slidewin.torch
from slidewin._arrays.tensors.threads import team_of_size
from slidewin._core import cache
from slidewin._cpu import lowering
from slidewin._runtime import compiler, openmp, system, worker
from slidewin._runtime.machine import TARGETS, described, host_target
from slidewin._runtime.system import Hardware
from slidewin._runtime.thread_pool import pool_team
from slidewin.torch._backend import partition
from slidewin.torch._dropin import thresholds

M2_PRO = {
    "hw.cachelinesize": 128,
    "hw.logicalcpu": 12,
    "hw.l2cachesize": 4 << 20,
    "hw.perflevel0.logicalcpu": 8,
    "hw.perflevel0.l2cachesize": 16 << 20,
    "hw.perflevel0.cpusperl2": 4,
    "hw.optional.arm.FEAT_LSE": 1,
    "hw.optional.arm.FEAT_BF16": 1,
}
INTEL_MAC = {"hw.cachelinesize": 64, "hw.logicalcpu": 16, "hw.l2cachesize": 256 << 10}


def core(number, size, sharers, siblings, capacity=None):
    second_level = {"level": 2, "size": size, "coherency_line_size": 64, "shared_cpu_map": sharers}
    files = {f"cache/index2/{name}": text for name, text in second_level.items()}
    files |= {"cache/index0/level": 1, "cache/index0/size": "48K", "topology/thread_siblings": siblings}
    return {f"cpu{number}/{name}": text for name, text in (files | {"cpu_capacity": capacity}).items() if text}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (core(0, "2048K", "01,00000001", "01,00000001"), Hardware(64, 2 << 20)),
        (core(0, "2048K", "f", "1"), Hardware(64, 512 << 10)),
        (
            core(0, "128K", "1", "1", 414) | core(1, "512K", "2", "2", 1024) | core(2, "256K", "4", "4", 900),
            Hardware(64, 512 << 10, frozenset([0])),
        ),
        ({"cpu0/cache/index2/level": 2, "cpufreq/boost": 1}, Hardware()),
        ({}, Hardware()),
    ],
    ids=["two threads a core", "four cores a cache", "big and little", "no sizes", "no files"],
)
def test_linux(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert system.on_linux(tmp_path) == expected


def test_macos():
    apple = system.on_macos(lambda name: M2_PRO.get(name, 0))
    assert apple == Hardware(128, 4 << 20, frozenset(range(8, 12)), ("lse", "bf16"))
    assert system.on_macos(lambda name: INTEL_MAC.get(name, 0)) == Hardware(64, 256 << 10)
    target = described(TARGETS["neon"], apple)
    assert (target.cache_bytes, target.line_bytes) == (2 << 20, 128)
    assert described(TARGETS["avx2"], Hardware(arm_features=("lse",))) == TARGETS["avx2"]


@pytest.mark.parametrize(("allowed", "cores"), [(range(8), 6), ([0, 1], 2), ([1, 2], 1)])
def test_efficiency_cores_count_only_alone(monkeypatch, allowed, cores):
    monkeypatch.setattr(system, "hardware", lambda: Hardware(slow_cores=frozenset([0, 1])))
    monkeypatch.setattr(system, "cpu_quotas", list)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    assert system.usable_cores() == cores


@pytest.mark.parametrize("features", [(), ("lse", "bf16")])
def test_arm_uses_the_atomics_that_it_has(features):
    target = described(TARGETS["neon"], Hardware(arm_features=features))
    module = compiler.build_module(compiler.Source(target, worker.work, None, ""), None)
    assert ("ldaddal" in compiler.target_machine(target).emit_assembly(module)) == bool(features)


@pytest.mark.parametrize("cache_bytes", [256 << 10, 2 << 20])
def test_other_caches_give_right_results(monkeypatch, cache_bytes):
    monkeypatch.setattr(lowering, "host_target", lambda: host_target()._replace(cache_bytes=cache_bytes))
    cache.clear()
    x, weight = torch.randn(2, 300, 30, 31), torch.randn(200, 300, 3, 3)
    expected = torch.nn.functional.conv2d(x.double(), weight.double())
    torch.testing.assert_close(slidewin.conv(x, weight).double(), expected, rtol=0, atol=1e-3)
    cache.clear()


@pytest.mark.parametrize("triple", ["arm64-apple-darwin", "aarch64-unknown-linux-gnu"])
def test_large_products_stay_with_pytorch_on_apple_silicon(monkeypatch, triple):
    for module in partition, thresholds:
        monkeypatch.setattr(module, "host_target", lambda: TARGETS["neon"]._replace(triple=triple))
    torch.compiler.reset()
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Linear(512, 8))
    steps = slidewin.torch.explain(model, torch.randn(256, 512))
    left = [step.shape for step in steps if step.operators == ("addmm",) and "matrix unit" in step.reason]
    assert left == [(256, 512)] * ("apple" in triple)
    with slidewin.torch.enabled():
        torch.nn.functional.conv2d(torch.randn(1, 512, 16, 17 + len(triple)), torch.randn(512, 512, 1, 1))
    assert any(record.ran for record in slidewin.torch.report()) == ("apple" not in triple)


def threads_by_cycles():
    team = team_of_size(16)
    return [team.threads_for(SimpleNamespace(tasks=64, cycles=cycles)) for cycles in (20_000, 100_000, 1_000_000)]


@pytest.mark.slow
@pytest.mark.skipif(not isinstance(team_of_size(2), openmp.OpenMpTeam), reason="needs PyTorch's OpenMP team")
def test_small_calls_do_not_wake_a_team_that_sleeps():
    quiet = dict.fromkeys(("GOMP_SPINCOUNT", "KMP_BLOCKTIME"))
    assert fresh.run(threads_by_cycles, OMP_WAIT_POLICY="active", **quiet) == [1, 16, 16]
    assert fresh.run(threads_by_cycles, OMP_WAIT_POLICY="PASSIVE", **quiet) == [1, 1, 16]


@pytest.mark.parametrize("milliseconds", [0, 200])
def test_llvms_runtime_is_asked_whether_it_sleeps(milliseconds):
    runtime = SimpleNamespace(kmp_get_blocktime=ctypes.CFUNCTYPE(ctypes.c_int)(lambda: milliseconds))
    assert openmp.sleeps_at_once(runtime) == (milliseconds == 0)


def test_a_call_takes_only_the_threads_that_repay_it():
    sizes = [(64, 50_000), (64, 200_000), (3, 10**9), (10**4, 10**9)]
    assert [pool_team(32).threads_for(SimpleNamespace(tasks=tasks, cycles=cycles)) for tasks, cycles in sizes] == [
        1,
        5,
        3,
        32,
    ]


def test_each_number_of_threads_has_its_own_plan(monkeypatch):
    planned, lower = [], lowering.CpuProgram
    monkeypatch.setattr(
        lowering, "CpuProgram", lambda target, *others: planned.append(target.threads) or lower(target, *others)
    )
    x, before = np.ones((41, 43), np.float32), (slidewin.get_num_threads(), torch.get_num_threads())
    cache.clear()
    for threads in 3, 5, 3, 5:
        slidewin.set_num_threads(threads), torch.set_num_threads(threads + 1)
        for _ in range(3):
            slidewin.max_pool(x, 3), slidewin.max_pool(torch.from_numpy(x), 3)
    slidewin.set_num_threads(before[0]), torch.set_num_threads(before[1])
    assert planned == [3, 4, 5, 6]
