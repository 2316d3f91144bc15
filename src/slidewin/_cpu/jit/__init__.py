"""The vocabulary in which CPU kernels are written, and the plans and programs that hold them."""

from slidewin._cpu.jit.builder import Builder, tree_reduce
from slidewin._cpu.jit.frame import LINE, Float, Frame, Int, Table, quotient
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.program import CpuProgram
from slidewin._cpu.jit.values import Operand, Pointer, Scalar, Value
from slidewin._runtime.machine import Target
