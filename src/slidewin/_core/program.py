"""A program is what an operation lowers to: its results, its temporaries, and the kernels to launch, in order.

It is plain data, and holds no address. Each device has its own kind of kernel, and its own way to run a program.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar

from slidewin._core.dtypes import DType
from slidewin._core.memory import WIDEST_ALIGNMENT, Form, Layout
from slidewin._core.window import Shape

Kernel = TypeVar("Kernel")


class Buffer(NamedTuple):
    """A buffer is a `Layout` that starts `offset` bytes into one of a program's arrays.

    The arrays are numbered: first the inputs, then the results, then the temporaries.
    """

    number: int
    dtype: DType
    shape: Shape
    strides: Shape
    alignment: int = WIDEST_ALIGNMENT
    offset: int = 0

    def layout(self) -> Layout:
        return Layout(self.dtype, self.shape, self.strides, self.alignment)

    def narrowed(self, dim: int, start: int, count: int, step: int = 1) -> Buffer:
        shape = *self.shape[:dim], count, *self.shape[dim + 1 :]
        strides = *self.strides[:dim], self.strides[dim] * step, *self.strides[dim + 1 :]
        return self._replace(shape=shape, strides=strides, offset=self.offset + start * self.strides[dim])


class Launch(NamedTuple, Generic[Kernel]):
    kernel: Kernel
    operands: tuple[Buffer | None, ...]


class Repeat(NamedTuple):
    """A repeat runs neighbouring launches for some turns, in any order or at once. No turn reads another's writes."""

    launches: range
    turns: int = 1
    advances: Mapping[int, int] = {}
    """These are the bytes by which some arrays move on with each turn."""
    own: frozenset[int] = frozenset()
    """These are the temporaries that no other launch uses. Turns that run at once have separate ones."""


class Program(Generic[Kernel]):
    """A program writes every element of its results, which overlap neither themselves nor an input.

    Its last launches may update inputs, which the others have then read.

    A launch sees all that earlier ones wrote. Sums are added in an order that the layouts alone decide.
    """

    def __init__(self, inputs: Sequence[Layout], results: Sequence[Layout]) -> None:
        self.inputs = [Buffer(number, *layout) for number, layout in enumerate(inputs)]
        self.results = [Buffer(number, *layout) for number, layout in enumerate(results, len(inputs))]
        self.temporaries: list[Form] = []
        self.launches: list[Launch[Kernel]] = []
        self.repeats: list[Repeat] = []
        """They are listed in order, and only the CPU runs them."""

    @property
    def array_count(self) -> int:
        return len(self.inputs) + len(self.results) + len(self.temporaries)

    def temporary(self, form: Form) -> Buffer:
        """Returns an array that lasts for one run, and starts out uninitialised."""
        self.temporaries.append(form)
        return Buffer(self.array_count - 1, *form.layout())

    def launch(self, kernel: Kernel, *operands: Buffer | None) -> None:
        self.launches.append(Launch(kernel, operands))

    def segments(self) -> list[Repeat]:
        """Returns the repeats, and the launches between them as repeats of one turn."""
        segments: list[Repeat] = []
        done = 0
        for repeat in self.repeats:
            segments += Repeat(range(done, repeat.launches.start)), repeat
            done = repeat.launches.stop
        segments.append(Repeat(range(done, len(self.launches))))
        return [each for each in segments if each.launches]

    @contextmanager
    def set_aside(self) -> Iterator[list[Launch[Kernel]]]:
        """Collects the launches that are made inside in a list of their own, for the caller to change or repeat."""
        earlier, self.launches = self.launches, []
        try:
            yield self.launches
        finally:
            self.launches = earlier
