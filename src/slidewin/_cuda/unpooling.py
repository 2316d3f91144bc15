"""Unpooling: y[j] = x[the last i with indices[i] = j], or 0. It is composed from PyTorch's operators.

Bytes: x, the indices and y, and an int64 per element of y that elects the last writer. A plain scatter would leave
that to chance, while a maximum is the same in any order.
"""

from __future__ import annotations

import math

import torch

from slidewin._core.operations import Unpool

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _check_indices(op: Unpool, indices: torch.Tensor, plane: int) -> None:
    """This waits for the device, which a graph capture forbids: there, bad indices are skipped instead."""
    if indices.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    lowest, highest = torch.stack(torch.aminmax(indices)).tolist()
    if lowest < -1 or highest >= plane:
        raise ValueError(
            f"indices holds {lowest if lowest < -1 else highest}, but must lie from -1 to {plane - 1} "
            f"for output_size={op.sizes} (input shape {op.shape})"
        )


def unpool(op: Unpool, x: torch.Tensor, indices: torch.Tensor, y: torch.Tensor) -> None:
    """Place `x` at `indices`, or raise ValueError if one is below -1 or outside the plane."""
    if x.numel() == 0:
        y.zero_()
        return
    plane = math.prod(op.sizes)
    _check_indices(op, indices, plane)
    last = tuple(range(-len(op.dims), 0))
    bits = _BITS[x.element_size()]
    values, targets = (item.movedim(op.dims, last).flatten(last[0]) for item in (x.view(bits), indices))
    targets = targets.where((targets >= 0) & (targets < plane), plane)
    writers = targets.new_full((*targets.shape[:-1], plane + 1), -1)
    positions = torch.arange(targets.shape[-1], device=x.device).expand_as(targets)
    writers = writers.scatter_reduce_(-1, targets, positions, "amax")[..., :plane]
    unwritten = writers < 0
    placed = values.gather(-1, writers.clamp_(min=0)).masked_fill_(unwritten, 0)
    y.view(bits).movedim(op.dims, last).copy_(placed.unflatten(-1, op.sizes))
