"""Runs a kernel. Each thread has a position in it, and the threads that share a position run together.

Of those that need wait for nobody, the ones furthest behind go first, which reunites them after a branch. An exchange
within a warp runs once no thread can go on alone, and a barrier once nothing else can run.
"""

import functools
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from .instructions import handler_for
from .memory import AccessError, GlobalMemory
from .parsing import Kernel, UnsupportedError, parse
from .threads import Threads


class WaitsFor(IntEnum):
    NOBODY = 0
    WARP = 1
    PROGRAM = 2


BRANCHES = ("bra", "bra.uni")
BARRIERS = {"bar.warp.sync": WaitsFor.WARP, "bar.sync": WaitsFor.PROGRAM}
EXCHANGES = ("shfl", "redux", "ldmatrix", "stmatrix")


def _waits_for(opcode: str) -> WaitsFor:
    if opcode.startswith(EXCHANGES):
        return WaitsFor.WARP
    return BARRIERS.get(opcode, WaitsFor.NOBODY)


@functools.lru_cache(maxsize=16)
def _decode(ptx: str) -> tuple[Kernel, np.ndarray]:
    """The kernel, and whom each instruction waits for. An unknown one raises even if no thread would reach it."""
    kernel = parse(ptx)
    opcodes = [instruction.opcode for instruction in kernel.instructions]
    for opcode in opcodes:
        if opcode not in ("ret", *BRANCHES, *BARRIERS):
            handler_for(opcode)
    return kernel, np.array([_waits_for(opcode) for opcode in opcodes])


def run(
    ptx: str, arguments: Sequence[int], buffers: list[np.ndarray], *, programs: int, threads: int, shared_bytes: int = 0
) -> None:
    """Runs `programs` programs of `threads` threads each. `buffers`, arrays of bytes, are all their global memory."""
    kernel, waits_for = _decode(ptx)
    grid = Threads(programs, threads, kernel.registers, GlobalMemory(buffers), shared_bytes)
    for (name, bits), value in zip(kernel.parameters.items(), arguments, strict=True):
        if not -(2 ** (bits - 1)) <= value < 2 ** (bits - 1):
            raise OverflowError(f"{value} does not fit the {bits} bits of {name}")
        grid.define(name, value)

    end = len(kernel.instructions)
    positions = np.zeros(grid.count, int)
    with np.errstate(all="ignore"):
        while (positions < end).any():
            occupied = np.unique(positions[positions < end])
            start = min(occupied, key=lambda position: (waits_for[position], position))
            _advance(kernel, waits_for, grid, positions, start)


def _advance(kernel: Kernel, waits_for: np.ndarray, grid: Threads, positions: np.ndarray, start: int) -> None:
    """Runs the threads at `start` until they branch, return or have to wait, and moves their `positions` on."""
    group = positions == start
    for position in range(start, len(kernel.instructions)):
        instruction = kernel.instructions[position]
        if position > start and waits_for[position] != WaitsFor.NOBODY:
            positions[group] = position
            return
        grid.active = group & grid.read(instruction.guard, "pred") if instruction.guard else group
        if instruction.opcode in ("ret", *BRANCHES):
            target = len(kernel.instructions) if instruction.opcode == "ret" else kernel.labels[instruction.operands[0]]
            positions[group] = position + 1
            positions[grid.active] = target
            return
        if instruction.opcode not in BARRIERS and grid.active.any():
            try:
                handler_for(instruction.opcode)(grid, instruction)
            except (AccessError, UnsupportedError) as error:
                raise type(error)(f"{error}, in `{instruction.text}`") from None
    positions[group] = len(kernel.instructions)
