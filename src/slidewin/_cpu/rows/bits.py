"""The kernel for a step of `BitMorphology`. Each tap takes two loads and two shifts for a whole vector of pixels."""

from __future__ import annotations

from typing import Generic, NamedTuple

import numpy as np

from slidewin._core import Loop
from slidewin._cpu.jit import Builder, CpuProgram, Frame, Int, KernelPlan, Pointer, Table, Value
from slidewin._cpu.loops.grid import Dim, Grid, each_tile
from slidewin._graph.step import Step
from slidewin._ops.bits import BLOCK_BYTES, BitMorphology

_BLOCKS_PER_TILE = 8
_CYCLES_PER_TAP, _CYCLES_PER_VECTOR = 3, 6


class BitArguments(NamedTuple, Generic[Int, Table]):
    grid: Grid[Int]
    margin: Int
    tap_count: Int
    taps: Table


def step_bits(k: Builder, frame: Frame, grows: bool, args: BitArguments[Value, Pointer]) -> None:
    old, may_change, new = (frame.pointer(number, "uint64") for number in range(3))
    lanes, nbytes = min(BLOCK_BYTES, 4 * k.target.vector_bytes) // 8, args.grid.dims[0].extent
    with each_tile(k, frame, args.grid) as tile, k.loop(tile.size(0), step=8 * lanes) as (done,):
        first = tile.origin(0) + done
        total, is_inside = (
            k.variable(0 if grows else -1, "uint64", lanes),
            (first >= args.margin) & (first < nbytes - args.margin),
        )
        with k.loop(k.select(is_inside, args.tap_count, 0)) as (tap,):
            place, shift = old + (first + (args.taps[tap] >> 3)), args.taps[tap] & 7
            bits = (k.load(place, lanes) >> shift) | (k.load(place + 1, lanes) << 8 - shift)
            total.value = total.value | bits if grows else total.value & bits
        before = k.load(old + first, lanes)
        k.store(new + first, before ^ ((before ^ total.value) & k.load(may_change + first, lanes)))


def lower_bit_morphology(program: CpuProgram, step: Step[BitMorphology]) -> None:
    """The steps take turns to write the two results."""
    op, (bits, may_change), target = step.op, step.inputs, program.target
    assert bits.strides == may_change.strides == (1,)
    taps = np.frombuffer(op.taps, np.int64)
    cycles = op.nbytes / target.vector_bytes * (_CYCLES_PER_VECTOR + _CYCLES_PER_TAP * len(taps))
    grid = Grid.of([Dim.cut(Loop(op.nbytes, ()), _BLOCKS_PER_TILE * BLOCK_BYTES)], cycles, target.threads)
    plan = KernelPlan(
        target, step_bits, op.grows, BitArguments(grid, op.margin, len(taps), taps), 0, grid.tasks, cycles
    )
    for left in reversed(range(op.steps)):
        program.launch(plan, bits, may_change, step.outputs[left % 2])
        bits = step.outputs[left % 2]
