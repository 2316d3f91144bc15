"""Seeded random calls of the kinds that networks make, to find the shapes that the fixed suites miss."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from slidewin._bench.cases import Case, ConvCase, PoolCase, WindowCase, parse_case
from slidewin._bench.cases.pool import ADAPTIVE_POOLS
from slidewin._bench.cases.shuffle import SHUFFLES
from slidewin._bench.cases.text import joined
from slidewin._core import Shape

CALLS = 200

_MOST_ELEMENTS = 6 * 10**6
_MOST_TAPS = 10**8  # over all outputs of a call, which keeps PyTorch's slowest paths to about a second
_OPERATOR_ODDS = {"max_pool": 6, "avg_pool": 3, "adaptive_avg_pool": 2, "adaptive_max_pool": 1, "depthwise_conv": 8}
_LONGEST = {1: 50_000, 2: 2000, 3: 96}
_CHANNELS = (1, 3, 8, 16, 24, 32, 48, 64, 96, 128, 144, 192, 256, 384, 512, 576, 960, 1024, 2048)
_CONV_KERNELS = {1: (3, 4, 5, 7, 9, 15, 31), 2: (2, 3, 3, 3, 3, 5, 5, 7, 7, 9, 13), 3: (3, 3, 3, 5)}
_POOL_KERNELS = {1: (2, 3, 4, 5, 8), 2: (2, 2, 3, 3, 3, 4, 5, 7, 9), 3: (2, 3)}


class Call(NamedTuple):
    """As on the command line, where an empty text is the default."""

    op: str
    shape: Shape
    kernel: int | str = ""
    stride: int | str = ""
    padding: int | str = ""
    options: str = ""


def sweep_cases(seed: int = 0) -> list[Case]:
    """Common pools and depthwise convolutions, and then a few calls of each other kind."""
    rng = random.Random(seed)
    cases: list[Case] = [_realistic(rng, f"sweep-{number}") for number in range(CALLS)]
    for kind, (count, draw) in _KINDS.items():
        cases += [_bounded(rng, f"{kind}-{number}", draw) for number in range(count)]
    return cases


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


def _bounded(rng: random.Random, name: str, draw: Callable[[random.Random], Call]) -> Case:
    while True:
        op, shape, kernel, stride, padding, options = draw(rng)
        if math.prod(shape) <= _MOST_ELEMENTS:
            case = parse_case(name, op, joined(shape), str(kernel), str(stride), str(padding), options)
            if math.prod(case.out_shape) <= _MOST_ELEMENTS:
                return replace(case, layouts=(rng.choice(("first", "last")),))


def _shape(rng: random.Random, least_side: int = 4, channels: Sequence[int] = _CHANNELS, rank: int = 0) -> Shape:
    rank = rank or rng.choice((1, 2, 2, 2, 2, 3))
    side = log_uniform(rng, least_side, max(least_side, _LONGEST[rank] // 3))
    return rng.choice((1, 1, 2, 4, 8, 16)), rng.choice(channels), *[side] * rank


def _large_stride(rng: random.Random) -> Call:
    stride, rank = rng.choice((4, 5, 6, 8, 8, 16)), rng.choice((1, 2, 2, 2))
    size, op = stride * rng.choice((1, 2, 2)), rng.choice(("depthwise_conv", "conv_transpose", "max_pool", "avg_pool"))
    shape = _shape(rng, 2 if op == "conv_transpose" else size, (3, 21, *_CHANNELS[2:12]), rank)
    options = f"out={shape[1]} groups={shape[1]}" if op == "conv_transpose" else ""
    return Call(op, shape, size, stride, (size - stride) // 2, options)


def _multiplier(rng: random.Random) -> Call:
    size, multiplier = rng.choice((3, 3, 5, 7)), rng.choice((2, 2, 3, 4, 6, 8, 16))
    shape = _shape(rng, size, _CHANNELS[:12], rng.choice((1, 2, 2, 2)))
    return Call("depthwise_conv", shape, size, rng.choice((1, 1, 2)), size // 2, f"multiplier={multiplier}")


def _few_channels(rng: random.Random) -> Call:
    size, stride = rng.choice(((2, 2), (3, 2), (3, 1), (5, 1)))
    shape = _shape(rng, 16, (2, 3, 3, 4, 5, 7), rank=2)
    return Call(rng.choice(("max_pool", "avg_pool")), shape, size, stride, (size - 1) // 2)


def _lp_pool(rng: random.Random) -> Call:
    return Call("lp_pool", _shape(rng), rng.choice((2, 3)), 2, options=f"p={rng.choice((1, 2, 2, 3))}")


def _unpool(rng: random.Random) -> Call:
    shape = _shape(rng)
    return Call("max_unpool", shape, 2 * shape[2])


def _batch_norm(rng: random.Random) -> Call:
    return Call("batch_norm", _shape(rng), options=f"training={rng.random() < 0.6}")


def _group_norm(rng: random.Random) -> Call:
    shape = _shape(rng, channels=_CHANNELS[2:])
    return Call("group_norm", shape, options=f"num_groups={rng.choice((1, 4, 8, shape[1] // 2, shape[1]))}")


def _shuffle(rng: random.Random) -> Call:
    op, factor = rng.choice(SHUFFLES), rng.choice((2, 2, 3, 4))
    batch, channels, side, _ = _shape(rng, channels=_CHANNELS[:12], rank=2)
    if op == "channel_shuffle":
        return Call(op, (batch, channels * factor, side, side), options=f"groups={factor}")
    if op == "pixel_shuffle":
        return Call(op, (batch, channels * factor**2, side, side), options=f"factor={factor}")
    return Call(op, (batch, channels, side * factor, side * factor), options=f"factor={factor}")


_KINDS = {
    "large-stride": (24, _large_stride),
    "multiplier": (16, _multiplier),
    "few-channels": (12, _few_channels),
    "lp": (6, _lp_pool),
    "unpool": (6, _unpool),
    "batch-norm": (20, _batch_norm),
    "group-norm": (16, _group_norm),
    "shuffle": (20, _shuffle),
}
"""How many there are of each, and what draws one."""


def log_uniform(rng: random.Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))
