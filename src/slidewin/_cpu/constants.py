"""The memory of a model's constants as its programs read them: folded, packed or copied, once for all sizes."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

import numpy as np
from numpy.typing import NDArray

from slidewin._core import Buffer, Layout, Program, opaque, round_up
from slidewin._core.locks import fork_safe_lock
from slidewin._core.memory import address_of
from slidewin._core.reuse import Bytes, fresh_bytes
from slidewin._cpu.fragments import ConstantSource, LoadedPacking, NetworkProgram
from slidewin._cpu.jit import LINE, CpuProgram
from slidewin._cpu.lowering import lower_step
from slidewin._graph.constants import Constants
from slidewin._graph.step import Fusion
from slidewin._runtime.linker import LoadedPlan, link
from slidewin._runtime.machine import Target
from slidewin._runtime.threads import Team

_lock = fork_safe_lock()


class ConstantMemory:
    """It must outlive every run of a program that has its addresses."""

    def __init__(self, constants: Constants, locate: Callable[[int], int], team: Callable[[], Team]) -> None:
        """`locate` gives the address of one of the front end's own constants, which it has just checked."""
        self._constants, self._locate, self._team = constants, locate, team
        self._addresses: dict[ConstantSource, int] = {}
        self._folded: dict[int, int] = {}
        self._blocks: list[Bytes] = []

    @property
    def nbytes(self) -> int:
        return sum([block.nbytes for block in self._blocks])

    def addresses_for(self, program: NetworkProgram, target: Target) -> dict[int, int]:
        """Returns the address of each constant temporary that the program uses."""
        used = dict.fromkeys([array.number for launch in program.launches for array in launch.operands if array])
        sources = {number: program.constants[number] for number in used if number in program.constants}
        addresses = _addresses_in(weakref.ref(self), tuple(sources.values()), target)
        return dict(zip(sources, addresses, strict=True))

    def _addresses_of(self, sources: Sequence[ConstantSource], target: Target) -> tuple[int, ...]:
        """New arrays share a block, in the order of their use."""
        with _lock:
            with suppress(KeyError):
                return tuple([self._addresses[each] for each in sources])
            new = [each for each in dict.fromkeys(sources) if each not in self._addresses]
            addresses = self._allocate(list(map(self._nbytes_of, new)))
            for source, address in zip(new, addresses, strict=True):
                starts = [self._address_of(constant, target, self._team()) for constant in source.constants]
                if source.packing is None:
                    ctypes.memmove(address, starts[0], self._nbytes_of(source))
                else:
                    _run_packing(source.packing, starts, address, self._team())
            self._addresses.update(zip(new, addresses, strict=True))
            return tuple([self._addresses[each] for each in sources])

    def _nbytes_of(self, source: ConstantSource) -> int:
        constants, packing = source
        return self._constants.layouts[constants[0]].bounds[1] if packing is None else packing.result.nbytes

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
        link(program).run(team, [*sources, address])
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


@opaque
def _addresses_in(
    memory: weakref.ref[ConstantMemory], sources: Sequence[ConstantSource], target: Target
) -> tuple[int, ...]:
    """The reference is weak because a recorded path holds it, and must not keep a model's weights alive."""
    return cast(ConstantMemory, memory())._addresses_of(sources, target)


def _run_packing(packing: LoadedPacking, constants: Sequence[int], address: int, team: Team) -> None:
    addresses = [start + parameter.offset for start, parameter in zip(constants, packing.parameters, strict=True)]
    layouts = [parameter.layout() for parameter in packing.parameters]
    if packing.transform is not None:
        transformed = packing.transform(_array_at(addresses[0], packing.parameters[0]))
        addresses = [address_of(transformed)]
        layouts = [Layout(layouts[0].dtype, transformed.shape, transformed.strides)]
    program = Program[LoadedPlan](layouts, [packing.result.layout()])
    program.launch(packing.plan, *program.inputs, *program.results)
    link(program).run(team, [*addresses, address])


def _array_at(address: int, array: Buffer) -> NDArray[np.generic]:
    memory = (ctypes.c_char * array.layout().bounds[1]).from_address(address)
    return np.ndarray(array.shape, array.dtype, memoryview(memory), strides=array.strides)
