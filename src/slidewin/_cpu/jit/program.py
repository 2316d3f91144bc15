"""A program for the CPU while it is being planned."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from slidewin._core import Buffer, Form, Layout, Program
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._runtime.machine import Target


class Packing(NamedTuple):
    """A kernel that rearranges a network's constants once, before the program first runs."""

    kernel: KernelPlan
    parameters: tuple[Buffer, ...]
    """They are the kernel's first operands."""
    result: Form
    """It is the kernel's last operand."""


class CpuProgram(Program[KernelPlan]):
    """A program that knows the CPU that it is for, and which of its arrays never change."""

    def __init__(self, target: Target, inputs: Sequence[Layout], results: Sequence[Layout]) -> None:
        super().__init__(inputs, results)
        self.target = target
        self.constants: set[int] = set()
        """These arrays are filled before the first run."""
        self.packings: dict[int, Packing] = {}

    def is_constant(self, *arrays: Buffer) -> bool:
        return all([array.number in self.constants for array in arrays])

    def pack_once(self, kernel: KernelPlan, parameters: Sequence[Buffer], form: Form) -> Buffer:
        """Returns the array that the kernel will have made of these constants."""
        packed = self.temporary(form)
        self.constants.add(packed.number)
        self.packings[packed.number] = Packing(kernel, tuple(parameters), form)
        return packed
