"""A fragment is one step of a network, lowered apart from the others. So it can have recorded paths of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import NamedTuple

from slidewin._core import Buffer, Form, Layout, Program, pinned
from slidewin._core.program import Launch
from slidewin._core.recording import calls
from slidewin._core.recording.separate import separate
from slidewin._cpu.jit import CpuProgram, Target
from slidewin._cpu.jit.program import Packing
from slidewin._cpu.lowering import lower_step
from slidewin._graph.step import Step
from slidewin._runtime.linker import LoadedPlan, loaded


class LoadedPacking:
    """This is a `Packing` whose kernel has been loaded. Equal ones make the same array of the same constants."""

    def __init__(self, packing: Packing) -> None:
        self.plan: LoadedPlan = pinned(loaded(packing.kernel))
        self.parameters = pinned(tuple([each._replace(number=0) for each in packing.parameters]))
        self.result = pinned(packing.result)
        self._key = self.plan.kernel.source, self.plan.words, self.parameters
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LoadedPacking) and self._key == other._key


class ConstantSource(NamedTuple):
    """A temporary is filled before the first run from this: one constant that it copies, or some that are packed."""

    constants: tuple[int, ...]
    packing: LoadedPacking | None = None


class NetworkProgram(Program[LoadedPlan]):
    """The program of a network has loaded kernels. Of an operand, it knows only the number and the offset."""

    def __init__(self, inputs: Sequence[Layout], results: Sequence[Layout]) -> None:
        super().__init__(inputs, results)
        self.constants: dict[int, ConstantSource] = {}
        self.lower_once = cache(_lowered)
        """Training has hundreds of pointwise steps that are alike. A recording finds those without hashing a size."""

    def bytes_for(self, nbytes: int) -> int:
        """Returns the number of a new temporary."""
        self.temporaries.append(Form("uint8", (nbytes,), (0,)))
        return self.array_count - 1


@dataclass(frozen=True)
class _Wiring:
    """The wiring is all of a fragment that many sizes have in common. Arrays are numbered within the fragment."""

    launches: tuple[tuple[int, tuple[int | None, ...]], ...]
    """Each launch has the number of its plan, and that of each operand."""
    packed: tuple[tuple[int, tuple[int, ...]], ...]
    """Each packing has the number of its result, and those of its parameters."""


class _Fragment(NamedTuple):
    wiring: _Wiring
    plans: tuple[LoadedPlan, ...]
    packings: tuple[LoadedPacking, ...]
    offsets: tuple[int, ...]
    """These are the offsets of all the launches' operands."""
    temporaries: tuple[int, ...]
    """Its temporaries take so many bytes."""


def append_step(program: NetworkProgram, target: Target, step: Step) -> None:
    numbers = list(dict.fromkeys([array.number for array in step.reads + step.outputs]))
    local = step.with_arrays(lambda array: Buffer(numbers.index(array.number), *array[1:]))._replace(names=())
    lower = _lowered if calls.under_way or not step.op.is_pointwise else program.lower_once
    fragment = lower(target, local, tuple([number in program.constants for number in numbers]))
    wiring, offsets = pinned(fragment.wiring), iter(fragment.offsets)
    plans = list(map(LoadedPlan._make, fragment.plans))  # the linker would join those that are one object
    numbers += map(program.bytes_for, fragment.temporaries)
    for plan, arrays in wiring.launches:
        operands = [
            None if number is None else Buffer(numbers[number], "uint8", (), (), offset=offset)
            for number, offset in zip(arrays, islice(offsets, len(arrays)), strict=True)
        ]
        program.launches.append(Launch(plans[plan], tuple(operands)))
    for (number, parameters), packing in zip(wiring.packed, fragment.packings, strict=True):
        constants = [program.constants[numbers[each]].constants[0] for each in parameters]
        program.constants[numbers[number]] = ConstantSource(tuple(constants), packing)


def _numbers_of(operands: Sequence[Buffer | None]) -> tuple[int | None, ...]:
    return tuple([None if each is None else each.number for each in operands])


@separate
def _lowered(target: Target, step: Step, are_constant: tuple[bool, ...]) -> _Fragment:
    program = CpuProgram(target, (), ())
    program.inputs = [step.output] * len(are_constant)  # only their count matters, since the step has its arrays
    program.constants = {number for number, is_constant in enumerate(are_constant) if is_constant}
    lower_step(program, step)
    plans = {id(plan): plan for plan, _ in program.launches}
    places = {key: place for place, key in enumerate(plans)}
    launches = [(places[id(plan)], _numbers_of(operands)) for plan, operands in program.launches]
    packed = [
        (number, tuple([each.number for each in packing.parameters])) for number, packing in program.packings.items()
    ]
    return _Fragment(
        _Wiring(tuple(launches), tuple(packed)),
        plans=tuple(map(loaded, plans.values())),
        packings=tuple(map(LoadedPacking, program.packings.values())),
        offsets=tuple([each.offset if each else 0 for launch in program.launches for each in launch.operands]),
        temporaries=tuple([form.nbytes for form in program.temporaries]),
    )
