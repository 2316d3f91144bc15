"""A network is a list of steps, in the order in which they run, over arrays that are views of numbered storages.

Every element of a storage is written once, before any step reads it. So a step may run later than it is listed, and two
arrays with equal values may be the same array.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from slidewin._core import Buffer, Form, Layout
from slidewin._graph.step import Step


class BatchLoop(NamedTuple):
    """In such a loop, neighbouring steps all run on one part of the batch, and then on the next."""

    places: range
    turns: int


@dataclass
class Network:
    """Storages are numbered as they are added. One that is no input, constant or result is a temporary."""

    storages: list[Layout] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    constants: dict[int, int] = field(default_factory=dict)
    """Each storage that holds one of the model's `Constants` has that one's number here."""
    results: list[int] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    loops: list[BatchLoop] = field(default_factory=list)
    """Only the last two passes make any."""
    cache_bytes: int = 1 << 20
    """A core of the device can reuse so many bytes cheaply."""
    sizes_vary: bool = False
    """Whether the model will meet other sizes, whose networks should share their kernels."""

    def add_storage(self, layout: Layout) -> Buffer:
        self.storages.append(layout)
        return self.whole(len(self.storages) - 1)

    def temporary(self, form: Form) -> Buffer:
        return self.add_storage(form.layout())

    def whole(self, storage: int) -> Buffer:
        return Buffer(storage, *self.storages[storage])

    def with_steps(self, steps: Iterable[Step]) -> Network:
        return replace(self, storages=list(self.storages), steps=list(steps))


class Uses:
    """This holds the places of the steps that write each storage, and of those that read it."""

    def __init__(self, network: Network) -> None:
        self.writers: list[set[int]] = [set() for _ in network.storages]
        self.readers: list[set[int]] = [set() for _ in network.storages]
        self._outside = {*network.inputs, *network.constants, *network.results}
        for place, step in enumerate(network.steps):
            self._add(place, step)

    def _add(self, place: int, step: Step) -> None:
        for array in step.outputs:
            self.writers[array.number].add(place)
        for array in step.reads:
            self.readers[array.number].add(place)

    def _remove(self, place: int, step: Step) -> None:
        for array in step.outputs:
            self.writers[array.number].discard(place)
        for array in step.reads:
            self.readers[array.number].discard(place)

    def is_temporary(self, storage: int) -> bool:
        return storage not in self._outside

    def only_writer(self, storage: int) -> int | None:
        return _only(self.writers[storage]) if self.is_temporary(storage) else None

    def only_reader(self, storage: int) -> int | None:
        return _only(self.readers[storage]) if self.is_temporary(storage) else None


class Rewrite(Uses):
    """A rewrite holds a network's steps while a pass changes them. Each keeps its place, and uses stay up to date."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self._network = network
        self.steps = dict(enumerate(network.steps))

    def drop(self, place: int) -> None:
        self._remove(place, self.steps.pop(place))

    def replace(self, place: int, step: Step) -> None:
        self._remove(place, self.steps[place])
        self._add(place, step)
        self.steps[place] = step

    def replace_all(self, steps: Mapping[int, Step | None]) -> bool:
        """Replaces the steps at these places and returns True. If any new step is None, it replaces none of them."""
        found = {place: step for place, step in steps.items() if step is not None}
        if len(found) < len(steps):
            return False
        for place, step in found.items():
            self.replace(place, step)
        return True

    def finish(self) -> Network:
        return self._network.with_steps(self.steps.values())


def _only(places: set[int]) -> int | None:
    return next(iter(places)) if len(places) == 1 else None


def without_unread(network: Network) -> Network:
    """Drops the steps on which no result depends."""
    needed, kept = set(network.results), []
    for step in reversed(network.steps):
        if any([array.number in needed for array in step.outputs]):
            needed.update([array.number for array in step.reads])
            kept.append(step)
    return network.with_steps(reversed(kept))
