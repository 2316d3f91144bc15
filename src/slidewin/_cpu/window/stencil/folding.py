"""Folding lets staging reduce a pool's taps along D and H, so that a 3x3x3 window is a 3x3 one for the blocks."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

from slidewin._core import ceil_div
from slidewin._cpu.jit import LINE, Builder, Operand, Target, Value, tree_reduce
from slidewin._cpu.window.stencil.placement import Stencil
from slidewin._cpu.window.stencil.schedule import Folded, FoldedSource

_MOST_FOLDED_TAPS = 4


def choose_folds(
    target: Target, depth: Stencil, rows: Stencil, flat: bool, most_rereads: float
) -> tuple[Folded | None, ...]:
    """Returns the folds along D and H that pay.

    Blocks would load each slice anew, but rows share their loads in registers unless a stride leaves few to share.
    Vectors of channels gain only from slices that overlap, since they are otherwise read in place.
    """
    least_overlap = 2 if target.vector_bytes == LINE else 1
    depth_gains = flat or depth.size - depth.stride >= least_overlap
    rows_gain = flat and rows.size < 2 * rows.stride
    folded: list[Folded | None] = []
    taps = rereads = 1
    for stencil, gains in ((depth, depth_gains), (rows, rows_gain)):
        more_taps, more_rereads = taps * stencil.size, rereads * ceil_div(stencil.size, stencil.stride)
        padding = max(stencil.lead, stencil.overhang)
        is_possible = stencil.size > max(1, padding) and stencil.dilation == stencil.upsampling == 1
        is_cheap = more_taps <= _MOST_FOLDED_TAPS and more_rereads <= max(1, most_rereads)
        if gains and is_possible and is_cheap:
            taps, rereads = more_taps, more_rereads
            folded.append(Folded(stencil.size, stencil.stride, is_padded=padding > 0))
        else:
            folded.append(None)
    return tuple(folded)


class FoldedTap(NamedTuple):
    """A folded tap is one of the source's rows that are reduced into a staged row, and lies `offset` bytes on."""

    offset: Operand = 0
    is_real: Value | None = None
    """Whether it is no padding, if that is in doubt. The offset of padding is that of the nearest element."""
    is_new: bool = True
    """Whether no earlier window has read it."""


def folded_taps(
    k: Builder, fold: Folded, source: FoldedSource[Value], stride: Value, output: Value, taps: Sequence[FoldedTap]
) -> list[FoldedTap]:
    """Returns each of `taps` with each tap of this output's window, along an axis of this `stride` in bytes."""
    found = []
    for number in range(fold.size):
        element, is_real = output * fold.stride - source.lead + number, None
        if fold.is_padded:
            element, is_real = k.clamp(element, 0, source.length - 1), element.to("uint64") < source.length
        offset, is_new = element * stride, number >= fold.size - fold.stride
        for tap in taps:
            place = k.opaque(offset + tap.offset)
            doubts = [each for each in (is_real, tap.is_real) if each is not None]
            both_are_real = tree_reduce(operator.and_, doubts) if doubts else None
            found.append(FoldedTap(place, both_are_real, tap.is_new and is_new))
    return found
