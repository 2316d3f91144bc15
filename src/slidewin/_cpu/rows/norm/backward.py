"""The gradients of batch and group norm. With z the activation's input, and n the normalised x:

    dbias = Σ dz        dweight = Σ dz n
    dx = (weight dz - mean(weight dz) - n mean(weight dz n)) / deviation

The means are over a group, and vanish if the statistics were not those of x. It must read x and dy, and write dx.
The sums take a pass before that. z is not saved, but computed again.
"""

from __future__ import annotations

from collections.abc import Sequence

from slidewin._core import arithmetic_type
from slidewin._cpu.jit import Builder, Frame, Operand, Value, access, formulas
from slidewin._cpu.rows.norm.sweep import Vectors
from slidewin._cpu.rows.norm.tables import Tables
from slidewin._cpu.rows.norm.task import (
    Normaliser,
    NormArguments,
    NormSchedule,
    NormTask,
    Operands,
    centred,
    each_task,
    normalised,
    reciprocal_of_binade,
)
from slidewin._ops.activations import ACTIVATIONS

_EPSILON = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


def norm_backward(k: Builder, frame: Frame, schedule: NormSchedule, args: NormArguments[Value, Value]) -> None:
    read = Operands.X, Operands.RESULT if schedule.stores_dz else Operands.DY

    def through_activation(vectors: Vectors, coefficients: Vectors) -> Value:
        x, dy = vectors
        if schedule.activation is None:
            return dy
        return formulas.emit(ACTIVATIONS[schedule.activation].gradient, x=normalised(x, coefficients), dy=dy)

    def gradient_of_z(vectors: Vectors, coefficients: Vectors) -> Value:
        return vectors[1] if schedule.stores_dz else through_activation(vectors, coefficients)

    def add(vectors: Vectors, coefficients: Vectors, sums: Vectors) -> Vectors:
        dz, u = gradient_of_z(vectors, coefficients), centred(vectors[0], coefficients)
        products: list[tuple[Value, Operand]] = [(dz, 1), (dz, u), (u, 1), (u, u)]
        return [k.multiply_add(a, b, total) for (a, b), total in zip(products, sums, strict=False)]

    def gradient_of_x(vectors: Vectors, coefficients: Vectors) -> Value:
        dz, (unit, *_, of_dz, of_u, constant) = gradient_of_z(vectors, coefficients), coefficients
        if not schedule.training:
            return dz * of_dz * unit
        return k.multiply_add(dz, of_dz, k.multiply_add(centred(vectors[0], coefficients), of_u, constant)) * unit

    with each_task(k, frame, schedule, args) as task:
        totals = task.space.zeros(2, task.channels)
        with task.each_sample():
            statistics = task.once_per_block(lambda: task.for_each_channel(task.given_statistics()))
            sweep = task.sweep(schedule.summing or schedule.writing, args.summing or args.writing, task.channels)
            coefficients = task.once_per_block(lambda: sweep.expanded(task.coefficients(statistics)))
            partial_sums = None
            if schedule.summing is not None:
                partial_sums = task.partial_sums(_sums_needed(task))
                with k.when(args.launch.sums > 0):
                    if schedule.stores_dz:
                        sweep.write([Operands.X, Operands.DY], Operands.RESULT, [coefficients], through_activation)
                    sums = sweep.sums(read, [coefficients], partial_sums.count, arithmetic_type(schedule.dtype), add)
                    with task.space.each_vector(task.channels) as (entry,):
                        partial_sums.moved(task.part * task.next_part).store(entry, sums.load(entry))
            with k.when(args.launch.writes > 0):
                factors = task.once_per_block(lambda: sweep.expanded(_factors(task, statistics, partial_sums, totals)))
                if schedule.writing is not None:
                    sweep.write(read, Operands.RESULT, [coefficients, factors], gradient_of_x)
        with k.when((args.launch.writes > 0) & task.part.equals(0)):
            _store_totals(task, totals)


def _sums_needed(task: NormTask) -> int:
    """Returns how many of the sums of dz, dz u, u and u² are needed, where u is the centred x.

    The last two restore statistics that were rounded, as PyTorch's are to the parameters' dtype.
    """
    dtype = task.schedule.operands[Operands.MEAN]
    if not task.schedule.training or dtype == "float64":
        return 2
    return 4 if dtype != "float32" and task.schedule.knows_eps else 3


