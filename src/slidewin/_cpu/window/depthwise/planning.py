"""How a depthwise convolution and its gradients are put to the tile engine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from slidewin._core import ITEMSIZE, Array, DType, Layout, Loop, arithmetic_type
from slidewin._cpu.jit import Target
from slidewin._cpu.loops.problem import Problem, axes_of, canonical
from slidewin._cpu.window.depthwise.packing import CHANNEL_NUMBERS
from slidewin._cpu.window.groups import BUSY_LANES, Groups, grouped
from slidewin._cpu.window.stencil.planner import StencilPlan
from slidewin._cpu.window.stencil.traversal import Requirements
from slidewin._ops.conv import Conv

_MOST_REPEATED = 8
"""Up to this multiplier, staging repeats each channel, so that the lanes run along y's channels."""
_MOST_CONVERSIONS, _MOST_EMULATED_CONVERSIONS = 7, 3
"""A 16-bit element is converted at most so often where it lies, with and without an instruction for that."""
_HEAVY_TAPS = 25
_BUSY_LANES_IF_LIGHT, _BUSY_LANES_IF_HEAVY = 0.75, 0.9
"""These replace `BUSY_LANES` without masks, where a short row is stored piece by piece. They are from AVX2."""


def per_channel(op: Conv, dtype: DType, stride: int) -> Layout:
    """Returns the layout of a parameter, which has no shape here, and moves only with the channel."""
    strides = [0] * len(op.window.shape)
    strides[op.channel_dim] = stride
    return Layout(dtype, (), tuple(strides))


def plan_stencil(
    target: Target, op: Conv, arrays: Sequence[Array], pieces: int, for_weights: bool = False
) -> tuple[StencilPlan, Groups | None]:
    """Returns the plan of the call or, if its planes are best transposed in groups, that of one group and the groups.

    `arrays` are the source, the destination, the parameters, and then those that blocks read in place.
    """
    groups = _plane_groups(target, op, arrays)
    if groups is not None:
        op = replace(op, window=groups.window, channel_dim=1, groups=groups.window.shape[1])
        arrays, pieces = groups.arrays, pieces * groups.count
    problem, repeat = _problem_of(op, arrays, for_weights)
    requirements = Requirements(
        arithmetic_type(op.dtype),
        outputs=tuple([number for number, array in enumerate(arrays) if number and array.shape]),
        weighted=True,
        sums_outputs=for_weights,
        sums_channels=op.gives_means,
        channel=CHANNEL_NUMBERS,
        repeat=repeat,
        rereads=_rereads(target, op.dtype),
        sizes_vary=op.sizes_vary,
        streamed=() if for_weights or op.gives_means else (1,),
    )
    return StencilPlan(target, problem, requirements, pieces, in_plane_groups=groups is not None), groups


def _plane_groups(target: Target, op: Conv, arrays: Sequence[Array]) -> Groups | None:
    if op.filters > 1:
        return None
    busy = BUSY_LANES
    if not target.has_masks:
        busy = _BUSY_LANES_IF_HEAVY if op.window.taps >= _HEAVY_TAPS else _BUSY_LANES_IF_LIGHT
    return grouped(target, op.window, arrays, arrays[1].shape[op.window.dims[-1]], busy)


def _problem_of(op: Conv, arrays: Sequence[Array], for_weights: bool) -> tuple[Problem, int]:
    """Also returns how often staging repeats each channel. A multiplier that is not repeated has a loop of its own."""
    window, dim, copies = op.window, op.channel_dim, op.filters
    arrays = [array if array.shape else per_channel(op, "int64", 1) for array in arrays]
    by_dim, slides = axes_of(window, arrays)
    channels = Loop(op.groups * op.filters, by_dim.pop(dim).strides)
    loops = list(by_dim.values())
    if op.transposed or copies == 1:
        loops.append(channels)
    elif copies <= _MOST_REPEATED and window.shape[dim] > 1 and channels.strides[0] == ITEMSIZE[op.dtype]:
        return canonical(loops, slides, arrays, inner=channels), copies
    else:
        per_input_channel = channels.strides[0], *(stride * copies for stride in channels.strides[1:])
        loops += [Loop(window.shape[dim], per_input_channel), Loop(copies, (0, *channels.strides[1:]))]
    return canonical(loops, slides, arrays, backward=op.transposed, follow_source=for_weights), 1


def _rereads(target: Target, dtype: DType) -> float:
    if dtype == arithmetic_type(dtype):
        return math.inf
    return _MOST_CONVERSIONS if dtype == "bfloat16" or target.converts_float16 else _MOST_EMULATED_CONVERSIONS
