"""A launch is a kernel with its planned arguments. It is compiled once for each variant, and then only started.

Triton's own launcher compiles a new variant whenever an integer becomes 1 or a multiple of 16, which a stream of
image sizes does in every combination. Here the lowering decides: a plain `int` is a run-time argument, and
everything else, `fixed` integers included, is compiled in.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias, cast

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from slidewin._core import ITEMSIZE, Buffer, DType, Program, Shape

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

_loaded: dict[tuple[int, str, int], CompiledKernel] = {}
"""The variants are filed by device, source and warps, since many programs share one."""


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

    def __post_init__(self) -> None:
        self.arguments = _map_leaves(lambda leaf: leaf if type(leaf) is int else fixed(leaf), self.arguments)
        self.integers = [leaf for _, leaf in _leaves(self.arguments) if type(leaf) is int]
        self.wide = max(self.reach, *map(abs, self.integers)) >= NARROW_LIMIT
        self._starters: dict[int, Callable[..., None]] = {}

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
        options = {"num_warps": self.warps, "num_stages": 1, "sanitize_overflow": False, "enable_fp_fusion": True}
        return triton.compile(self.source(), target, options)

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        """Starts the kernel on the current stream of the first tensor's device. That tensor is never absent."""
        device = cast(torch.Tensor, tensors[0]).get_device()
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(*tensors)
        start = self._starters.get(device) or self._load(device)
        start(*tensors, *self.arguments)

    def _load(self, device: int) -> Callable[..., None]:
        variant = (device, self.source().hash(), self.warps)
        if variant not in _loaded:
            _loaded.setdefault(variant, self.compile())
        return self._starters.setdefault(device, _loaded[variant][self.blocks, 1, 1])


class CudaProgram(Program[KernelCall]):
    def add(self, call: KernelCall) -> None:
        self.launch(call, *call.operands)


def next_power_of_two(value: int) -> int:
    """Returns the least power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()
