"""The pieces that the cutter makes of a step give what the whole step gives, along any dimension."""

from dataclasses import replace

import numpy as np
import pytest

import accuracy
import geometry
from slidewin._arrays.ndarrays import layout_of
from slidewin._core.borders import MODES
from slidewin._core.memory import address_of
from slidewin._cpu.jit import CpuProgram
from slidewin._cpu.loops.pieces import PieceLowering
from slidewin._cpu.lowering import lower_step
from slidewin._graph import cutter
from slidewin._graph.step import Step
from slidewin._ops import conv, pool
from slidewin._ops.bordered import Bordered
from slidewin._runtime.linker import link
from slidewin._runtime.machine import host_target
from slidewin._runtime.threads import own_team


def run(op, arrays, cuts=()):
    """Returns the result, and the number of pieces. Each cut is a dimension and the outputs to cut before."""
    y = geometry.poisoned(op.results()[0].shape, "float32")
    program = CpuProgram(host_target(), list(map(layout_of, arrays)), [layout_of(y)])
    pieces = [cutter.whole(Step(op, tuple(program.inputs), tuple(program.results)))]
    for dim, firsts in cuts:
        pieces = [smaller for piece in pieces for smaller in cutter.cut(piece, dim, firsts)]
    lower = PieceLowering(program, lower_step)
    for piece in pieces:
        lower(piece.step)
    link(program).run(own_team(), list(map(address_of, [*arrays, y])))
    return y, len(pieces)


def small_integers(*shape):
    return geometry.generator(shape).integers(-3, 4, shape).astype(np.float32)  # whose sums are exact


@pytest.mark.parametrize("mode", [None, *MODES])
def test_rows_of_an_average_that_are_cut_twice(mode):
    x = small_integers(2, 24, 5)
    op = pool.fixed_pool([layout_of(x)], "avg", (5,), 2, ((3, 2),), 1, True, (1,), is_bordered=mode is not None)
    op = replace(op, count_include_pad=False) if mode is None else Bordered(op, mode, "2")
    y, pieces = run(op, [x], [(1, [1, 7, 12]), (1, [2]), (0, [1])])
    assert pieces > 8
    np.testing.assert_allclose(y, run(op, [x])[0], rtol=1e-6)


def test_groups_rows_and_samples_of_a_convolution():
    arrays = small_integers(3, 6, 17), small_integers(9, 2, 3), small_integers(9)
    op = conv.conv(list(map(layout_of, arrays)), padding=2, dilation=2, groups=3)
    y, pieces = run(op, arrays, [(1, [1, 2]), (2, [4, 8, 12]), (0, [2])])
    assert pieces == 24
    accuracy.assert_same_bits(y, run(op, arrays)[0])


def test_a_dimension_without_a_dependence_stays_whole():
    x = small_integers(4, 17)
    op = pool.adaptive_pool([layout_of(x)], "max", (5,))
    y, pieces = run(op, [x], [(1, [2]), (0, [1])])
    assert pieces == 2
    accuracy.assert_same_bits(y, run(op, [x])[0])
