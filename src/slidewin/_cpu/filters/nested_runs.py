"""A sum over a footprint of equal weights, such as a disk, whose runs of taps mostly lie inside one another.

  x x x        Each place in the input sums the shortest run, and adds that to the outputs that have such a run
x x x x x      there. It then takes in the taps by which the next run is longer, and so on. A disk of radius r costs
  x x x        about 4r additions. Nothing is subtracted, so a NaN or a huge value stays in its own windows.
"""

from __future__ import annotations

from itertools import groupby
from typing import NamedTuple

import numpy as np

from slidewin._core.window import Integers, counting, integers
from slidewin._cpu.filters.schedule import Arguments
from slidewin._cpu.jit import Builder, Pointer, Value


class Link(NamedTuple):
    """A link of a chain takes in so many `taps`, and then adds its sum to so many `outputs`."""

    restarts: int
    taps: int
    outputs: int


class Chains(NamedTuple):
    links: list[Link]
    buffers: Integers
    offsets: Integers
    """These list each link's taps, which lie in buffer 0, and then its outputs, which lie in buffer 1."""


def runs_of(offsets: Integers, along: int) -> tuple[Integers, Integers]:
    """Returns the first tap and the length of each run of neighbours."""
    others = [offsets[:, number] for number in reversed(range(offsets.shape[1])) if number != along]
    offsets = offsets[np.lexsort([offsets[:, along], *others])]
    neighbour = counting(offsets.shape[1]) == along
    firsts = np.flatnonzero(np.append(True, (np.diff(offsets, axis=0) != neighbour).any(axis=1)))
    return offsets[firsts], np.diff(np.append(firsts, len(offsets)))


def chains_of(offsets: Integers, along: int) -> Chains:
    starts, lengths = runs_of(offsets, along)
    direction = counting(offsets.shape[1]) == along
    links, buffers, places, summed = [], [], [], range(0)
    runs = sorted(zip(lengths.tolist(), starts[:, along].tolist(), (starts * ~direction).tolist(), strict=True))
    for (length, first), alike in groupby(runs, key=lambda run: run[:2]):
        run, outputs = range(first, first + length), -integers([row for *_, row in alike])
        continues = bool(summed) and summed[0] in run and summed[-1] in run
        taps = [tap for tap in run if not (continues and tap in summed)]
        links.append(Link(int(not continues), len(taps), len(outputs)))
        buffers += [0] * len(taps) + [1] * len(outputs)
        places += [np.outer(taps, direction), outputs]
        summed = run
    return Chains(links, integers(buffers), np.concatenate(places).astype(np.int64))


def add_chains(k: Builder, place: Pointer, lanes: int, args: Arguments, sums: Pointer, span: Value) -> None:
    """Serves the block at `place`. An output is left out unless it lies within the `span` of bytes at `sums`.

    Any other that is not the tile's lies in the halo of its buffer, where it does no harm.
    """
    assert args.links is not None
    (count, table), offsets, weight = args.links, args.offsets, args.values.of(place.dtype)[0]
    total, entry = k.variable(0, place.dtype, lanes), k.variable(0)
    with k.loop(count, (table, 8 * len(Link._fields))) as (_, link):
        restarts, taps, outputs = (link[field] for field in range(len(Link._fields)))
        with k.when(restarts > 0):
            total.value = 0
        with k.loop(taps, (entry.value, 1)) as (_, tap):
            total.value = k.multiply_add(k.load(place + offsets[tap], lanes), weight, total.value)
        with k.loop(outputs, (entry.value + taps, 1)) as (_, number):
            output = place + offsets[number]
            with k.when((output.address - sums.address).to("uint64") < span):
                k.store(output, k.load(output, lanes) + total.value)
        entry.value += taps + outputs
