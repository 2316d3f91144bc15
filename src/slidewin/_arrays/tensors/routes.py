"""A call that the cache does not know is checked here, and takes one of the three routes."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor

from slidewin._arrays.operands import check_out
from slidewin._arrays.tensors import kinds
from slidewin._arrays.tensors.autograd import run_kernels, with_gradients
from slidewin._arrays.tensors.internals import PLACEHOLDERS, increment_version, is_tracing
from slidewin._arrays.tensors.lookup import look_up
from slidewin._arrays.tensors.programs import (
    TensorProgram,
    check_values,
    check_writable,
    new_program,
    program_for_call,
    runs_on_cpu,
    store_updates,
)
from slidewin._core import cache
from slidewin._core.dtypes import INTEGERS
from slidewin._cuda.support import obstacle
from slidewin._ops.base import Differentiable, Function
from slidewin._ops.bordered import Bordered
from slidewin._ops.conv import Conv
from slidewin._ops.pool import Pool
from slidewin._ops.standard import in_order
from slidewin._ops.statistics import Statistic

Returned = Tensor | tuple[Tensor, ...]

_CONCRETE_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class _NoKernels(Exception):
    """The options of a call on CUDA take it to standard operators."""


def route(function: Function, arguments: tuple[object, ...], out: Tensor | None, *operands: Tensor) -> Returned:
    _check_kinds(function, operands)
    subclasses = [tensor for tensor in (*operands, out) if _overrides_functions(tensor)]
    if subclasses and torch.overrides.has_torch_function(subclasses):
        return torch.overrides.handle_torch_function(route, subclasses, function, arguments, out, *operands)
    inputs = [_prepared(function, name, tensor) for name, tensor in zip(function.operands, operands, strict=False)]
    tensors = inputs if out is None else [*inputs, out]
    trains = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in inputs])

    literals = cache.exact_key(arguments)

    def make() -> TensorProgram:
        if literals and out is None and not function.constants and runs_on_cpu(inputs[0]):
            return program_for_call(function, arguments, literals, inputs, trains)
        op = _checked(function, arguments, inputs, out)
        if inputs[0].is_cuda and not op.has_cuda_kernels:
            raise _NoKernels
        return new_program(op, tensors, has_out=out is not None, trains=trains)

    has_kernels = not inputs[0].is_cuda or (function.on_cuda and obstacle() is None)
    if has_kernels and not kinds.is_observed(tensors):
        try:
            found = look_up(literals and (function, literals, out is None, torch.is_grad_enabled()), tensors, make)
        except _NoKernels:
            found = None
        if found:
            return finish(found[0], tensors, found[1])

    op = _checked(function, _specialised(function, arguments), inputs, out)
    if out is not None:
        check_writable("out", out)
    _check_updatable([inputs[number] for number in op.updated])
    for tensor in tensors:
        kinds.check_storage(tensor)
    has_kernels = has_kernels and (op.has_cuda_kernels or not inputs[0].is_cuda)
    by_kernels = has_kernels and not kinds.needs_standard_operators(inputs)
    y, *others = _by_kernels(op, inputs, trains) if by_kernels else _standard(op, inputs)
    if out is not None:
        y = out.copy_(y)
    return (y, *others) if others else y


def finish(program: TensorProgram, tensors: Sequence[Tensor], addresses: list[int]) -> Returned:
    """Runs a user's call by its program."""
    if program.updated:
        statistics = [tensors[number] for number in program.updated]
        _check_updatable(statistics)
        increment_version(statistics)
    results: Sequence[Tensor] = program.run(tensors, addresses)
    if program.trains:
        results = with_gradients(program.op, tensors, results, program.returned)  # type: ignore[arg-type]
    return results[0] if len(results) == 1 else tuple(results)


def _check_updatable(statistics: Sequence[Tensor]) -> None:
    for tensor in statistics:
        check_writable("a running statistic", tensor)


def _by_kernels(op: Differentiable, inputs: Sequence[Tensor], trains: bool) -> Sequence[Tensor]:
    running = op.for_training() if trains else op
    results = store_updates(op.updated, inputs, run_kernels(running, *inputs))
    return with_gradients(running, inputs, results, len(op.results()) - len(op.updated)) if trains else results