def _factors(task: NormTask, statistics: Tables, partial_sums: Tables | None, totals: Tables) -> Tables:
    """Returns each channel's multiples of dz, u and 1 whose sum is dx / unit. Adds to dweight and dbias too."""
    space, training = task.space, task.schedule.training
    factors = space.new(3, arithmetic_type(task.schedule.dtype))
    sums = space.zeros(2, task.channels) if partial_sums is None else _merged(task, partial_sums)
    group_means = _group_means(task, sums) if training else None
    with space.each_vector(task.channels) as (entry,):
        _, _, residue, ratio = normaliser = task.normaliser(*statistics.load(entry))
        of_u = constant = task.k.value(0, "float64", space.lanes)
        if group_means is not None:
            mean_dz, mean_dz_u, *moments = group_means.load(entry)
            residue, ratio = _undo_rounding(task, normaliser, moments)
            of_u = -ratio * ratio * ratio * (mean_dz_u - residue * mean_dz)
            constant = -ratio * mean_dz - of_u * residue
        factors.store(entry, [ratio * task.parameter(Operands.WEIGHT, entry), of_u, constant])
        sum_dz, sum_dz_u = sums.load(entry)[:2]
        totals.add(entry, [ratio * (sum_dz_u - residue * sum_dz), sum_dz])
    return factors


def _merged(task: NormTask, partial_sums: Tables) -> Tables:
    sums = task.space.zeros(partial_sums.count, task.channels)
    with task.each_part(partial_sums) as part, task.space.each_vector(task.channels) as (entry,):
        sums.add(entry, part.load(entry))
    return sums


def _group_means(task: NormTask, sums: Tables) -> Tables:
    """Returns for each channel the means over its group. The terms with dz are weighted."""
    space, share = task.space, 1 / task.args.values
    terms = space.new(sums.count)
    with space.each_vector(task.channels) as (entry,):
        weight, (dz, dz_u, *moments) = task.parameter(Operands.WEIGHT, entry), sums.load(entry)
        terms.store(entry, [term * share for term in (dz * weight, dz_u * weight, *moments)])
    return task.for_each_channel(space.fold(terms, task.groups, task.args.partition.group_size))


def _undo_rounding(task: NormTask, normaliser: Normaliser, moments: Sequence[Value]) -> tuple[Value, Value]:
    """Returns the residue and the ratio, corrected by the moments of u. Neither moves by more than its rounding did."""
    k, (unit, centre, residue, ratio) = task.k, normaliser
    if moments:
        error = _EPSILON[task.pointer(Operands.MEAN).dtype]
        residue = k.clamp(moments[0], -abs(centre) * error, abs(centre) * error)
        if len(moments) > 1:
            step = reciprocal_of_binade(unit)
            variance = k.maximum(0, moments[1] - moments[0] * moments[0]) * step * step
            ratio = k.clamp(task.inverse_deviation(variance) * step, ratio * (1 - error), ratio * (1 + error))
    return residue, ratio


def _store_totals(task: NormTask, totals: Tables) -> None:
    """Stores into the gradients themselves if there is one slot. Otherwise a last launch adds up the slots."""
    if not (task.has(Operands.DWEIGHT) or task.has(Operands.DBIAS)):
        return
    k, space, blocks = task.k, task.space, task.args.partition
    channels = blocks.groups * blocks.group_size
    with space.each_vector(task.channels) as (entry,):
        channel, left, (dweight, dbias) = task.first_channel + entry, task.channels - entry, totals.load(entry)
        with k.either(blocks.samples_per_slot >= blocks.samples) as (alone, among_others):
            with alone:
                task.store(Operands.DWEIGHT, channel, left, dweight)
                task.store(Operands.DBIAS, channel, left, dbias)
            with among_others:
                slot = task.pointer(Operands.TOTALS).of("float64").at(2 * channels * task.slot + channel)
                access.store_each(k, [slot, slot.at(channels)], [dweight, dbias], k.minimum(left, space.lanes), None)
