"""Leaves out taps that lie in padding, where a dilation puts many there.

Along an axis, the outputs fall into a few runs, each of which has the same taps inside the input. A box of such runs is
a correlation of its own, with fewer taps.
"""

from __future__ import annotations

import math
from itertools import groupby, product
from typing import NamedTuple

from slidewin._core import Axis, pinned
from slidewin._core.window import counting
from slidewin._cpu.dense.phases import Subproblem
from slidewin._cpu.dense.problem import BATCH, D

_LEAST_PADDED_SHARE = 1 / 6
"""An axis is looked at only if its padding is this share of its length."""
_PIXELS_PER_FETCH = 25
"""Each box fetches its taps' weights again, which costs as much as so many pixels do."""
_LEAST_DEPTH = 256
"""With fewer channels times filters, a further launch costs more than its taps."""


class _Run(NamedTuple):
    first_output: int
    first_tap: int
    axis: Axis


def _run(whole: Axis, outputs: range, taps: range) -> _Run:
    before = whole.before - outputs.start * whole.stride - taps.start * whole.dilation
    dilation = whole.dilation if len(taps) > 1 else 1
    return _Run(
        outputs.start,
        taps.start,
        whole._replace(outputs=len(outputs), size=len(taps), dilation=dilation, before=before),
    )


def _choices(axis: Axis) -> list[list[_Run]]:
    """Returns the axis whole, without the taps that no output has, and cut into runs. Each output keeps a tap."""
    if axis.dilation == 1 or max(axis.before, axis.overhang) < _LEAST_PADDED_SHARE * axis.length:
        return [[_Run(0, 0, axis)]]
    axis = pinned(axis)
    firsts, counts = axis.real_taps(counting(axis.outputs))
    firsts, counts = firsts.clip(0, axis.size - 1).tolist(), counts.clip(1).tolist()
    runs, start = [], 0
    for (first, count), alike in groupby(zip(firsts, counts, strict=True)):
        outputs = range(start, start + len(list(alike)))
        runs.append(_run(axis, outputs, range(first, first + count)))
        start = outputs.stop
    used = range(min(firsts), max([run.first_tap + run.axis.size for run in runs]))
    return [[_run(axis, range(axis.outputs), used)], runs]


def without_padded_taps(piece: Subproblem) -> list[Subproblem]:
    problem = piece.problem
    if all([axis.dilation == 1 for axis in problem.axes]) or problem.channels * problem.filters < _LEAST_DEPTH:
        return [piece]

    def cost(cuts: tuple[list[_Run], ...]) -> float:
        sums = math.prod([sum([run.axis.outputs * run.axis.size for run in runs]) for runs in cuts])
        taps = math.prod([sum([run.axis.size for run in runs]) for runs in cuts])
        return problem.axes[BATCH].outputs * sums + _PIXELS_PER_FETCH * taps

    best = min(product(*map(_choices, problem.axes[D:])), key=cost)
    return [_of_box(piece, box) for box in product(*best)]


def _of_box(piece: Subproblem, box: tuple[_Run, ...]) -> Subproblem:
    problem, weight_offset, offsets = piece
    for run, whole, stride in zip(box, problem.axes[D:], problem.weight.taps, strict=True):
        weight_offset += stride * (whole.size - run.first_tap - run.axis.size if problem.flipped else run.first_tap)
    moved = [
        offset + sum([run.first_output * stride for run, stride in zip(box, image.strides.positions[D:], strict=True)])
        for offset, image in zip(offsets, problem.outputs, strict=True)
    ]
    return Subproblem(problem._replace(axes=(problem.axes[BATCH], *[run.axis for run in box])), weight_offset, moved)
