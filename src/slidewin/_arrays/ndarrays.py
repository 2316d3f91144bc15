"""NumPy arrays, and whatever `numpy.asarray` takes, run a cached program."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import cast

import numpy as np
from numpy.typing import NDArray

from slidewin._arrays.masks import unmasked
from slidewin._arrays.operands import check_forms, check_out, overlaps_with
from slidewin._core import DType, Layout, Shape, cache, reuse
from slidewin._core.dtypes import DTYPES, register
from slidewin._core.memory import address_of, may_overlap_itself
from slidewin._cpu.lowering import lower
from slidewin._ops import patterns
from slidewin._ops.base import Function, Operation
from slidewin._ops.filter import FilterRecipe
from slidewin._ops.patterns import Signature
from slidewin._runtime.executable import Executable
from slidewin._runtime.linker import link
from slidewin._runtime.threads import own_team

Array = NDArray[np.generic]
Returned = Array | tuple[Array, ...]
Key = tuple[Hashable, Signature]
"""A program's key in the cache has a label for the threads and all else but the arrays, and their signature."""

_ALIGNMENT = 64
_ALIGN_FROM = 1 << 16
"""A result of so many bytes starts on a cache line. For a smaller one, that would cost more than it saves."""


@dataclass(slots=True)
class ArrayProgram:
    """It runs an operation on arrays of certain layouts. It also writes to the `updated` inputs."""

    op: Operation | None
    """It is kept only if a run may need it: to check values, or to run again if `out` overlaps an input."""
    updated: tuple[int, ...]
    executable: Executable
    nbytes: int
    fresh: list[tuple[Shape, np.dtype[np.generic] | int, Shape, int]]
    """Each result that a call makes has its shape, its dtype, its strides and its bytes here."""
    overlaps: list[tuple[int, range]] | None
    """It is None unless the first result goes to an `out`."""

    @staticmethod
    def of(op: Operation, inputs: Sequence[Layout], out: Layout | None) -> ArrayProgram:
        forms = op.results()[: len(op.results()) - len(op.updated)]
        if out is not None:
            check_out(op, out)
            forms = forms[1:]
        layouts = [form.layout() for form in forms]
        fresh = [
            (form.shape, _dtype_or_input(form.dtype, inputs), layout.strides, form.nbytes)
            for form, layout in zip(forms, layouts, strict=True)
        ]
        executable = link(lower(op, inputs, layouts if out is None else [out, *layouts], own_team().size))
        kept = op if out or op.checks_values else None
        return ArrayProgram(kept, op.updated, executable, executable.nbytes, fresh, out and overlaps_with(out, inputs))

    def run(self, inputs: Sequence[Array], out: Array | None, reuses_memory: bool = True) -> list[Array]:
        addresses, results = list(map(address_of, inputs)), []
        if out is not None and self.op and self.overlaps is not None:
            _check_writable("out", out)
            target = address_of(out)
            for number, overlapping in self.overlaps:
                if target - addresses[number] in overlapping:
                    return _copied_into(out, run(self.op, *inputs))
            self.op.check_values(*inputs)  # a kernel finds a bad one only when it has begun to write
            addresses.append(target)
            results.append(out)
        for shape, like, strides, size in self.fresh:
            dtype = inputs[like].dtype if isinstance(like, int) else like
            if size < _ALIGN_FROM:
                result = np.ndarray(shape, dtype, None, 0, strides if size else None)
            else:
                result = aligned_array(shape, dtype, strides, size, reuses_memory)
            addresses.append(address_of(result))
            results.append(result)
        if self.executable.run(own_team(), addresses) and self.op:
            self.op.check_values(*inputs)
        return results


def aligned_array(
    shape: Shape, dtype: np.dtype[np.generic], strides: Shape, nbytes: int, reuses_memory: bool = True
) -> Array:
    """NumPy aligns to 16 bytes, which would split every vector store."""
    memory = (reuse.allocate_bytes if reuses_memory else reuse.fresh_bytes)(nbytes + _ALIGNMENT)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % _ALIGNMENT, strides)


