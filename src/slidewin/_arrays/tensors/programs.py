"""On the first route, plain tensors run a cached program."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, get_num_threads

from slidewin._arrays.operands import BrokenOperandError, check_forms, overlaps_with
from slidewin._arrays.tensors.internals import increment_version
from slidewin._arrays.tensors.kinds import ORDINARY, check_memory, layout_of, resolved
from slidewin._arrays.tensors.lookup import look_up, recall
from slidewin._arrays.tensors.memory import Blueprint, new_tensor
from slidewin._core import Layout
from slidewin._cpu.lowering import lower
from slidewin._ops.base import Differentiable, Operation
from slidewin._runtime.executable import Executable
from slidewin._runtime.threads import openmp_team

_LIBRARY = torch._C.__file__


class TensorProgram(ABC):
    """It runs an operation on tensors like these. With `has_out`, the last of them receives the first result.

    With `trains`, it also gives what the backward pass needs, after the `returned` results that the caller sees.
    With `in_place`, it writes to the inputs that are `updated`. Otherwise their new values are its last results.
    """

    __slots__ = ("__weakref__", "_fresh", "_overlaps", "nbytes", "op", "returned", "trains", "updated")

    def __init__(self, op: Operation, tensors: Sequence[Tensor], has_out: bool, trains: bool, in_place: bool) -> None:
        forms = op.results()
        self.trains, self.updated = trains, op.updated if in_place else ()
        self.returned = len(forms) - len(self.updated)
        if trains and isinstance(op, Differentiable):
            op = op.for_training()
            forms = op.results()
        self.op = op
        layouts = [layout_of(tensor, tensor.data_ptr()) for tensor in tensors]
        inputs, outs = (layouts[:-1], layouts[-1:]) if has_out else (layouts, [])
        forms = forms[len(outs) : len(forms) - len(self.updated)]
        self._fresh = list(map(Blueprint.of, forms))
        self._overlaps = overlaps_with(outs[0], inputs) if has_out else None
        self.nbytes = self._lower(inputs, outs + [form.layout() for form in forms])

    def run(self, tensors: Sequence[Tensor], addresses: list[int]) -> list[Tensor]:
        """`addresses` are those that the lookup gave for `tensors`, and may get those of the results appended."""
        if self._overlaps is None:
            return self._launch(tensors, [], addresses)
        inputs, out = tensors[:-1], tensors[-1]
        check_writable("out", out)
        for number, overlapping in self._overlaps:
            if addresses[-1] - addresses[number] in overlapping:
                y, *others = store_updates(self.updated, inputs, run_program(self.op, inputs))
                return [out.copy_(y), *others]
        results = self._launch(inputs, [out], addresses)
        increment_version((out,))
        return results

    @abstractmethod
    def _lower(self, inputs: Sequence[Layout], results: Sequence[Layout]) -> int:
        """Returns the bytes that the program takes."""

    @abstractmethod
    def _launch(self, inputs: Sequence[Tensor], results: list[Tensor], addresses: list[int]) -> list[Tensor]:
        """`results` holds any `out`, and gets the fresh ones appended."""


class _OnCpu(TensorProgram):
    __slots__ = ("_executable",)

    def _lower(self, inputs: Sequence[Layout], results: Sequence[Layout]) -> int:
        self._executable = Executable(lower(self.op, inputs, results))
        return self._executable.nbytes

    def _launch(self, inputs: Sequence[Tensor], results: list[Tensor], addresses: list[int]) -> list[Tensor]:
        if results:  # a kernel finds a bad value only when it has begun to write
            self.op.check_values(*inputs)
        for blueprint in self._fresh:
            result = new_tensor(blueprint)
            addresses.append(result.data_ptr())
            results.append(result)
        if self._executable.run(openmp_team(_LIBRARY, get_num_threads()), addresses):
            self.op.check_values(*inputs)
        return results


class _OnCuda(TensorProgram):
    __slots__ = ("_executable",)

    def _lower(self, inputs: Sequence[Layout], results: Sequence[Layout]) -> int:
        from slidewin._cuda import executable, lowering  # which need Triton

        self._executable = executable.CudaExecutable(lowering.lower(self.op, inputs, results))
        return self._executable.nbytes

    def _launch(self, inputs: Sequence[Tensor], results: list[Tensor], addresses: list[int]) -> list[Tensor]:
        check_values(self.op, inputs)  # a kernel skips a bad one, and cannot report it
        results += [
            inputs[0].new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype, _ in self._fresh
        ]
        self._executable(*inputs, *results)
        return results


def new_program(
    op: Operation, tensors: Sequence[Tensor], *, has_out: bool = False, trains: bool = False, in_place: bool = True
) -> TensorProgram:
    return (_OnCpu if runs_on_cpu(tensors[0]) else _OnCuda)(op, tensors, has_out, trains, in_place)


def store_updates(updated: Sequence[int], inputs: Sequence[Tensor], results: list[Tensor]) -> list[Tensor]:
    """Copies the last results into the `updated` inputs, and returns the others."""
    for number in reversed(updated):
        inputs[number].copy_(results.pop())
    return results


def runs_on_cpu(x: Tensor) -> bool:
    if not (x.is_cpu or x.is_cuda):
        raise TypeError(f"x is on {x.device}, but must be on the CPU or CUDA (input shape {tuple(x.shape)})")
    return x.is_cpu


def check_values(op: Operation, inputs: Sequence[Tensor]) -> None:
    """Reading a value waits for the device, which the capture of a CUDA graph forbids."""
    if not (inputs[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        op.check_values(*inputs)


def check_writable(name: str, tensor: Tensor) -> None:
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        shape = tuple(tensor.shape)
        raise ValueError(f"{name}, of shape {shape}, is an inference tensor, which is read-only outside inference mode")


def run_program(op: Operation, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Runs an operation that was made before its inputs were, as a gradient is. It changes none of them."""
    found = recall(op, inputs)
    if found is None:
        inputs = [tensor if type(tensor) in ORDINARY else tensor.as_subclass(Tensor) for tensor in inputs]
        check_memory(inputs)
        inputs = list(map(resolved, inputs))

        def make() -> TensorProgram:
            check_forms(op.inputs(), [layout_of(tensor) for tensor in inputs])
            return new_program(op, inputs, in_place=False)

        found = look_up(op, inputs, make)
    if found is None:
        raise BrokenOperandError(f"an operand has no memory that could be read (input shape {op.inputs()[0].shape})")
    return found[0].run(inputs, found[1])
