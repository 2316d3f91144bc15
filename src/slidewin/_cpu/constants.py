"""The memory of a model's constants as its programs read them: folded, packed or copied, once for all sizes."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable

import numpy as np
from numpy.typing import NDArray

from slidewin._core import Buffer, Layout, round_up
from slidewin._core.locks import fork_safe_lock
from slidewin._core.memory import address_of
from slidewin._core.reuse import Bytes, fresh_bytes
from slidewin._cpu.jit import LINE, CpuProgram
from slidewin._cpu.jit.frame import pack
from slidewin._cpu.jit.program import Packing
from slidewin._cpu.lowering import lower_step
from slidewin._graph.constants import Constants
from slidewin._graph.step import Fusion
from slidewin._runtime.executable import Executable
from slidewin._runtime.machine import Target
from slidewin._runtime.threads import Team

_lock = fork_safe_lock()


class ConstantMemory:
    """It must outlive every run of a program that has its addresses."""

    def __init__(self, constants: Constants, locate: Callable[[int], int]) -> None:
        """`locate` gives the address of one of the front end's own constants, which it has just checked."""
        self._constants, self._locate = constants, locate
        self._addresses: dict[Hashable, int] = {}
        self._folded: dict[int, int] = {}
        self._blocks: list[Bytes] = []

    @property
    def nbytes(self) -> int:
        return sum([block.nbytes for block in self._blocks])

    def addresses_for(self, program: CpuProgram, team: Team) -> dict[int, int]:
        """Returns the address of each constant of the program. New ones share a block, in the order of their use."""
        used = dict.fromkeys([array.number for launch in program.launches for array in launch.operands if array])
        keys = {number: _key(program.constants[number]) for number in used if number in program.constants}
        first_temporary = len(program.inputs) + len(program.results)
        target = program.target
        with _lock:
            new = {key: number for number, key in keys.items() if key not in self._addresses}
            sizes = [program.temporaries[number - first_temporary].nbytes for number in new.values()]
            addresses = self._allocate(sizes)
            for number, address, nbytes in zip(new.values(), addresses, sizes, strict=True):
                source = program.constants[number]
                if isinstance(source, Packing):
                    starts = [self._address_of(each.number, target, team) + each.offset for each in source.parameters]
                    _run_packing(source, starts, address, team)
                else:
                    ctypes.memmove(address, self._address_of(source, target, team), nbytes)
            self._addresses.update(zip(new, addresses, strict=True))
            return {number: self._addresses[key] for number, key in keys.items()}

    def _address_of(self, constant: int, target: Target, team: Team) -> int:
        """Computes a folded constant if it is new, after those that it reads."""
        recipes, waiting = self._constants.recipes, [constant]
        if constant not in recipes:
            return self._locate(constant)
        while constant not in self._folded:
            sources = [array.number for array in recipes[waiting[-1]].operands]
            if missing := [number for number in sources if number in recipes and number not in self._folded]:
                waiting.append(missing[0])
            else:
                self._fold(waiting.pop(), target, team)
        return self._folded[constant]

    def _fold(self, constant: int, target: Target, team: Team) -> None:
        step = self._constants.recipes[constant]
        program = CpuProgram(target, [array.layout() for array in step.operands], [step.output.layout()])
        fusion = Fusion(step.formula, tuple(program.inputs))
        lower_step(program, step._replace(outputs=tuple(program.results), fusion=fusion))
        sources = [self._address_of(array.number, target, team) + array.offset for array in step.operands]
        (address,) = self._allocate([step.op.results()[0].nbytes])
        Executable(program).run(team, [*sources, address])
        self._folded[constant] = address

    def _allocate(self, sizes: list[int]) -> list[int]:
        if not sizes:
            return []
        block = fresh_bytes(sum([round_up(nbytes, LINE) for nbytes in sizes]) + LINE)
        self._blocks.append(block)
        addresses = [round_up(address_of(block), LINE)]
        for nbytes in sizes[:-1]:
            addresses.append(addresses[-1] + round_up(nbytes, LINE))
        return addresses


def _key(resident: Packing | int) -> Hashable:
    if isinstance(resident, int):
        return resident
    kernel = resident.kernel
    return kernel.generator, kernel.schedule, pack(kernel.arguments), resident.parameters, resident.transform


def _run_packing(packing: Packing, addresses: list[int], address: int, team: Team) -> None:
    layouts = [parameter.layout() for parameter in packing.parameters]
    if packing.transform is not None:
        transformed = packing.transform(_array_at(addresses[0], packing.parameters[0]))
        addresses = [address_of(transformed)]
        layouts = [Layout(layouts[0].dtype, transformed.shape, transformed.strides)]
    program = CpuProgram(packing.kernel.target, layouts, [packing.result.layout()])
    program.launch(packing.kernel, *program.inputs, *program.results)
    Executable(program).run(team, [*addresses, address])


def _array_at(address: int, array: Buffer) -> NDArray[np.generic]:
    memory = (ctypes.c_char * array.layout().bounds[1]).from_address(address)
    return np.ndarray(array.shape, array.dtype, memoryview(memory), strides=array.strides)
