"""Element types, by the names that NumPy and PyTorch share."""

from __future__ import annotations

from typing import Literal, cast

import numpy as np
from numpy.typing import DTypeLike

DType = Literal[
    "float16", "bfloat16", "float32", "float64", "bool",
    "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip

ITEMSIZE: dict[DType, int] = {
    "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "bool": 1,
    "int8": 1, "int16": 2, "int32": 4, "int64": 8, "uint8": 1, "uint16": 2, "uint32": 4, "uint64": 8,
}  # fmt: skip
DTYPES = tuple(ITEMSIZE)
FLOATS: tuple[DType, ...] = ("float16", "bfloat16", "float32", "float64")
INTEGERS = tuple(name for name in DTYPES if "int" in name)


def register(name: str, itemsize: int) -> DType:
    """Names a type whose elements are plain bytes. One that is no `DType` can be moved, but not computed with."""
    dtype = cast(DType, name)
    ITEMSIZE[dtype] = itemsize
    return dtype


def name_of(dtype: object) -> str | None:
    """Returns the name of a user's type, which may be PyTorch's or anything that `numpy.dtype` takes."""
    if dtype is None:
        return None
    name = str(dtype)
    if name in DTYPES or name.startswith("torch."):
        return name.removeprefix("torch.")
    return np.dtype(cast(DTypeLike, dtype)).name


def arithmetic_type(dtype: DType) -> DType:
    """Returns the type in which floats stored as `dtype` are summed."""
    return "float64" if dtype == "float64" else "float32"


def integer_range(dtype: DType) -> range:
    """Returns the values of an integer type, or of bool."""
    bits = 1 if dtype == "bool" else 8 * ITEMSIZE[dtype]
    return range(-(2 ** (bits - 1)), 2 ** (bits - 1)) if dtype.startswith("int") else range(2**bits)


def wrapped(number: int, dtype: DType) -> int:
    """Converts the number to an integer type as C does."""
    values = integer_range("uint8" if dtype == "bool" else dtype)
    return (number - values.start) % (values.stop - values.start) + values.start
