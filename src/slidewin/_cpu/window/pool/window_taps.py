"""Visits the taps of a vector of neighbouring windows, one by one and straight from the array.

This serves any window, border and layout with the same code, and shares no work between windows. Run backwards, the
taps of an input are the outputs whose windows hold it.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Generic, NamedTuple

from slidewin._core import Axis
from slidewin._core.borders import Mode
from slidewin._cpu.jit import Builder, Int, Pointer, Value, access, tree_reduce
from slidewin._cpu.jit.numerics import widen


class TapAxis(NamedTuple, Generic[Int]):
    """This is an `Axis` as a kernel's argument. An average counts from `first_counted` up to `end_counted`."""

    length: Int
    outputs: Int
    size: Int
    stride: Int
    dilation: Int
    before: Int
    is_adaptive: Int
    first_counted: Int
    end_counted: Int


def tap_axis(axis: Axis, counts_padding: bool) -> TapAxis[int]:
    counted = (-axis.before, axis.length + axis.after) if counts_padding else (0, axis.length)
    steps = axis.size, axis.stride, axis.dilation, axis.before
    return TapAxis(axis.length, axis.outputs, *steps, int(axis.adaptive), *counted)


class StridedArray(NamedTuple):
    start: Pointer
    strides: Sequence[Value]

    def at(self, indices: Sequence[Value]) -> Pointer:
        return self.start + tree_reduce(operator.add, list(map(operator.mul, indices, self.strides)))


class Tap(NamedTuple):
    elements: list[Value]
    """Each source gives one float64 vector, which is 0 where the tap is not real."""
    is_real: Value
    """Whether the tap lies in the array or in its border, for each lane."""
    is_counted: Value
    """Whether it counts in an average's divisor."""


class _Position(NamedTuple):
    """This is where a tap lies along one axis. `element` is always within the axis, so it is safe to read."""

    element: Value
    is_inside: Value
    is_counted: Value


@dataclass(frozen=True)
class WindowTaps:
    """`indices` name the results along each axis. The last is a vector, and the others are scalars."""

    k: Builder
    axes: Sequence[TapAxis[Value]]
    indices: Sequence[Value]
    sources: Sequence[StridedArray]
    backward: bool
    mode: Mode | None
    constant: Value
    """A constant border holds this float64."""

    @contextmanager
    def each(self) -> Iterator[Tap]:
        """The lanes' axis is the outermost loop, so that the inner ones move only a scalar address."""
        k = self.k
        with ExitStack() as loops:
            across, is_inside, is_counted = loops.enter_context(self._along(self.axes[-1], self.indices[-1]))
            readers = [_Reader(source.start.itemsize, across * source.strides[-1]) for source in self.sources]
            places = [source.start for source in self.sources]
            for number, (axis, index) in enumerate(zip(self.axes[:-1], self.indices[:-1], strict=True)):
                position = loops.enter_context(self._along(axis, index))
                strides = [source.strides[number] for source in self.sources]
                places = [place + position.element * stride for place, stride in zip(places, strides, strict=True)]
                is_inside, is_counted = is_inside & position.is_inside, is_counted & position.is_counted
            elements = [reader.read(place) for reader, place in zip(readers, places, strict=True)]
            if self.mode == "constant":
                elements = [k.select(is_inside, element, self.constant) for element in elements]
            is_real = is_inside if self.mode is None else is_counted
            yield Tap([k.select(is_real, element, 0) for element in elements], is_real, is_counted)

    @contextmanager
    def _along(self, axis: TapAxis[Value], index: Value) -> Iterator[_Position]:
        k = self.k
        if self.backward:
            with k.loop(axis.size) as (tap,):
                start = index + axis.before - tap * axis.dilation
                output = start // axis.stride
                is_hit = (output * axis.stride).equals(start) & (output >= 0) & (output < axis.outputs)
                yield _Position(k.select(is_hit, output, 0), is_hit, is_hit)
            return
        start, end = k.branch(
            axis.is_adaptive > 0,
            lambda: [index * axis.length // axis.outputs, ((index + 1) * axis.length - 1) // axis.outputs + 1],
            lambda: [index * axis.stride - axis.before, k.value(axis.end_counted, lanes=index.lanes)],
        )
        with k.loop(axis.size) as (tap,):
            position = start + tap * axis.dilation
            is_inside = (position >= 0) & (position < k.minimum(end, axis.length))
            is_counted = (position >= axis.first_counted) & (position < end)
            yield _Position(self._element_at(position, axis.length), is_inside, is_counted)

    def _element_at(self, position: Value, length: Value) -> Value:
        """Returns the element that a position repeats, as in `borders.sources`, or else the nearest."""
        k, nearest = self.k, self.k.clamp(position, 0, length - 1)
        if self.mode in (None, "constant", "edge"):
            return nearest

        def repeated() -> list[Value]:
            repeats_edge = int(self.mode == "symmetric")
            period = length if self.mode == "wrap" else k.maximum(2 * (length - 1 + repeats_edge), 1)
            phase = position % period
            phase = k.select(phase < 0, phase + period, phase)
            return [phase if self.mode == "wrap" else k.minimum(phase, period - repeats_edge - phase)]

        return k.branch(k.are_equal(nearest, position), lambda: [nearest], repeated)[0]


class _Reader:
    """Reads the elements at some offsets from a place, with one load if they are neighbours."""

    def __init__(self, itemsize: int, offsets: Value) -> None:
        self._offsets, self._first = offsets, offsets.lane(0)
        neighbours = offsets.k.iota(offsets.lanes, "int64") * itemsize + self._first
        self._are_neighbours = offsets.k.are_equal(offsets, neighbours)

    def read(self, place: Pointer) -> Value:
        k = self._offsets.k
        (stored,) = k.branch(
            self._are_neighbours,
            lambda: [k.load(place + self._first, self._offsets.lanes)],
            lambda: [access.gather(k, place, self._offsets)],
        )
        return widen(stored, "float64")
