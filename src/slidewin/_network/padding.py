"""Constant padding becomes part of the window that reads it. Any other is a copy and a fill for each border."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from slidewin._core.window import Window
from slidewin._network.graph import Copy, Network, Pad, Pointwise, Step, joined_names
from slidewin._ops.conv import Conv
from slidewin._ops.formulas import X
from slidewin._ops.pool import Pool

_NEUTRAL = {"max": -math.inf, "min": math.inf, "avg": 0.0}
"""The value of a pool's own padding."""


def fold_padding(network: Network) -> Network:
    """A padded array that has lost all its readers is left for `without_unread`."""
    pads = {step.output: step for step in network.steps if isinstance(step.work, Pad)}
    steps: list[Step] = []
    for step in network.steps:
        if isinstance(step.work, Pad):
            steps += _spelled_out(step, step.work)
        elif step.inputs and step.inputs[0] in pads:
            steps.append(_absorbing(step, pads[step.inputs[0]]) or step)
        else:
            steps.append(step)
    return network.with_steps(steps)


def _absorbing(step: Step, padding: Step) -> Step | None:
    work, pad, (x,) = step.work, padding.work, padding.inputs
    assert isinstance(pad, Pad)
    if not isinstance(work, (Conv, Pool)) or step.extra_outputs or not _pads_with(work, pad.value):
        return None
    window = work.window
    if any([x.shape[dim] != size for dim, size in enumerate(window.shape) if dim not in window.dims]):
        return None
    axes = []
    for dim, axis in zip(window.dims, window.axes, strict=True):
        before, after = pad.before[dim], axis.length - x.shape[dim] - pad.before[dim]
        axes.append(axis._replace(length=x.shape[dim], before=axis.before + before, after=axis.after + after))
    work = replace(work, window=Window(x.shape, window.dims, tuple(axes)))
    return step._replace(work=work, inputs=(x, *step.inputs[1:]), names=joined_names(padding, step))


def _pads_with(work: Conv | Pool, value: float) -> bool:
    if isinstance(work, Conv):
        return value == 0 and not work.transposed
    counts_padding = work.reduction != "avg" or work.count_include_pad
    return value == _NEUTRAL.get(work.reduction) and counts_padding and not work.window.adaptive


def _spelled_out(step: Step, pad: Pad) -> Iterator[Step]:
    (x,), inside = step.inputs, step.output
    fill = (X + 1) * pad.value  # x is 0 here, and adding the value to it would lose the sign of a zero
    for dim, (before, size) in enumerate(zip(pad.before, x.shape, strict=True)):
        for start, count in (0, before), (before + size, inside.shape[dim] - before - size):
            if count:
                yield Step(Pointwise(), (), inside.narrowed(dim, start, count), step.compute, step.names, fill)
        inside = inside.narrowed(dim, before, size)
    yield Step(Copy(), (x,), inside, step.compute, step.names)
