"""Weights in panels: a few filters side by side, for each tap of each of a chunk of channels.

A kernel packs a panel just before it needs it, and keeps it if there is room. Weights that will not change can be
packed once instead, by a launch of their own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

from slidewin._core import ITEMSIZE, DType, ceil_div, round_up
from slidewin._cpu.dense.problem import NO_PHASES, Correlation, D, WeightStrides
from slidewin._cpu.dense.tiles import digits, offset_of
from slidewin._cpu.jit import Builder, Frame, Int, KernelPlan, Pointer, Target, Value
from slidewin._cpu.jit.builder import Level
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.moves import Style

_PACKED_BYTES_PER_CYCLE = 8


class PanelFormat(NamedTuple):
    """The format says how a weight of this `dtype` is moved into panels of the type `operands`, or out of them."""

    dtype: DType
    operands: DType
    lanes: int
    style: Style
    by_taps: bool
    """Whether the weight's taps lie closer together than its channels."""


class Panels(NamedTuple, Generic[Int]):
    """The panels are numbered by group, filters, phase and chunk."""

    strides: WeightStrides[Int]
    taps: tuple[Int, ...]
    phases: tuple[Int, ...]
    groups: Int
    filters: Int
    width: Int
    """A panel has so many filters."""
    per_group: Int
    channels: Int
    chunk: Int
    """A panel has so many channels."""
    chunks: Int
    pitch: Int
    """A panel's taps are so many bytes apart."""
    nbytes: Int


def panels_of(problem: Correlation, width: int, chunk: int) -> Panels[int]:
    pitch = round_up(width, problem.lanes) * ITEMSIZE[problem.compute]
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
    """So many terms of a sum are evenly spaced in the weight."""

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


def packing_of(problem: Correlation, terms: TermRun) -> PanelFormat:
    style = moves.style_of(
        ITEMSIZE[problem.weight_dtype], problem.weight.filter, terms.stride, terms.length, problem.lanes
    )
    return PanelFormat(problem.weight_dtype, problem.operands, problem.lanes, style, terms.by_taps)


def terms_of(
    k: Builder, strides: WeightStrides[Value], taps: Sequence[Value], channels: Value, pitch: Value, by_taps: bool
) -> list[Level]:
    """Returns a nest over the terms of a sum, with their strides in a weight and in a panel. The closest come last."""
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

    @staticmethod
    def without_phases(group: Value, panel: Value, chunk: Value) -> PanelIndex:
        return PanelIndex(group, panel, [chunk.k.value(0)] * len(NO_PHASES), chunk)

    def number(self, panels: Panels[Value]) -> Value:
        number = self.group * panels.per_group + self.panel
        for index, count in zip([*self.phases, self.chunk], [*panels.phases, panels.chunks], strict=True):
            number = number * count + index
        return number

    def source(self, weight: Pointer, panels: Panels[Value]) -> Pointer:
        strides = panels.strides
        indices = self.group, self.panel * panels.width, self.chunk * panels.chunk, *self.phases
        return weight + offset_of(indices, (strides.group, strides.filter, strides.channel, *strides.phases))


def pack(
    k: Builder, packing: PanelFormat, panels: Panels[Value], index: PanelIndex, weight: Pointer, to: Pointer
) -> None:
    channels = k.minimum(panels.chunk, panels.channels - index.chunk * panels.chunk)
    filters = k.minimum(panels.width, panels.filters - index.panel * panels.width)
    by_filter: Level = filters, (panels.strides.filter, to.itemsize)
    levels = [*terms_of(k, panels.strides, panels.taps, channels, panels.pitch, packing.by_taps), by_filter]
    starts, vector = [index.source(weight, panels), to], k.value(0, packing.operands, packing.lanes)
    moves.move(
        k, packing.style, starts, levels, vector, lambda value, at, _: k.store(at[0], value), panels.strides.partner
    )


def pack_weights(k: Builder, frame: Frame, packing: PanelFormat, panels: Panels[Value]) -> None:
    """Its operands are the weight and the packed panels."""
    with frame.tasks() as number:
        group, panel, *phases, chunk = digits(number, [panels.groups, panels.per_group, *panels.phases, panels.chunks])
        place = frame.pointer(1, packing.operands) + number * panels.nbytes
        pack(k, packing, panels, PanelIndex(group, panel, phases, chunk), frame.pointer(0, packing.dtype), place)


def plan_packing(target: Target, packing: PanelFormat, panels: Panels[int]) -> tuple[KernelPlan, int]:
    """Returns the kernel that packs all the panels, and the bytes that it writes."""
    count = panels.groups * panels.per_group * math.prod(panels.phases) * panels.chunks
    nbytes = count * panels.nbytes
    cycles = nbytes / _PACKED_BYTES_PER_CYCLE
    return KernelPlan(target, pack_weights, packing, panels, scratch=0, tasks=count, cycles=cycles), nbytes
