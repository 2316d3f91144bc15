"""What a norm's two kernels share: their tasks, and how statistics become coefficients."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import IntEnum
from typing import Generic, NamedTuple

from slidewin._core import DType, arithmetic_type
from slidewin._cpu.jit import Builder, Float, Frame, Int, Pointer, Value, access, quotient
from slidewin._cpu.jit.access import Spacing
from slidewin._cpu.jit.builder import Variable
from slidewin._cpu.jit.numerics import narrow, widen
from slidewin._cpu.rows.norm.partition import Partition
from slidewin._cpu.rows.norm.sweep import Sweep, SweepArguments, SweepSchedule
from slidewin._cpu.rows.norm.tables import Tables, TableSpace
from slidewin._ops.activations import ActivationName


class Operands(IntEnum):
    """RESULT is y or dx. SPREAD is a given variance or inverse deviation, and TOTALS has the sums of each slot."""

    X, DY, RESULT, MEAN, SPREAD, WEIGHT, BIAS = range(7)
    USED_MEAN, USED_INVERSE_DEVIATION, NEW_MEAN, NEW_VARIANCE, DWEIGHT, DBIAS, PARTIAL_SUMS, TOTALS = range(7, 15)


ARRAYS = (Operands.X, Operands.DY, Operands.RESULT)
VECTORS = (Operands.MEAN, Operands.SPREAD, Operands.WEIGHT, Operands.BIAS)
MOST_SUMS = 4

_EXPONENT_BITS = 0x7FF << 52
_TWICE_EXPONENT_BIAS = (2 * 1023) << 52


class NormSchedule(NamedTuple):
    dtype: DType
    operands: tuple[DType | None, ...]
    """Each of the `Operands` has its dtype here, or None if it is absent."""
    vector_spacing: Spacing
    activation: ActivationName | None
    training: bool
    from_variance: bool
    """Whether SPREAD is a variance."""
    knows_eps: bool
    """Whether the arguments have the true eps. PyTorch does not tell it to a group norm's gradient."""
    stores_dz: bool
    """Whether the gradient of the activation's input waits in dx between the two sweeps, as a costly one does."""
    summing: SweepSchedule | None
    writing: SweepSchedule | None


class NormLaunch(NamedTuple, Generic[Int]):
    """A launch `sums`, `writes` or does both. Each block has so many `parts`."""

    parts: Int
    sums: Int
    writes: Int


class NormArguments(NamedTuple, Generic[Int, Float]):
    launch: NormLaunch[Int]
    partition: Partition[Int]
    table_pitch: Int
    partial_pitch: Int
    sample_strides: tuple[Int, ...]
    channel_strides: tuple[Int, ...]
    """Both have a stride for each of the `ARRAYS` and `VECTORS`. In statistics, the second goes from group to group."""
    values: Float
    """A group has this many values."""
    eps: Float
    momentum: Float
    summing: SweepArguments[Int] | None
    writing: SweepArguments[Int] | None


class Normaliser(NamedTuple):
    """These factors give  (x - mean) * inverse deviation = (x * unit - centre - residue) * ratio.

    `unit` is a power of two near the inverse deviation, and `centre` has the type of the arithmetic. So one
    multiply-add gives `x * unit - centre` without cancellation or overflow, whatever the mean and the scale.
    """

    unit: Value
    centre: Value
    residue: Value
    ratio: Value


