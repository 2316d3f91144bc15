"""The copying of a tile's runs into scratch. A run is a dense row, or else one pixel's channels.

A run moves in *chunks*, of as many vectors as fill whole vectors of every stride phase. With 4 lanes and a stride of 2,
a chunk loads abcd and efgh, and stores aceg in one phase and bdfh in the other. A stride that is run backwards stores
a0b0 and c0d0, and a channel multiplier aabb and ccdd.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from slidewin._cpu.jit import LINE, Builder, Operand, Pointer, Scalar, Value, access
from slidewin._cpu.jit.builder import Variable
from slidewin._cpu.jit.numerics import ones_where_nan
from slidewin._cpu.window.stencil.folding import FoldedTap
from slidewin._cpu.window.stencil.schedule import Position, StencilInput

_UNROLLED_VECTORS = 4
_MOST_SHORT_CHUNKS = 3
"""For runs of up to so many chunks, the loop over runs is better inside the loop over chunks."""

Convert = Callable[[Value, Position], Value]
Watch = Callable[[Value], Value]
FoldTaps = Callable[[Sequence[Value], Sequence[Value | None]], Value]


class Conversion(NamedTuple):
    """A kernel says with this what becomes of its input's elements as they are staged."""

    dtype: Scalar
    fill: float
    """Padding holds this value."""
    convert: Convert
    watch: Watch | None
    """If given, staging reports whether this makes a NaN of any converted element."""
    fold: FoldTaps | None
    """It reduces the converted taps of folded axes, given which of them are real."""


class StagedRun(NamedTuple):
    source: Pointer
    destination: Pointer
    position: Position
    taps: Sequence[FoldedTap]


EachRun = Callable[[], AbstractContextManager[StagedRun]]


class RunCopier(NamedTuple):
    """This copies the runs of one tile."""

    k: Builder
    input: StencilInput
    conversion: Conversion
    step: Operand
    """Neighbouring elements of a run lie so many bytes apart in the source."""
    phase_pitch: Value
    nans: Variable | None
    """If elements are watched, a lane of this turns negative when it meets a NaN."""
    ahead: Value | None
    """If staging prefetches, so many bytes lie between an element and its counterpart in the next tile."""

    def copy(self, each_run: EachRun, elements: Value) -> None:
        """Copies the whole chunks of all runs, and then the rest of all, so that no loop tests for an edge."""
        k, lanes, taken = self.k, self.input.lanes, self.input.chunk_reads
        whole = k.value(0)
        if taken > 1:
            whole = k.select(elements > _MOST_SHORT_CHUNKS * taken, elements // taken * taken, 0)
            with k.when(whole > 0), each_run() as run:
                unrolled = _UNROLLED_VECTORS * lanes // max(taken, self.input.chunk_writes)
                bulk: Operand = 0
                if unrolled > 1:
                    bulk = whole // (unrolled * taken) * (unrolled * taken)
                    self._copy_chunks(run, 0, bulk, unrolled)
                self._copy_chunks(run, bulk, whole, 1)
        with k.loop(elements - whole, (whole, taken), step=taken) as (_, done):
            left = elements - done
            for first in range(0, taken, lanes):  # computed here, the masks stay out of the loops over runs
                k.first_lanes(k.clamp(left - first, 0, lanes), lanes, self.conversion.dtype)
            with each_run() as run:
                destination = run.destination.at(done // taken * self.input.chunk_writes)
                rest = run._replace(source=run.source + done * self.step, destination=destination)
                self._look_for_nans(self._copy_chunk(rest, done, left))
                self._prefetch(rest, taken)

    def _copy_chunks(self, run: StagedRun, start: Operand, end: Value, unrolled: int) -> None:
        """Copies a run's elements from `start` to `end`, in a loop that takes `unrolled` whole chunks at a time."""
        taken, given = self.input.chunk_reads, self.input.chunk_writes
        cursors = (
            (run.source + start * self.step, self.step * taken * unrolled),
            (run.destination.at(start // taken * given), given * run.destination.itemsize * unrolled),
        )
        with self.k.loop(end - start, *cursors, step=taken * unrolled) as (done, read, written):
            converted = []
            for number in range(unrolled):
                chunk = run._replace(source=read + self.step * (number * taken), destination=written.at(number * given))
                converted += self._copy_chunk(chunk, done + start + number * taken, left=None)
            self._look_for_nans(converted)
            self._prefetch(run._replace(source=read), taken * unrolled)

    def _copy_chunk(self, chunk: StagedRun, done: Value, left: Value | None) -> list[Value]:
        """Copies a chunk, or its first `left` elements, and returns the converted vectors."""
        k, lanes, (dtype, fill, convert, _, fold) = self.k, self.input.lanes, self.conversion
        converted, padded = [], []
        for first in range(0, self.input.chunk_reads, lanes):
            count = None if left is None else k.clamp(left - first, 0, lanes)
            where = (*chunk.position[:2], chunk.position[2] + done + first) if self.input.dense else chunk.position
            places = [chunk.source + tap.offset + self.step * first for tap in chunk.taps]
            taps = [convert(loaded, where) for loaded in access.load_each(k, places, lanes, count, self.step)]
            vector = taps[0] if fold is None or len(taps) == 1 else fold(taps, [tap.is_real for tap in chunk.taps])
            converted.append(vector)
            if count is not None and self.input.dense:
                vector = k.select(k.first_lanes(count, lanes, dtype), vector, fill)
            padded.append(vector)
        # A dense row's last vector runs over into padding, with `fill`. A pixel's would hit its neighbour.
        self._store(chunk.destination, padded, None if self.input.dense else left)
        return converted

    def _store(self, destination: Pointer, vectors: Sequence[Value], left: Value | None) -> None:
        """Deals a chunk's elements, or its first `left`, out to the stride's phases."""
        k, lanes, split = self.k, self.input.lanes, self.input.split
        filler = k.value(self.conversion.fill, self.conversion.dtype, lanes)
        for phase in range(split):
            picks = _picks(self.input, phase)
            is_unchanged = split == 1 and len(picks) == lanes
            for first in range(0, len(picks), lanes):
                vector = vectors[0] if is_unchanged else k.shuffle([*vectors, filler], picks[first : first + lanes])
                count = None if left is None else k.clamp(left * self.input.repeat - first, 0, lanes)
                access.store(k, (destination + self.phase_pitch * phase).at(first), vector, count)

    def _look_for_nans(self, vectors: Sequence[Value]) -> None:
        if self.nans is not None and self.conversion.watch is not None:
            self.nans.value = ones_where_nan(self.nans.value, list(map(self.conversion.watch, vectors)))

    def _prefetch(self, run: StagedRun, elements: int) -> None:
        if self.ahead is not None:
            for tap in [tap for tap in run.taps if tap.is_new]:
                for offset in range(0, elements * run.source.itemsize, LINE):
                    self.k.prefetch(run.source + tap.offset + self.ahead + offset)


def _picks(input: StencilInput, phase: int) -> list[int]:
    """Returns, for each staged element of one phase of a chunk, the loaded element that it is, or the first filler."""
    picks: list[int] = []
    for pixel in range(phase, input.lanes * input.split, input.split):
        picks += [pixel * input.group + channel for channel in range(input.group) for _ in range(input.repeat)]
        picks += [input.chunk_reads] * (input.group * (input.upsampling - 1))
    return picks
