"""The CPUs' own instructions for products in bfloat16, and which CPUs use them."""

import ctypes
import platform
import re
import subprocess
from pathlib import Path

import pytest
import torch

import geometry
import pair_trials
import slidewin
from networks import check_products_in_bfloat16, run_networks_with
from slidewin._runtime import compiler
from slidewin._runtime.machine import TARGETS, described, host_target
from slidewin._runtime.system import Hardware
from slidewin.torch._backend import region
from targets.symbols import undefined_symbols

BF16 = Hardware(arm_features=("bf16",))
GRAVITON = described(TARGETS["neon"], BF16)
ZEN_4 = described(TARGETS["avx512"]._replace(cpu="znver4", features="+avx512bf16"), Hardware())


def test_which_cpus_multiply_in_pairs():
    assert GRAVITON.multiplies_pairs and ZEN_4.multiplies_pairs
    assert not any([described(target, Hardware()).multiplies_pairs for target in TARGETS.values()])
    assert not described(TARGETS["neon"]._replace(triple="arm64-apple-macosx11.0.0"), BF16).multiplies_pairs
    with_amx = described(TARGETS["avx512"]._replace(features="+avx512bf16,+amx-bf16"), Hardware())
    assert not with_amx.multiplies_pairs and with_amx.matrix_unit_types == ["bfloat16"]


@pytest.mark.emulated
def test_arms_instruction_under_qemu(emulate):
    plans = emulate(GRAVITON, "max")
    pair_trials.check_convolutions()
    assert pair_trials.in_pairs(plans) == {"correlate", "sum_products"}


@pytest.mark.emulated
def test_a_network_under_qemu(emulator_for, monkeypatch):
    plans = run_networks_with(monkeypatch, GRAVITON, emulator_for(GRAVITON, "max").run)
    check_products_in_bfloat16()
    assert pair_trials.in_pairs(plans) == {"correlate", "attend"}


@pytest.mark.emulated
def test_the_x86_instruction_in_a_trap(use_target, pairs, monkeypatch, tmp_path):
    host = host_target()
    if platform.system() != "Linux" or host.name != "avx512" or host.dot_of_pairs:
        pytest.skip("needs Linux, and AVX-512 without the instruction")
    source, built = Path(__file__).with_name("dot_pairs.c"), tmp_path / "dot_pairs.so"
    subprocess.run(["gcc", "-O2", "-mfma", "-shared", "-fPIC", source, "-o", built, "-lm"], check=True)
    emulator = ctypes.CDLL(built)
    target = host._replace(features=f"{host.features},+avx512bf16", multiplies_pairs=True)
    use_target(target)
    monkeypatch.setattr(region, "host_target", lambda: target)
    emulator.start()
    try:
        pair_trials.check_convolutions()
        check_products_in_bfloat16()
    finally:
        emulator.stop()
    assert ctypes.c_long.in_dll(emulator, "emulated").value > 10_000
    emulated = [plan for plan in pairs if plan.target.dot_of_pairs]
    assert pair_trials.in_pairs(emulated) == {"correlate", "sum_products", "attend"}


@pytest.mark.slow
@pytest.mark.parametrize(("target", "instruction"), [(ZEN_4, "vdpbf16ps"), (GRAVITON, "bfdot")], ids=["x86", "arm"])
def test_the_inner_loops_spill_no_vector(target, instruction, compile_only, channels_last):
    kernels = compile_only(target)
    shape, weight_shape, options = geometry.layer((2, 64, 28, 28), 128, (3, 3), channels_last, padding=1)
    x, weight = (torch.zeros(each, dtype=torch.bfloat16, requires_grad=True) for each in (shape, weight_shape))
    slidewin.conv(x, weight, **options).sum().backward()
    loops = []
    for source, arguments in kernels.items():
        assert undefined_symbols(compiler.compile_object(source, arguments)) == []
        assembly = compiler.target_machine(target).emit_assembly(compiler.build_module(source, arguments))
        loops += [block for block in re.split(r"\.LBB\w+:", assembly) if block.count(instruction) >= 16]
    assert len(loops) >= 2
    assert not [loop for loop in loops if re.search(r"zmm\d+, \d*\(%r[sb]p\)|st[rp]\s+q.*\[sp", loop)]


@pytest.fixture(params=[False, True], ids=["first", "last"])
def channels_last(request):
    return request.param
