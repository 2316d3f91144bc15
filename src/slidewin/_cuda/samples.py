"""Kernels are tried on seeded values in the layouts of a user's call. Its own values may be all zeros, or NaN."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from slidewin._core.memory import reach
from slidewin._cuda.standard import run_standard
from slidewin._ops.base import Operation
from slidewin._ops.pool import Pool, PoolGradient
from slidewin._ops.reductions import NORMS

_TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-3, torch.float64: 1e-6}
"""An error may be this share of a result's largest value. That catches wrong code, and no long sum's rounding.
In float64 it allows for PyTorch's hardswish on CUDA, whose 1/6 has float32's digits."""
_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def sample_inputs(op: Operation, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Returns tensors with the strides of `inputs`.

    The first, x or dy, has all its digits, which shows up another order of summing. The other floats are odd eighths,
    so that an activation's input is exact and lies on the same side of a corner for everyone. An unpool keeps the
    user's indices, which have been checked.
    """
    generator = torch.Generator(inputs[0].device).manual_seed(0)
    first = _noise(_memory_for(inputs[0]), generator).as_strided(inputs[0].shape, inputs[0].stride())
    if isinstance(op, PoolGradient):
        return [first, *_saved_by(op.pool, inputs[1:], generator)]
    return [first, *[_eighths(each, generator) if each.is_floating_point() else each for each in inputs[1:]]]


def _memory_for(like: Tensor) -> Tensor:
    """Returns a row that can be viewed with the shape and the strides of `like`."""
    return like.new_empty(reach(like.shape, like.stride())[1])


def _noise(memory: Tensor, generator: torch.Generator) -> Tensor:
    if memory.is_floating_point():
        return memory.uniform_(-1, 1, generator=generator)
    memory.view(torch.uint8).random_(2 if memory.dtype == torch.bool else 256, generator=generator)
    return memory


def _eighths(like: Tensor, generator: torch.Generator) -> Tensor:
    memory = _memory_for(like).random_(-4, 4, generator=generator).mul_(1 / 4).add_(1 / 8)
    return memory.as_strided(like.shape, like.stride())


def _saved_by(pool: Pool, saved: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
    """Returns what a forward pass on seeded values saves: nothing, an argmax, or a norm's y and x."""
    if not saved:
        return []
    result = _memory_for(saved[0]).as_strided(saved[0].shape, saved[0].stride())
    if pool.reduction in NORMS:
        x = _eighths(saved[1], generator)
        run_standard(pool, [x], [result])
        return [result, x]
    x = _noise(result.new_empty(pool.window.shape, dtype=getattr(torch, pool.dtype)), generator)
    run_standard(pool, [x], [x.new_empty(result.shape), result])
    return [result]


def bits(tensor: Tensor) -> Tensor:
    """Returns a view as signed integers, which compare NaNs too, and which every operator takes."""
    return tensor.detach().view(_SAME_SIZE[tensor.itemsize])


def have_same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(bits(first), bits(second))


def are_close(op: Operation, actual: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point() or expected.numel() == 0:
        return have_same_bits(actual, expected)
    largest = expected.nan_to_num(0, 0, 0).abs_().amax().item()
    # A result may be tiny by chance, or in an activation's tail. Only an average's gradient is so by nature.
    least = torch.finfo(expected.dtype).smallest_normal if isinstance(op, PoolGradient) else 1 / 8
    tolerance = _TOLERANCES[expected.dtype] * max(largest, least)
    return torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
