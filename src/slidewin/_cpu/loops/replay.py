"""Planning once for the pieces of an array that differ only in where they lie."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from slidewin._core.program import Buffer, Launch, Program
from slidewin._cpu.jit.kernel import KernelPlan


class Replays:
    """A piece has a key, and a slice of each of some different arrays. Pieces with one key share their temporaries."""

    def __init__(self, program: Program[KernelPlan]) -> None:
        self._program = program
        self._recorded: dict[Hashable, tuple[list[Launch[KernelPlan]], Sequence[Buffer]]] = {}

    @contextmanager
    def recording(self, key: Hashable, slices: Sequence[Buffer]) -> Iterator[None]:
        start = len(self._program.launches)
        yield
        self._recorded[key] = self._program.launches[start:], slices

    def replay(self, key: Hashable, slices: Sequence[Buffer]) -> bool:
        """Whether there were launches to append again."""
        if key not in self._recorded:
            return False
        launches, recorded = self._recorded[key]
        moves = {new.number: new.offset - old.offset for new, old in zip(slices, recorded, strict=True)}
        for plan, operands in launches:
            moved = [each and each._replace(offset=each.offset + moves.get(each.number, 0)) for each in operands]
            self._program.launch(plan, *moved)
        return True
