"""Checks what every pass must keep true of a network. It visits each element, so only the tests run it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from slidewin._core import ITEMSIZE, Buffer, views
from slidewin._graph.batches import batching_of
from slidewin._graph.network import Network
from slidewin._graph.step import Step
from slidewin._ops.formulas import Formula

Mask = NDArray[np.bool_]


class InvalidNetworkError(Exception):
    """A builder or a pass has a bug."""


def _check(condition: object, step: Step, complaint: str) -> None:
    if not condition:
        raise InvalidNetworkError(f"the step {step.names} ({type(step.op).__name__}) {complaint}")


def verify(network: Network) -> None:
    """Every array lies inside its storage, and each element is written once, before it is read."""
    written = [np.zeros(layout.bounds[1] // ITEMSIZE[layout.dtype], bool) for layout in network.storages]
    for storage in *network.inputs, *network.constants:
        written[storage][:] = True
    for step in network.steps:
        _verify_arrays(network, step)
        _verify_shapes(step)
        for array in step.reads:
            _check(_elements(written, array).all(), step, f"reads storage {array.number} before it is written")
        for array in step.outputs:
            before = np.count_nonzero(written[array.number])
            _elements(written, array)[...] = True
            new = np.count_nonzero(written[array.number]) - before
            _check(new == math.prod(array.shape), step, f"writes an element of storage {array.number} a second time")
    if unwritten := [storage for storage in network.results if not written[storage].all()]:
        raise InvalidNetworkError(f"the results {unwritten} are not written whole")
    for loop in network.loops:
        _verify_loop([network.steps[place] for place in loop.places], loop.turns)


def _elements(masks: list[Mask], array: Buffer) -> Mask:
    """Returns the array's part of a mask that has an entry for each element of its storage."""
    itemsize = ITEMSIZE[array.dtype]
    strides = [stride // itemsize for stride in array.strides]
    return np.ndarray(array.shape, bool, masks[array.number], array.offset // itemsize, strides)


def _verify_arrays(network: Network, step: Step) -> None:
    for array in (*step.reads, *step.outputs):
        storage, (low, high) = network.storages[array.number], array.layout().bounds
        _check(array.dtype == storage.dtype, step, f"takes storage {array.number} for {array.dtype}")
        is_inside = array.offset + low >= 0 and array.offset + high <= storage.bounds[1]
        _check(is_inside, step, f"reaches outside storage {array.number}")


def _verify_shapes(step: Step) -> None:
    whole = step.operands[0] if step.op.sums_formula else step.output
    _check(all([array.shape == whole.shape for array in step.operands]), step, "has an operand of another shape")
    _check(max(_operand_numbers(step.formula), default=-1) < len(step.operands), step, "lacks an operand")
    inputs = [(array.dtype, array.shape) for array in step.inputs]
    _check(inputs == [(form.dtype, form.shape) for form in step.op.inputs()], step, "has an input that does not fit")
    shapes = [array.shape for array in step.outputs]
    _check(shapes == [form.shape for form in step.op.results()], step, "has an output that does not fit")
    _check(not step.op.is_copy or step.output.dtype == step.inputs[0].dtype, step, "copies to another type")


def _operand_numbers(formula: Formula) -> Iterator[float]:
    for term in formula.terms:
        if isinstance(term, Formula):
            yield from _operand_numbers(term)
        elif formula.name == "operand":
            yield term


def _verify_loop(steps: list[Step], turns: int) -> None:
    """A sum over the batch is complete only after the loop."""
    totals = {array.number for step in steps if batching_of(step).accumulates for array in step.outputs}
    for step in steps:
        _check(batching_of(step).size % turns == 0, step, f"cannot be cut into {turns} parts")
        _check(totals.isdisjoint([array.number for array in step.reads]), step, "reads an unfinished sum")


def verify_types(before: Network, after: Network) -> None:
    """A pass changes no step's arithmetic, not even by moving it into another step, and fuses no rounding away."""
    old_steps, new_steps = _computing_steps(before), _computing_steps(after)
    for storage in old_steps.keys() & new_steps.keys():
        old, new = old_steps[storage], new_steps[storage]
        _check(new.compute == old.compute, new, "computes in another type than before")
        if new.formula == old.formula:
            continue
        for source in {array.number for array in old.operands} & (old_steps.keys() - new_steps.keys()):
            _check(old_steps[source].compute == new.compute, new, "has taken in a step of another type")
            _check(not old_steps[source].rounds, new, "has taken in a rounding")


def _computing_steps(network: Network) -> dict[int, Step]:
    """Returns the steps that write a whole storage and are no copies, by that storage."""
    steps = [step for step in network.steps if not step.op.is_copy]
    return {step.output.number: step for step in steps if views.covers(step.output, network.whole(step.output.number))}
