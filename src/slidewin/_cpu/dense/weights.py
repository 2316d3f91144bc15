"""Weights in panels: a few filters side by side, for each tap of each of a chunk of channels.

A kernel packs a panel just before it needs it, and keeps it if there is room. Weights that will not change can be
packed once instead, by a launch of their own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple

from slidewin._core import ITEMSIZE, DType, ceil_div, round_up
from slidewin._cpu.dense.problem import Correlation, D, WeightStrides
from slidewin._cpu.dense.tiles import digits, offset_of
from slidewin._cpu.jit import Builder, Frame, Int, Operand, Pointer, Value
from slidewin._cpu.jit.builder import Level
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.moves import Style


class Packing(NamedTuple):
    dtype: DType
    compute: DType
    lanes: int
    style: Style
    by_taps: bool
    """Whether the weight's taps lie closer together than its channels."""


class Panels(NamedTuple, Generic[Int]):
    """They are numbered by group, filters, phase and chunk."""

    strides: WeightStrides[Int]
    taps: tuple[Int, ...]
    phases: tuple[Int, ...]
    groups: Int
    filters: Int
    width: Int
    """Filters in a panel."""
    per_group: Int
    channels: Int
    chunk: Int
    """Channels in a panel."""
    chunks: Int
    pitch: Int
    """Bytes from one tap to the next."""
    nbytes: Int


def panels_of(problem: Correlation, width: int, chunk: int, lanes: int) -> Panels[int]:
    pitch = round_up(width, lanes) * ITEMSIZE[problem.compute]
    return Panels(
        problem.weight,
        taps=tuple([axis.size for axis in problem.axes[D:]]),
        phases=problem.phases,
        groups=problem.groups,
        filters=problem.filters,
        width=width,
        per_group=ceil_div(problem.filters, width),
        channels=problem.channels,
        chunk=chunk,
        chunks=max(1, ceil_div(problem.channels, chunk)),
        pitch=pitch,
        nbytes=chunk * problem.taps * pitch,
    )


class TermRun(NamedTuple):
    """Evenly spaced terms of a sum, in the weight."""

    by_taps: bool
    stride: int
    length: int


def closest_run(problem: Correlation) -> TermRun:
    taps = [(axis.size, stride) for axis, stride in zip(problem.axes[D:], problem.weight.taps, strict=True)]
    loops = [loop for loop in [(problem.channels, problem.weight.channel), *taps] if loop[0] > 1]
    if not loops:
        return TermRun(by_taps=True, stride=0, length=1)
    run, stride = loops[-1]
    if problem.channels > 1 and abs(problem.weight.channel) < abs(stride):
        return TermRun(by_taps=False, stride=problem.weight.channel, length=problem.channels)
    for count, step in reversed(loops[:-1]):
        if step != stride * run:
            break
        run *= count
    return TermRun(by_taps=True, stride=stride, length=run)


def packing_of(problem: Correlation, lanes: int) -> Packing:
    by_taps, stride, run = closest_run(problem)
    style = moves.style_of(ITEMSIZE[problem.weight_dtype], problem.weight.filter, stride, run, lanes)
    return Packing(problem.weight_dtype, problem.compute, lanes, style, by_taps)


def terms_of(
    k: Builder, strides: WeightStrides[Value], taps: Sequence[Value], channels: Value, pitch: Value, by_taps: bool
) -> list[Level]:
    """A nest over the terms of a sum, with their strides in a weight and in a panel. The closest come last."""
    levels: list[Level] = []
    for count, stride in reversed([(channels, strides.channel), *zip(taps, strides.taps, strict=True)]):
        levels.insert(0, (count, (stride, pitch)))
        pitch *= count
    return moves.joined(k, levels) if by_taps else [*levels[1:], levels[0]]


class PanelIndex(NamedTuple):
    group: Value
    panel: Value
    phases: Sequence[Value]
    chunk: Value

    def number(self, panels: Panels[Value]) -> Value:
        number = self.group * panels.per_group + self.panel
        for index, count in zip([*self.phases, self.chunk], [*panels.phases, panels.chunks], strict=True):
            number = number * count + index
        return number

    def source(self, weight: Pointer, panels: Panels[Value]) -> Pointer:
        strides = panels.strides
        indices = self.group, self.panel * panels.width, self.chunk * panels.chunk, *self.phases
        return weight + offset_of(indices, (strides.group, strides.filter, strides.channel, *strides.phases))


def pack(k: Builder, packing: Packing, panels: Panels[Value], index: PanelIndex, weight: Pointer, to: Pointer) -> None:
    channels = k.minimum(panels.chunk, panels.channels - index.chunk * panels.chunk)
    filters = k.minimum(panels.width, panels.filters - index.panel * panels.width)
    by_filter: tuple[Value, Sequence[Operand]] = filters, (panels.strides.filter, to.itemsize)
    levels = [*terms_of(k, panels.strides, panels.taps, channels, panels.pitch, packing.by_taps), by_filter]
    starts, vector = [index.source(weight, panels), to], k.value(0, packing.compute, packing.lanes)
    moves.move(k, packing.style, starts, levels, vector, lambda value, at, _: k.store(at[0], value))


class PanelCache:
    """A direct-mapped cache of one thread's packed panels. An entry's tag is the number of the panel that it holds."""

    def __init__(self, k: Builder, packing: Packing, panels: Panels[Value], tags: Pointer, entries: Value) -> None:
        self._k, self._packing, self._panels, self._tags, self._entries = k, packing, panels, tags, entries
        with k.loop(entries) as (entry,):
            tags[entry] = -1

    def panel(self, index: PanelIndex, weight: Pointer, memory: Pointer) -> Pointer:
        number = index.number(self._panels)
        entry = number % self._entries
        place = memory + entry * self._panels.nbytes
        with self._k.when(self._tags[entry].differs(number)):
            self._tags[entry] = number
            pack(self._k, self._packing, self._panels, index, weight, place)
        return place


def pack_weights(k: Builder, frame: Frame, packing: Packing, arguments: tuple[Value, Panels[Value]]) -> None:
    """Its operands are the weight and the packed panels."""
    tasks, panels = arguments
    with frame.tasks(tasks) as number:
        group, panel, *phases, chunk = digits(number, [panels.groups, panels.per_group, *panels.phases, panels.chunks])
        place = frame.pointer(1, packing.compute) + number * panels.nbytes
        pack(k, packing, panels, PanelIndex(group, panel, phases, chunk), frame.pointer(0, packing.dtype), place)
