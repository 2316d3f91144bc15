"""NumPy arrays, and whatever `numpy.asarray` takes."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import cast

import numpy as np
from numpy.typing import NDArray

from slidewin._arrays.operands import check_forms, check_out, overlaps_with
from slidewin._core import cache, reuse
from slidewin._core.dtypes import DType
from slidewin._core.memory import Layout, address_of
from slidewin._cpu.jit.executable import Executable
from slidewin._cpu.jit.threads import own_team
from slidewin._cpu.lowering import lower
from slidewin._ops.base import Function, Operation

Array = NDArray[np.generic]

_ALIGNMENT = 64
_ALIGN_FROM = 1 << 16


class ArrayProgram:
    """An operation's program, for arrays of these layouts. Given that of `out`, it writes its first result there."""

    __slots__ = ("_executable", "_fresh", "_overlaps", "nbytes", "op")

    def __init__(
        self, op: Operation, inputs: Sequence[Layout], dtype: np.dtype[np.generic], out: Layout | None
    ) -> None:
        """`dtype` is that of the first input. NumPy does not know bfloat16 by its name alone."""
        forms = op.results()[out is not None :]
        fresh = [form.layout() for form in forms]
        self.op = op
        self._executable = Executable(lower(op, inputs, fresh if out is None else [out, *fresh]))
        self._fresh = [
            (form.shape, dtype if form.dtype == inputs[0].dtype else np.dtype(form.dtype), layout.strides, form.nbytes)
            for form, layout in zip(forms, fresh, strict=True)
        ]
        self._overlaps = None if out is None else overlaps_with(out, inputs)
        self.nbytes = self._executable.nbytes

    def run(self, inputs: Sequence[Array], out: Array | None, reuses_memory: bool = True) -> list[Array]:
        addresses, results = list(map(address_of, inputs)), []
        if out is not None and self._overlaps is not None:
            _check_writable(out)
            target = address_of(out)
            for number, overlapping in self._overlaps:
                if target - addresses[number] in overlapping:
                    return _through_a_copy(self.op, inputs, out)
            self.op.check_values(*inputs)  # a kernel finds a bad one only when it has begun to write
            addresses.append(target)
            results.append(out)
        for shape, dtype, strides, size in self._fresh:
            if size < _ALIGN_FROM:
                result = np.ndarray(shape, dtype, None, 0, strides if size else None)
            else:  # NumPy aligns to 16 bytes, which would split every vector store
                memory = (reuse.allocate_bytes if reuses_memory else reuse.fresh_bytes)(size + _ALIGNMENT)
                result = np.ndarray(shape, dtype, memory, -address_of(memory) % _ALIGNMENT, strides)
            addresses.append(address_of(result))
            results.append(result)
        if self._executable.run(own_team(), addresses):
            self.op.check_values(*inputs)
        return results


def call(
    function: Function, arguments: tuple[object, ...], operands: tuple[object, ...], out: object
) -> Array | tuple[Array, ...]:
    program: ArrayProgram | None = cache.find((function, cache.quick_key(arguments), _signature(operands, out)))
    if program is not None:
        results = program.run(operands, out)  # type: ignore[arg-type]
    else:
        results = _first_call(function, arguments, as_operands(function, operands), out)
    return results[0] if len(results) == 1 else tuple(results)


def run(op: Operation, *inputs: Array, reuses_memory: bool = True) -> list[Array]:
    """For an operation that was made before its inputs were."""

    def make() -> ArrayProgram:
        layouts = list(map(layout_of, inputs))
        check_forms(op.inputs(), layouts)
        return ArrayProgram(op, layouts, inputs[0].dtype, None)

    return cache.find_or_add((op, _signature(inputs, None)), make).run(inputs, None, reuses_memory)


def _signature(operands: Sequence[object], out: object) -> tuple[object, ...] | None:
    """All that a program depends on, or None if an operand has yet to be made an array."""
    signature: list[object] = []
    for array in operands:
        if type(array) is not np.ndarray:
            return None
        signature += array.shape, array.strides, array.dtype
    if out is None:
        return tuple(signature)
    return (*signature, "out", out.shape, out.strides, out.dtype) if type(out) is np.ndarray else None


def _first_call(function: Function, arguments: tuple[object, ...], inputs: list[Array], out: object) -> list[Array]:
    layouts = list(map(layout_of, inputs))

    def checked() -> Operation:
        op = function.check(layouts, *arguments)
        if out is not None:
            _refuse_lossy("out", out)
            if not isinstance(out, np.ndarray):
                raise TypeError(f"out must be a NumPy array of shape {op.results()[0].shape}, not {type(out).__name__}")
            _check_writable(out)
            check_out(op, layout_of(out))
        return op

    plain_out = np.asarray(out) if isinstance(out, np.ndarray) else None
    if out is not None and (type(out) not in (np.ndarray, np.memmap) or not cast(Array, out).dtype.isnative):
        return _through_a_copy(checked(), inputs, cast(Array, out))

    def make() -> ArrayProgram:
        return ArrayProgram(checked(), layouts, inputs[0].dtype, None if plain_out is None else layout_of(plain_out))

    literals = cache.exact_key(arguments)
    key = literals and (function, literals, _signature(inputs, plain_out))
    return cache.find_or_add(key, make).run(inputs, cast(Array | None, out))


def _check_writable(out: Array) -> None:
    if not out.flags.writeable:
        raise ValueError(f"out, of shape {out.shape}, is read-only")


def _through_a_copy(op: Operation, inputs: Sequence[Array], out: Array) -> list[Array]:
    y, *others = run(op, *inputs)
    out[...] = y
    return [out, *others]


def layout_of(array: Array) -> Layout:
    return Layout(dtype_name(array.dtype), array.shape, array.strides)


@lru_cache(maxsize=64)
def dtype_name(dtype: np.dtype[np.generic]) -> DType:
    """An operation's checks refuse any name that is not a `DType`."""
    return cast(DType, dtype.name)


def as_operands(function: Function, operands: Sequence[object]) -> list[Array]:
    x = as_array("x", operands[0])
    return [
        x,
        *(as_operand(name, each, x.dtype) for name, each in zip(function.operands[1:], operands[1:], strict=False)),
    ]


def as_operand(name: str, value: object, dtype: np.dtype[np.generic]) -> Array:
    """Indices become int64. Any other list has no dtype of its own, and takes the input's."""
    array = as_array(name, value)
    if name != "indices":
        return array.astype(dtype) if isinstance(value, (list, tuple)) and array.dtype.kind in "iuf" else array
    if array.dtype == np.uint64:
        array = np.minimum(array, np.uint64(2**63 - 1))  # so that none wraps round to -1
    return array.astype(np.int64, copy=False) if array.dtype.kind in "iu" else array


def as_array(name: str, value: object) -> Array:
    """`value` as a plain array in native byte order."""
    _refuse_lossy(name, value)
    array = np.asarray(value)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _refuse_lossy(name: str, value: object) -> None:
    if type(value) is np.ndarray:
        return
    masked, torch, sparse = (sys.modules.get(module) for module in ("numpy.ma", "torch", "scipy.sparse"))
    shape = getattr(value, "shape", ())
    if masked is not None and isinstance(value, masked.MaskedArray):
        raise TypeError(f"{name} is a masked array of shape {shape}, whose mask would be lost; pass {name}.filled(...)")
    if torch is not None and isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a tensor of shape {tuple(shape)}, but x is not: pass arrays of one kind")
    if sparse is not None and sparse.issparse(value):
        raise TypeError(f"{name} is a sparse array of shape {shape}; pass {name}.toarray()")
