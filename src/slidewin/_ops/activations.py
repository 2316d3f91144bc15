"""The activations that an operation can fuse. Each is named after its function in `torch.nn.functional`."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from slidewin._core import Shape
from slidewin._ops.arguments import complaint
from slidewin._ops.formulas import DY, Formula, X, at_least, at_most, exp, multiply_add, normal_cdf, where

ActivationName = Literal["relu", "relu6", "hardswish", "silu", "gelu"]


class Activation(NamedTuple):
    value: Formula
    gradient: Formula
    """This gives the gradient of the activation's input. At a kink it is PyTorch's."""
    is_costly: bool = False
    """Whether computing it takes longer than reading its input from memory."""


def _relu6(x: Formula) -> Formula:
    return at_most(at_least(x, 0), 6)


_SIGMOID = 1 / (exp(-X) + 1)
_NORMAL_DENSITY = exp(X * X * -0.5) * (1 / math.sqrt(2 * math.pi))

ACTIVATIONS: dict[ActivationName, Activation] = {
    "relu": Activation(at_least(X, 0), where(X <= 0, 0, DY)),
    "relu6": Activation(_relu6(X), where((X <= 0) | (X >= 6), 0, DY)),
    "hardswish": Activation(
        X * _relu6(X + 3) * (1 / 6), where(X <= -3, 0, where(X >= 3, DY, DY * multiply_add(X, 1 / 3, 0.5)))
    ),
    "silu": Activation(X / (exp(-X) + 1), DY * _SIGMOID * multiply_add(X, 1 - _SIGMOID, 1), is_costly=True),
    "gelu": Activation(X * normal_cdf(X), DY * multiply_add(X, _NORMAL_DENSITY, normal_cdf(X)), is_costly=True),
}
ACTIVATION_NAMES = {activation.value: name for name, activation in ACTIVATIONS.items()}


def check_activation(activation: object, shape: Shape) -> ActivationName | None:
    if activation is None:
        return None
    for name in ACTIVATIONS:
        if isinstance(activation, str) and activation == name:
            return name
    raise ValueError(complaint("activation", activation, shape, f"is not None or in {tuple(ACTIVATIONS)}"))
