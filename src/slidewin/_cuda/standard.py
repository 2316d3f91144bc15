"""Standard operators give the answer by which the kernels are checked, and take their place if they fail.

They work in float64, which keeps cuDNN from rounding to TF32. They hold many bytes for each tap, so a large call is
cut along its batch.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from slidewin._core import Axis
from slidewin._ops.base import Operation

MOST_ELEMENTS = 1 << 22
"""An operand of a piece has at most so many elements, unless one sample has more."""


class _ThisThread(threading.local):
    is_in_standard_operators = False
    """The drop-in takes none of these calls, or the kernels would be checked against themselves."""


this_thread = _ThisThread()


def run_standard(op: Operation, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Writes the results of `op`, as a program would."""
    is_large = max(tensor.numel() for tensor in (*inputs, *results)) > MOST_ELEMENTS
    for dim, size in enumerate(inputs[0].shape):
        dependence = op.dependence(dim)
        if is_large and size > 1 and dependence and dependence.is_batch:
            return _run_halves(op, inputs, results, dim, dependence.parameters, dependence.sums)
    with torch.no_grad():
        for result, values in zip(results, _evaluate(op, inputs), strict=True):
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
    """A gradient needs autograd, on this thread. Leaving inference mode turns that on even below the dispatcher."""
    this_thread.is_in_standard_operators = True
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
            copies = [x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True) for x in inputs]
            return op.standard(*copies)
    finally:
        this_thread.is_in_standard_operators = False