def _dtype_or_input(name: DType, inputs: Sequence[Layout]) -> np.dtype[np.generic] | int:
    """Returns the number of an input of that type, if there is one. NumPy does not know bfloat16 by name alone."""
    names = [layout.dtype for layout in inputs]
    return names.index(name) if name in names else np.dtype(name)


def call(function: Function, arguments: tuple[object, ...], operands: tuple[Array, ...], out: Array | None) -> Returned:
    """Until a program has been found for them, `operands` and `out` may be anything."""
    key = (function, cache.quick_key(arguments), out is None, own_team().size), _signature(operands, out)
    program: ArrayProgram | None = cache.find(key) or _replayed(key, function.has_weight)
    inputs: Sequence[Array] = operands
    target = out
    if program is None:
        inputs, target = _as_operands(function, operands), out if _kernels_can_write(out) else None
        program = _program_for(function, arguments, inputs, out, target)
    for number in program.updated:
        _check_updatable(function.operands[number], operands[number])
    results = program.run(inputs, target)
    if out is not target:
        results = _copied_into(cast(Array, out), results)
    if inputs is not operands:
        for number in program.updated:  # which may have been converted
            operands[number][...] = inputs[number]
    return results[0] if len(results) == 1 else tuple(results)


def run(op: Operation, *inputs: Array, reuses_memory: bool = True) -> list[Array]:
    """Runs an operation that was made before its inputs were."""
    return _program_of(op, inputs, None).run(inputs, None, reuses_memory)


def run_into(out: Array, op: Operation, *inputs: Array) -> None:
    _check_writable("out", out)
    if _takes_results(out):
        _program_of(op, inputs, np.asarray(out)).run(inputs, out)
    else:
        _copied_into(out, run(op, *inputs))


def _program_of(op: Operation, inputs: Sequence[Array], out: Array | None) -> ArrayProgram:
    threads, count = own_team().size, len(inputs)

    def plan(op: Operation, layouts: Sequence[Layout]) -> ArrayProgram:
        check_forms(op.inputs(), layouts[:count])
        return ArrayProgram.of(op, layouts[:count], layouts[count] if layouts[count:] else None)

    def make() -> ArrayProgram:
        layouts = [layout_of(each) for each in (*inputs, out) if each is not None]
        return patterns.for_operation((ArrayProgram, threads), op, plan, layouts)

    return cache.find_or_add((op, threads, _signature(inputs, out)), make)


def _takes_results(out: Array) -> bool:
    return _kernels_can_write(out) and not may_overlap_itself(out.shape, out.strides, out.itemsize)


def run_filter(recipe: FilterRecipe, x: Array, out: Array | None = None) -> Array:
    """Filters a plain array. Any `out` has the result's shape and type."""
    if out is not None:
        _check_writable("out", out)
        if not _takes_results(out):
            return _copied_into(out, [run_filter(recipe, x)])[0]
        out = np.asarray(out)
    key = (recipe, own_team().size), _signature([x], out)
    program: ArrayProgram = cache.find(key) or _replayed(key) or _planned(key, partial(_filter_program, recipe))
    return program.run([x], out)[0]


def _filter_program(recipe: FilterRecipe, layouts: Sequence[Layout]) -> ArrayProgram:
    x, *out = layouts
    return ArrayProgram.of(recipe.for_shape(x.shape), [x], out[0] if out else None)


def _signature(operands: Sequence[object], out: object) -> Signature:
    """Returns all that a program depends on, or nothing if an operand has yet to be made an array."""
    signature: list[object] = []
    for array in operands if out is None else (*operands, out):
        if type(array) is not np.ndarray:
            return ()
        signature += array.shape, array.strides, array.dtype
    return tuple(signature)


def _pattern_key(key: Key, has_weight: bool) -> Hashable:
    """Each shape of weight has a pattern of its own. That shape follows the three entries of x in the signature."""
    label, signature = key
    return label, signature[3:4] if has_weight else None


