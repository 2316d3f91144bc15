"""On the first route, plain tensors run a cached program."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from slidewin._arrays.operands import BrokenOperandError, check_forms, overlaps_with
from slidewin._arrays.tensors.internals import increment_version
from slidewin._arrays.tensors.kinds import ORDINARY, check_memory, layout_of, resolved
from slidewin._arrays.tensors.lookup import look_up, recall
from slidewin._arrays.tensors.memory import Blueprint, new_tensor
from slidewin._arrays.tensors.threads import team
from slidewin._core import Layout
from slidewin._cpu.lowering import lower
from slidewin._ops import patterns
from slidewin._ops.base import Differentiable, Function, Operation
from slidewin._runtime.executable import Executable
from slidewin._runtime.linker import link

if TYPE_CHECKING:
    from slidewin._cuda.tuning import TunedProgram

Lower = Callable[[Operation, Sequence[Layout], Sequence[Layout]], "Executable | TunedProgram"]
"""It takes the layouts of the inputs and those of the results."""


@dataclass(slots=True, weakref_slot=True)
class TensorProgram(ABC):
    """It runs an operation on tensors of certain layouts."""

    op: Operation
    trains: bool
    """Whether it also gives what the backward pass needs, after the `returned` results that the caller sees."""
    returned: int
    updated: tuple[int, ...]
    """It writes to these inputs. Any other that the operation updates has its new value among the last results."""
    executable: Executable | TunedProgram
    fresh: list[Blueprint]
    overlaps: list[tuple[int, range]] | None
    """It is None unless the last tensor receives the first result."""

    @classmethod
    def of(
        cls, op: Operation, layouts: Sequence[Layout], plan: Lower, has_out: bool, trains: bool, in_place: bool
    ) -> Self:
        updated = op.updated if in_place else ()
        returned = len(op.results()) - len(updated)
        if trains and isinstance(op, Differentiable):
            op = op.for_training()
        inputs, outs = (layouts[:-1], layouts[-1:]) if has_out else (layouts, [])
        forms = op.results()
        forms = forms[len(outs) : len(forms) - len(updated)]
        executable = plan(op, inputs, [*outs, *[form.layout() for form in forms]])
        overlaps = overlaps_with(outs[0], inputs) if has_out else None
        return cls(op, trains, returned, updated, executable, list(map(Blueprint.of, forms)), overlaps)

    @property
    def nbytes(self) -> int:
        return self.executable.nbytes

    def run(self, tensors: Sequence[Tensor], addresses: list[int]) -> list[Tensor]:
        """`addresses` are those that the lookup gave for `tensors`, and may get those of the results appended."""
        if self.overlaps is None:
            return self._launch(tensors, [], addresses)
        inputs, out = tensors[:-1], tensors[-1]
        check_writable("out", out)
        for number, overlapping in self.overlaps:
            if addresses[-1] - addresses[number] in overlapping:
                y, *others = store_updates(self.updated, inputs, run_program(self.op, inputs))
                return [out.copy_(y), *others]
        results = self._launch(inputs, [out], addresses)
        increment_version((out,))
        return results

    @abstractmethod
    def _launch(self, inputs: Sequence[Tensor], results: list[Tensor], addresses: list[int]) -> list[Tensor]:
        """`results` holds any `out`, and gets the fresh ones appended."""


class _OnCpu(TensorProgram):
    __slots__ = ()
    executable: Executable

    def _launch(self, inputs: Sequence[Tensor], results: list[Tensor], addresses: list[int]) -> list[Tensor]:
        if results:  # a kernel finds a bad value only when it has begun to write
            self.op.check_values(*inputs)
        for blueprint in self.fresh:
            result = new_tensor(blueprint)
            addresses.append(result.data_ptr())
            results.append(result)
        if self.executable.run(team(), addresses):
            self.op.check_values(*inputs)
        return results


class _OnCuda(TensorProgram):
    __slots__ = ()
    executable: TunedProgram

    def _launch(self, inputs: Sequence[Tensor], results: list[Tensor], addresses: list[int]) -> list[Tensor]:
        if self.op.checks_values:  # a kernel skips a bad one, and cannot report it
            check_values(self.op, inputs)
        for shape, strides, dtype, _ in self.fresh:
            result = inputs[0].new_empty_strided(shape, strides, dtype=dtype)
            addresses.append(result.data_ptr())
            results.append(result)
        self.executable.run((*inputs, *results), addresses)
        return results


def _lower_for_cpu(op: Operation, inputs: Sequence[Layout], results: Sequence[Layout]) -> Executable:
    return link(lower(op, inputs, results, team().size))


def new_program(
    op: Operation, tensors: Sequence[Tensor], *, has_out: bool = False, trains: bool = False, in_place: bool = True
) -> TensorProgram:
    options = has_out, trains, in_place
    if not runs_on_cpu(tensors[0]):
        from slidewin._cuda.tuning import TunedProgram  # which needs Triton

        layouts = [layout_of(tensor, tensor.data_ptr()) for tensor in tensors]
        return _OnCuda.of(op, layouts, partial(TunedProgram, device=tensors[0].get_device()), *options)
    layouts = list(map(layout_of, tensors))
    key = options, team().size
    return patterns.for_operation(
        key, op, lambda op, layouts: _OnCpu.of(op, layouts, _lower_for_cpu, *options), layouts
    )


def program_for_call(
    function: Function, arguments: tuple[object, ...], literals: bytes, inputs: Sequence[Tensor], trains: bool
) -> TensorProgram:
    """Checks and plans a call on the CPU that has no `out`. The `literals` stand for its arguments."""

    def plan(layouts: Sequence[Layout], _: object) -> TensorProgram:
        op = function.check(layouts, *arguments)
        return _OnCpu.of(op, layouts, _lower_for_cpu, has_out=False, trains=trains, in_place=True)

    layouts = list(map(layout_of, inputs))
    weight = function.has_weight and layouts[1].shape
    return patterns.for_layouts((function, literals, trains, weight, team().size), plan, layouts)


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
