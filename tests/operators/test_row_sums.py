"""`lower_sums` adds the partial sums of other kernels, and a factor makes means of them."""

import numpy as np
import pytest

import geometry
from slidewin._core import Layout
from slidewin._cpu.jit import CpuProgram
from slidewin._cpu.rows.sums import lower_sums, sum_of_operands
from slidewin._graph.step import Fusion
from slidewin._runtime.linker import link
from slidewin._runtime.machine import host_target
from slidewin._runtime.threads import own_team


@pytest.mark.parametrize(
    ("shape", "launches"), [((2, 1, 19), 1), ((2, 14, 19), 1), ((2, 200, 1100), 2), ((3, 9, 1), 1), ((2, 9000, 1), 2)]
)
def test_a_factor_is_applied_once_however_many_launches_add_the_terms(shape, launches):
    terms = geometry.generator(shape).integers(-9, 9, shape).astype("float32")
    means = geometry.poisoned((shape[0], 1, shape[2]), "float32")
    program = CpuProgram(host_target(), *([Layout("float32", each.shape, each.strides)] for each in (terms, means)))
    lower_sums(program, "float32", program.results, Fusion(sum_of_operands(1), tuple(program.inputs)), factor=0.25)
    link(program).run(own_team(), [terms.ctypes.data, means.ctypes.data])
    np.testing.assert_array_equal(means, terms.sum(1, keepdims=True) / 4)
    assert len(program.launches) == launches
