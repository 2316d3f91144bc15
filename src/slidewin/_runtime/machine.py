"""What the kernels need to know of a CPU. No other file names an instruction set."""

from __future__ import annotations

import os
from functools import cache
from typing import Any, NamedTuple

from slidewin._runtime.system import Hardware, hardware

FEW_THREADS = 2
"""Kernels and the order of sums are chosen for so many threads. On more, a plan only cuts its work finer."""


class Register(NamedTuple):
    """This names the intrinsics for a register that controls floating-point arithmetic, or reports on it."""

    read: str
    write: str
    through_memory: bool


class FloatStatus(NamedTuple):
    """This names the register that holds the sticky flags for overflow and underflow, and the bit of each."""

    register: Register
    overflow: int
    underflow: int


_MXCSR = Register("x86.sse.stmxcsr", "x86.sse.ldmxcsr", through_memory=True)


class Target(NamedTuple):
    name: str
    triple: str
    cpu: str
    features: str = ""
    vector_bytes: int = 16
    registers: int = 16
    cache_bytes: int = 1 << 20
    """This is a core's second-level cache. Where the system is silent, it is that of a typical server."""
    line_bytes: int = 64
    threads: int = FEW_THREADS
    """Plans cut enough tasks for so many. It must change neither the order of a sum nor anything else in a result."""
    masked_load_from: int = 64
    """This is the smallest element, in bytes, that has a fast masked load."""
    has_masks: bool = False
    converts_float16: bool = False
    has_fma: bool = True
    max_keeps_nan: bool = False
    """Whether the floating-point max instruction propagates NaN."""
    pause: tuple[str, ...] = ("x86.sse2.pause",)
    """This is the intrinsic for a turn of a spin loop, and its arguments."""
    float_mode: Register = _MXCSR
    """It says how floats round, and whether denormals are flushed."""
    float_status: FloatStatus = FloatStatus(_MXCSR, 1 << 3, 1 << 4)
    vector_constraint: str | None = "v"
    """This is what inline assembly calls a vector register, if the CPU has them that wide."""
    string_fill: str | None = None
    """This assembly takes an address, a number of bytes and their value. LLVM assembles only for the host."""
    deposit_bits: str | None = None
    """This intrinsic spreads bits over those of a mask. Some CPUs with AVX2 take hundreds of cycles for theirs."""
    multiplies_pairs: bool = False
    """Whether dense kernels multiply bfloat16 in pairs. That pays only with an instruction; otherwise they widen."""
    rounds_to_bfloat16: bool = False
    """Whether the user has allowed them to round float32 operands for that."""

    def for_threads(self, threads: int) -> Target:
        return _with_threads(self, max(threads, FEW_THREADS))

    def for_code(self) -> Target:
        """Returns the target for which kernels are compiled. All numbers of threads and both precisions share it."""
        return _for_code(self)

    @property
    def cache_budget(self) -> int:
        """Returns the bytes that a core can reuse cheaply. Most plans take shares of this, which were tuned at 1 MiB.

        The same bytes served as well on Zen 3, whose smaller second level has a quick third behind it. Only a
        staged tile, which is read many times over, needs `cache_bytes` itself.
        """
        return max(self.cache_bytes, 1 << 20)

    def is_outrun_in_product(self, dtype: str, multiply_adds: int) -> bool:
        """Whether PyTorch has a faster matrix product. On Apple silicon, only Accelerate reaches the matrix unit."""
        has_matrix_unit = self.name == "neon" and "apple" in self.triple
        return has_matrix_unit and dtype in ("float32", "float64") and multiply_adds >= _LARGE_PRODUCT

    @property
    def matrix_unit_types(self) -> list[str]:
        """Returns the 16-bit floats that the CPU multiplies in a matrix unit, which no kernel here uses."""
        features = self.features.split(",")
        return [dtype for dtype, feature in _MATRIX_UNITS if feature in features]

    @property
    def dot_of_pairs(self) -> str | None:
        """Returns the intrinsic that adds two products of bfloat16s to each float32 of a vector, if there is one."""
        feature, intrinsic = _DOTS_OF_PAIRS.get(self.name, ("", None))
        return intrinsic if feature in self.features.split(",") else None

    def shuffle_bytes(self, itemsize: int) -> int:
        """Returns the widest vectors whose lanes of this size can be rearranged at will, in a few instructions."""
        has_byte_permutes = "+avx512vbmi" in self.features.split(",")
        if itemsize >= 4 or (self.has_masks and (itemsize == 2 or has_byte_permutes)):
            return self.vector_bytes
        return 16