def _standard(op: Differentiable, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    unwrapped = [torch.func.debug_unwrap(tensor) for tensor in inputs]
    if kinds.describe(unwrapped) is not None:
        check_values(op, unwrapped)
    if is_tracing():
        inputs = [_with_checked_window_axes(op, inputs[0]), *inputs[1:]]
    results = [in_order(result, form.order) for result, form in zip(op.standard(*inputs), op.results(), strict=True)]
    return store_updates(op.updated, inputs, results)


def _with_checked_window_axes(op: Differentiable, x: Tensor) -> Tensor:
    """Returns x through operators that raise if a trace of `op` is run on another size of any window axis.

    The standard operators hold those sizes as constants, and `jit.trace` has no guards that would notice.
    """
    if isinstance(op, (Pool, Conv, Statistic, Bordered)):
        shape = op.inputs()[0].shape
        for dim in op.window.dims:
            (x,) = x.split_with_sizes([shape[dim]], dim)
    return x


def _checked(
    function: Function, arguments: tuple[object, ...], inputs: Sequence[Tensor], out: Tensor | None
) -> Differentiable:
    x = inputs[0]
    op = function.check([kinds.layout_of(tensor) for tensor in inputs], *arguments)
    for name, tensor in zip(function.operands, inputs, strict=False):
        if name in function.constants and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, but cannot have one; pass {name}.detach() {_given(x)}")
    if out is None:
        return op
    shape = op.results()[0].shape
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor of shape {shape}, not {type(out).__name__}")
    if out.is_nested or out.layout != torch.strided:
        raise TypeError(f"out must be a dense tensor of shape {shape}, not a sparse or nested one")
    check_out(op, kinds.layout_of(out))
    if out.device != x.device:
        raise ValueError(f"out is on {out.device}, but x is on {x.device} {_given(x)}")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (out, *inputs)):
        raise ValueError(f"out cannot be used when a gradient is needed: drop it or use no_grad() {_given(x)}")
    return op


def _check_kinds(function: Function, operands: Sequence[Tensor]) -> None:
    x = operands[0]
    for name, tensor in zip(function.operands, operands, strict=False):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, as x is, not {type(tensor).__name__} {_given(x)}")
        if tensor.is_nested:
            raise TypeError(f"{name} is a nested tensor; pass its parts one at a time")
        if tensor.layout != torch.strided:
            raise TypeError(f"{name} has layout {tensor.layout}, not a dense one; pass {name}.to_dense() {_given(x)}")
        if tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device}, but x is on {x.device} {_given(x)}")
        if isinstance(tensor, PLACEHOLDERS) != isinstance(x, PLACEHOLDERS) and not kinds.is_observed(()):
            raise TypeError(f"one of x and {name} is a fake tensor, and the other is not {_given(x)}")


def _given(x: Tensor) -> str:
    return f"(input shape {tuple(x.shape)})"


def _overrides_functions(value: object) -> bool:
    return isinstance(value, Tensor) and type(value) not in kinds.ORDINARY and not kinds.is_wrapper(value)


def _prepared(function: Function, name: str, tensor: Tensor) -> Tensor:
    """Returns an operand as its operation reads it."""
    if name in function.constants:  # which may be updated, and so must not be copied
        return tensor
    prepared = kinds.resolved(tensor)
    if name == "indices" and tensor.dtype != torch.int64 and kinds.DTYPE_NAMES[tensor.dtype] in INTEGERS:
        kinds.check_storage(tensor)
        prepared = prepared.to(torch.int64)
        if tensor.dtype == torch.uint64:
            prepared = prepared.masked_fill(prepared < 0, 2**63 - 1)  # so that none wraps round to -1
    device = tensor.device.type
    is_cast = (
        function.follows_autocast and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    )
    if is_cast and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16):
        kinds.check_storage(tensor)
        prepared = prepared.to(torch.get_autocast_dtype(device))
    return prepared


def _specialised(function: Function, arguments: tuple[object, ...]) -> tuple[object, ...]:
    """Making a symbolic argument concrete records a guard of the graph."""

    def concrete(value: object) -> object:
        if isinstance(value, (tuple, list)):
            items = [concrete(item) for item in value]
            return items if isinstance(value, list) else tuple(items)
        return _CONCRETE_TYPES[type(value)](value) if type(value) in _CONCRETE_TYPES else value

    names = list(inspect.signature(function.check).parameters)[1:]
    symbolic = [names.index(name) for name in function.symbolic]
    return tuple(value if place in symbolic else concrete(value) for place, value in enumerate(arguments))
