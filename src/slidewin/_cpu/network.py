"""A network becomes one program: each step goes through the table of lowerings, and each loop becomes a repeat."""

from __future__ import annotations

from functools import cached_property

from slidewin._core import Buffer, Form, ceil_div, pinned, views
from slidewin._core.program import Repeat
from slidewin._cpu.fragments import ConstantSource, NetworkProgram, append_step
from slidewin._cpu.jit import Target
from slidewin._cpu.rows.sums import sum_of_operands
from slidewin._graph import cutter
from slidewin._graph.batches import batching_of
from slidewin._graph.network import BatchLoop, Network, Uses
from slidewin._graph.step import Fusion, Step, arithmetic_for
from slidewin._ops.elementary import Sum
from slidewin._runtime.machine import FEW_THREADS


def _threads_per_turn(threads: int, turns: int) -> int:
    """Returns how many threads will share a launch of a loop, by the rule of `_runtime/worker.py`.

    They take whole turns while there are enough, and spread over the rest. One that is done early joins the next turn.
    """
    shared_turns = pinned(turns % threads) if threads > FEW_THREADS else 0
    return min(threads, ceil_div(threads, shared_turns) + 1) if shared_turns else 1


class Lowered:
    """The program has the network's inputs and results. Its `constants` must be filled before it runs."""

    def __init__(self, network: Network, target: Target) -> None:
        self.network, self._target = network, target
        layouts = ([network.storages[storage] for storage in each] for each in (network.inputs, network.results))
        self.program = NetworkProgram(*layouts)
        self.step_of_launch: list[int] = []
        """Each launch has the place of its step here."""
        self._numbers = {storage: number for number, storage in enumerate(network.inputs + network.results)}
        done = 0
        for loop in network.loops:
            self._lower_each(range(done, loop.places.start))
            self._lower_loop(loop)
            done = loop.places.stop
        self._lower_each(range(done, len(network.steps)))

    def _in_program(self, array: Buffer) -> Buffer:
        storage = array.number
        if storage not in self._numbers:
            self._numbers[storage] = number = self.program.bytes_for(self.network.storages[storage].bounds[1])
            if storage in self.network.constants:
                self.program.constants[number] = ConstantSource((self.network.constants[storage],))
        return array._replace(number=self._numbers[storage])

    def _lower_each(self, places: range) -> None:
        for place in places:
            self._lower(place, self.network.steps[place].with_arrays(self._in_program), self._target)

    def _lower_loop(self, loop: BatchLoop) -> None:
        """The first turn is planned. The others repeat its launches, further on in each array."""
        program, steps = self.program, {place: self.network.steps[place] for place in loop.places}
        spans = dict([span for step in steps.values() for span in batching_of(step).spans])
        first_launch, first_number, advances = len(program.launches), program.array_count, {}
        for storage, span in spans.items():
            users = self._uses.readers[storage] | self._uses.writers[storage]
            if span and self._uses.is_temporary(storage) and users <= steps.keys():
                self._numbers[storage] = program.bytes_for(span // loop.turns)
            else:
                advances[self._in_program(self.network.whole(storage)).number] = span // loop.turns
        totals: dict[int, Step] = {}
        for place, step in steps.items():
            part = cutter.first_part(step, 0, loop.turns).with_arrays(self._in_program)
            if batching_of(step).accumulates:
                part, totals[place] = self._with_slots(part, loop.turns)
                advances |= {slots.number: slots.strides[0] for slots in totals[place].operands}
            self._lower(place, part, self._target.for_threads(_threads_per_turn(self._target.threads, loop.turns)))
        own = frozenset(range(first_number, program.array_count)).difference(advances, program.constants)
        program.repeats.append(Repeat(range(first_launch, len(program.launches)), loop.turns, advances, own))
        for place, total in totals.items():
            self._lower(place, total, self._target)

    def _with_slots(self, part: Step, turns: int) -> tuple[Step, Step]:
        """Returns the step, writing to the first of a slot for each turn, and a step that adds up the slots."""
        all_slots, first_slots, totals = [], [], []
        for array in part.outputs:
            order = 0, *[dim + 1 for dim in views.order_of(array)]
            slots = self.program.temporary(Form(array.dtype, (turns, *array.shape), order))
            all_slots.append(slots)
            first_slots.append(slots._replace(shape=array.shape, strides=slots.strides[1:]))
            totals.append(views.broadcast(array, (1, *array.shape)))
        op = Sum(slots.shape, slots.dtype, order, dims=(0,), count=len(totals))
        fusion = Fusion(sum_of_operands(len(totals)), tuple(all_slots))
        return part._replace(outputs=tuple(first_slots)), Step(op, (), tuple(totals), fusion, arithmetic_for(*totals))

    @cached_property
    def _uses(self) -> Uses:
        return Uses(self.network)

    def _lower(self, place: int, step: Step, target: Target) -> None:
        append_step(self.program, target, step)
        self.step_of_launch += [place] * (len(self.program.launches) - len(self.step_of_launch))