@cache
def _with_threads(target: Target, threads: int) -> Target:
    return target._replace(threads=threads)


@cache
def _for_code(target: Target) -> Target:
    return target._replace(threads=FEW_THREADS, rounds_to_bfloat16=False)


_LARGE_PRODUCT = 1 << 25
"""NEON takes most of a millisecond for so many multiply-adds, far more than it costs to leave our program."""
_CACHE_SIZES = 256 << 10, 512 << 10, 1 << 20, 2 << 20
"""A cache is taken to have the largest of these sizes that it reaches, so that like machines have like plans."""
_MATRIX_UNITS = ("bfloat16", "+amx-bf16"), ("float16", "+amx-fp16")
_DOTS_OF_PAIRS = {
    "avx512": ("+avx512bf16", "x86.avx512bf16.dpbf16ps.512"),
    "neon": ("+bf16", "aarch64.neon.bfdot.v4f32.v8bf16"),
}
_X86 = "x86_64-unknown-linux-gnu"
_REP_STOSB = '{i64, i64} asm sideeffect "rep stosb", "={di},={cx},0,1,{ax},~{memory}"'
TARGETS = {
    "avx512": Target(
        "avx512",
        _X86,
        "skylake-avx512",
        vector_bytes=64,
        registers=32,
        masked_load_from=1,
        has_masks=True,
        converts_float16=True,
        deposit_bits="x86.bmi.pdep.64",
    ),
    # AVX2 has masked stores too, but they take tens of cycles on AMD.
    "avx2": Target(
        "avx2", _X86, "haswell", vector_bytes=32, cache_bytes=512 << 10, masked_load_from=4, converts_float16=True
    ),
    "sse2": Target("sse2", _X86, "x86-64", has_fma=False),
    "neon": Target(
        "neon",
        "aarch64-unknown-linux-gnu",
        "generic",
        "+neon,-outline-atomics",
        registers=32,
        converts_float16=True,
        max_keeps_nan=True,
        pause=("aarch64.isb", "i32 15"),
        float_mode=Register("aarch64.get.fpcr", "aarch64.set.fpcr", through_memory=False),
        float_status=FloatStatus(
            Register("aarch64.get.fpsr", "aarch64.set.fpsr", through_memory=False), 1 << 2, 1 << 3
        ),
        vector_constraint="w",
    ),
}
_X86_NEEDS = {
    "avx512": ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd", "bmi2"),
    "avx2": ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"),
    "sse2": (),
}


@cache
def binding() -> Any:
    """llvmlite, imported at first use: CUDA tensors do without it."""
    import llvmlite.binding

    return llvmlite.binding


@cache
def host_target() -> Target:
    """Returns the description of this machine, with the best instruction set that it runs, up to SLIDEWIN_TARGET."""
    return described(_instruction_set(), hardware())


def described(target: Target, found: Hardware) -> Target:
    """Returns the target with what the system has said in the place of what is typical."""
    cache_bytes = max([size for size in _CACHE_SIZES if size <= found.cache_bytes], default=target.cache_bytes)
    arm_features = found.arm_features if target.name == "neon" else ()  # an Arm CPU may be emulating x86
    target = target._replace(
        cache_bytes=cache_bytes,
        line_bytes=max(found.line_bytes, target.line_bytes),
        features=",".join([target.features, *[f"+{name}" for name in arm_features]]),
    )
    # Apple's cores, and Intel's that have AMX, are reported to start half as many dot products as multiply-adds.
    is_slow = (target.name == "neon" and "apple" in target.triple) or "bfloat16" in target.matrix_unit_types
    return target._replace(multiplies_pairs=target.dot_of_pairs is not None and not is_slow)


def _instruction_set() -> Target:
    cap = os.environ.get("SLIDEWIN_TARGET", "").strip().lower()
    if cap and cap not in TARGETS:
        raise ValueError(f"SLIDEWIN_TARGET={cap!r} is not one of {', '.join(TARGETS)}")
    triple = binding().get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        return TARGETS["neon"]._replace(triple=triple)
    if not triple.startswith("x86_64"):
        raise RuntimeError(f"slidewin runs on x86-64 and AArch64, not on {triple}")
    features = binding().get_host_cpu_features()
    usable = [name for name, needs in _X86_NEEDS.items() if all(features.get(need) for need in needs)]
    if cap in usable[1:]:
        return TARGETS[cap]._replace(triple=triple)
    cpu = binding().get_host_cpu_name()
    return TARGETS[usable[0]]._replace(triple=triple, cpu=cpu, features=features.flatten(), string_fill=_REP_STOSB)
