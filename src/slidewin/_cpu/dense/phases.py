"""A convolution run backwards, as a transposed one and an input's gradient are, is a set of correlations of stride 1.

Along one axis, the elements that are equal modulo the stride form a *phase*. The same taps reach all of them, so no
zero is multiplied. Phases share launches, but a stride that is also dilated takes one for each.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from slidewin._core import Axis, ceil_div
from slidewin._cpu.dense.problem import NO_STRIDES, Correlation, D, Image, Strides


class Phases(NamedTuple):
    """These `width` neighbouring phases read the same inputs, each with the taps after those of the one before."""

    first: int
    """The first phase starts at this element."""
    width: int
    first_tap: int
    tap_step: int
    axis: Axis
    """It slides over the convolution's outputs. Its taps run the other way from the convolution's."""


def _with_fewest_taps(axis: Axis) -> Axis:
    """A lone window may have any stride. With one that spans it, no phase has a tap that reaches nothing."""
    return axis._replace(stride=max(axis.size, axis.length)) if axis.outputs == 1 and axis.dilation == 1 else axis


def phases_of(axis: Axis) -> tuple[list[Phases], bool]:
    """Returns the phases that any tap reaches, and whether that is all of them."""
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


class Subproblem(NamedTuple):
    problem: Correlation
    weight_offset: int
    output_offsets: Sequence[int]


def backwards(problem: Correlation) -> list[Subproblem]:
    """Returns a correlation for each box of phases that read the same inputs. With dilation, that is each phase."""
    problem = problem._replace(axes=(problem.axes[0], *map(_with_fewest_taps, problem.axes[D:])))
    choices, is_covered = zip(*map(phases_of, problem.axes[D:]), strict=True)
    pieces = [_of_phases(problem, phases) for phases in product(*choices)]
    if not all(is_covered):  # first everything gets the epilogue of an empty sum
        axes = tuple([Axis(axis.length, axis.length) for axis in problem.axes])
        empty = problem._replace(axes=axes, channels=0, x=Image(problem.compute, NO_STRIDES), x_scale=None)
        pieces.insert(0, Subproblem(empty, 0, [0] * len(problem.outputs)))
    return pieces


def _of_phases(problem: Correlation, phases: Sequence[Phases]) -> Subproblem:
    weight, strides = problem.weight, [1, *[axis.stride for axis in problem.axes[D:]]]
    outputs, offsets = [], []
    for dtype, old in problem.outputs:
        positions = tuple([step * stride for step, stride in zip(old.positions, strides, strict=True)])
        outputs.append(Image(dtype, Strides(old.group, old.channel, positions, old.positions[D:])))
        offsets.append(sum([each.first * step for each, step in zip(phases, old.positions[D:], strict=True)]))
    by_tap = list(zip(phases, weight.taps, strict=True))
    piece = problem._replace(
        axes=(problem.axes[0], *[each.axis for each in phases]),
        weight=weight._replace(taps=tuple([each.tap_step * step for each, step in by_tap]), phases=weight.taps),
        outputs=tuple(outputs),
        phases=tuple([each.width for each in phases]),
        flipped=True,
    )
    if phases[-1].width > problem.filters:
        piece = _with_phases_as_filters(piece)
    return Subproblem(piece, sum([each.first_tap * step for each, step in by_tap]), offsets)


def _with_phases_as_filters(problem: Correlation) -> Correlation:
    """Exchanges the phases along W with the filters, which suits a large stride and few filters."""
    weight = problem.weight
    outputs = [
        Image(dtype, old._replace(channel=old.phases[-1], phases=(*old.phases[:-1], old.channel)))
        for dtype, old in problem.outputs
    ]
    return problem._replace(
        filters=problem.phases[-1],
        phases=(*problem.phases[:-1], problem.filters),
        weight=weight._replace(filter=weight.phases[-1], phases=(*weight.phases[:-1], weight.filter)),
        outputs=tuple(outputs),
    )
