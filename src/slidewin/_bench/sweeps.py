"""Seeded random calls of the kinds that networks make, to find the shapes that the fixed suites miss.

Saved results name these cases, so the order in which numbers are drawn must not change.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import NamedTuple

from slidewin._bench.case import Case, Shape, make_case

_COMMON_CALLS = 200
_CONVOLUTIONS = 60
_LAYOUTS = ("first", "last")
_MOST_ELEMENTS = 6 * 10**6
_MOST_TAPS = 10**8  # over all outputs of a call, which keeps PyTorch's slowest paths to about a second
_OPERATOR_ODDS = {"max_pool": 6, "avg_pool": 3, "adaptive_avg_pool": 2, "adaptive_max_pool": 1, "depthwise_conv": 8}
_LONGEST = {1: 50_000, 2: 2000, 3: 96}
_CHANNELS = (1, 3, 8, 16, 24, 32, 48, 64, 96, 128, 144, 192, 256, 384, 512, 576, 960, 1024, 2048)
_CONV_KERNELS = {1: (3, 4, 5, 7, 9, 15, 31), 2: (2, 3, 3, 3, 3, 5, 5, 7, 7, 9, 13), 3: (3, 3, 3, 5)}
_POOL_KERNELS = {1: (2, 3, 4, 5, 8), 2: (2, 2, 3, 3, 3, 4, 5, 7, 9), 3: (2, 3)}

_call = partial(make_case, "")


def sweep_cases(seed: int = 0) -> list[Case]:
    """Returns common pools and depthwise convolutions, and then a few calls of each other kind."""
    rng = Random(seed)
    cases = [replace(_common(rng), name=f"sweep-{number}") for number in range(_COMMON_CALLS)]
    for kind, (count, draw) in _RARER_CALLS.items():
        cases += [_bounded(rng, f"{kind}-{number}", draw) for number in range(count)]
    return cases


def _common(rng: Random) -> Case:
    """Draws operator, rank and plane size once, so that redrawing oversized calls does not skew their shares."""
    (op,) = rng.choices(list(_OPERATOR_ODDS), list(_OPERATOR_ODDS.values()))
    (rank,) = rng.choices((1, 2, 3), (1, 4, 1))
    side = _log_uniform(rng, 3, _LONGEST[rank])
    while True:
        case = _draw_common(rng, op, rank, side)
        fits = all(extent <= length for extent, length in zip(case.extents, case.shape[2:], strict=True))
        if fits and math.prod(case.shape) <= _MOST_ELEMENTS and math.prod(case.out_shape + case.window) <= _MOST_TAPS:
            return case


def _draw_common(rng: Random, op: str, rank: int, side: int) -> Case:
    sides = [side if rng.random() < 0.6 else _log_uniform(rng, side / 2, side * 2) for _ in range(rank)]
    channels = rng.choice(_CHANNELS) if rng.random() < 0.7 else _log_uniform(rng, 1, 2048)
    shape = (rng.choice((1, 1, 1, 2, 4, 8, 16, 32)), channels, *(min(max(3, size), _LONGEST[rank]) for size in sides))
    call = partial(_call, op, shape, layouts=(rng.choice(_LAYOUTS),))
    if op.startswith("adaptive"):
        return call(kernel=rng.choice((1, 1, 1, 2, 3, 6, 7, 14)))
    is_conv = op == "depthwise_conv"
    size = rng.choice((_CONV_KERNELS if is_conv else _POOL_KERNELS)[rank])
    flat_axis = rng.randrange(rank) if rank > 1 and rng.random() < 0.12 else None
    kernel = tuple(1 if axis == flat_axis else size for axis in range(rank))
    stride = rng.choice((1, 1, 1, 1, 1, 2, 2, 3, 4) if is_conv else (1, 1, 2, 2, 2, 3, 4))
    dilation = rng.choice((2, 3, 4)) if op != "avg_pool" and rng.random() < 0.15 else 1
    reach = (dilation if is_conv else 1) * (rng.random() < 0.75)  # PyTorch pads a pool by half its taps at most
    strides = tuple(min(stride, taps) for taps in kernel)
    padding = tuple((taps - 1) // 2 * reach for taps in kernel)
    call = partial(call, kernel=kernel, stride=strides, padding=padding, dilation=dilation)
    if is_conv:
        return call(bias=rng.random() < 0.4)
    return call(ceil_mode=rng.random() < 0.15, count_include_pad=op != "avg_pool" or rng.random() < 0.6)


def _bounded(rng: Random, name: str, draw: Callable[[Random], Case]) -> Case:
    while True:
        case = draw(rng)
        if max(math.prod(case.shape), math.prod(case.out_shape)) <= _MOST_ELEMENTS:
            return replace(case, name=name, layouts=(rng.choice(_LAYOUTS),))


def _shape(rng: Random, least_side: int = 4, channels: Sequence[int] = _CHANNELS, rank: int = 0) -> Shape:
    rank = rank or rng.choice((1, 2, 2, 2, 2, 3))
    side = _log_uniform(rng, least_side, max(least_side, _LONGEST[rank] // 3))
    return rng.choice((1, 1, 2, 4, 8, 16)), rng.choice(channels), *[side] * rank


def _large_stride(rng: Random) -> Case:
    stride, rank = rng.choice((4, 5, 6, 8, 8, 16)), rng.choice((1, 2, 2, 2))
    size, op = stride * rng.choice((1, 2, 2)), rng.choice(("depthwise_conv", "conv_transpose", "max_pool", "avg_pool"))
    shape = _shape(rng, 2 if op == "conv_transpose" else size, (3, 21, *_CHANNELS[2:12]), rank)
    groups = shape[1] if op == "conv_transpose" else 1
    return _call(op, shape, kernel=size, stride=stride, padding=(size - stride) // 2, groups=groups)


def _multiplier(rng: Random) -> Case:
    size, multiplier = rng.choice((3, 3, 5, 7)), rng.choice((2, 2, 3, 4, 6, 8, 16))
    shape = _shape(rng, size, _CHANNELS[:12], rng.choice((1, 2, 2, 2)))
    stride = rng.choice((1, 1, 2))
    return _call("depthwise_conv", shape, kernel=size, stride=stride, padding=size // 2, multiplier=multiplier)


def _few_channels(rng: Random) -> Case:
    size, stride = rng.choice(((2, 2), (3, 2), (3, 1), (5, 1)))
    shape = _shape(rng, 16, (2, 3, 3, 4, 5, 7), rank=2)
    return _call(rng.choice(("max_pool", "avg_pool")), shape, kernel=size, stride=stride, padding=(size - 1) // 2)


def _lp_pool(rng: Random) -> Case:
    return _call("lp_pool", _shape(rng), kernel=rng.choice((2, 3)), stride=2, p=rng.choice((1.0, 2.0, 2.0, 3.0)))


def _unpool(rng: Random) -> Case:
    shape = _shape(rng)
    return _call("max_unpool", shape, kernel=2 * shape[2])


def _batch_norm(rng: Random) -> Case:
    return _call("batch_norm", _shape(rng), training=rng.random() < 0.6)


def _group_norm(rng: Random) -> Case:
    shape = _shape(rng, channels=_CHANNELS[2:])
    return _call("group_norm", shape, num_groups=rng.choice((1, 4, 8, shape[1] // 2, shape[1])))


def _shuffle(rng: Random) -> Case:
    op, factor = rng.choice(("channel_shuffle", "pixel_shuffle", "pixel_unshuffle")), rng.choice((2, 2, 3, 4))
    batch, channels, side, _ = _shape(rng, channels=_CHANNELS[:12], rank=2)
    if op == "channel_shuffle":
        return _call(op, (batch, channels * factor, side, side), groups=factor)
    if op == "pixel_shuffle":
        return _call(op, (batch, channels * factor**2, side, side), factor=factor)
    return _call(op, (batch, channels, side * factor, side * factor), factor=factor)


_RARER_CALLS = {
    "large-stride": (24, _large_stride),
    "multiplier": (16, _multiplier),
    "few-channels": (12, _few_channels),
    "lp": (6, _lp_pool),
    "unpool": (6, _unpool),
    "batch-norm": (20, _batch_norm),
    "group-norm": (16, _group_norm),
    "shuffle": (20, _shuffle),
}
"""The sweep has so many calls of each kind, and this function draws one."""

_LEAST_FLOPS, _MOST_FLOPS = 2 * 10**6, 4 * 10**9
_SIDES = {1: (50, 50_000), 2: (7, 512), 3: (6, 96)}
_WIDTHS = (16, 24, 32, 40, 48, 58, 64, 96, 116, 128, 144, 192, 256, 320, 384, 512, 576, 960, 1024)


class _Kind(NamedTuple):
    """The arguments of a kind of convolution are drawn from these values. A repeated value is more likely."""

    windows: tuple[tuple[int, int], ...] = ((3, 1),)
    """A window is a size and a stride, the same on every axis."""
    inputs: tuple[int, ...] = _WIDTHS
    outputs: tuple[int, ...] | None = _WIDTHS
    """Inputs and outputs are the channels of one group. None gives as many outputs as inputs."""
    groups: tuple[int, ...] = (1,)
    dilations: tuple[int, ...] = (1,)
    ranks: tuple[int, ...] = (2,)
    op: str = "conv"
    sides: tuple[int, int] | None = None
    """If given, the sides lie between these, even if the window is larger."""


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


_RARER_KINDS = {
    "atrous": _Kind(inputs=(128, 256, 960, 2048), outputs=(128, 256), dilations=(12, 24, 36), sides=(20, 65)),
    "up-volume-few-outputs": _Kind(((2, 2), (3, 2), (3, 2)), (16, 32, 64), (1, 2, 4), ranks=(3,), op="conv_transpose"),
}


def conv_sweep_cases(seed: int = 0) -> list[Case]:
    """Returns dense, grouped and transposed convolutions. The kinds alternate, and so do the layouts within a kind."""
    rng = Random(seed)
    return [
        replace(_convolution(rng, _KINDS[kind]), name=f"{kind}-{number // len(_KINDS)}", layouts=(layout,))
        for number, kind, layout in zip(range(_CONVOLUTIONS), itertools.cycle(_KINDS), itertools.cycle(_LAYOUTS))
    ]


def rarer_conv_cases(seed: int = 0) -> list[Case]:
    rng = Random(seed)
    return [
        replace(_convolution(rng, kind), name=f"{name}-{number}", layouts=(layout,))
        for name, kind in _RARER_KINDS.items()
        for number, layout in enumerate(_LAYOUTS * 3)
    ]


def _convolution(rng: Random, kind: _Kind) -> Case:
    """Draws rank and window once, so that redrawing oversized calls does not skew their shares."""
    rank, (size, stride), dilation = rng.choice(kind.ranks), rng.choice(kind.windows), rng.choice(kind.dilations)
    window = {"kernel": size, "stride": stride, "dilation": dilation}
    if size > stride:
        window["padding"] = dilation * ((size - stride + 1) // 2)
    if kind.op == "conv_transpose":
        window["output_padding"] = (size - stride) % 2  # so that sizes grow by the stride
    while True:
        groups, inputs, side = (
            rng.choice(kind.groups),
            rng.choice(kind.inputs),
            _log_uniform(rng, *kind.sides or _SIDES[rank]),
        )
        sides = [side if rng.random() < 0.7 else _log_uniform(rng, side / 2, side) for _ in range(rank)]
        if min(sides) < size * dilation and not kind.sides:
            continue
        shape = (rng.choice((1, 1, 1, 2, 4, 8)), groups * inputs, *sides)
        outputs = rng.choice(kind.outputs) if kind.outputs else inputs
        case = _call(kind.op, shape, **window, out=groups * outputs, groups=groups, bias=rng.random() < 0.4)
        largest = max(map(math.prod, (case.shape, case.out_shape, case.weight_shape)))
        if _LEAST_FLOPS <= case.flops("forward") <= _MOST_FLOPS and largest <= _MOST_ELEMENTS:
            return case


def _log_uniform(rng: Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))
