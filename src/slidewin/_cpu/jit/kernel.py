"""A kernel as a program holds it: planned, and not yet compiled."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from slidewin._cpu.jit.compiler import Generator
from slidewin._cpu.jit.frame import Arguments
from slidewin._cpu.jit.target import Target


class KernelPlan(NamedTuple):
    target: Target
    generator: Generator
    schedule: Hashable
    """What its code depends on."""
    arguments: Arguments
    """What that code reads when it runs."""
    scratch: int
    """Bytes for each thread."""
    tasks: int
    cycles: float
