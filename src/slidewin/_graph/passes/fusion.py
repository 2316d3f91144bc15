"""A pointwise step joins the step that produces one of its operands, so that this operand is never stored.

Steps are visited from the last to the first. A chain thus grows backwards, and an array that several of its links read,
as in `x * sigmoid(x)`, has one reader by the time that its own producer is reached.

A pointwise step that is left over may instead join its readers, each of which then computes it for itself.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

from slidewin._core import FLOATS, Buffer, views
from slidewin._graph.network import Network, Rewrite, Uses
from slidewin._graph.step import MOST_FUSED_OPERANDS, Step
from slidewin._ops.formulas import Formula, operand, substituted

_LARGEST_FORMULA = 200
"""Written out, a chain that uses each value twice doubles with every link."""
_LARGEST_REPEATED_FORMULA = 24
"""It has room for a norm and a clamp. Computing a larger one twice costs more than storing it."""


def fuse(network: Network) -> Network:
    rewrite = Rewrite(network)
    for place, producer in reversed(list(enumerate(network.steps))):
        storage = producer.output.number
        later = rewrite.only_reader(storage)
        if later is None or rewrite.only_writer(storage) is None:
            continue
        reader = rewrite.steps[later]
        if not reader.op.is_pointwise or not _can_wait(producer, later, rewrite):
            continue
        if fused := _fused(producer, reader):
            rewrite.drop(place)
            rewrite.replace(later, fused)
    return rewrite.finish()


def _can_wait(producer: Step, place: int, uses: Uses) -> bool:
    """Whether the step may move to this later place, which it cannot if its other outputs are needed by then."""
    return all([reader > place for array in producer.outputs[1:] for reader in uses.readers[array.number]])


def _fused(producer: Step, reader: Step) -> Step | None:
    """Returns one step in the producer's shape. The reader may have seen its output reshaped or permuted."""
    view, *others = [array for array in reader.operands if array.number == producer.output.number]
    if any([other != view for other in others]):
        return None
    if producer.rounds or producer.compute != reader.compute or not views.covers(view, producer.output):
        return None

    is_unmoved = view == views.canonical(producer.output)

    def in_producers_shape(array: Buffer) -> Buffer | None:
        return views.canonical(array) if is_unmoved else views.Correspondence(view, array).of(producer.output)

    output, operands = in_producers_shape(reader.output), list(producer.operands)
    if output is None or not (producer.op.output_layouts == "any_lanes" or _same_lanes(output, producer.output)):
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
    if not producer.op.takes_epilogue(formula, [array.dtype for array in (output, *operands)]):
        return None
    fused = producer._replace(outputs=(output, *producer.outputs[1:]), rounds=reader.rounds)
    return _with_formula(fused, formula, operands, producer.names + reader.names)


def _with_formula(step: Step, formula: Formula, operands: Sequence[Buffer], names: tuple[str, ...]) -> Step | None:
    """Returns None if no kernel should be given so much."""
    if len(operands) > MOST_FUSED_OPERANDS or formula.size > _LARGEST_FORMULA:
        return None
    return step._replace(fusion=step.fusion._replace(formula=formula, operands=tuple(operands)), names=names)


def inline(network: Network) -> Network:
    rewrite = Rewrite(network)
    for place, producer in reversed(list(enumerate(network.steps))):
        storage = producer.output.number
        if not producer.op.is_pointwise or rewrite.only_writer(storage) is None:
            continue
        readers = {later: rewrite.steps[later] for later in rewrite.readers[storage]}
        if not _is_worth_inlining(producer, list(readers.values())):
            continue
        if rewrite.replace_all({later: _inlined(producer, reader) for later, reader in readers.items()}):
            rewrite.drop(place)
    return rewrite.finish()


def _is_worth_inlining(producer: Step, readers: Sequence[Step]) -> bool:
    """If it has several readers, none must have more to read than before."""
    if producer.rounds:
        return False
    if len(readers) == 1 and readers[0].op.sums_formula:
        return True
    size = math.prod(producer.output.shape)
    large = {array.number for array in producer.operands if views.distinct_elements(array) == size}
    is_no_more_to_read = all([len(large - {each.number for each in reader.operands}) <= 1 for reader in readers])
    return is_no_more_to_read and producer.formula.size <= _LARGEST_REPEATED_FORMULA


def _inlined(producer: Step, reader: Step) -> Step | None:
    """Returns one step in the reader's shape."""
    storage, operands = producer.output.number, list[Buffer]()
    if producer.compute != reader.compute:
        return None
    if storage in [array.number for array in (*reader.inputs, reader.fusion.x_scale) if array]:
        return None
    replacements: dict[Formula, Formula] = {}
    for number, view in enumerate(reader.operands):
        if view.number != storage:
            replacements[operand(number)] = _operand_among(operands, view)
            continue
        moved = [views.Correspondence(producer.output, array).of(view) for array in producer.operands]
        is_repeated = views.distinct_elements(view) < math.prod(view.shape)
        if is_repeated or not all([array and array.dtype in FLOATS for array in moved]):
            return None
        own = {operand(old): _operand_among(operands, cast(Buffer, array)) for old, array in enumerate(moved)}
        replacements[operand(number)] = substituted(producer.formula, own)
    return _with_formula(reader, substituted(reader.formula, replacements), operands, producer.names + reader.names)


def _same_lanes(a: Buffer, b: Buffer) -> bool:
    return views.lane_dim(a) == views.lane_dim(b)


def _operand_among(operands: list[Buffer], array: Buffer) -> Formula:
    """Appends the array, unless it is there already."""
    if array not in operands:
        operands.append(array)
    return operand(operands.index(array))
