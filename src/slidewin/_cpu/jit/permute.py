"""Any rearrangement of the lanes of many vectors, as a network of shuffles that each take two."""

from __future__ import annotations

from collections.abc import Sequence

from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.values import Value

Lane = tuple[int, int]
"""A lane is named by its vector's number and its place in that vector."""


def permute(k: Builder, vectors: Sequence[Value], wanted: Sequence[Sequence[Lane]]) -> list[Value]:
    """Returns a vector for each list of lanes.

    What the results need from each half of the vectors is first packed into as few as hold it, by the same method.
    So a transposition of n vectors takes n log n shuffles.
    """
    lanes = vectors[0].lanes
    used = sorted({number for result in wanted for number, _ in result})
    if all(len({number for number, _ in result}) <= 2 for result in wanted):
        return [_pick(k, vectors, result) for result in wanted]
    middle = used[len(used) // 2]
    packed: list[Value] = []
    moved: list[dict[Lane, Lane]] = [{} for _ in wanted]
    for is_upper in (False, True):
        packs: list[list[Lane]] = []
        for result, places in zip(wanted, moved, strict=True):
            share = [lane for lane in result if (lane[0] >= middle) == is_upper]
            if share and (not packs or len(packs[-1]) + len(share) > lanes):
                packs.append([])
            for lane in share:
                places[lane] = len(packed) + len(packs) - 1, len(packs[-1])
                packs[-1].append(lane)
        packed += permute(k, vectors, packs)
    return [_pick(k, packed, [places[lane] for lane in result]) for result, places in zip(wanted, moved, strict=True)]


def _pick(k: Builder, vectors: Sequence[Value], picked: Sequence[Lane]) -> Value:
    lanes = vectors[0].lanes
    indices = [number * lanes + place for number, place in picked]
    return k.shuffle(vectors, indices + indices[-1:] * (lanes - len(indices)))
