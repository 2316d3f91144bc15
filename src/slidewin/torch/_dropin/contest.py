"""On CUDA no threshold decides which calls the drop-in takes. The first of each kind is raced on the user's GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from slidewin._arrays.tensors.kinds import describe
from slidewin._arrays.tensors.programs import TensorProgram
from slidewin._cuda import verdicts
from slidewin._cuda.standard import pytorch_only
from slidewin.torch._dropin.overrides import Override
from slidewin.torch._dropin.rules import FAILED, NO_GAIN, UNTIMED

if TYPE_CHECKING:
    from slidewin._cuda.tuning import TunedProgram

_OURS, _THEIRS = "slidewin", "torch"
_ROUNDS, _CALLS = 3, 8
_LEAST_LEAD = 1.05
"""A smaller lead may be noise, or be lost on the way from the dispatcher into Python."""


class PassedOnOnce(Exception):
    """This call goes to PyTorch, for the reason given, but neither the cache nor a gate may remember that."""


def reason_to_pass_on(
    override: Override, program: TensorProgram, inputs: Sequence[Tensor], theirs: Callable[[], object]
) -> str | None:
    """Returns None for a call that gains. `theirs` makes the call with PyTorch's own kernel."""
    tuned = cast("TunedProgram", program.executable)
    cudnn = torch.backends.cudnn
    kind = repr((tuned.kind, override.name, override.context and (cudnn.enabled, cudnn.benchmark, cudnn.deterministic)))
    if known := verdicts.recall(kind):
        return NO_GAIN if known == _THEIRS else FAILED if tuned.has_failed() else None

    def ours() -> object:
        described = describe(inputs)  # which stands for the lookup that a call makes
        assert described is not None
        return override.run(program, inputs, described[1])

    @pytorch_only()
    def race() -> str | None:
        theirs()
        ours()  # which tunes and checks the kernels
        if tuned.has_failed() or verdicts.recall(tuned.kind) is None:
            return None
        rounds = [(_milliseconds(ours), _milliseconds(theirs)) for _ in range(_ROUNDS)]
        our_best, their_best = map(min, zip(*rounds, strict=True))
        return _OURS if our_best * _LEAST_LEAD < their_best else _THEIRS

    verdict = verdicts.settle(kind, tuned.device, race)
    if verdict == _THEIRS:  # the race has sent other calls through the gates, which would remember the last of those
        raise PassedOnOnce(NO_GAIN)
    if verdict == _OURS:
        return None
    if verdicts.is_postponed(tuned.device):
        raise PassedOnOnce(UNTIMED)
    return FAILED if not verdicts.is_switched_off() and tuned.has_failed() else UNTIMED


def _milliseconds(call: Callable[[], object]) -> float:
    """Times some calls from an idle stream on, so that the host's time counts wherever the GPU has to wait for it."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.current_stream().synchronize()
    start.record()
    for _ in range(_CALLS):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))
