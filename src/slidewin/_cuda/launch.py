"""A launch is a kernel with its planned arguments. It is compiled once for each variant, and then only started.

Triton's own launcher compiles a new variant whenever an integer becomes 1 or a multiple of 16, which a stream of
image sizes does in every combination. Here the lowering decides: a plain `int` is a run-time argument, and
everything else, `fixed` integers included, is compiled in.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from slidewin._core import ITEMSIZE, Buffer, DType, Layout, Program, Shape
from slidewin._cuda.schedule import Schedule

Integer: TypeAlias = int | tl.constexpr
"""An `int` is passed to a kernel at run time, and a constant is compiled in."""

WARP = 32
WARPS = 4
THREADS = tl.constexpr(WARPS * WARP)
"""A thread block has so many threads, unless its launch asks for another number of warps."""
ACCESS_BYTES = 16
"""A thread can load or store at most so many bytes at once."""
NARROW_LIMIT = 2**31 - 2**20
"""Offsets below this are computed in 32 bits. The margin is for the idle lanes of a last thread block."""

_POINTERS: dict[DType, str] = {
    "float16": "*fp16", "bfloat16": "*bf16", "float32": "*fp32", "float64": "*fp64",
    "int8": "*i8", "int16": "*i16", "int32": "*i32", "int64": "*i64", "bool": "*u8",
    "uint8": "*u8", "uint16": "*u16", "uint32": "*u32", "uint64": "*u64",
}  # fmt: skip

Start: TypeAlias = Callable[[int, list[int | None]], None]
"""It takes a stream and the addresses of a launch's operands."""

_loaded: dict[tuple[int, str], CompiledKernel | str] = {}
"""The kernels are filed by device and variant, since many programs share one. A text tells why one failed."""


class BuildError(RuntimeError):
    """Triton could not compile or load a kernel on this machine."""


def element_strides(buffer: Buffer) -> Shape:
    """Returns an array's strides as a kernel counts them: in elements, not bytes."""
    return tuple(stride // ITEMSIZE[buffer.dtype] for stride in buffer.strides)


def _map_leaves(function: Callable[[object], object], tree: tuple[object, ...]) -> tuple[object, ...]:
    """Returns `tree` with `function` applied to everything inside its nested tuples, named ones included."""
    items = [_map_leaves(function, item) if isinstance(item, tuple) else function(item) for item in tree]
    return tree._make(items) if hasattr(tree, "_make") else tuple(items)


def _leaves(value: object, path: Shape = ()) -> Iterator[tuple[Shape, object]]:
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index))
    else:
        yield path, value


def fixed(value: object) -> tl.constexpr:
    """Returns `value`, or all of a nested tuple, as compile-time constants."""
    return _map_leaves(tl.constexpr, value) if isinstance(value, tuple) else tl.constexpr(value)


def fixed_if(condition: bool, value: int) -> Integer:
    return fixed(value) if condition else value


@dataclass(eq=False)
class KernelCall:
    """It calls `kernel(*pointers, *arguments)` in a number of thread blocks. An absent operand's pointer is None."""

    kernel: triton.JITFunction
    operands: tuple[Buffer | None, ...]
    arguments: tuple[object, ...]
    blocks: int
    reach: int
    """This bounds every offset and position that the kernel computes, and so decides between 32 and 64 bits."""
    warps: int = WARPS
    most_registers: int | None = None

    def __post_init__(self) -> None:
        self.arguments = _map_leaves(lambda leaf: leaf if type(leaf) is int else fixed(leaf), self.arguments)
        self.integers = [leaf for _, leaf in _leaves(self.arguments) if type(leaf) is int]
        self.wide = max(self.reach, *map(abs, self.integers)) >= NARROW_LIMIT

    @cached_property
    def variant(self) -> str:
        """Returns a name that is the same for launches which share their compiled code."""
        return f"{self.source().hash()}-{self.warps}-{self.most_registers}"

    def source(self) -> ASTSource:
        """Returns what Triton compiles. Launches that differ only in run-time arguments have equal sources."""
        integer = "i64" if self.wide else "i32"
        types: list[object] = [_POINTERS[operand.dtype] if operand else "constexpr" for operand in self.operands]
        types += _map_leaves(lambda leaf: integer if type(leaf) is int else "constexpr", self.arguments)
        values = (*(0 if operand else fixed(None) for operand in self.operands), *self.arguments)
        # Deepest first: Triton 3.6 retypes a tuple as each constant is filled in, from what its inner tuples hold then.
        leaves = sorted(_leaves(values), key=lambda item: -len(item[0]))
        constants = {path: leaf.value for path, leaf in leaves if isinstance(leaf, tl.constexpr)}
        alignments = {
            (index,): [["tt.divisibility", operand.alignment]] for index, operand in enumerate(self.operands) if operand
        }
        return ASTSource(self.kernel, dict(zip(self.kernel.arg_names, types, strict=True)), constants, alignments)

    def compile(self, target: GPUTarget | None = None) -> CompiledKernel:
        """Compiles the kernel, for the current device unless a target is given."""
        # The compiler would fuse a product with a sum in some variants of a kernel and not in others.
        options = {"num_warps": self.warps, "num_stages": 1, "sanitize_overflow": False, "enable_fp_fusion": False}
        if self.most_registers:
            options["maxnreg"] = self.most_registers
        return triton.compile(self.source(), target, options)

    def load(self, device: int) -> Start:
        """Returns what starts the kernel on `device`, which must be the current one then and now."""
        key = device, self.variant
        if key not in _loaded:
            _loaded.setdefault(key, self._built())
        kernel, blocks, arguments = _loaded[key], self.blocks, self.arguments
        if isinstance(kernel, str):
            raise BuildError(kernel)
        launcher, function, metadata = kernel.run, kernel.function, kernel.packed_metadata

        def start(stream: int, pointers: list[int | None]) -> None:
            # The three None stand for a profiler's hooks. Addresses spare the launcher asking the driver about each.
            launcher(blocks, 1, 1, stream, function, metadata, None, None, None, *pointers, *arguments)

        return start

    def _built(self) -> CompiledKernel | str:
        """Returns the loaded kernel, or what went wrong."""
        try:
            kernel = self.compile()
            kernel[self.blocks, 1, 1]  # which loads it
        except Exception as error:  # Triton has no one type for a missing C compiler, an old GPU or an old driver
            return f"{type(error).__name__}: {textwrap.shorten(str(error), 300)}"
        return kernel


class CudaProgram(Program[KernelCall]):
    def __init__(self, inputs: Sequence[Layout], results: Sequence[Layout], schedule: Schedule) -> None:
        super().__init__(inputs, results)
        self.schedule = schedule

    def add(self, call: KernelCall) -> None:
        self.launch(call, *call.operands)


def next_power_of_two(value: int) -> int:
    """Returns the least power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()
