"""Seeded random dense, grouped and transposed convolutions, a few of each kind of layer that networks have."""

from __future__ import annotations

import itertools
import math
import random
from typing import NamedTuple

from slidewin._bench.cases import ConvCase
from slidewin._bench.sweep import log_uniform

CALLS = 60

_MULTIPLY_ADDS = 10**6, 2 * 10**9  # the least and the most in a call
_MOST_ELEMENTS = 6 * 10**6  # of x, of y and of the weight
_SIDES = {1: (50, 50_000), 2: (7, 512), 3: (6, 96)}
_WIDTHS = (16, 24, 32, 40, 48, 58, 64, 96, 116, 128, 144, 192, 256, 320, 384, 512, 576, 960, 1024)


class _Kind(NamedTuple):
    """What each argument is drawn from. A repeated value is more likely."""

    windows: tuple[tuple[int, int], ...] = ((3, 1),)
    """Size and stride, the same on every axis."""
    inputs: tuple[int, ...] = _WIDTHS
    """Channels in each group."""
    outputs: tuple[int, ...] | None = _WIDTHS
    """Channels in each group; None for as many as the inputs."""
    groups: tuple[int, ...] = (1,)
    dilations: tuple[int, ...] = (1,)
    ranks: tuple[int, ...] = (2,)
    op: str = "conv"


_UPSAMPLING = ((2, 2), (3, 2), (4, 2), (4, 2), (8, 4))
_KINDS = {
    "pointwise": _Kind(((1, 1),)),
    "bottleneck": _Kind(((1, 1),), inputs=(96, 144, 256, 384, 576, 960, 1024, 2048), outputs=(24, 32, 64, 96, 160)),
    "dense": _Kind(((3, 1), (3, 1), (3, 1), (5, 1))),
    "strided": _Kind(((3, 2), (3, 2), (1, 2), (2, 2), (4, 2))),
    "dilated": _Kind(dilations=(2, 2, 4, 6), ranks=(1, 2, 2)),
    "stem": _Kind(((3, 1), (3, 2), (7, 2), (4, 4), (16, 16)), inputs=(3,), outputs=(16, 24, 32, 64, 96, 192)),
    "narrow-groups": _Kind(((3, 1), (3, 1), (3, 2)), inputs=(2, 4, 8, 16, 24), outputs=None, groups=(4, 8, 13, 32)),
    "wide-groups": _Kind(((1, 1), (3, 1), (5, 1)), inputs=(20, 48, 80, 128), outputs=(20, 60, 128), groups=(2, 3, 4)),
    "few-outputs": _Kind(((1, 1), (3, 1), (3, 1), (7, 1)), outputs=(1, 2, 3, 4)),
    "one-channel": _Kind(((3, 1), (5, 1), (11, 1), (7, 2)), inputs=(1,), outputs=(1, 1, 8, 32), ranks=(1, 2, 2, 3)),
    "series": _Kind(((1, 1), (3, 1), (3, 2), (7, 1), (10, 5)), ranks=(1,)),
    "volume": _Kind(((3, 1), (3, 1), (3, 2), (1, 1)), inputs=(4, 16, 32, 64), outputs=(16, 32, 64), ranks=(3,)),
    "up": _Kind(_UPSAMPLING, ranks=(1, 2, 2, 3), op="conv_transpose"),
    "up-few-outputs": _Kind(_UPSAMPLING, outputs=(1, 3, 21), op="conv_transpose"),
    "up-groups": _Kind(_UPSAMPLING, inputs=(1, 1, 4, 8), outputs=None, groups=(16, 21, 64), op="conv_transpose"),
}


def conv_sweep_cases(seed: int = 0) -> list[ConvCase]:
    """The kinds take turns, and so do the layouts within a kind."""
    rng = random.Random(seed)
    turns = zip(range(CALLS), itertools.cycle(_KINDS), itertools.cycle(("first", "last")))
    return [_realistic(rng, f"{kind}-{number // len(_KINDS)}", _KINDS[kind], layout) for number, kind, layout in turns]


def _realistic(rng: random.Random, name: str, kind: _Kind, layout: str) -> ConvCase:
    """Rank and window are drawn once, so that redrawing oversized calls does not skew their shares."""
    rank, (size, stride), dilation = rng.choice(kind.ranks), rng.choice(kind.windows), rng.choice(kind.dilations)
    padding = dilation * ((size - stride + 1) // 2) if size > stride else 0
    output_padding = (size - stride) % 2 if kind.op == "conv_transpose" else 0  # so that sizes grow by the stride
    while True:
        groups, inputs, side = rng.choice(kind.groups), rng.choice(kind.inputs), log_uniform(rng, *_SIDES[rank])
        sides = [side if rng.random() < 0.7 else log_uniform(rng, side / 2, side) for _ in range(rank)]
        if min(sides) < size * dilation:
            continue
        case = ConvCase(
            name,
            kind.op,
            (rng.choice((1, 1, 1, 2, 4, 8)), groups * inputs, *sides),
            kernel=(size,) * rank,
            stride=(stride,) * rank,
            padding=(padding,) * rank,
            dilation=(dilation,) * rank,
            out_channels=groups * (rng.choice(kind.outputs) if kind.outputs else inputs),
            groups=groups,
            output_padding=(output_padding,) * rank,
            bias=rng.random() < 0.4,
            layouts=(layout,),
        )
        growth = stride**rank if kind.op == "conv_transpose" else 1
        if case.shape[0] * case.out_channels * math.prod(sides) * growth > 1000 * _MOST_ELEMENTS:
            continue  # which is past what a call may even describe
        least, most = _MULTIPLY_ADDS
        largest = max(map(math.prod, (case.shape, case.out_shape, case.weight_shape)))
        if least <= case.operation.multiply_adds <= most and largest <= _MOST_ELEMENTS:
            return case
