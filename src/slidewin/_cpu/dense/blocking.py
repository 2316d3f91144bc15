"""What the planners of both kernels share. Costs are counted in multiply-adds of vectors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from slidewin._core import Shape, ceil_div, maximum, minimum, opaque, pinned, round_up, select
from slidewin._cpu.dense.problem import Correlation
from slidewin._cpu.dense.tiles import TileSpace, pixel_tiles
from slidewin._cpu.dense.views import ViewPlan
from slidewin._cpu.jit import Target

CYCLES_PER_COST = 0.75
_FEW, MANY = 200, 840
"""Every register tile divides `MANY`. It stands for all counts from `_FEW` on, so that they share kernels."""
_VIEW_SHARE, _HUGE_VIEW_BYTES = 1 / 4, 8 << 20
"""A view should stay in this share of the cache. If it is huge, any other choice is better."""
_WANTED_TASKS, _LEAST_TASK_COST = 32, 40_000
_WANTED_FINAL_TASKS, _LEAST_FINAL_TASK_COST = 128, 16_000
_MOST_SET_CHANNELS = 64


def wanted_tasks(cost: float, are_final: bool = False) -> int:
    """The tasks `are_final` if each has a partial sum, so that they must serve any number of threads."""
    most, least_cost = (_WANTED_FINAL_TASKS, _LEAST_FINAL_TASK_COST) if are_final else (_WANTED_TASKS, _LEAST_TASK_COST)
    return maximum(1, minimum(most, math.trunc(cost // least_cost)))


def few_or_many(count: int) -> int:
    return count if count < _FEW else MANY


def even_part(total: int, most: int, multiple: int = 1) -> int:
    """Returns the size of the fewest equal parts of about `most`, as a `multiple` where that leaves them near equal."""
    total = maximum(1, total)
    size = ceil_div(total, ceil_div(total, maximum(1, most)))
    return select(size > multiple, minimum(total, round_up(size, multiple)), size)


def groups_to_fill_lanes(problem: Correlation) -> int:
    """Returns how many narrow groups of a channels-last array form a *set*, which is transposed together."""
    narrow = [
        channels
        for image, channels in ((problem.x, problem.channels), (problem.y, problem.filters))
        if problem.is_channels_last(image, channels) and 0 < channels < _MOST_SET_CHANNELS
    ]
    x = problem.x.strides
    if not narrow or problem.groups == 1 or x.group != problem.channels * x.channel:
        return 1
    exact = problem.lanes // math.gcd(problem.lanes, *narrow)
    return min(problem.groups, exact, max(1, _MOST_SET_CHANNELS // max(narrow)))


def fitted(
    target: Target,
    problem: Correlation,
    pixels: int,
    multiple: int,
    first_axis: int,
    view_of: Callable[[Shape], ViewPlan],
) -> tuple[TileSpace[int], ViewPlan]:
    """Returns tiles of so many pixels and their view, or smaller ones if that would outgrow the cache."""
    outputs = tuple([axis.outputs for axis in problem.axes])
    while True:
        tiles = pixel_tiles(outputs, pixels, multiple, first_axis)
        view = view_of(tiles.extents)
        pixels = minimum(pixels, math.prod(tiles.extents)) // 2
        if view.arguments.nbytes <= int(_VIEW_SHARE * target.cache_budget) or pixels < multiple:
            return tiles, view


def cheapest(choices: Sequence[tuple[ViewPlan, float]]) -> int:
    """Each choice has a view and a cost. Returns the place of the cheapest whose view is not huge, if any is not."""
    return pinned(_place_of_least([(view.arguments.nbytes > _HUGE_VIEW_BYTES, cost) for view, cost in choices]))


@opaque
def _place_of_least(items: Sequence[tuple[bool, float]]) -> int:
    return items.index(min(items))
