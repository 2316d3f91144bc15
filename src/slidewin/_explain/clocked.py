"""A copy of a network's program that reads the clock after each step, and at the start of each turn of a loop."""

from __future__ import annotations

from bisect import bisect_right
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from slidewin._core import Buffer
from slidewin._core.memory import address_of
from slidewin._cpu.network import Lowered
from slidewin._runtime import clock
from slidewin._runtime.linker import link, loaded
from slidewin._runtime.machine import host_target


class Clocked:
    """A step without a name, such as the arithmetic on a norm's statistics, counts toward the one before it."""

    def __init__(self, lowered: Lowered, constants: dict[int, int]) -> None:
        self.steps, program = lowered.network.steps, lowered.program
        self._listed = [place for place, step in enumerate(self.steps) if step.names or step.op.is_copy] or [0]
        self._segments: list[tuple[list[int], NDArray[np.int64]]] = []
        """Each has the places of its steps, and a row of readings for each turn."""
        places = [self._listed[max(0, bisect_right(self._listed, owner) - 1)] for owner in lowered.step_of_launch]
        launches, segments, reading = program.launches, program.segments(), loaded(clock.plan_reading(host_target()))
        program.launches, program.repeats = [], []
        for segment in segments:
            runs = [(place, list(run)) for place, run in groupby(segment.launches, places.__getitem__)]
            readings = np.zeros((segment.turns, 1 + len(runs)), np.int64)
            self._segments.append(([place for place, _ in runs], readings))
            row, first = Buffer(program.bytes_for(readings.nbytes), "int64", (), ()), len(program.launches)
            constants[row.number] = address_of(readings)
            program.launch(reading, row)
            for column, (_, numbers) in enumerate(runs, 1):
                program.launches += [launches[number] for number in numbers]
                program.launch(reading, row._replace(offset=column * readings.itemsize))
            if segment.turns > 1:
                advances = {**segment.advances, row.number: readings.strides[0]}
                program.repeats.append(
                    segment._replace(launches=range(first, len(program.launches)), advances=advances)
                )
        self.executable = link(program, constants)

    def seconds_since(self, start: int) -> dict[int, float]:
        """Returns each step's time by its place, for a run that began at this reading of the clock.

        Turns that run at once share the time that passes.
        """
        tick, seconds = clock.seconds_per_tick(), dict.fromkeys(self._listed, 0.0)
        for places, readings in self._segments:
            spent, end = np.maximum(np.diff(readings).sum(axis=0), 1), int(readings.max())
            for place, share in zip(places, spent / spent.sum(), strict=True):
                seconds[place] += float(share) * max(end - start, 1) * tick
            start = end
        return seconds
