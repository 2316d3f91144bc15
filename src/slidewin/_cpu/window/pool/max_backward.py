"""The gradient of max or min pooling over small windows is a gather that needs no atomics and no zeroing.

    dx[i] = Σ dy[o] over the outputs o whose argmax names the tap that lies on i

It must read dy and a byte of argmax per output, and write dx.
"""

from __future__ import annotations

from slidewin._cpu.jit import Builder, Frame, KernelPlan, Pointer, Value
from slidewin._cpu.jit.values import same_width_integer
from slidewin._cpu.window.stencil.planner import StencilPlan
from slidewin._cpu.window.stencil.schedule import StencilArguments, StencilSchedule
from slidewin._cpu.window.stencil.taps import tap_numbers
from slidewin._cpu.window.stencil.walk import Walk
from slidewin._cpu.window.stencil.weighted import each_band, summed_source


def max_backward(
    k: Builder,
    frame: Frame,
    constants: tuple[StencilSchedule, None],
    arguments: tuple[StencilArguments[Value, Pointer], Pointer],
) -> None:
    (schedule, _), (args, numbers) = constants, arguments
    compute, lanes = schedule.compute, schedule.lanes
    gradients = summed_source(k, frame, schedule, args)
    argmax = summed_source(k, frame, schedule, args, number=1, dtype=numbers.dtype)
    walk = Walk(frame, gradients)
    with walk.each_tile() as tile:
        gradients.load(tile)
        argmax.load(tile)
        with walk.each_block(tile) as block:
            sums = [k.variable(0, compute, lanes) for _ in range(schedule.height)]
            for places, rows in each_band(block, numbers, numbers.itemsize):
                taps = [k.value(k.load(place), numbers.dtype, lanes) for place in places]
                for row, uses in rows:
                    gradient, tap_number = gradients.read(block, row), argmax.read(block, row)
                    for output, tap in uses:
                        sums[output].value = k.add_where(tap_number.equals(taps[tap]), sums[output].value, gradient)
            block.store(0, [total.value for total in sums])


def plan_max_backward(plan: StencilPlan) -> KernelPlan:
    numbers = tap_numbers(plan.traversal, tuple(slide.tap_step for slide in plan.placement.slides))
    return plan.with_kernel(max_backward, None, numbers.astype(same_width_integer(plan.requirements.compute)))
