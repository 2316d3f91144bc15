"""The transform of the weights, straight into the panels that the matrix products read. Lanes are filters."""

from __future__ import annotations

import math
import operator
from typing import Generic, NamedTuple

from slidewin._core import ceil_div
from slidewin._cpu.dense import weights
from slidewin._cpu.dense.problem import Correlation
from slidewin._cpu.dense.tiles import digits
from slidewin._cpu.dense.weights import PanelFormat, PanelIndex, Panels
from slidewin._cpu.dense.winograd.transforms import transformed_tile
from slidewin._cpu.jit import Builder, Frame, Int, KernelPlan, Target, Value, access, tree_reduce
from slidewin._ops.winograd import TAPS, points_of, transforms

_CYCLES_PER_VECTOR = 6
"""Transforming the weights takes so many cycles for each vector that it writes."""


class WeightSchedule(NamedTuple):
    size: int
    packing: PanelFormat
    flipped: bool


class WeightArguments(NamedTuple, Generic[Int]):
    plain: Panels[Int]
    """Such a panel, of a few channels, is packed into scratch first."""
    products: Panels[Int]


def transform_weights(k: Builder, frame: Frame, schedule: WeightSchedule, args: WeightArguments[Value]) -> None:
    """A filter that skips a tap in all its channels, as a cross or a causal mask does, has a smaller window than the
    margin assumes. It gets NaN there, and so is always summed plainly.
    """
    (size, packing, flipped), (plain, products), lanes = schedule, args, schedule.packing.lanes
    block = frame.scratch.of(packing.operands)
    taps_read, point_pitch = (
        (block + plain.nbytes).of("int32"),
        plain.groups * products.per_group * products.chunks * products.nbytes,
    )
    with frame.tasks() as task:
        group, panel = digits(task, [plain.groups, plain.per_group])
        first_panel = frame.pointer(1, packing.operands) + task * products.chunks * products.nbytes
        filters = k.minimum(plain.width, plain.filters - panel * plain.width)
        access.zero(k, taps_read.of("uint8"), plain.pitch)
        with k.loop(plain.chunks) as (chunk,):
            weights.pack(
                k,
                packing,
                plain,
                PanelIndex.without_phases(group, panel, chunk),
                frame.pointer(0, packing.dtype),
                block,
            )
            first = chunk * plain.chunk
            with (
                k.loop(k.minimum(plain.chunk, plain.channels - first), (block, TAPS * TAPS * plain.pitch)) as (
                    channel,
                    source,
                ),
                k.loop(filters, step=lanes) as (lane,),
            ):
                taps = [k.load(place, lanes) for place in k.ladder(source.at(lane), plain.pitch, range(TAPS * TAPS))]
                bits = [tap.differs(0).to("int32") << number for number, tap in enumerate(taps)]
                k.store(taps_read.at(lane), tree_reduce(operator.or_, [k.load(taps_read.at(lane), lanes), *bits]))
                row = first_panel + (first + channel) * products.pitch  # since each chunk follows the one before
                places = k.ladder(row.at(lane), point_pitch, range(points_of(size) + 1))
                for factor in transformed_tile(k, [transforms(size).weight], taps[::-1] if flipped else taps):
                    k.store(next(places), factor)
                k.store(next(places), tree_reduce(k.maximum, list(map(abs, taps))))
        with k.loop(filters, step=lanes) as (lane,):
            read, margin = k.load(taps_read.at(lane), lanes), first_panel.at(lane) + points_of(size) * point_pitch
            k.store(margin, k.select((read > 0) & (read < 2 ** (TAPS * TAPS) - 1), math.nan, k.load(margin, lanes)))


def plan_weight_transform(target: Target, problem: Correlation, size: int, products: Panels[int]) -> KernelPlan:
    """The `problem` is the plain one."""
    plain = weights.panels_of(problem, products.width, chunk=problem.lanes)
    schedule = WeightSchedule(size, weights.packing_of(problem, weights.closest_run(problem)), problem.flipped)
    vectors = products.groups * problem.channels * ceil_div(problem.filters, problem.lanes)
    scratch, tasks = plain.nbytes + plain.pitch, plain.groups * plain.per_group
    arguments = WeightArguments(plain, products)
    return KernelPlan(target, transform_weights, schedule, arguments, scratch, tasks, vectors * _CYCLES_PER_VECTOR)