class NormTask:
    """A task takes one part of one block, in each sample of its slot. `last_block` is what its thread did before."""

    def __init__(
        self,
        frame: Frame,
        schedule: NormSchedule,
        args: NormArguments[Value, Value],
        number: Value,
        last_block: Variable,
    ) -> None:
        self.k = k = frame.k
        self.schedule, self.args, self._frame, self._last_block = schedule, args, frame, last_block
        partition = args.partition
        self.space = TableSpace(k, frame.scratch, args.table_pitch)
        whole = quotient(number, args.launch.parts)
        self.part = number - whole * args.launch.parts
        self.slot = quotient(whole, partition.blocks_per_sample)
        self._block = whole - self.slot * partition.blocks_per_sample
        self.first_group = self._block * partition.groups_per_block
        self.groups = k.minimum(partition.groups - self.first_group, partition.groups_per_block)
        self.first_channel, self.channels = self.first_group * partition.group_size, self.groups * partition.group_size
        self.sample = k.value(0)

    def has(self, operand: Operands) -> bool:
        return self.schedule.operands[operand] is not None

    def pointer(self, operand: Operands) -> Pointer:
        return self._frame.pointer(operand, self.schedule.operands[operand] or self.schedule.dtype)

    @contextmanager
    def each_sample(self) -> Iterator[None]:
        partition = self.args.partition
        first = self.slot * partition.samples_per_slot
        count = self.k.minimum(partition.samples - first, partition.samples_per_slot)
        with self.k.loop(count, (first, 1)) as (_, self.sample):
            yield
            self._last_block.value = self._block_number

    @property
    def _block_number(self) -> Value:
        return self.sample * self.args.partition.blocks_per_sample + self._block

    def once_per_block(self, prepare: Callable[[], Tables]) -> Tables:
        """Returns the tables that `prepare` fills, unless this thread has them already from another part of the block.

        The first part always prepares, since it also stores what was found.
        """
        address = self.space.new(1, "int64").first
        with self.k.when(self.part.equals(0) | self._last_block.value.differs(self._block_number)):
            tables = prepare()
            address[0] = tables.first.address
        return replace(tables, first=Pointer(address[0], tables.first.dtype))

    def sweep(self, schedule: SweepSchedule | None, args: SweepArguments[Value] | None, channels: Value) -> Sweep:
        assert schedule is not None and args is not None
        starts = [self._start(array, self.first_channel) for array in ARRAYS]
        return Sweep(self.space, schedule, args, starts, channels, self.part)

    def _start(self, operand: Operands, channel: Value) -> Pointer:
        offset = self.sample * self.args.sample_strides[operand] + channel * self.args.channel_strides[operand]
        return self.pointer(operand) + offset

    # Vectors of channels or groups are in float64, and `entry` counts from the block's first.

    def parameter(self, operand: Operands, entry: Value) -> Value:
        if not self.has(operand):
            return self.k.value(float(operand == Operands.WEIGHT), "float64", self.space.lanes)
        return self._load(operand, self.first_channel + entry, self.channels - entry)

    def statistic(self, operand: Operands, entry: Value) -> Value:
        return self._load(operand, self.first_group + entry, self.groups - entry)

    def _load(self, operand: Operands, index: Value, left: Value) -> Value:
        k, lanes, pointer = self.k, self.space.lanes, self._start(operand, index)
        step = access.step_of(self.schedule.vector_spacing, self.args.channel_strides[operand], pointer.itemsize)
        vector = widen(access.load(k, pointer, lanes, k.minimum(left, lanes), step), "float64")
        if self.schedule.dtype != "bfloat16":
            return vector
        return k.select(vector.is_nan(), float("nan"), vector)  # rounding would turn some of float32's NaNs into 0

    def store(self, operand: Operands, index: Value, left: Value, vector: Value) -> None:
        """Stores up to `left` lanes in a dense result, if that is wanted."""
        if self.has(operand):
            pointer = self.pointer(operand).at(index)
            access.store(self.k, pointer, narrow(vector, pointer.dtype), self.k.minimum(left, self.space.lanes))

    # Sums

    def partial_sums(self, count: int) -> Tables:
        """Returns the sums of this block's first part. The other parts' follow, `next_part` bytes apart."""
        assert self.args.summing is not None
        number = self._block_number * self.args.summing.parts
        shared = self.pointer(Operands.PARTIAL_SUMS).address + number * self.next_part
        is_own = self.args.launch.sums.equals(self.args.launch.writes)  # a task that does both needs no temporary
        address = self.k.select(is_own, self.space.new(count).first.address, shared)
        return Tables(Pointer(address, "float64"), count, self.args.partial_pitch)

    @property
    def next_part(self) -> Value:
        return self.args.partial_pitch * MOST_SUMS

    @contextmanager
    def each_part(self, partial_sums: Tables) -> Iterator[Tables]:
        assert self.args.summing is not None
        with self.k.loop(self.args.summing.parts) as (part,):
            yield partial_sums.moved(part * self.next_part)

    # Coefficients

    def inverse_deviation(self, variance: Value) -> Value:
        return 1 / self.k.intrinsic("sqrt", variance + self.args.eps)

    def given_statistics(self) -> Tables:
        """Returns each group's mean and inverse deviation."""
        statistics = self.space.new(2)
        with self.space.each_vector(self.groups) as (entry,):
            mean, spread = self.statistic(Operands.MEAN, entry), self.statistic(Operands.SPREAD, entry)
            statistics.store(entry, [mean, self.inverse_deviation(spread) if self.schedule.from_variance else spread])
        return statistics

    def for_each_channel(self, per_group: Tables) -> Tables:
        return self.space.spread(per_group, self.groups, self.args.partition.group_size)

    def normaliser(self, mean: Value, inverse_deviation: Value) -> Normaliser:
        k = self.k
        largest = reciprocal_of_binade(mean) * 2.0**100
        unit = _binade(k.clamp(k.minimum(largest, inverse_deviation), 2.0**-126, 2.0**126))
        centre = (mean * unit).to(arithmetic_type(self.schedule.dtype)).to("float64")
        return Normaliser(unit, centre, mean * unit - centre, inverse_deviation * reciprocal_of_binade(unit))

    def coefficients(self, statistics: Tables) -> Tables:
        """Returns the four coefficients of each channel that `centred` and `normalised` take."""
        coefficients = self.space.new(4, arithmetic_type(self.schedule.dtype))
        with self.space.each_vector(self.channels) as (entry,):
            unit, centre, residue, ratio = self.normaliser(*statistics.load(entry))
            scale = ratio * self.parameter(Operands.WEIGHT, entry)
            coefficients.store(entry, [unit, -centre, scale, self.parameter(Operands.BIAS, entry) - residue * scale])
        return coefficients


@contextmanager
def each_task(
    k: Builder, frame: Frame, schedule: NormSchedule, args: NormArguments[Value, Value]
) -> Iterator[NormTask]:
    last_block = k.variable(-1)
    with frame.tasks() as number:
        yield NormTask(frame, schedule, args, number, last_block)


def centred(x: Value, coefficients: Sequence[Value]) -> Value:
    return x.k.multiply_add(x, coefficients[0], coefficients[1])


def normalised(x: Value, coefficients: Sequence[Value]) -> Value:
    """Returns the activation's input, which includes the weight and the bias."""
    return x.k.multiply_add(centred(x, coefficients), coefficients[2], coefficients[3])


def _binade(value: Value) -> Value:
    """Returns the largest power of two that is not above its magnitude."""
    return (value.bits_as("int64") & _EXPONENT_BITS).bits_as("float64")


def reciprocal_of_binade(value: Value) -> Value:
    return (_TWICE_EXPONENT_BIAS - _binade(value).bits_as("int64")).bits_as("float64")
