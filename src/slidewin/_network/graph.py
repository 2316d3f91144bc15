"""A network is a list of steps, in the order in which they run, over arrays that are views of numbered storages.

Every element of a storage is written once, before any step reads it. So a step may run later than it is listed, and two
arrays with equal values may be the same array.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from slidewin._core.dtypes import DType
from slidewin._core.memory import Form, Layout
from slidewin._core.program import Buffer
from slidewin._core.window import Shape
from slidewin._cpu.convolution import runs_depthwise
from slidewin._cpu.loops.epilogue import Fusion
from slidewin._ops.conv import Conv, ConvGradient
from slidewin._ops.formulas import Formula, X
from slidewin._ops.norm import Norm, NormGradient
from slidewin._ops.pool import Pool, PoolGradient
from slidewin._ops.resample import Resample


@dataclass(frozen=True)
class Pointwise:
    """Has no inputs: its step is all formula and operands."""


@dataclass(frozen=True)
class Sum:
    """Like `Pointwise`, but summed along the axes on which its output has one element. A `pair` gives two outputs."""


@dataclass(frozen=True)
class Number:
    """Gives an array without axes."""

    value: float


@dataclass(frozen=True)
class Copy:
    """Between two arrays of one shape and dtype."""


@dataclass(frozen=True)
class Pad:
    """With a constant. The output's shape tells how much comes after."""

    before: Shape
    value: float


@dataclass(frozen=True)
class LayerNorm:
    """Over the last axis, without a weight or a bias."""

    eps: float


Gradient = ConvGradient | PoolGradient | NormGradient
"""That of a convolution is only its weight's, from dy and x. Its input's is another convolution."""
Work = Conv | Pool | Norm | Gradient | LayerNorm | Resample | Pointwise | Sum | Number | Copy | Pad


class Step(NamedTuple):
    work: Work
    inputs: tuple[Buffer, ...]
    output: Buffer
    compute: DType
    """The type of its arithmetic, which no pass changes."""
    names: tuple[str, ...] = ()
    """Of the operators that it stands for."""
    formula: Formula = X
    operands: tuple[Buffer, ...] = ()
    x_scale: Buffer | None = None
    """It, `formula` and `operands` mean what they do in a `Fusion`."""
    extra_outputs: tuple[Buffer, ...] = ()
    """Those after the first. A convolution's is the mean of each channel of each sample."""
    rounds: bool = False
    """Whether the rounding to the output's dtype is asked for, and so may not be fused away."""

    @property
    def fusion(self) -> Fusion:
        return Fusion(self.formula, self.operands, self.x_scale, sums_channels=bool(self.extra_outputs))

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return (*self.inputs, *self.operands) if self.x_scale is None else (*self.inputs, *self.operands, self.x_scale)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.output, *self.extra_outputs

    @property
    def is_dense_conv(self) -> bool:
        """Such a step is about as fast in any layout."""
        return isinstance(self.work, Conv) and not runs_depthwise(self.work)

    def with_writes(self, arrays: Sequence[Buffer]) -> Step:
        return self._replace(output=arrays[0], extra_outputs=tuple(arrays[1:]))

    def with_arrays(self, change: Callable[[Buffer], Buffer]) -> Step:
        return self._replace(
            inputs=tuple(map(change, self.inputs)),
            output=change(self.output),
            operands=tuple(map(change, self.operands)),
            x_scale=self.x_scale and change(self.x_scale),
            extra_outputs=tuple(map(change, self.extra_outputs)),
        )


def arithmetic_for(*arrays: Buffer) -> DType:
    """The type in which a new step computes with these arrays."""
    return "float64" if any([array.dtype == "float64" for array in arrays]) else "float32"


class BatchLoop(NamedTuple):
    """Neighbouring steps that all run on one part of the batch, and then on the next."""

    places: range
    turns: int


@dataclass
class Network:
    """Storages are numbered in the order in which they were added. One that is no input or result is a temporary."""

    storages: list[Layout] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    results: list[int] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    loops: list[BatchLoop] = field(default_factory=list)
    """Only the last pass makes any."""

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
    """The places in a list of the steps that write each storage, and of those that read it."""

    def __init__(self, network: Network) -> None:
        self.writers: list[set[int]] = [set() for _ in network.storages]
        self.readers: list[set[int]] = [set() for _ in network.storages]
        self._outside = {*network.inputs, *network.results}
        for place, step in enumerate(network.steps):
            self._add(place, step)

    def _add(self, place: int, step: Step) -> None:
        for array in step.writes:
            self.writers[array.number].add(place)
        for array in step.reads:
            self.readers[array.number].add(place)

    def _remove(self, place: int, step: Step) -> None:
        for array in step.writes:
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
    """A network's steps while a pass changes them. Each keeps its place, and the uses stay up to date."""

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
        """Whether it did. If any step is None, nothing changes."""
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


def joined_names(*steps: Step) -> tuple[str, ...]:
    return tuple([name for step in steps for name in step.names])


def without_unread(network: Network) -> Network:
    """Drops the steps on which no result depends."""
    needed, kept = set(network.results), []
    for step in reversed(network.steps):
        if any([array.number in needed for array in step.writes]):
            needed.update([array.number for array in step.reads])
            kept.append(step)
    return network.with_steps(reversed(kept))
