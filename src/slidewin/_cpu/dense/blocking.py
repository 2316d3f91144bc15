"""What the planners of both kernels share. Costs are counted in multiply-adds of vectors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

from slidewin._core import Axis, Shape, ceil_div, round_up
from slidewin._cpu.dense.problem import BATCH, Correlation, D, H, W
from slidewin._cpu.dense.tiles import Tiling, tiling_of
from slidewin._cpu.dense.views import Cut, View, dense_cut, phased_cut, smaller, unfolded_cut
from slidewin._cpu.jit import LINE

CYCLES_PER_COST = 0.75
MANY = 840
"""Rows or vectors that every register tile divides. It stands for all large counts, so that they share kernels."""

_MOST_VIEW_BYTES, _HUGE_VIEW_BYTES = 256 << 10, 8 << 20
_FEW = 200
_WANTED_TASKS = 32
_LEAST_TASK_COST = 40_000
_MOST_SET_CHANNELS = 64
_LEAST_PLANE_VECTORS = 6


def wanted_tasks(cost: float) -> int:
    return max(1, min(_WANTED_TASKS, int(cost // _LEAST_TASK_COST)))


def few_or_many(count: int) -> int:
    return count if count < _FEW else MANY


def even_part(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal parts of about `most`, as a `multiple` where that leaves them near equal."""
    size = ceil_div(max(1, total), ceil_div(max(1, total), max(1, most)))
    return min(max(1, total), round_up(size, multiple)) if size > multiple else size


def groups_to_fill_lanes(problem: Correlation, lanes: int) -> int:
    """So many narrow groups of a channels-last array are transposed together."""
    narrow = [
        channels
        for image, channels in ((problem.x, problem.channels), (problem.y, problem.filters))
        if problem.is_channels_last(image, channels) and 0 < channels < _MOST_SET_CHANNELS
    ]
    if not narrow or problem.groups == 1:
        return 1
    exact = lanes // math.gcd(lanes, *narrow)
    return min(problem.groups, exact, max(1, _MOST_SET_CHANNELS // max(narrow)))


def first_axis_of_run(problem: Correlation, lanes: int) -> int:
    """Where lanes are pixels, a tile spans several planes only if one would leave its vectors empty."""
    axes = problem.axes
    plane = axes[H].outputs * axes[W].outputs
    if axes[D].outputs > 1:
        return H if plane >= _LEAST_PLANE_VECTORS * lanes else D
    return H if plane >= _LEAST_PLANE_VECTORS * lanes else BATCH


def compact_cuts(axes: Sequence[Axis], extents: Shape) -> list[Cut]:
    """For a view whose pixels may lie anywhere."""
    return [smaller(dense_cut(axis, n), unfolded_cut(axis, n)) for axis, n in zip(axes, extents, strict=True)]


def run_cuts(axes: Sequence[Axis], extents: Shape, with_gaps: bool) -> list[Cut]:
    """For a view in which a tile's pixels are one run. Gaps between its rows save a copy for each tap along W."""
    cuts, spans_more = [], False
    for number, (axis, outputs) in enumerate(zip(axes, extents, strict=True)):
        unfolded = unfolded_cut(axis, outputs)
        must_unfold = spans_more and not (with_gaps and number == W)
        cuts.append(unfolded if must_unfold else smaller(phased_cut(axis, outputs), unfolded))
        spans_more |= outputs > 1
    return cuts


def fitted(
    problem: Correlation, pixels: int, multiple: int, first_axis: int, view_of: Callable[[Shape], View]
) -> tuple[Tiling[int], View]:
    """Tiles of so many pixels, or fewer if their view would outgrow the cache and could be smaller."""
    outputs = tuple([axis.outputs for axis in problem.axes])
    while True:
        tiling = tiling_of(outputs, pixels, multiple, first_axis)
        view, pixels = view_of(tiling.extents), min(pixels, math.prod(tiling.extents)) // 2
        if view.arguments.nbytes <= _MOST_VIEW_BYTES or pixels < multiple:
            return tiling, view


def is_huge(view: View) -> bool:
    """Any other choice is then better."""
    return view.arguments.nbytes > _HUGE_VIEW_BYTES


def laid_out(**sizes: int) -> tuple[dict[str, int], int]:
    """Where each part of scratch starts, and where the last ends."""
    *starts, end = accumulate([round_up(size, LINE) for size in sizes.values()], initial=0)
    return dict(zip(sizes, starts, strict=True)), end
