"""Kernels are tried on seeded values in the layouts of a user's call. Its own values may be all zeros, or NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from slidewin._core.memory import reach
from slidewin._cuda.standard import run_standard
from slidewin._ops.base import Operation
from slidewin._ops.pool import PoolGradient
from slidewin._ops.reductions import NORMS

_TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-3, torch.float64: 1e-9}
"""An error may be this share of a result's largest value. That catches wrong code, and no long sum's rounding."""
_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def sample_inputs(op: Operation, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Returns tensors with the strides of `inputs`.

    The first has all its digits, which shows up another order of summing. The other floats are odd eighths, so that an
    activation's input is exact and lies on the same side of a corner for everyone. Indices stay the user's.
    """
    generator = torch.Generator(inputs[0].device).manual_seed(0)
    samples = []
    for number, tensor in enumerate(inputs):
        memory = tensor.detach().as_strided((reach(tensor.shape, tensor.stride())[1],), (1,))
        if tensor.is_floating_point() and number == 0:
            memory = torch.empty_like(memory).uniform_(-1, 1, generator=generator)
        elif tensor.is_floating_point():
            memory = torch.empty_like(memory).random_(-4, 4, generator=generator).mul_(1 / 4).add_(1 / 8)
        elif number == 0:
            memory = torch.empty_like(memory)
            memory.view(torch.uint8).random_(2 if tensor.dtype == torch.bool else 256, generator=generator)
        elif isinstance(op, PoolGradient) and tensor.dtype == torch.int64:  # standard operators skip no stray index
            memory = memory.clamp(-1, math.prod(axis.length for axis in op.pool.window.axes) - 1)
        samples.append(memory.as_strided(tensor.shape, tensor.stride()))
    if isinstance(op, PoolGradient) and op.pool.reduction in NORMS:
        _, y, x = samples
        run_standard(op.pool, [x], [y])
    return samples


def bits(tensor: Tensor) -> Tensor:
    """Returns a view as signed integers, which compare NaNs too, and which every operator takes."""
    return tensor.detach().view(_SAME_SIZE[tensor.itemsize])


def have_same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(bits(first), bits(second))


def are_close(actual: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point() or expected.numel() == 0:
        return have_same_bits(actual, expected)
    largest = expected.nan_to_num(0, 0, 0).abs_().amax().item()
    return torch.allclose(actual, expected, rtol=0, atol=_TOLERANCES[expected.dtype] * largest, equal_nan=True)
