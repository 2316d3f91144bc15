"""What a loop over parts of the batch must know of a step. The batch is its first axis, or the rows of a matrix."""

from __future__ import annotations

from typing import NamedTuple

from slidewin._core import ITEMSIZE, Buffer, arithmetic_type
from slidewin._core.memory import reach
from slidewin._graph.step import Step


class Batching(NamedTuple):
    size: int
    """This is the number of samples, or 1 if the step cannot be cut."""
    batched: tuple[Buffer, ...]
    """Each part of the batch has its own part of these arrays."""
    shared: tuple[Buffer, ...] = ()
    """Every part reads or writes these arrays whole."""
    accumulates: bool = False
    """Whether the step's outputs are sums over the batch, and so complete only after the last part."""

    @property
    def spans(self) -> list[tuple[int, int]]:
        """Returns each array's storage, with the bytes that all parts together advance in it."""
        batched = [(array.number, array.shape[0] * array.strides[0]) for array in self.batched]
        return batched + [(array.number, 0) for array in self.shared]

    @property
    def has_samples_apart(self) -> bool:
        """Whether each part of the batch has a stretch of every array's storage to itself."""
        return all(map(_has_samples_apart, self.batched))


def batching_of(step: Step) -> Batching:
    uncut = Batching(1, step.reads + step.outputs)
    dependence = step.op.dependence(0) if step.output.shape else None
    if dependence is None or not dependence.is_batch:
        return uncut
    if dependence.sums and step.output.dtype != arithmetic_type(step.output.dtype):  # each part would round
        return uncut
    images = len(step.inputs) - dependence.parameters
    batched, shared = step.inputs[:images] + step.reads[len(step.inputs) :], step.inputs[images:]
    if dependence.sums:
        shared += step.outputs
    else:
        batched += step.outputs
    return Batching(dependence.axis.outputs, batched, shared, accumulates=dependence.sums > 0)


def _has_samples_apart(array: Buffer) -> bool:
    end = array.offset + reach(array.shape[1:], array.strides[1:], ITEMSIZE[array.dtype])[1]
    return array.strides[0] == 0 or end <= array.strides[0]
