"""The vocabulary in which CPU kernels are written. A kernel is a Python function that emits vector code.

    def double(k: Builder, frame: Frame, lanes: int, args: tuple[()]) -> None:
        x, y = frame.pointer(0, "float32"), frame.pointer(1, "float32")
        with frame.tasks() as task:
            k.store(y.at(task * lanes), k.load(x.at(task * lanes), lanes) * 2)

That function runs once, to generate the code. So `with` is a loop or a branch at run time, Python's `for` unrolls, and
a list is a tile of registers. The third parameter is the *schedule*: constants, for each value of which the kernel is
compiled again. The fourth holds the *arguments*, such as sizes and strides, which the code reads when it runs.

Read `values` first, then `builder` and `frame`. `access` has partial and strided vectors, and `numerics` conversions.
"""

from slidewin._cpu.jit.builder import Builder, tree_reduce
from slidewin._cpu.jit.frame import LINE, Float, Frame, Int, Table, quotient
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.program import CpuProgram
from slidewin._cpu.jit.values import Operand, Pointer, Scalar, Value
from slidewin._runtime.machine import Target
