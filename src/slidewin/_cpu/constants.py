"""The memory of a model's constants as its programs read them: folded, packed or copied, once for all sizes."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import cast

from slidewin._core import Program, opaque, round_up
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


@dataclass(frozen=True, eq=False)
class _Filled:
    """This is an array that has been copied or packed. It keeps alive its own memory, and that of its sources."""

    address: int
    owners: tuple[object, ...]


SharedArrays = weakref.WeakValueDictionary[Hashable, _Filled]
"""The graphs of one model find each other's arrays here, by their sources' addresses, while those stay unchanged."""


class ConstantMemory:
    """It must outlive every run of a program that has its addresses."""

    def __init__(self, constants: Constants, locate: Callable[[int], int], team: Callable[[], Team]) -> None:
        """`locate` gives the address of one of the front end's own constants, which it has just checked."""
        self._constants, self._locate, self._team = constants, locate, team
        self.shared: SharedArrays = weakref.WeakValueDictionary()
        self._filled: dict[ConstantSource, _Filled] = {}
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
            new: dict[ConstantSource, tuple[tuple[LoadedPacking | int, ...], list[int]]] = {}
            for source in [each for each in sources if each not in self._filled]:
                starts = [self._address_of(constant, target, self._team()) for constant in source.constants]
                key = *starts, source.packing or self._nbytes_of(source)
                if found := self.shared.get(key):
                    self._filled[source] = found
                else:
                    new[source] = key, starts
            addresses = self._allocate(list(map(self._nbytes_of, new)))
            for (source, (key, starts)), address in zip(new.items(), addresses, strict=True):
                if source.packing is None:
                    ctypes.memmove(address, starts[0], self._nbytes_of(source))
                else:
                    _run_packing(source.packing, starts, address, self._team())
                self._filled[source] = self.shared[key] = _Filled(address, (self._blocks, self._locate))
            return tuple([self._filled[each].address for each in sources])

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
    program = Program[LoadedPlan](layouts, [packing.result.layout()])
    program.launch(packing.plan, *program.inputs, *program.results)
    link(program).run(team, [*addresses, address])
