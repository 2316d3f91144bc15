"""The choice of a tile's sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from slidewin._core.window import ceil_div, round_up
from slidewin._cpu.stencil import passes
from slidewin._cpu.stencil.blocking import Blocking
from slidewin._cpu.stencil.taps import Taps
from slidewin._cpu.stencil.tiling import LINE, Costs, Tiling, candidates, estimate
from slidewin._cpu.stencil.traversal import Traversal

_CHANNEL_BYTES = 768
_SMALL_PLANE = 256


def choose_tiling(traversal: Traversal, block: Blocking, taps: Taps) -> tuple[Tiling, float]:
    """The tiling, and the cycles that it takes for one step of the outer loops."""
    return _in_place(traversal, block) if traversal.in_place else _cheapest_staged(traversal, block, taps)


def _tiling(traversal: Traversal, block: Blocking, sizes: Sequence[Any]) -> Tiling:
    return Tiling(
        sizes,
        traversal.stencils,
        traversal.itemsize,
        traversal.lanes,
        traversal.flat,
        traversal.row_multiple,
        block.row_upsampling,
    )


def _in_place(traversal: Traversal, block: Blocking) -> tuple[Tiling, float]:
    """Some tens of kilobytes, in runs long enough to stream. The last size starts out in bytes."""
    rows, columns, channels = traversal.extents[2:]
    if columns == 1:
        sizes = [1, 1, 4 * block.height, 1, 4 * _CHANNEL_BYTES]
    elif traversal.stencils[0].size > 1:
        sizes = [1, 4, block.height, 4, _CHANNEL_BYTES // 2]
    elif traversal.is_vertical:
        sizes = [1, 1, block.height, 32, _CHANNEL_BYTES // 2]
    elif rows * columns <= _SMALL_PLANE:
        sizes = [1, 1, rows, columns, _CHANNEL_BYTES // 4 * (_SMALL_PLANE // (rows * columns))]
    else:
        sizes = [1, 1, 2 * block.height, 4, _CHANNEL_BYTES]
    sizes[4] = round_up(ceil_div(channels, ceil_div(channels * traversal.itemsize, sizes[4])), traversal.lanes)
    sizes[1:4] = [round_up(size, each.upsampling) for size, each in zip(sizes[1:4], traversal.stencils, strict=True)]
    sizes = [min(size, extent) for size, extent in zip(sizes, traversal.extents, strict=True)]
    blocks = (
        math.prod(traversal.extents[:2]) * ceil_div(rows, block.height) * columns * ceil_div(channels, traversal.lanes)
    )
    return _tiling(traversal, block, sizes), blocks * block.cycles


def _cheapest_staged(traversal: Traversal, block: Blocking, taps: Taps) -> tuple[Tiling, float]:
    requirements = traversal.requirements
    options = list(map(candidates, traversal.extents, _units(traversal, block), _limits(traversal)))
    grid = np.meshgrid(*(np.array(sizes, float) for sizes in options), indexing="ij", sparse=True)
    per_vector, buffers = 1.5 * len(requirements.inputs), float(len(requirements.inputs))
    if traversal.uses_passes:
        smallest = _tiling(traversal, block, [sizes[0] for sizes in options])
        pass_plan = passes.PassPlan(taps.progressions(smallest), requirements.overlap, 0, 0, 0)
        per_vector += (0.75 * pass_plan.loads + pass_plan.stores) * (4 if requirements.with_argmax else 1)
        buffers = pass_plan.buffers * (1 + requirements.with_argmax) + 0.1
    cycles = estimate(
        _tiling(traversal, block, grid), traversal.extents, Costs(per_vector, block.cycles, buffers, *block.shape)
    )
    tiles = math.prod(ceil_div(extent, size) for extent, size in zip(traversal.extents, grid, strict=True))
    tiles = tiles * math.prod(loop.extent for loop in traversal.outer[:-1])
    best = np.unravel_index(np.argmin(cycles * (1 + 1 / tiles)), cycles.shape)  # few tiles share out badly
    return _tiling(traversal, block, [sizes[index] for sizes, index in zip(options, best, strict=True)]), float(
        cycles[best]
    )


def _units(traversal: Traversal, block: Blocking) -> list[int]:
    """What a tile's sizes are multiples of, unless it covers the whole dimension."""
    depth, rows, columns = traversal.stencils
    high, lanes = block.shape
    channels = traversal.problem.inner.extent
    width = math.lcm(columns.upsampling, lanes // math.gcd(lanes, channels) if traversal.flat else 1)
    inner = channels if traversal.flat else lanes * traversal.requirements.repeat
    units = [1, depth.upsampling, math.lcm(rows.upsampling, high), 1 if traversal.single_column else width]
    operand = traversal.requirements.inputs[0]
    if (
        traversal.spacing(operand) == "any" and not traversal.single_column
    ):  # a gather must use all of the lines that it reads
        line = LINE // traversal.itemsize_of(operand)
        strides = [traversal.outer[-1].strides[operand], *(slide.strides[operand] for slide in traversal.slides)]
        may_grow = (_planes_share_weights(traversal), True, True, True)
        units = [
            math.lcm(unit, line) if may and stride * line == LINE else unit
            for unit, stride, may in zip(units, strides, may_grow, strict=True)
        ]
    return [*units, inner]


def _planes_share_weights(traversal: Traversal) -> bool:
    channel = traversal.requirements.channel
    return channel is None or traversal.problem.planar or not traversal.outer[-1].strides[channel]


def _limits(traversal: Traversal) -> list[int]:
    depth, rows, columns = (max(1024, 8 * stencil.extent) for stencil in traversal.stencils)
    if traversal.requirements.with_argmax:
        columns = 1024  # keeps `Block.pixels` exact
    return [
        64 if _planes_share_weights(traversal) else 1,
        depth,
        rows,
        1 if traversal.single_column else 8 * columns,
        4096,
    ]
