"""Seeded random calls of the kinds that networks make, to find the shapes that the fixed suites miss."""

from __future__ import annotations

import math
import random
from dataclasses import replace

from slidewin._bench.cases.window import ADAPTIVE_POOLS, WindowCase

CALLS = 200

_MOST_ELEMENTS = 6 * 10**6
_MOST_TAPS = 10**8  # over all outputs of a call, which keeps PyTorch's slowest paths to about a second
_OPERATOR_ODDS = {"max_pool": 6, "avg_pool": 3, "adaptive_avg_pool": 2, "adaptive_max_pool": 1, "depthwise_conv": 8}
_LONGEST = {1: 50_000, 2: 2000, 3: 96}
_CHANNELS = (1, 3, 8, 16, 24, 32, 48, 64, 96, 128, 144, 192, 256, 384, 512, 576, 960, 1024, 2048)
_CONV_KERNELS = {1: (3, 4, 5, 7, 9, 15, 31), 2: (2, 3, 3, 3, 3, 5, 5, 7, 7, 9, 13), 3: (3, 3, 3, 5)}
_POOL_KERNELS = {1: (2, 3, 4, 5, 8), 2: (2, 2, 3, 3, 3, 4, 5, 7, 9), 3: (2, 3)}


def sweep_cases(seed: int = 0) -> list[WindowCase]:
    rng = random.Random(seed)
    return [_realistic(rng, f"sweep-{number}") for number in range(CALLS)]


def _realistic(rng: random.Random, name: str) -> WindowCase:
    """Operator, rank and plane size are drawn once, so that redrawing oversized calls does not skew their shares."""
    (op,) = rng.choices(list(_OPERATOR_ODDS), list(_OPERATOR_ODDS.values()))
    (rank,) = rng.choices((1, 2, 3), (1, 4, 1))
    side = _log_uniform(rng, 3, _LONGEST[rank])
    while True:
        case = _draw(rng, name, op, rank, side)
        spans = [(size - 1) * step + 1 for size, step in zip(case.kernel, case.dilation, strict=True)]
        fits = all(span <= length for span, length in zip(spans, case.shape[2:], strict=True))
        if not fits or math.prod(case.shape) > _MOST_ELEMENTS:
            continue
        if math.prod(case.out_shape) * case.operation.window.taps <= _MOST_TAPS:
            return case


def _draw(rng: random.Random, name: str, op: str, rank: int, side: int) -> WindowCase:
    sides = [side if rng.random() < 0.6 else _log_uniform(rng, side / 2, side * 2) for _ in range(rank)]
    channels = rng.choice(_CHANNELS) if rng.random() < 0.7 else _log_uniform(rng, 1, 2048)
    shape = (rng.choice((1, 1, 1, 2, 4, 8, 16, 32)), channels, *(min(max(3, size), _LONGEST[rank]) for size in sides))
    ones, zeros = (1,) * rank, (0,) * rank
    case = WindowCase(name, op, shape, ones, ones, zeros, ones, layouts=(rng.choice(("first", "last")),))
    if op in ADAPTIVE_POOLS:
        return replace(case, kernel=(rng.choice((1, 1, 1, 2, 3, 6, 7, 14)),) * rank)

    size = rng.choice((_CONV_KERNELS if case.is_conv else _POOL_KERNELS)[rank])
    flat_axis = rng.randrange(rank) if rank > 1 and rng.random() < 0.12 else None
    kernel = tuple(1 if axis == flat_axis else size for axis in range(rank))
    stride = min(size, rng.choice((1, 1, 1, 1, 1, 2, 2, 3, 4) if case.is_conv else (1, 1, 2, 2, 2, 3, 4)))
    dilation = rng.choice((2, 3, 4)) if op != "avg_pool" and rng.random() < 0.15 else 1
    reach = (dilation if case.is_conv else 1) * (rng.random() < 0.75)  # PyTorch pads a pool by half its taps at most
    return replace(
        case,
        kernel=kernel,
        stride=tuple(min(stride, taps) for taps in kernel),
        padding=tuple((taps - 1) // 2 * reach for taps in kernel),
        dilation=(dilation,) * rank,
        ceil_mode=not case.is_conv and rng.random() < 0.15,
        count_include_pad=op != "avg_pool" or rng.random() < 0.6,
        bias=case.is_conv and rng.random() < 0.4,
    )


def _log_uniform(rng: random.Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))
