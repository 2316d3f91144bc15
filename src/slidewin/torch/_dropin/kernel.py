"""What our kernel in PyTorch's dispatcher does with a call: take it, or pass it on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, is_grad_enabled

from slidewin._arrays.tensors.internals import has_saved_tensor_hooks, hidden_from_dynamo
from slidewin._arrays.tensors.kinds import is_observed
from slidewin._arrays.tensors.lookup import look_up, recall
from slidewin._arrays.tensors.programs import TensorProgram, new_program
from slidewin._core import cache
from slidewin._cuda.standard import this_thread
from slidewin._cuda.support import obstacle
from slidewin.torch._aten import TOO_SMALL, Declined
from slidewin.torch._dropin import contest, thresholds
from slidewin.torch._dropin.overrides import Arguments, Override
from slidewin.torch._dropin.report import TAKEN, counts
from slidewin.torch._dropin.rules import (
    AMBIGUOUS,
    FAILED,
    HOOKED,
    IN_PARTS,
    MIXED_DEVICES,
    NOT_PLAIN,
    OBSERVED,
    RELAYOUT,
    UNTIMED,
)

_UNSEEN_BY_GATES = (RELAYOUT, MIXED_DEVICES, NOT_PLAIN, OBSERVED, HOOKED, UNTIMED, FAILED, IN_PARTS)
"""These reasons rest on more than a fingerprint holds. So does `AMBIGUOUS`, where an override has a context."""
_has_names = getattr(Tensor, "has_names", None)  # named tensors are gone from later versions


class Settings(NamedTuple):
    force: bool
    cuda: bool


settings = Settings(force=False, cuda=False)
"""The latest `enable` has chosen these."""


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
    name, context, composite = override.reported_name, override.context, override.composite
    pick_tensors, literal_places = override.tensor_picker(), override.literal_places
    unread, run = len(override.unread), override.run
    unseen_by_gates = _UNSEEN_BY_GATES if context is None else (*_UNSEEN_BY_GATES, AMBIGUOUS)
    taken = name, TAKEN

    def pass_on(reason: str, args: Arguments) -> object:
        counts[name, reason] += 1
        if reason not in unseen_by_gates:
            on_declining(reason)
        return original(*args)

    @hidden_from_dynamo
    def kernel(*args: object) -> object:
        if settings.cuda and this_thread.wants_pytorch:
            return original(*args)
        tensors, absent = _given(pick_tensors(args))
        if composite and is_observed(tensors):
            return pass_on(OBSERVED, args)
        chosen, literals = settings, cache.quick_key(args[literal_places])
        label = override, chosen, absent, literals, composite and is_grad_enabled(), context and context()
        found = recall(label, tensors)
        if found is None and literals is not None and not (_has_names and any(map(_has_names, tensors))):
            try:
                found = look_up(label, tensors, lambda: _decide(override, chosen, args, tensors, original), unread)
            except contest.PassedOnOnce as once:
                counts[name, str(once)] += 1
                return original(*args)
        if found is None:
            return pass_on(NOT_PLAIN, args)
        program, addresses = found
        if isinstance(program, PassedOn):
            return pass_on(program.reason, args)
        # Checkpointing matches saved tensors by position, between two passes of which only one may be ours.
        if program.trains and has_saved_tensor_hooks():
            return pass_on(HOOKED, args)
        counts[taken] += 1
        if unread:
            return run(program, tensors[:-unread], addresses[:-unread])
        return run(program, tensors, addresses)

    return kernel


def _given(optional: Sequence[Tensor | None]) -> tuple[list[Tensor], tuple[int, ...]]:
    """Returns the tensors, and the places of the absent ones. Only those tell a lone weight from a lone bias."""
    tensors: list[Tensor] = []
    absent: tuple[int, ...] = ()
    for tensor in optional:
        if tensor is None:
            absent += (len(tensors) + len(absent),)
        else:
            tensors.append(tensor)
    return tensors, absent


def _decide(
    override: Override, settings: Settings, args: Arguments, tensors: Sequence[Tensor], original: Callable[..., object]
) -> TensorProgram | PassedOn:
    x: Tensor = args[override.parameters.index("x")]
    if len({tensor.device for tensor in tensors}) > 1:
        return PassedOn(MIXED_DEVICES)
    if not (x.is_cpu or (x.is_cuda and override.on_cuda)):
        return PassedOn(f"device {x.device.type}")
    if x.is_cuda and not settings.cuda:
        return PassedOn("CUDA, without enable(cuda=True)")
    if x.is_cuda and (reason := obstacle()):
        return PassedOn(reason)
    if not all(map(Tensor.numel, tensors)):
        return PassedOn(NOT_PLAIN)
    has_thresholds = x.is_cpu and not settings.force
    if has_thresholds and thresholds.is_small_global_average(override.name, x, args[1:]):
        return PassedOn(TOO_SMALL)
    try:
        op = override.rule(*args)
    except Declined as declined:
        return PassedOn(str(declined))
    may_train = override.composite and is_grad_enabled()  # a gate sees this, and not which tensors require a gradient
    if has_thresholds and (reason := thresholds.reason_to_pass_on(override.name, op, x, may_train)):
        return PassedOn(reason)
    inputs = tensors[: len(tensors) - len(override.unread)]
    trains = may_train and any(tensor.requires_grad for tensor in inputs)
    if x.is_cpu or settings.force:
        return new_program(op, inputs, trains=trains)
    if trains:  # a race would see only the forward pass
        return PassedOn(IN_PARTS)
    program = new_program(op, inputs)
    reason = contest.reason_to_pass_on(override, program, inputs, lambda: original(*args))
    return PassedOn(reason) if reason else program
