"""Run-time values with Python's operators: scalars, vectors and pointers."""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from slidewin._core import ITEMSIZE, DType

if TYPE_CHECKING:
    from slidewin._cpu.jit.builder import Builder

Scalar = DType | Literal["mask", "int128"]
"""A lane has one of these types. A comparison gives a mask."""

BITS: dict[Scalar, int] = {"mask": 1, "int128": 128, **{name: 8 * size for name, size in ITEMSIZE.items()}}
SIGNED: dict[int, DType] = {8: "int8", 16: "int16", 32: "int32", 64: "int64"}
UNSIGNED: dict[int, DType] = {8: "uint8", 16: "uint16", 32: "uint32", 64: "uint64"}

# The 16-bit floats are only ever held as bits; `numerics` converts them.
_FLOAT_TYPES = {"float32": "float", "float64": "double"}


def is_float(dtype: Scalar) -> bool:
    return dtype in _FLOAT_TYPES


def is_signed(dtype: Scalar) -> bool:
    return dtype.startswith("int")


def same_width_integer(dtype: Scalar) -> DType:
    return SIGNED[BITS[dtype]]


def ir_type(dtype: Scalar, lanes: int = 1) -> str:
    scalar = _FLOAT_TYPES.get(dtype) or f"i{BITS[dtype]}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def ir_suffix(dtype: Scalar, lanes: int) -> str:
    """Returns a type as the name of an intrinsic spells it."""
    scalar = f"{'f' if is_float(dtype) else 'i'}{BITS[dtype]}"
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def ir_literal(number: float, dtype: Scalar) -> str:
    if not is_float(dtype):
        return str(int(number))
    if dtype == "float32":
        (number,) = struct.unpack("f", struct.pack("f", number))
    return "0x" + struct.pack(">d", number).hex()


def _operator(
    on_float: str, on_signed: str, on_unsigned: str = "", swap: bool = False
) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        a, b = self.k.unify(*((other, self) if swap else (self, other)))
        on_integer = on_signed if is_signed(a.dtype) else on_unsigned or on_signed
        name = on_float if is_float(a.dtype) else on_integer
        return self.k.compute(f"{name} {a}, {b.ref}", "mask" if "cmp" in name else a.dtype, a.lanes)

    return apply


class Value:
    """A value is a scalar, or a vector of `lanes` elements. Integer `//` and `%` truncate, as in C.

    If `ref` is a function, the value is loaded again wherever it is used, and so occupies no register. A kernel's
    arguments are like that; `held` is for those that an inner loop needs.
    """

    def __init__(self, k: Builder, ref: str | Callable[[], Value], dtype: Scalar, lanes: int = 1) -> None:
        self.k, self._ref, self.dtype, self.lanes = k, ref, dtype, lanes

    @property
    def ref(self) -> str:
        """This is the value's name in the IR."""
        return self._ref if isinstance(self._ref, str) else self._ref().ref

    @property
    def type(self) -> str:
        return ir_type(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while the kernel is generated; use Builder.when")

    def held(self) -> Value:
        """Returns the same value, loaded once, here."""
        return Value(self.k, self.ref, self.dtype, self.lanes)

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__ = _operator("fsub", "sub")
    __rsub__ = _operator("fsub", "sub", swap=True)
    __truediv__ = _operator("fdiv", "")
    __rtruediv__ = _operator("fdiv", "", swap=True)
    __floordiv__ = _operator("", "sdiv", "udiv")
    __mod__ = _operator("", "srem", "urem")
    __and__ = _operator("", "and")
    __or__ = _operator("", "or")
    __xor__ = _operator("", "xor")
    __lshift__ = _operator("", "shl")
    __rlshift__ = _operator("", "shl", swap=True)
    __rshift__ = _operator("", "ashr", "lshr")
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _operator("fcmp oge", "icmp sge", "icmp uge")
    equals = _operator("fcmp oeq", "icmp eq")
    is_ordered_with = _operator("fcmp ord", "")
    differs = _operator("fcmp une", "icmp ne")

    def __neg__(self) -> Value:
        return self.k.compute(f"fneg {self}", self.dtype, self.lanes) if is_float(self.dtype) else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.k.intrinsic("fabs", self) if is_float(self.dtype) else self.k.maximum(self, -self)

    def is_nan(self) -> Value:
        return self.k.compute(f"fcmp uno {self}, zeroinitializer", "mask", self.lanes)

    def to(self, dtype: Scalar) -> Value:
        """Returns the same number in another type. 16-bit floats need `numerics.widen` and `numerics.narrow`."""
        wider = BITS[dtype] > BITS[self.dtype]
        if ir_type(dtype) == ir_type(self.dtype):
            return Value(self.k, self._ref, dtype, self.lanes)
        if is_float(self.dtype) and is_float(dtype):
            name = "fpext" if wider else "fptrunc"
        elif is_float(self.dtype):
            name = "fptosi" if is_signed(dtype) else "fptoui"
        elif is_float(dtype):
            name = "sitofp" if is_signed(self.dtype) else "uitofp"
        elif wider:
            name = "sext" if is_signed(self.dtype) else "zext"
        else:
            name = "trunc"
        return self.k.compute(f"{name} {self} to {ir_type(dtype, self.lanes)}", dtype, self.lanes)

    def bits_as(self, dtype: Scalar) -> Value:
        """Returns the same bits as another type, in as many lanes as they fill."""
        lanes = self.lanes * BITS[self.dtype] // BITS[dtype]
        return self.k.compute(f"bitcast {self} to {ir_type(dtype, lanes)}", dtype, lanes)

    def lane(self, index: int) -> Value:
        return self if self.lanes == 1 else self.k.compute(f"extractelement {self}, i32 {index}", self.dtype)


Operand = Value | int | float
"""A Python number takes the type of the value that it meets."""


@dataclass(frozen=True)
class Pointer:
    """A pointer is the address of an element of `dtype`. `+` moves it by bytes, and `at` and `[]` by elements."""

    address: Value
    dtype: Scalar

    @property
    def itemsize(self) -> int:
        return BITS[self.dtype] // 8

    def __add__(self, offset: Operand) -> Pointer:
        return self if isinstance(offset, int) and offset == 0 else Pointer(self.address + offset, self.dtype)

    def at(self, index: Operand) -> Pointer:
        return self + index * self.itemsize

    def of(self, dtype: Scalar) -> Pointer:
        return Pointer(self.address, dtype)

    def __str__(self) -> str:
        return f"ptr {self.address.k.assign(f'inttoptr {self.address} to ptr')}"

    def __getitem__(self, index: Operand) -> Value:
        return self.address.k.load(self.at(index))

    def __setitem__(self, index: Operand, value: Operand) -> None:
        k = self.address.k
        k.store(self.at(index), k.value(value, self.dtype))
