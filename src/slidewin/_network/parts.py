"""Cutting a step into equal parts along the first axis, which is the batch, or the rows of a matrix."""

from __future__ import annotations

from dataclasses import replace

from slidewin._core.dtypes import ITEMSIZE, arithmetic_type
from slidewin._core.memory import reach
from slidewin._core.program import Buffer
from slidewin._core.window import Axis, Window
from slidewin._network.graph import Copy, LayerNorm, Pointwise, Step, Sum, Work
from slidewin._ops.conv import Conv, ConvGradient
from slidewin._ops.pool import Pool, PoolGradient
from slidewin._ops.resample import Resample


def accumulates(step: Step) -> bool:
    """Whether its outputs are sums over the first axis."""
    return isinstance(step.work, ConvGradient) or (isinstance(step.work, Sum) and step.output.shape[:1] == (1,))


def parameters_of(step: Step) -> tuple[Buffer, ...]:
    """The arrays that every part reads or writes whole."""
    if accumulates(step):
        return step.writes
    return step.inputs[1:] if isinstance(step.work, Conv) else ()


def batched_arrays(step: Step) -> list[Buffer]:
    """All the others."""
    read = [step.inputs[0], *step.reads[len(step.inputs) :]] if isinstance(step.work, Conv) else list(step.reads)
    return read if accumulates(step) else [*read, *step.writes]


def batch_size(step: Step) -> int:
    """1 if it cannot be cut. Each sample of each array must lie apart from the others."""
    arrays = batched_arrays(step)
    if not (_treats_samples_alike(step) and all(map(_has_samples_apart, arrays))):
        return 1
    if accumulates(step) and step.output.dtype != arithmetic_type(step.output.dtype):  # each part would round
        return 1
    return arrays[0].shape[0]


def _treats_samples_alike(step: Step) -> bool:
    match work := step.work:
        case Conv() | ConvGradient():
            conv = work if isinstance(work, Conv) else work.conv
            return conv.channel_dim > 0 and _is_idle_along_batch(conv.window)
        case Pool() | PoolGradient():
            return 0 not in (work if isinstance(work, Pool) else work.pool).window.dims
        case Resample():
            return work.dim > 0
        case LayerNorm():
            return len(step.output.shape) > 1
    return isinstance(work, (Pointwise, Sum, Copy)) and len(step.output.shape) > 0


def _is_idle_along_batch(window: Window) -> bool:
    return 0 not in window.dims or window.axes[0].is_identity


def _has_samples_apart(array: Buffer) -> bool:
    end = array.offset + reach(array.shape[1:], array.strides[1:], ITEMSIZE[array.dtype])[1]
    return array.strides[0] == 0 or end <= array.strides[0]


def spans_of(step: Step) -> set[tuple[int, int]]:
    """Each array's storage, with the bytes that all parts together advance in it."""
    batched = {(array.number, array.shape[0] * array.strides[0]) for array in batched_arrays(step)}
    return batched | {(array.number, 0) for array in parameters_of(step)}


def first_part(step: Step, parts: int) -> Step:
    samples = batched_arrays(step)[0].shape[0] // parts
    cut = step.with_arrays(lambda array: array.samples(0, samples))._replace(work=_for_samples(step.work, samples))
    if accumulates(step):
        return cut.with_writes(step.writes)
    return cut._replace(inputs=(*cut.inputs[:1], *step.inputs[1:])) if isinstance(step.work, Conv) else cut


def _for_samples(work: Work, samples: int) -> Work:
    match work:
        case ConvGradient():
            return replace(work, conv=replace(work.conv, window=_window_for(work.conv.window, samples)))
        case PoolGradient():
            return replace(work, pool=replace(work.pool, window=_window_for(work.pool.window, samples)))
        case Conv() | Pool():
            return replace(work, window=_window_for(work.window, samples))
    return work


def _window_for(window: Window, samples: int) -> Window:
    axes = (Axis(samples, samples), *window.axes[1:]) if 0 in window.dims else window.axes
    return Window((samples, *window.shape[1:]), window.dims, axes)
