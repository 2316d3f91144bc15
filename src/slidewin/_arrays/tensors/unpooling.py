"""Unpooling of tensors, and its gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from slidewin import _cpu
from slidewin._arrays.tensors import composed, devices
from slidewin._arrays.tensors.kinds import is_plain
from slidewin._arrays.tensors.results import Plan, deliver, destination, in_order
from slidewin._core import memory
from slidewin._core.operations import Unpool


def run(plan: Plan[Unpool], x: Tensor, indices: Tensor, out: Any = None) -> Any:
    indices = as_int64(indices)
    if out is not None:
        y = destination(plan, out, x, indices)
        if y is out:
            check_indices(plan.op, indices)  # a kernel finds a bad one only when it has begun to write
    elif x.requires_grad and torch.is_grad_enabled():
        return _Unpooling.apply(x, indices, plan)
    else:
        y = plan.result.allocate(x)
    if plan.gradient.is_empty:
        y.zero_()
    else:
        devices.backend_for(x).unpool(plan.op, x, indices, y)
    return y if out is None else deliver(y, out)


def as_int64(indices: Tensor) -> Tensor:
    if indices.dtype == torch.int64:
        return indices
    signed = indices.to(torch.int64)
    return signed.masked_fill(signed < 0, 2**63 - 1) if indices.dtype == torch.uint64 else signed  # none wraps to -1


def check_indices(op: Unpool, indices: Tensor) -> None:
    """Refuse an index outside the plane, if the values can be read."""
    if is_plain(indices) and indices.numel():
        _cpu.check_indices(op, *map(int, indices.permute(memory.axis_order(indices.shape, indices.stride())).aminmax()))


class _Unpooling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, indices: Tensor, plan: Plan[Unpool]) -> Any:
        ctx.plan = plan
        ctx.save_for_backward(indices)
        return run(plan, x, indices)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return in_order(composed.unpool_backward(ctx.plan.op, dy, *ctx.saved_tensors), ctx.plan.order), None, None
