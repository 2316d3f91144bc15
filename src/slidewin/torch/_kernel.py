"""What our kernel in PyTorch's dispatcher does with a call: take it, or pass it on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from slidewin._arrays.tensors.internals import hidden_from_dynamo
from slidewin._arrays.tensors.kinds import is_observed
from slidewin._arrays.tensors.lookup import look_up, recall
from slidewin._arrays.tensors.programs import TensorProgram, new_program
from slidewin._arrays.tensors.routes import finish
from slidewin._core import cache
from slidewin._ops.depthwise import DepthwiseGradient
from slidewin.torch import _thresholds
from slidewin.torch._overrides import Override
from slidewin.torch._report import TAKEN, counts
from slidewin.torch._rules import (
    AMBIGUOUS,
    HOOKED,
    MIXED_DEVICES,
    NOT_DEPTHWISE,
    NOT_PLAIN,
    OBSERVED,
    RELAYOUT,
    TOO_SMALL,
    Declined,
)

_UNSEEN_BY_GATES = (AMBIGUOUS, RELAYOUT, MIXED_DEVICES, NOT_PLAIN, OBSERVED, HOOKED)
"""Reasons that rest on more than a fingerprint holds."""
_has_names = getattr(Tensor, "has_names", None)  # named tensors are gone from later versions


class Settings(NamedTuple):
    force: bool
    cuda: bool


settings = Settings(force=False, cuda=False)
"""Those of the latest `enable`."""


class PassedOn:
    """What the cache holds for a call that is PyTorch's to run."""

    __slots__ = ("__weakref__", "reason")
    nbytes = 0

    def __init__(self, reason: str) -> None:
        self.reason = reason


def kernel_for(
    override: Override, original: Callable[..., object], on_declining: Callable[[str], None]
) -> Callable[..., object]:
    """`on_declining` hears the reason for passing a call on, if it holds for all with the same fingerprint."""
    name, context, groups, composite = override.label, override.context, override.groups, override.composite
    split, taken = override.splitter(), (name, TAKEN)

    def pass_on(reason: str, args: tuple[object, ...]) -> object:
        counts[name, reason] += 1
        if reason not in _UNSEEN_BY_GATES:
            on_declining(reason)
        return original(*args)

    @hidden_from_dynamo
    def kernel(*args: Any) -> object:
        if groups is not None and type(args[groups]) is int and args[groups] == 1:
            return pass_on(NOT_DEPTHWISE, args)
        tensors, others = split(args)
        if composite and is_observed(tensors):
            return pass_on(OBSERVED, args)
        chosen, literals = settings, cache.quick_key(others)
        label = override, chosen, literals, composite and is_grad_enabled(), context and context()
        found = recall(label, tensors)
        if found is None and literals is not None and not (_has_names and any(map(_has_names, tensors))):
            found = look_up(
                label, tensors, lambda: _decide(override, chosen, args, tensors), override.has_unread_tensor
            )
        if found is None:
            return pass_on(NOT_PLAIN, args)
        program, addresses = found
        if isinstance(program, PassedOn):
            return pass_on(program.reason, args)
        if program.trains and _has_saved_tensor_hooks():
            return pass_on(HOOKED, args)
        counts[taken] += 1
        if override.has_unread_tensor:
            tensors, addresses = tensors[:-1], addresses[:-1]
        if type(program.op) is DepthwiseGradient:
            return program.op.arrange(program.run(tensors, addresses))
        return finish(program, tensors, addresses)

    return kernel


def _has_saved_tensor_hooks() -> bool:
    """Checkpointing matches saved tensors by position, between two passes of which only one may be ours."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def _decide(
    override: Override, settings: Settings, args: tuple[object, ...], tensors: tuple[Tensor, ...]
) -> TensorProgram | PassedOn:
    first = tensors[0]
    if len({tensor.device for tensor in tensors}) > 1:
        return PassedOn(MIXED_DEVICES)
    if not (first.is_cpu or (first.is_cuda and settings.cuda)):
        return PassedOn("CUDA, without enable(cuda=True)" if first.is_cuda else f"device {first.device.type}")
    if not all(map(Tensor.numel, tensors)):
        return PassedOn(NOT_PLAIN)
    if not settings.force and _thresholds.is_small_global_average(override.name, first, args[1:]):
        return PassedOn(TOO_SMALL)
    try:
        op = override.rule(*args)
    except Declined as declined:
        return PassedOn(str(declined))
    if not settings.force:
        x_strides = args[override.is_backward].stride()  # type: ignore[attr-defined]
        if _thresholds.is_too_small(op, x_strides):
            return PassedOn(TOO_SMALL)
        if _thresholds.transposes_slowly(op, x_strides):
            return PassedOn(RELAYOUT)
    trains = override.composite and is_grad_enabled() and first.requires_grad
    return new_program(op, tensors[:-1] if override.has_unread_tensor else tensors, trains=trains)
