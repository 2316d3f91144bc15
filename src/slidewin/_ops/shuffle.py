"""Channel and pixel shuffles. Each splits the axes of x into factors, and joins those in another order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING

from slidewin._core import ITEMSIZE, DType, Form, Layout, Shape, axis_order
from slidewin._ops import arguments as check
from slidewin._ops.base import Function, Linear

if TYPE_CHECKING:
    from torch import Tensor

    from slidewin._ops.base import Tensors


@dataclass(frozen=True, slots=True)
class Shuffle(Linear):
    dtype: DType
    order: Shape
    factors: Shape
    """These are their sizes."""
    source: tuple[Shape, ...]
    """This lists the factors of each axis of x, the most significant first."""
    target: tuple[Shape, ...]
    """This lists the factors of each axis of y."""

    def inputs(self) -> tuple[Form, ...]:
        return (self._form(self.source),)

    def results(self) -> tuple[Form, ...]:
        return (self._form(self.target),)

    def _form(self, axes: tuple[Shape, ...]) -> Form:
        shape = tuple([math.prod([self.factors[number] for number in axis]) for axis in axes])
        return Form(self.dtype, shape, self.order)

    def adjoint(self) -> Shuffle:
        """The adjoint of a permutation is its inverse."""
        return replace(self, source=self.target, target=self.source)

    def standard(self, *inputs: Tensor) -> Tensors:
        import torch

        before, after = list(chain(*self.source)), list(chain(*self.target))
        split = inputs[0].reshape([self.factors[number] for number in before])
        moved = split.permute([before.index(number) for number in after])
        return (moved.clone(memory_format=torch.contiguous_format).view(self.results()[0].shape),)


def channel_shuffle(operands: Sequence[Layout], groups: object, channel_axis: object = None) -> Shuffle:
    (x,), shape = operands, operands[0].shape
    channel, group = check.channel_dimension(channel_axis, shape), len(shape)
    count = check.group_count("groups", groups, shape[channel], shape)
    factors = *shape[:channel], shape[channel] // count, *shape[channel + 1 :], count
    return _shuffle(x, factors, {channel: (group, channel)}, {channel: (channel, group)})


def pixel_shuffle(operands: Sequence[Layout], factor: object, channel_axis: object = None) -> Shuffle:
    (x,), shape = operands, operands[0].shape
    size, channel, plane = _pixel_arguments(shape, factor, channel_axis)
    if shape[channel] % size**2:
        raise ValueError(check.complaint("factor", factor, shape, f"needs a multiple of {size**2} channels"))
    return _channels_to_pixels(x, {channel: shape[channel] // size**2}, size, channel, plane)


def pixel_unshuffle(operands: Sequence[Layout], factor: object, channel_axis: object = None) -> Shuffle:
    (x,), shape = operands, operands[0].shape
    size, channel, plane = _pixel_arguments(shape, factor, channel_axis)
    if any(shape[dim] % size for dim in plane):
        raise ValueError(check.complaint("factor", factor, shape, "must divide the height and the width"))
    return _channels_to_pixels(x, {dim: shape[dim] // size for dim in plane}, size, channel, plane).adjoint()


def _pixel_arguments(shape: Shape, factor: object, channel_axis: object) -> tuple[int, int, Shape]:
    """Returns the factor, the axis of the channels, and those of the height and the width."""
    if len(shape) < 3:
        raise ValueError(f"x needs channels, a height and a width (input shape {shape})")
    first, last = len(shape) - 3, len(shape) - 1
    channel = first if channel_axis is None else check.dimension("channel_axis", channel_axis, shape)
    if channel not in (first, last):
        raise ValueError(check.complaint("channel_axis", channel_axis, shape, "must be -3 or -1"))
    plane = tuple([dim for dim in range(first, len(shape)) if dim != channel])
    return check.integer("factor", factor, shape, least=1), channel, plane


def _channels_to_pixels(x: Layout, divided: dict[int, int], size: int, channel: int, plane: Shape) -> Shuffle:
    row, column = len(x.shape), len(x.shape) + 1
    factors = *[divided.get(dim, extent) for dim, extent in enumerate(x.shape)], size, size
    pixels: dict[int, Shape] = {dim: (dim, factor) for dim, factor in zip(plane, (row, column), strict=True)}
    return _shuffle(x, factors, {channel: (channel, row, column)}, pixels)


def _shuffle(x: Layout, factors: Shape, source: dict[int, Shape], target: dict[int, Shape]) -> Shuffle:
    """An axis that is not listed is the one factor of its own number."""
    if x.dtype not in ITEMSIZE:
        raise TypeError(f"x has dtype {x.dtype}, whose elements are not plain bytes (input shape {x.shape})")
    before, after = (tuple([axes.get(dim, (dim,)) for dim in range(len(x.shape))]) for axes in (source, target))
    return Shuffle(x.dtype, axis_order(x.shape, x.strides), factors, before, after)


CHANNEL_SHUFFLE = Function(channel_shuffle, ("x",), on_cuda=False)
PIXEL_SHUFFLE = Function(pixel_shuffle, ("x",), on_cuda=False)
PIXEL_UNSHUFFLE = Function(pixel_unshuffle, ("x",), on_cuda=False)
