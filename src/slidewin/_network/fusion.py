"""A pointwise step joins the step that produces one of its operands, so that this operand is never stored.

Steps are visited from the last to the first. A chain thus grows backwards, and an array that several of its links read,
as in `x * sigmoid(x)`, has one reader by the time that its own producer is reached.
"""

from __future__ import annotations

from dataclasses import replace

from slidewin._core.dtypes import FLOATS
from slidewin._core.program import Buffer
from slidewin._cpu.loops.epilogue import MOST_FUSED_OPERANDS
from slidewin._network import views
from slidewin._network.graph import LayerNorm, Network, Pointwise, Step, Uses, joined_names
from slidewin._ops.activations import ACTIVATIONS
from slidewin._ops.conv import Conv
from slidewin._ops.formulas import Formula, X, operand, size_of, substituted
from slidewin._ops.norm import Norm
from slidewin._ops.resample import Resample

_LARGEST_FORMULA = 200
"""Written out, a chain that uses each value twice doubles with every link."""
_ACTIVATION_NAMES = {substituted(each.value, {X: operand(0)}): name for name, each in ACTIVATIONS.items()}


def fuse(network: Network) -> Network:
    steps: list[Step | None] = list(network.steps)
    uses = Uses(network)
    for place, producer in reversed(list(enumerate(network.steps))):
        storage = producer.output.number
        later = uses.only_reader(storage)
        if later is None or uses.only_writer(storage) is None or (reader := steps[later]) is None:
            continue
        if isinstance(reader.work, Pointwise) and (fused := _fused(producer, reader)):
            uses.remove(place, producer)
            uses.remove(later, reader)
            uses.add(later, fused)
            steps[place], steps[later] = None, fused
    return network.with_steps(steps)


def _fused(producer: Step, reader: Step) -> Step | None:
    """One step in the producer's shape. The reader may have seen its output reshaped or permuted."""
    view, *others = {array for array in reader.operands if array.number == producer.output.number}
    if others or not views.covers(view, producer.output) or not _can_fuse(producer, reader):
        return None

    def in_producers_shape(array: Buffer) -> Buffer | None:
        return views.Correspondence(view, array).of(producer.output)

    output, operands = in_producers_shape(reader.output), list(producer.operands)
    if output is None or not (producer.is_dense_conv or _same_lanes(output, producer.output)):
        return None
    replacements: dict[Formula, Formula] = {}
    for number, array in enumerate(reader.operands):
        if array == view:
            replacements[operand(number)] = producer.formula
            continue
        if (moved := in_producers_shape(array)) is None:
            return None
        replacements[operand(number)] = _operand_among(operands, moved)
    formula = substituted(reader.formula, replacements)
    if len(operands) > MOST_FUSED_OPERANDS or size_of(formula) > _LARGEST_FORMULA:
        return None
    fused = producer._replace(output=output, names=joined_names(producer, reader), rounds=reader.rounds)
    if isinstance(producer.work, Norm):
        return fused._replace(work=replace(producer.work, activation=_ACTIVATION_NAMES[reader.formula]))
    return fused._replace(formula=formula, operands=tuple(operands))


def _can_fuse(producer: Step, reader: Step) -> bool:
    if producer.rounds or producer.compute != reader.compute:
        return False
    if isinstance(producer.work, Norm):
        return reader.formula in _ACTIVATION_NAMES and reader.output.dtype == producer.output.dtype
    if isinstance(producer.work, Pointwise):
        return bool(
            producer.operands
        )  # a fill is x + value with x = 0, and a later fusion would give x another meaning
    has_only_floats = all([array.dtype in FLOATS for array in (reader.output, *reader.operands)])
    return has_only_floats and isinstance(producer.work, (Conv, LayerNorm, Resample))


def _same_lanes(a: Buffer, b: Buffer) -> bool:
    return views.lane_dim(a) == views.lane_dim(b)


def _operand_among(operands: list[Buffer], array: Buffer) -> Formula:
    """Appends the array, unless it is there already."""
    if array not in operands:
        operands.append(array)
    return operand(operands.index(array))
