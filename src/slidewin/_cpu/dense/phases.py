"""A convolution run backwards, as a transposed one and an input's gradient are, is a set of correlations of stride 1.

Along one axis, the elements that are equal modulo the stride form a *phase*. The same taps reach all of them.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from slidewin._core import Axis, ceil_div


class Phases(NamedTuple):
    """Neighbouring phases that read the same inputs, each with the taps after those of the one before."""

    first: int
    """The first element of the first."""
    width: int
    """How many they are."""
    first_tap: int
    tap_step: int
    axis: Axis
    """Slides over the convolution's outputs. Its taps run the other way from the convolution's."""


def with_fewest_taps(axis: Axis) -> Axis:
    """A lone window may have any stride. With one that spans it, no phase has a tap that reaches nothing."""
    return axis._replace(stride=max(axis.size, axis.length)) if axis.outputs == 1 and axis.dilation == 1 else axis


def phases_of(axis: Axis) -> tuple[list[Phases], bool]:
    """Those that any tap reaches, and whether that is all of them."""
    stride, tap_step = axis.stride, axis.stride // math.gcd(axis.stride, axis.dilation)
    spacing = tap_step * axis.dilation // stride
    found: list[Phases] = []
    for tap in range(min(axis.size, tap_step)):
        behind, first = divmod(tap * axis.dilation - axis.before, stride)
        if first >= axis.length:
            continue
        taps, outputs = ceil_div(axis.size - tap, tap_step), ceil_div(axis.length - first, stride)
        own = Axis(axis.outputs, outputs, taps, 1, spacing if taps > 1 else 1, before=behind + (taps - 1) * spacing)
        last = found[-1] if found else None
        if last and last.axis == own and (last.first + last.width, last.first_tap + last.width) == (first, tap):
            found[-1] = last._replace(width=last.width + 1)
        else:
            found.append(Phases(first, 1, tap, tap_step, own))
    return found, sum([phases.width for phases in found]) == min(stride, axis.length)
