"""Standard operators give the answer by which the kernels are checked, and take their place if they fail.

They work in float64, which keeps cuDNN from rounding to TF32. They hold many bytes for each tap, so a large call is
cut along its batch.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from slidewin._core import Axis
from slidewin._ops.base import Operation
from slidewin._ops.pool import Pool, PoolGradient

Result = TypeVar("Result")

MOST_ELEMENTS = 1 << 24
"""The largest array of a piece has at most so many elements, unless that of one sample has more."""
_MOST_PATCH_ELEMENTS = 1 << 25
"""A pool whose patches of one plane have more would need gigabytes, also of the host's memory for its tables."""


class _ThisThread(threading.local):
    wants_pytorch = False


this_thread = _ThisThread()


@contextmanager
def pytorch_only() -> Iterator[None]:
    """The drop-in takes none of this thread's calls meanwhile, or the kernels would be compared with themselves."""
    before, this_thread.wants_pytorch = this_thread.wants_pytorch, True
    try:
        yield
    finally:
        this_thread.wants_pytorch = before


def _pool_axes(op: Operation) -> Sequence[Axis]:
    pool = op.pool if isinstance(op, PoolGradient) else op
    return pool.window.axes if isinstance(pool, Pool) else ()


def _copies_of_each_element(op: Operation) -> float:
    """A pool gathers the taps of all its windows into patches, along one axis at a time."""
    return max([1, *[axis.outputs * axis.size / axis.length for axis in _pool_axes(op)]])


def is_affordable(op: Operation) -> bool:
    """Whether the smallest piece is small enough to be computed only for the sake of a check."""
    plane = math.prod(max(axis.length, axis.outputs) for axis in _pool_axes(op))
    return plane * _copies_of_each_element(op) <= _MOST_PATCH_ELEMENTS


def run_standard(op: Operation, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Writes the results of `op`, as a program would."""
    is_large = max(tensor.numel() for tensor in (*inputs, *results)) * _copies_of_each_element(op) > MOST_ELEMENTS
    for dim, size in enumerate(inputs[0].shape):
        dependence = op.dependence(dim)
        if is_large and size > 1 and dependence and dependence.is_batch:
            return _run_halves(op, inputs, results, dim, dependence.parameters, dependence.sums)
    evaluated = on_a_new_thread(partial(_evaluate, op, inputs), inputs[0].get_device())
    with torch.no_grad():
        for result, values in zip(results, evaluated, strict=True):
            result.copy_(values)


def _run_halves(
    op: Operation, inputs: Sequence[Tensor], results: Sequence[Tensor], dim: int, parameters: int, sums: int
) -> None:
    """The last `parameters` of the inputs serve both halves, and both give a term of the last `sums` of the results."""
    size, cut_inputs, cut_results = inputs[0].shape[dim], len(inputs) - parameters, len(results) - sums
    terms = [result.new_empty((2, *result.shape), dtype=torch.float64) for result in results[cut_results:]]
    for half, (start, count) in enumerate([(0, size // 2), (size // 2, size - size // 2)]):
        read = [tensor.detach().narrow(dim, start, count) for tensor in inputs[:cut_inputs]]
        written = [tensor.detach().narrow(dim, start, count) for tensor in results[:cut_results]]
        piece = op.resized(dim, Axis(count, count))
        run_standard(piece, [*read, *inputs[cut_inputs:]], [*written, *[pair[half] for pair in terms]])
    for result, pair in zip(results[cut_results:], terms, strict=True):
        result.copy_(pair.sum(0))


def _evaluate(op: Operation, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    copies = [x.detach().to(torch.float64 if x.is_floating_point() else x.dtype, copy=True) for x in inputs]
    return op.standard(*copies)


def on_a_new_thread(function: Callable[[], Result], device: int) -> Result:
    """Calls `function` on the caller's stream, but free of all else that PyTorch keeps for each thread.

    The caller may be below autograd in the dispatcher, or under saved-tensor hooks, `vmap` or inference mode.
    """
    stream = torch.cuda.current_stream(device)

    def call() -> Result:
        with torch.cuda.stream(stream), pytorch_only(), torch.no_grad():
            with torch.autograd.set_multithreading_enabled(False):  # the device's own thread may be the caller
                return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()
