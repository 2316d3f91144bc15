"""What Windows asks of machine code and Wine does not, read from the assembly."""

import re

import pytest

from slidewin._runtime import compiler
from slidewin._runtime.machine import TARGETS

PAGE = 4096
X86 = TARGETS["avx2"]._replace(triple="x86_64-pc-windows-msvc")
ARM = TARGETS["neon"]._replace(triple="aarch64-pc-windows-msvc")
on_both = pytest.mark.parametrize("target", [X86, ARM], ids=["x86-64", "arm"])


def assembly_of(target, generator):
    module = compiler.build_module(compiler.Source(target, generator, None, ""), None)
    return compiler.target_machine(target).emit_assembly(module)


def calling_with_a_frame_of(size):
    def generator(k, *_):
        stack = k.compute(f"ptrtoint ptr {k.reserve(f'[{size} x i8]')} to i64", "int64")
        k.call_address(k.frame[0], stack)

    return generator


@on_both
@pytest.mark.parametrize("size", [5000, 12_000, 100_000])
def test_a_large_frame_touches_every_page(target, size):
    """Windows grows a stack when the page just below it is touched. A touch further down is fatal."""
    assembly = assembly_of(target, calling_with_a_frame_of(size))
    x86_steps = re.findall(r"subq\s+\$(\d+), %rsp", assembly)
    arm_steps = re.findall(r"sub\s+sp, sp, #(\d+)(, lsl #12)?", assembly)
    steps = [*map(int, x86_steps), *(int(step) << (12 if shifted else 0) for step, shifted in arm_steps)]
    assert 0 < max(steps) <= PAGE
    assert re.search(r"\$0, \(%rsp\)|xzr, \[sp\]", assembly)
    assert "chkstk" not in assembly


def scaling(k, *_):
    """Its factors are a constant in memory."""
    values = k.frame.of("float32")
    factors = k.compute("fadd <4 x float> <float 1.5, float 2.5, float 3.5, float 4.5>, zeroinitializer", "float32", 4)
    k.store(values, k.load(values, 4) * factors)


@on_both
def test_constants_may_lie_at_any_distance(target):
    assembly = assembly_of(target, scaling)
    assert ".LCPI" in assembly
    assert not re.search(r"%rip|adrp", assembly)


def crowding_the_registers(k, *_):
    words = [k.load_shared(k.frame.at(number)) for number in range(40)]
    for word in words:
        k.atomic("add", k.frame, word)


def test_arm_leaves_the_threads_register_alone():
    assert "x18" in assembly_of(TARGETS["neon"], crowding_the_registers)
    assert "x18" not in assembly_of(ARM, crowding_the_registers)
