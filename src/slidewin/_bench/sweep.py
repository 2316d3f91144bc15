"""Seeded random calls of the kinds that networks make, to find the shapes that the fixed suites miss."""

from __future__ import annotations

import math
import random

from slidewin._bench.cases import ConvCase, PoolCase, WindowCase
from slidewin._bench.cases.pool import ADAPTIVE_POOLS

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
    side = log_uniform(rng, 3, _LONGEST[rank])
    while True:
        case = _draw(rng, name, op, rank, side)
        spans = [(size - 1) * step + 1 for size, step in zip(case.kernel, case.dilation, strict=True)]
        fits = all(span <= length for span, length in zip(spans, case.shape[2:], strict=True))
        if not fits or math.prod(case.shape) > _MOST_ELEMENTS:
            continue
        if math.prod(case.out_shape) * case.operation.window.taps <= _MOST_TAPS:
            return case


def _draw(rng: random.Random, name: str, op: str, rank: int, side: int) -> WindowCase:
    sides = [side if rng.random() < 0.6 else log_uniform(rng, side / 2, side * 2) for _ in range(rank)]
    channels = rng.choice(_CHANNELS) if rng.random() < 0.7 else log_uniform(rng, 1, 2048)
    shape = (rng.choice((1, 1, 1, 2, 4, 8, 16, 32)), channels, *(min(max(3, size), _LONGEST[rank]) for size in sides))
    ones, zeros = (1,) * rank, (0,) * rank
    layouts, is_conv = (rng.choice(("first", "last")),), op == "depthwise_conv"
    if op in ADAPTIVE_POOLS:
        out_size = (rng.choice((1, 1, 1, 2, 3, 6, 7, 14)),) * rank
        return PoolCase(name, op, shape, out_size, ones, zeros, ones, layouts=layouts)

    size = rng.choice((_CONV_KERNELS if is_conv else _POOL_KERNELS)[rank])
    flat_axis = rng.randrange(rank) if rank > 1 and rng.random() < 0.12 else None
    kernel = tuple(1 if axis == flat_axis else size for axis in range(rank))
    stride = min(size, rng.choice((1, 1, 1, 1, 1, 2, 2, 3, 4) if is_conv else (1, 1, 2, 2, 2, 3, 4)))
    dilation = rng.choice((2, 3, 4)) if op != "avg_pool" and rng.random() < 0.15 else 1
    reach = (dilation if is_conv else 1) * (rng.random() < 0.75)  # PyTorch pads a pool by half its taps at most
    strides, padding = tuple(min(stride, taps) for taps in kernel), tuple((taps - 1) // 2 * reach for taps in kernel)
    window = kernel, strides, padding, (dilation,) * rank
    if is_conv:
        bias = rng.random() < 0.4
        return ConvCase(
            name,
            op,
            shape,
            *window,
            out_channels=channels,
            groups=channels,
            output_padding=zeros,
            bias=bias,
            layouts=layouts,
        )
    ceil_mode = rng.random() < 0.15
    counts_padding = op != "avg_pool" or rng.random() < 0.6
    return PoolCase(name, op, shape, *window, ceil_mode=ceil_mode, count_include_pad=counts_padding, layouts=layouts)


def log_uniform(rng: random.Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))
