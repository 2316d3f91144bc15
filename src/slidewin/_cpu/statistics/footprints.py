"""The taps of a window, along the dimensions of a `FilterGeometry`."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slidewin._core import Shape, pinned
from slidewin._core.window import Integers, integers
from slidewin._cpu.filters.geometry import FilterGeometry


class WindowTaps(NamedTuple):
    sizes: Shape
    dilations: Shape
    mask: bytes | None
    """This has a bool for each tap of the box, in the order of the array's own `dims`. None stands for all."""
    dims: Shape

    @staticmethod
    def of(geometry: FilterGeometry, mask: bytes | None) -> WindowTaps:
        axes = [each.axis for each in geometry.dimensions]
        sizes, dilations = pinned((tuple([axis.size for axis in axes]), tuple([axis.dilation for axis in axes])))
        return WindowTaps(sizes, dilations, mask, tuple([each.dim or 0 for each in geometry.dimensions]))

    @property
    def size(self) -> int:
        return math.prod(self.sizes) if self.mask is None else len(self.mask) - self.mask.count(0)

    def taps(self) -> Integers:
        """Returns a row of offsets for each tap."""
        return self._offsets(self._box())

    def changes(self, dim: int, stride: int) -> tuple[Integers, Integers]:
        """Returns the taps that leave and those that enter when the window steps on, both counted from before that."""
        box = np.moveaxis(self._box(), dim, 0)
        leaving, entering = box.copy(), box.copy()
        shift, is_apart = divmod(stride, self.dilations[dim])
        if not is_apart and shift < len(box):
            leaving[shift:] &= ~box[:-shift]
            entering[:-shift] &= ~box[shift:]
        left, entered = (self._offsets(np.moveaxis(each, 0, dim)) for each in (leaving, entering))
        entered[:, dim] += stride
        return left, entered

    def _box(self) -> NDArray[np.bool_]:
        if self.mask is None:
            return np.ones(self.sizes, np.bool_)
        in_array = sorted(range(len(self.dims)), key=self.dims.__getitem__)
        box = np.frombuffer(self.mask, np.bool_).reshape([self.sizes[number] for number in in_array])
        return box.transpose(np.argsort(in_array))

    def _offsets(self, box: NDArray[np.bool_]) -> Integers:
        return np.argwhere(box) * integers(self.dilations)
