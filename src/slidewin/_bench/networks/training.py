"""One step of an ordinary training loop, and the check that two ways to take it agree."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from slidewin._bench.networks.agreement import TOLERANCE, relative_error, tensors
from slidewin._bench.networks.architectures import to_channels_last
from slidewin._bench.results import EAGER_LAST, OURS, WrongResult

Outcome = dict[Literal["output", "gradient", "state"], object]

_GRADIENT_TOLERANCE = 5e-2
"""Rounding moves some inputs of a ReLU across its kink, which changes a deep network's gradient by up to a percent."""


class TrainingStep:
    """A step calls `run`, which is the model or a compiled form of it."""

    def __init__(self, model: nn.Module, run: Callable[[Tensor], object], x: Tensor) -> None:
        self.model, self._run, self._x = model.train(), run, x
        self._optimizer = torch.optim.SGD(model.parameters(), lr=0)  # does all the work, and every step is the same

    def __call__(self) -> Outcome:
        self._optimizer.zero_grad()
        output = self._run(self._x)
        torch.stack([(part - 1).square().mean() for part in _floats(output)]).sum().backward()
        self._optimizer.step()
        return {"output": output, "gradient": [parameter.grad for parameter in self.model.parameters()]}


def step_for(side: str, model: nn.Module, x: Tensor) -> TrainingStep:
    """Returns a step on a copy of the model. Inductor, which is "compile", gets it in channels-last."""
    model = copy.deepcopy(model)
    if side in (EAGER_LAST, "compile"):
        x = to_channels_last(model, x)
    if side in (OURS, "compile"):
        backend = "slidewin" if side == OURS else "inductor"
        return TrainingStep(model, torch.compile(model, backend=backend, dynamic=False), x)
    return TrainingStep(model, model, x)


def outcome_of(step: TrainingStep) -> Outcome:
    """Takes a step. Every step draws the same dropout."""
    torch.manual_seed(0)
    return step() | {"state": list(step.model.buffers())}


def check(actual: Outcome, expected: Outcome) -> None:
    for name, right in expected.items():
        if not _floats(right):
            continue
        error = relative_error(_flattened(actual[name]), _flattened(right))
        if not error <= (_GRADIENT_TOLERANCE if name == "gradient" else TOLERANCE):
            raise WrongResult(f"the {name} is off by {error:.3g} of its norm")


def _flattened(value: object) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in _floats(value)])


def _floats(value: object) -> list[Tensor]:
    return [tensor for tensor in tensors(value) if tensor.is_floating_point()]