def _replayed(key: Key, has_weight: bool = False) -> ArrayProgram | None:
    """Returns the program for a call that is like earlier ones but for its sizes, if a path serves it."""
    program = patterns.replayed(_pattern_key(key, has_weight), key[1])
    return program and cache.add(key, program)


def _planned(key: Key, plan: Callable[[Sequence[Layout]], ArrayProgram], has_weight: bool = False) -> ArrayProgram:
    def plan_for(layouts: Sequence[Layout], _: object) -> ArrayProgram:
        return plan([layout._replace(dtype=dtype_name(layout.dtype)) for layout in layouts])

    return cache.add(key, patterns.for_signature(_pattern_key(key, has_weight), plan_for, key[1]))


def _kernels_can_write(out: object) -> bool:
    return type(out) in (np.ndarray, np.memmap) and cast(Array, out).dtype.isnative


def _program_for(
    function: Function, arguments: tuple[object, ...], inputs: Sequence[Array], out: object, target: Array | None
) -> ArrayProgram:
    """Returns a program that writes to `target`, which is `out` or None."""
    if out is not target:
        _check_foreign_out(function.check(list(map(layout_of, inputs)), *arguments), out)
    elif target is not None:
        _check_writable("out", target)
    plain_target = None if target is None else np.asarray(target)

    def plan(layouts: Sequence[Layout]) -> ArrayProgram:
        operands = layouts[: len(inputs)]
        return ArrayProgram.of(function.check(operands, *arguments), operands, None if target is None else layouts[-1])

    literals = cache.exact_key(arguments)
    if literals is None:
        return plan([layout_of(each) for each in (*inputs, plain_target) if each is not None])
    key = (function, literals, target is None, own_team().size), _signature(inputs, plain_target)
    return cache.find(key) or _planned(key, plan, function.has_weight)


def _check_foreign_out(op: Operation, out: object) -> None:
    """Checks an `out` that no kernel can write."""
    _refuse_lossy("out", out)
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array of shape {op.results()[0].shape}, not {type(out).__name__}")
    _check_writable("out", out)
    check_out(op, layout_of(out))


def _check_updatable(name: str, operand: object) -> None:
    if not isinstance(operand, np.ndarray):
        raise TypeError(f"{name} is to be updated in place, and must be a NumPy array, not {type(operand).__name__}")
    _check_writable(name, operand)


def _check_writable(name: str, array: Array) -> None:
    if not array.flags.writeable:
        raise ValueError(f"{name}, of shape {array.shape}, is read-only")


def _copied_into(out: Array, results: Sequence[Array]) -> list[Array]:
    out[...] = results[0]
    return [out, *results[1:]]


def layout_of(array: Array) -> Layout:
    return Layout(dtype_name(array.dtype), array.shape, array.strides)


@lru_cache(maxsize=64)
def dtype_name(dtype: np.dtype[np.generic]) -> DType:
    """An operation's checks refuse the names that it cannot take."""
    if dtype.name in DTYPES or dtype.hasobject:
        return cast(DType, "object" if dtype.hasobject else dtype.name)
    return register(dtype.name if dtype.fields is None else str(dtype), dtype.itemsize)


def _as_operands(function: Function, operands: Sequence[object]) -> Sequence[Array]:
    x = as_array("x", operands[0])
    named = zip(function.operands[1:], operands[1:], strict=False)
    return [x, *(as_operand(name, each, x.dtype) for name, each in named)]


def as_operand(name: str, value: object, dtype: np.dtype[np.generic]) -> Array:
    """Indices become int64. Any other list has no dtype of its own, and takes the input's."""
    array = as_array(name, value)
    if name != "indices":
        return array.astype(dtype) if isinstance(value, (list, tuple)) and array.dtype.kind in "iuf" else array
    if array.dtype == np.uint64:
        array = np.minimum(array, np.uint64(2**63 - 1))  # so that none wraps round to -1
    return array.astype(np.int64, copy=False) if array.dtype.kind in "iu" else array


def as_array(name: str, value: object) -> Array:
    """Returns `value` as a plain array in native byte order."""
    _refuse_lossy(name, value)
    array = unmasked(name, value)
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
