"""A kernel with its planned arguments: compiled once per variant, then started on the current stream.

Triton's own launcher compiles a new variant whenever an integer becomes 1 or a multiple of 16, which a stream of
image sizes does in every combination. Here the lowering decides: a plain `int` is a run-time argument, and
everything else, `fixed` integers included, is compiled in.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, cast

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from slidewin._core import ITEMSIZE, Buffer, DType, Program, Shape

Integer: TypeAlias = int | tl.constexpr
"""A kernel's argument: an `int` is passed at run time, and a constant is compiled in."""

WARP = 32
ACCESS_BYTES = 16
"""The widest load or store that a thread can make."""
NARROW_LIMIT = 2**31 - 2**20
"""Offsets below this are computed in 32 bits. The margin is for the idle lanes of a last thread block."""

_POINTERS: dict[DType, str] = {
    "float16": "*fp16", "bfloat16": "*bf16", "float32": "*fp32", "float64": "*fp64",
    "int8": "*i8", "int16": "*i16", "int32": "*i32", "int64": "*i64", "bool": "*u8",
    "uint8": "*u8", "uint16": "*u16", "uint32": "*u32", "uint64": "*u64",
}  # fmt: skip

_loaded: dict[tuple[int, str, int], CompiledKernel] = {}
"""By device, source and warps. Many programs share one variant."""


def element_strides(buffer: Buffer) -> Shape:
    """A kernel counts elements, where a layout counts bytes."""
    return tuple(stride // ITEMSIZE[buffer.dtype] for stride in buffer.strides)


def map_leaves(function: Callable[[object], object], value: object) -> object:
    """`value` with `function` applied to everything inside its nested tuples, named ones included."""
    if not isinstance(value, tuple):
        return function(value)
    items = [map_leaves(function, item) for item in value]
    return value._make(items) if hasattr(value, "_make") else tuple(items)


def _leaves(value: object, path: Shape = ()) -> Iterator[tuple[Shape, object]]:
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index))
    else:
        yield path, value


def fixed(value: object) -> tl.constexpr:
    """`value`, or all of a nested tuple, as compile-time constants."""
    return map_leaves(tl.constexpr, value)


def fixed_if(condition: bool, value: int) -> Integer:
    return fixed(value) if condition else value


class KernelCall:
    """`kernel(*pointers, *arguments)` over a number of thread blocks. An absent operand's pointer is None.

    `reach` bounds every offset and position that the kernel computes, and so decides between 32 and 64 bits.
    """

    def __init__(
        self,
        kernel: triton.JITFunction,
        operands: Sequence[Buffer | None],
        arguments: tuple[object, ...],
        blocks: int,
        warps: int,
        reach: int,
    ) -> None:
        self.kernel, self.operands, self.blocks, self.warps = kernel, tuple(operands), blocks, warps
        self.arguments = [
            map_leaves(lambda leaf: leaf if type(leaf) is int else fixed(leaf), each) for each in arguments
        ]
        self.integers = [leaf for _, leaf in _leaves(tuple(self.arguments)) if type(leaf) is int]
        self.wide = max(reach, *map(abs, self.integers)) >= NARROW_LIMIT
        self._starters: dict[int, Callable[..., None]] = {}

    def source(self) -> ASTSource:
        """What Triton compiles. Launches that differ only in run-time arguments have equal sources."""
        integer = "i64" if self.wide else "i32"
        types: list[object] = [_POINTERS[operand.dtype] if operand else "constexpr" for operand in self.operands]
        types += [
            map_leaves(lambda leaf: integer if type(leaf) is int else "constexpr", each) for each in self.arguments
        ]
        values = (*(0 if operand else fixed(None) for operand in self.operands), *self.arguments)
        # Deepest first: Triton 3.6 retypes a tuple as each constant is filled in, from what its inner tuples hold then.
        leaves = sorted(_leaves(values), key=lambda item: -len(item[0]))
        constants = {path: leaf.value for path, leaf in leaves if isinstance(leaf, tl.constexpr)}
        alignments = {
            (index,): [["tt.divisibility", operand.alignment]] for index, operand in enumerate(self.operands) if operand
        }
        return ASTSource(self.kernel, dict(zip(self.kernel.arg_names, types, strict=True)), constants, alignments)

    def compile(self, target: GPUTarget | None = None) -> CompiledKernel:
        """The compiled kernel, for the current device unless a `GPUTarget` is given."""
        options = {"num_warps": self.warps, "num_stages": 1, "sanitize_overflow": False, "enable_fp_fusion": True}
        return triton.compile(self.source(), target, options)

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        """Start it on the current stream of the first tensor's device. That one is never absent."""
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


def add_launch(
    program: Program[KernelCall],
    kernel: triton.JITFunction,
    operands: Sequence[Buffer | None],
    arguments: tuple[object, ...],
    *,
    blocks: int,
    warps: int,
    reach: int,
) -> None:
    """Append a `KernelCall` on these operands to a program."""
    program.launch(KernelCall(kernel, operands, arguments, blocks, warps, reach), *operands)


def next_power_of_two(value: int) -> int:
    """The least power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()
