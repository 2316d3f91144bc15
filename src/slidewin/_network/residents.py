"""A frozen network's packed weights and its own copies of other constants, shared by its programs for all sizes."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable

import numpy as np
from numpy.typing import NDArray

from slidewin._core.locks import fork_safe_lock
from slidewin._core.memory import Layout, address_of
from slidewin._core.program import Buffer, Program
from slidewin._core.reuse import Bytes, fresh_bytes
from slidewin._core.window import round_up
from slidewin._cpu.jit.executable import Executable
from slidewin._cpu.jit.frame import LINE, pack
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.threads import Team
from slidewin._network.lowering import Lowered, PackingJob

Locate = Callable[[int], int]
"""The address of a constant's storage, checked just now."""

_lock = fork_safe_lock()


class Residents:
    """It must outlive every run of a program that has its addresses."""

    def __init__(self) -> None:
        self._addresses: dict[Hashable, int] = {}
        self._blocks: list[Bytes] = []

    @property
    def nbytes(self) -> int:
        return sum([block.nbytes for block in self._blocks])

    def addresses_for(self, lowered: Lowered, locate: Locate, team: Team) -> dict[int, int]:
        """Fills those that are new. They share one block, in the order of their use."""
        program = lowered.program
        used = dict.fromkeys([array.number for launch in program.launches for array in launch.operands if array])
        keys = {number: _key(lowered.residents[number]) for number in used if number in lowered.residents}
        first_temporary = len(program.inputs) + len(program.results)
        with _lock:
            new = {key: number for number, key in keys.items() if key not in self._addresses}
            sizes = [program.temporaries[number - first_temporary].nbytes for number in new.values()]
            addresses = self._allocate(sizes)
            for number, address, nbytes in zip(new.values(), addresses, sizes, strict=True):
                resident = lowered.residents[number]
                if isinstance(resident, PackingJob):
                    _run_packing(resident, address, locate, team)
                else:
                    ctypes.memmove(address, locate(resident), nbytes)
            self._addresses.update(zip(new, addresses, strict=True))
            return {number: self._addresses[key] for number, key in keys.items()}

    def _allocate(self, sizes: list[int]) -> list[int]:
        if not sizes:
            return []
        block = fresh_bytes(sum([round_up(nbytes, LINE) for nbytes in sizes]) + LINE)
        self._blocks.append(block)
        addresses = [round_up(address_of(block), LINE)]
        for nbytes in sizes[:-1]:
            addresses.append(addresses[-1] + round_up(nbytes, LINE))
        return addresses


def _key(resident: PackingJob | int) -> Hashable:
    if isinstance(resident, int):
        return resident
    kernel = resident.kernel
    return kernel.generator, kernel.schedule, pack(kernel.arguments), resident.parameters, resident.transform


def _run_packing(packing: PackingJob, address: int, locate: Locate, team: Team) -> None:
    addresses = [locate(parameter.number) + parameter.offset for parameter in packing.parameters]
    layouts = [parameter.layout() for parameter in packing.parameters]
    if packing.transform is not None:
        transformed = packing.transform(_array_at(addresses[0], packing.parameters[0]))
        addresses = [address_of(transformed)]
        layouts = [Layout(layouts[0].dtype, transformed.shape, transformed.strides)]
    program: Program[KernelPlan] = Program(layouts, [packing.result.layout()])
    program.launch(packing.kernel, *program.inputs, *program.results)
    Executable(program).run(team, [*addresses, address])


def _array_at(address: int, array: Buffer) -> NDArray[np.generic]:
    memory = (ctypes.c_char * array.layout().bounds[1]).from_address(address)
    return np.ndarray(array.shape, array.dtype, memoryview(memory), strides=array.strides)
