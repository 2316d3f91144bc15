"""A kernel with its planned arguments: compiled once per variant, then started on the current stream.

Triton's own launcher compiles a new variant whenever an integer becomes 1 or a multiple of 16, which a stream of
image sizes does in every combination. Here the plan alone decides: a plain `int` is a run-time argument, and
everything else, `fixed` integers included, is compiled in.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from slidewin._core.window import Shape

Integer = Any
"""An int on the host, and a scalar tensor in a kernel."""

WARP = 32
ACCESS_BYTES = 16
"""The widest load or store that a thread can make."""
NARROW_LIMIT = 2**31 - 2**20
"""Offsets below this are computed in 32 bits. The margin is for the idle lanes of a last program."""

_POINTERS = {
    torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.float64: "*fp64",
    torch.int8: "*i8", torch.int16: "*i16", torch.int32: "*i32", torch.int64: "*i64", torch.bool: "*u8",
    torch.uint8: "*u8", torch.uint16: "*u16", torch.uint32: "*u32", torch.uint64: "*u64",
}  # fmt: skip

_loaded: dict[tuple[int, str, int], Any] = {}


class Operand(NamedTuple):
    """All that a plan may know of a tensor, beside the shape that its operation implies."""

    dtype: torch.dtype
    strides: Shape
    alignment: int = ACCESS_BYTES


def describe(tensor: torch.Tensor) -> Operand:
    return Operand(tensor.dtype, tensor.stride(), math.gcd(tensor.data_ptr(), ACCESS_BYTES))


def describe_optional(tensor: torch.Tensor | None) -> Operand | None:
    return None if tensor is None else describe(tensor)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to everything inside its nested tuples, named ones included."""
    if not isinstance(value, tuple):
        return function(value)
    items = [map_leaves(function, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def _leaves(value: Any, path: Shape = ()) -> Iterator[tuple[Shape, Any]]:
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index))
    else:
        yield path, value


def fixed(value: Any) -> Any:
    """`value`, or all of a nested tuple, as compile-time constants."""
    return map_leaves(tl.constexpr, value)


def fixed_if(condition: bool, value: int) -> Any:
    return fixed(value) if condition else value


class Launch:
    """`kernel(*pointers, *arguments)` over a number of programs. An absent operand's pointer is None.

    `reach` bounds every offset and position that the kernel computes, and so decides between 32 and 64 bits.
    """

    def __init__(
        self,
        kernel: Any,
        operands: Sequence[Operand | None],
        arguments: tuple[Any, ...],
        programs: int,
        warps: int,
        reach: int,
    ) -> None:
        self.kernel, self.operands, self.programs, self.warps = kernel, tuple(operands), programs, warps
        self.arguments = map_leaves(lambda leaf: leaf if type(leaf) is int else fixed(leaf), arguments)
        largest = max(abs(leaf) for _, leaf in _leaves(self.arguments) if type(leaf) is int)
        self.wide = max(reach, largest) >= NARROW_LIMIT
        self._starters: dict[int, Callable[..., None]] = {}

    def source(self) -> ASTSource:
        """What Triton compiles. Launches that differ only in run-time arguments have equal sources."""
        integer = "i64" if self.wide else "i32"
        types = [_POINTERS[operand.dtype] if operand else "constexpr" for operand in self.operands]
        types += map_leaves(lambda leaf: integer if type(leaf) is int else "constexpr", self.arguments)
        values = (*(0 if operand else fixed(None) for operand in self.operands), *self.arguments)
        # Deepest first: Triton 3.6 retypes a tuple as each constant is filled in, from what its inner tuples hold then.
        leaves = sorted(_leaves(values), key=lambda item: -len(item[0]))
        constants = {path: leaf.value for path, leaf in leaves if type(leaf) is not int}
        alignments = {
            (index,): [["tt.divisibility", operand.alignment]] for index, operand in enumerate(self.operands) if operand
        }
        return ASTSource(self.kernel, dict(zip(self.kernel.arg_names, types, strict=True)), constants, alignments)

    def compile(self, target: Any = None) -> Any:
        """The compiled kernel, for the current device unless a `GPUTarget` is given."""
        return triton.compile(
            self.source(), target, {"num_warps": self.warps, "num_stages": 1, "sanitize_overflow": False}
        )

    def __call__(self, first: torch.Tensor, *others: torch.Tensor | None) -> None:
        device = first.get_device()
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(first, *others)
        start = self._starters.get(device) or self._load(device)
        start(first, *others, *self.arguments)

    def _load(self, device: int) -> Callable[..., None]:
        variant = (device, self.source().hash(), self.warps)
        if variant not in _loaded:
            _loaded.setdefault(variant, self.compile())
        return self._starters.setdefault(device, _loaded[variant][self.programs, 1, 1])


def power_of_two_above(value: int) -> int:
    """The least power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()
