"""Our kernels in PyTorch's dispatcher: putting them there, taking them out, and what they do with a call."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from slidewin._arrays.tensors.kinds import hidden_from_dynamo, is_plain, is_unobserved
from slidewin._arrays.tensors.results import Plan
from slidewin.torch import _thresholds
from slidewin.torch._overrides import OVERRIDES, Override
from slidewin.torch._report import TAKEN, counts
from slidewin.torch._rules import NOT_DEPTHWISE, Declined

TOO_SMALL = "too small to gain"
RELAYOUT = "a change of layout that PyTorch makes faster"
NOT_PLAIN = "an empty, meta, fake, negated or subclassed tensor"
OBSERVED = "under a trace, transform or dispatch mode"

_MAX_DECISIONS = 1024
_has_names = getattr(Tensor, "has_names", None)  # named tensors are gone from later versions


class Installation:
    """Every override, registered until `remove`."""

    def __init__(self, force: bool, cuda: bool) -> None:
        self.settings = force, cuda
        devices = ("CPU", "CUDA") if cuda and torch.backends.cuda.is_built() else ("CPU",)
        # A composite is replaced as a composite, for every device: given a kernel for one device, it would no
        # longer be broken up by export or the compiler. Its original is the same under any device's key.
        kernels = [
            (
                override.name,
                "CompositeImplicitAutograd" if override.composite else device,
                _kernel(override, torch.library.get_kernel(override.operator, device), force, cuda),
            )
            for override in OVERRIDES
            for device in (devices[:1] if override.composite else devices)
        ]
        self._library = torch.library.Library("aten", "IMPL")
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                for name, key, kernel in kernels:
                    self._library.impl(name, kernel, key, with_keyset=True, allow_override=True)
        except BaseException:
            self.remove()
            raise
        _forget_routes()

    def remove(self) -> None:
        self._library._destroy()
        _forget_routes()


def _forget_routes() -> None:
    """The compiler's dispatcher remembers which kernel serves each key. A stale entry loses gradients."""
    for override in OVERRIDES:
        override.operator._dispatch_cache.clear()


def _kernel(override: Override, original: Any, force: bool, cuda: bool) -> Callable[..., Any]:
    name, run, composite, context = override.name.lstrip("_"), override.run, override.composite, override.context
    pass_on, taken, dense = original.call_boxed, (name, TAKEN), (name, NOT_DEPTHWISE)
    parameters = [argument.name for argument in override.operator._schema.arguments]
    groups = parameters.index("groups") if "groups" in parameters else None
    decisions: dict[Hashable, Plan[Any] | str] = {}

    def decide(args: tuple[Any, ...]) -> Plan[Any] | str:
        if composite and not is_unobserved():
            return OBSERVED
        signature = _signature(args)
        if signature is None:
            return NOT_PLAIN
        key = signature, context and context(*args)
        decision = decisions.get(key)
        if decision is None:
            if len(decisions) >= _MAX_DECISIONS:
                decisions.clear()
            decision = decisions[key] = _decide(override, args, force, cuda)
        return decision

    @hidden_from_dynamo
    def kernel(keys: Any, *args: Any) -> Any:
        if groups is not None and type(args[groups]) is int and args[groups] == 1:  # most convolutions of most models
            counts[dense] += 1
            return pass_on(keys, *args)
        decision = decide(args)
        if isinstance(decision, str):
            counts[name, decision] += 1
            return pass_on(keys, *args)
        counts[taken] += 1
        return run(decision, *args)

    return kernel


def _signature(args: tuple[Any, ...]) -> Hashable:
    """All that a rule reads of its arguments, or None if a tensor among them is not plain."""
    signature: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind is list:
            signature.append(tuple(arg))
        elif kind is int or kind is bool or arg is None:
            signature.append(arg)
        elif is_plain(arg) and not (_has_names and _has_names(arg)):
            signature += arg.shape, arg.stride(), arg.dtype, arg.device
        else:
            return None
    return tuple(signature)


def _decide(override: Override, args: tuple[Any, ...], force: bool, cuda: bool) -> Plan[Any] | str:
    if len({arg.device for arg in args if isinstance(arg, Tensor)}) > 1:
        return "tensors on different devices"
    if not (args[0].is_cpu or (args[0].is_cuda and cuda)):
        return "CUDA, without enable(cuda=True)" if args[0].is_cuda else f"device {args[0].device.type}"
    try:
        plan = override.rule(*args)
    except Declined as declined:
        return str(declined)
    if force:
        return plan
    if _thresholds.is_too_small(plan.op, plan.order[-1] == 1):
        return TOO_SMALL
    is_forward = not override.name.endswith("backward")
    return RELAYOUT if is_forward and _thresholds.transposes_slowly(plan.op, args[0].stride(), plan.order) else plan
