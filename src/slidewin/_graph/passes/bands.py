"""Where one image outgrows the cache, neighbouring steps all run on a band of its rows, and then on the next band.

Take an inverted residual block: a 1x1 convolution to many channels, a 3x3 depthwise one, and a 1x1 back to few. Rows 8
to 16 of its result need rows 7 to 17 of the wide array between the first two. Only those are computed, into a temporary
that stays in the cache. Neighbouring bands both compute the rows that they share, so threads need no barrier.

The bands that read no padding are all alike. They become the samples of a batch, whose inputs are overlapping views of
the image, and run in a `BatchLoop`. The top and the bottom band have steps of their own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from slidewin._core import ITEMSIZE, Axis, Buffer, Form, round_up, views, with_sizes
from slidewin._graph import cutter
from slidewin._graph.network import BatchLoop, Network, Uses
from slidewin._graph.step import Step

_ROWS = 2
"""Bands are cut along this dimension, which follows the batch and the channels."""
_LONGEST_CHAIN = 6
_LEAST_TURNS = 4
_BAND_SHARE = 3 / 4
"""A band of the largest array should take about this share of the cache."""
_SPILLED_SHARE = 1
"""An array that takes more than this share of the cache is worth cutting."""
_MOST_BAND_SHARE = 4
"""A band of a huge array still gains if it takes so many times a core's cache, since the last cache holds it."""
_MULTIPLY_ADDS_PER_BYTE = 3
"""To write a byte beyond the cache and read it again takes as long as so many multiply-adds."""
_SLOWDOWN = 1 / 16
"""Arithmetic takes this much longer in bands, whose tiles fit less well."""
_MULTIPLY_ADDS_PER_STEP = 600_000
"""A step's launches for the top and the bottom band take as long as so many."""


def _nbytes(array: Buffer) -> int:
    return views.distinct_elements(array) * ITEMSIZE[array.dtype]


def _spills(array: Buffer, cache_bytes: int) -> bool:
    return _nbytes(array) > _SPILLED_SHARE * cache_bytes


def _rows_of(step: Step) -> Axis:
    dependence = step.op.dependence(_ROWS)
    assert dependence is not None
    return dependence.axis


def _can_be_banded(step: Step) -> bool:
    shape = step.output.shape
    if len(shape) <= _ROWS or shape[0] != 1 or len(step.outputs) > 1 or step.fusion.x_scale is not None:
        return False
    samples, rows = step.op.dependence(0), step.op.dependence(_ROWS)
    if samples is None or rows is None or not samples.is_batch or rows.border or rows.sums or rows.axis.adaptive:
        return False
    return max(rows.axis.before, rows.axis.overhang) < rows.axis.extent  # so every window holds a row


def _reads_padding(band: Sequence[Step]) -> bool:
    return any([axis.before > 0 or axis.overhang > 0 for axis in map(_rows_of, band)])


class _Chain:
    """A chain is neighbouring steps, of which all but the last write a temporary that only the others read."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps, self.height = steps, steps[-1].output.shape[_ROWS]
        self.inner = {step.output.number: step.output for step in steps[:-1]}

    def band(self, rows: range) -> list[Step]:
        """Returns the steps, each cut down to the rows that these rows of the last step need of it."""
        needed, parts = {self.steps[-1].output.number: rows}, []
        for step in reversed(self.steps):
            parts.append(cutter.part(step, _ROWS, needed[step.output.number]))
            for array in parts[-1].reads:
                if array.number in self.inner:
                    first = array.offset // array.strides[_ROWS]
                    stop = first + array.shape[_ROWS]
                    known = needed.get(array.number, range(first, stop))
                    needed[array.number] = range(min(first, known.start), max(stop, known.stop))
        return parts[::-1]

    def interior(self) -> range:
        """Returns the rows of the result that depend on no padding."""
        middle = self.height // 2
        if _reads_padding(self.band(range(middle, middle + 1))):
            return range(0)
        first = next(row for row in count() if not _reads_padding(self.band(range(row, middle + 1))))
        stop = next(row for row in count(self.height, -1) if not _reads_padding(self.band(range(middle, row))))
        return range(first, stop)


class _Banding(NamedTuple):
    chain: _Chain
    firsts: range
    """The bands of the loop begin at these rows."""
    gain: float
    """It saves the time of so many multiply-adds."""


def _bandings(chain: _Chain, cache_bytes: int) -> Iterator[_Banding]:
    """Yields bands that fit the cache, and then taller ones, which compute fewer rows twice."""
    spilled = sum([_nbytes(array) for array in chain.inner.values() if _spills(array, cache_bytes)])
    fixed_cost = _SLOWDOWN * _work(chain.steps) + _MULTIPLY_ADDS_PER_STEP * len(chain.steps)
    if spilled * _MULTIPLY_ADDS_PER_BYTE <= fixed_cost:
        return
    interior, row_bytes = chain.interior(), max(map(_nbytes, chain.inner.values())) / chain.height
    rows = max(1, min(int(_BAND_SHARE * cache_bytes / row_bytes), len(interior) // _LEAST_TURNS))
    while rows * _LEAST_TURNS <= len(interior) and rows * row_bytes <= _MOST_BAND_SHARE * cache_bytes:
        turns = round_up(len(interior) // rows, 2)  # cores come in even numbers, and bands must not depend on them
        rows = len(interior) // turns or 1
        turns = min(turns, len(interior))
        start = interior.start + (len(interior) - turns * rows) // 2
        band = chain.band(range(start, start + rows))
        repeated = (turns + 1) * (_work(band) - _work(chain.steps) * rows / chain.height)
        saving = spilled * _MULTIPLY_ADDS_PER_BYTE * (1 if rows * row_bytes <= cache_bytes else 1 / 2)
        if _advances_evenly(band, chain.band(range(start + rows, start + 2 * rows))):
            yield _Banding(chain, range(start, start + turns * rows, rows), saving - fixed_cost - max(0, repeated))
        rows = 2 * rows + 1


def _work(steps: Sequence[Step]) -> int:
    """Counts multiply-adds, and one for each byte that is written."""
    return sum([step.op.multiply_adds + _nbytes(step.output) for step in steps])


def _advances(step: Step, following: Step) -> dict[Buffer, int]:
    """Returns the bytes by which each of a step's arrays moves from one band to the next."""
    pairs = zip(step.reads + step.outputs, following.reads + following.outputs, strict=True)
    return {array: later.offset - array.offset for array, later in pairs}


