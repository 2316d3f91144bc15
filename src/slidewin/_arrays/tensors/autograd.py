"""Results that came from kernels get their gradients from one autograd function, which follows each op's recipe."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, is_grad_enabled

from slidewin._arrays.operands import check_forms
from slidewin._arrays.tensors import programs
from slidewin._arrays.tensors.internals import PLACEHOLDERS, dispatch_modes, forward_mode, hidden_from_dynamo
from slidewin._arrays.tensors.kinds import ORDINARY, check_memory, layout_of, needs_standard_operators
from slidewin._arrays.tensors.lookup import recall
from slidewin._arrays.tensors.versions import private_names
from slidewin._ops.base import Differentiable, Operation


def run_kernels(op: Operation, *inputs: Tensor) -> list[Tensor]:
    """Runs a cached program if nothing needs to see that, and else our operator. Autograd sees neither."""
    x = inputs[0]
    if not (dispatch_modes() or x.is_meta or (type(x) not in ORDINARY and isinstance(x, PLACEHOLDERS))):
        return programs.run_program(op, inputs)
    from slidewin._arrays.tensors.graph_operator import run_operator

    with torch.no_grad():
        return run_operator(op, inputs)


def with_gradients(
    op: Differentiable, inputs: Sequence[Tensor], results: list[Tensor], returned: int
) -> Sequence[Tensor]:
    """Returns the first `returned` of the `results` of `op`, a training form, as autograd's functions of `inputs`."""
    if torch.is_inference_mode_enabled():  # where `enable_grad` has no effect
        return results[:returned]
    return _record((op, results, returned), *inputs)


class _RecordedContext(Protocol):
    op: Differentiable
    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


class Slidewin(torch.autograd.Function):
    """Its name shows in `grad_fn`. The results have been computed already."""

    @staticmethod
    def forward(
        ctx: _RecordedContext, call: tuple[Differentiable, list[Tensor], int], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        op, results, returned = call
        ctx.op = op
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*op.saved(inputs, results))
        return tuple(results[:returned])

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: _RecordedContext, dy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if dy is None:
            return (None,) * len(ctx.needs_input_grad)
        op, needed, saved = ctx.op, ctx.needs_input_grad[1:], ctx.saved_tensors
        kind = op.gradient_kind
        if not (kind == "composite" or is_grad_enabled() or dispatch_modes() or forward_mode._current_level >= 0):
            try:
                return None, *op.gradients(_run_recalled, needed, dy, *saved)
            except _NotRecalled:
                pass
        is_standard = (is_grad_enabled() and kind != "linear") or needs_standard_operators((dy, *saved))
        if is_standard or kind == "composite":  # a kernel's lookup makes the same checks
            _check_saved(op, dy, saved)
        if is_standard:
            return None, *op.standard_gradients(needed, dy, *saved)
        return None, *op.gradients(_run_linear if kind == "linear" else run_kernels, needed, dy, *saved)


class _NotRecalled(Exception):
    """No guard knows these tensors, so they need all the checks."""


def _run_recalled(op: Operation, *inputs: Tensor) -> Sequence[Tensor]:
    """Inside autograd's engine the caches are cold, and each call of Python's costs as much as a small kernel."""
    found = recall(op, inputs)
    if found is None:
        raise _NotRecalled
    return found[0].run(inputs, found[1])


def _run_linear(op: Operation, *inputs: Tensor) -> Sequence[Tensor]:
    """Runs a gradient that autograd records in its turn, so that derivatives of every order run on kernels."""
    assert isinstance(op, Differentiable)
    dy = inputs[0]
    if not (op.has_cuda_kernels or dy.is_meta or programs.runs_on_cpu(dy)):
        check_forms(op.inputs(), [layout_of(tensor) for tensor in inputs])
        check_memory(inputs)
        return op.standard(*inputs)
    results = run_kernels(op, *inputs)
    return with_gradients(op, inputs, results, returned=1) if is_grad_enabled() and dy.requires_grad else results


def _check_saved(op: Differentiable, dy: Tensor, saved: Sequence[Tensor]) -> None:
    check_forms(op.saved(op.inputs(), op.results()), [layout_of(tensor) for tensor in saved])
    check_memory([dy, *saved])


# `Function.apply` and the engine's `apply` each add frames of checks for transforms, which never get here.
_record = super(torch.autograd.Function, Slidewin).apply  # type: ignore[misc]
with private_names():
    Slidewin._backward_cls.apply = Slidewin.backward
