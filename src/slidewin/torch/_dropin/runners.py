"""Running a call that we take, and giving the results as PyTorch's operator does.

Most operators need only `routes.finish`, which gives the program's results as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

from torch import Tensor

from slidewin._arrays.tensors.autograd import with_gradients
from slidewin._arrays.tensors.internals import empty_on_cpu
from slidewin._arrays.tensors.programs import TensorProgram, run_program
from slidewin._ops.base import ParameterGradients
from slidewin._ops.norm import Norm

Runner = Callable[[TensorProgram, Sequence[Tensor], list[int]], object]
"""Takes a program, its inputs and their addresses."""


def gradients(program: TensorProgram, inputs: Sequence[Tensor], addresses: list[int]) -> tuple[Tensor | None, ...]:
    return cast(ParameterGradients, program.op).arrange(program.run(inputs, addresses))


def batch_norm(program: TensorProgram, inputs: Sequence[Tensor], addresses: list[int]) -> tuple[Tensor, ...]:
    """An earlier pass may have saved the running statistics, so their versions stay, as they do in PyTorch."""
    results = program.run(inputs, addresses)
    if not cast(Norm, program.op).training:  # PyTorch saves no statistics, and gives empty ones
        dtype = inputs[1].dtype
        return results[0], empty_on_cpu((0,), (1,), dtype), empty_on_cpu((0,), (1,), dtype)
    return tuple(results)


def instance_norm(program: TensorProgram, inputs: Sequence[Tensor], addresses: list[int]) -> Tensor:
    if not program.trains:
        return program.run(inputs, addresses)[0]
    # PyTorch saves these copies, so a model is free to change the originals before its backward pass.
    x, *parameters = inputs
    saved = [x.contiguous(), *[parameter.clone() for parameter in parameters]]
    op = cast(Norm, program.op)
    return with_gradients(op, saved, run_program(op, saved), returned=1)[0]