def _advances_evenly(band: Sequence[Step], following: Sequence[Step]) -> bool:
    """Whether all views of a storage move alike, as a loop requires."""
    by_storage: dict[int, int] = {}
    return all(
        by_storage.setdefault(array.number, advance) == advance
        for step, later in zip(band, following, strict=True)
        for array, advance in _advances(step, later).items()
    )


def _chains(network: Network, uses: Uses, start: int) -> Iterator[_Chain]:
    """Yields the chains that begin at this place."""
    steps: list[Step] = []
    for place, step in enumerate(network.steps[start : start + _LONGEST_CHAIN], start):
        if not _can_be_banded(step) or any([place in loop.places for loop in network.loops]):
            return
        inner = {each.output.number: views.canonical(each.output) for each in steps}
        if any([array.number in inner and views.canonical(array) != inner[array.number] for array in step.reads]):
            return
        if any([array.number in inner for array in step.inputs[_images_of(step) :]]):
            return
        steps.append(step)
        if inner and all([max(uses.readers[storage]) <= place for storage in inner]):
            yield _Chain(list(steps))
        y = step.output
        is_whole = uses.only_writer(y.number) == place and views.covers(y, network.whole(y.number))
        if not is_whole or not uses.readers[y.number] or y.shape[_ROWS] == 1:
            return


def _images_of(step: Step) -> int:
    """Returns how many inputs come before the parameters."""
    dependence = step.op.dependence(_ROWS)
    assert dependence is not None
    return len(step.inputs) - dependence.parameters


def _as_batch(network: Network, chain: _Chain, firsts: range) -> list[Step]:
    """Returns steps whose samples are the bands that begin at these rows. The chain's temporaries hold only those."""
    turns = len(firsts)
    band = chain.band(range(firsts[0], firsts[0] + firsts.step))
    following = chain.band(range(firsts[1], firsts[1] + firsts.step)) if turns > 1 else band
    homes: dict[int, tuple[Buffer, int]] = {}
    """Each temporary has its new array here, and the offset of that one's first row in the old."""
    steps = []
    for step, later in zip(band, following, strict=True):
        y, advances = step.output, _advances(step, later)
        if y.number in chain.inner:
            order = 0, *[dim for dim in views.order_of(chain.inner[y.number]) if dim]
            homes[y.number] = network.temporary(Form(y.dtype, (turns, *y.shape[1:]), order)), y.offset

        def stacked(array: Buffer, advances: dict[Buffer, int] = advances) -> Buffer:
            if array.number in homes:
                home, start = homes[array.number]
                return home.narrowed(_ROWS, (array.offset - start) // array.strides[_ROWS], array.shape[_ROWS])
            return array._replace(
                shape=with_sizes(array.shape, (0,), (turns,)), strides=(advances[array], *array.strides[1:])
            )

        batched, images = step.with_arrays(stacked), _images_of(step)
        inputs = batched.inputs[:images] + step.inputs[images:]
        steps.append(batched._replace(op=step.op.resized(0, Axis(turns, turns)), inputs=inputs))
    return steps


def _at_edge(network: Network, chain: _Chain, rows: range) -> list[Step]:
    steps = _as_batch(network, chain, range(rows.start, rows.stop, len(rows))) if rows else []
    return [step._replace(names=tuple([f"{name} (edge)" for name in step.names])) for step in steps]


def run_in_bands(network: Network) -> Network:
    """Sizes that vary get no bands, each of whose heights would be planned anew."""
    if network.sizes_vary or all([not _spills(step.output, network.cache_bytes) for step in network.steps]):
        return network
    result, uses, place = network.with_steps([]), Uses(network), 0
    result.loops, loops = [], {loop.places.start: loop for loop in network.loops}

    def add_loop(steps: Sequence[Step], turns: int) -> None:
        result.loops.append(BatchLoop(range(len(result.steps), len(result.steps) + len(steps)), turns))
        result.steps += steps

    while place < len(network.steps):
        if place in loops:
            add_loop([network.steps[each] for each in loops[place].places], loops[place].turns)
            place = loops[place].places.stop
            continue
        bandings = [each for chain in _chains(network, uses, place) for each in _bandings(chain, network.cache_bytes)]
        best = max(bandings, key=lambda banding: banding.gain, default=None)
        if best is None or best.gain <= 0:
            result.steps.append(network.steps[place])
            place += 1
        else:
            chain, firsts, _ = best
            result.steps += _at_edge(result, chain, range(firsts.start))
            add_loop(_as_batch(result, chain, firsts), len(firsts))
            result.steps += _at_edge(result, chain, range(firsts.stop, chain.height))
            place += len(chain.steps)
    return result
