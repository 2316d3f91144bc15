"""Pools, unpooling and depthwise convolution: the cases that have a window."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

from slidewin._bench.cases.base import Case
from slidewin._bench.cases.text import Options, integers, joined, parse_shape
from slidewin._core.memory import contiguous
from slidewin._core.window import Shape
from slidewin._ops import pool
from slidewin._ops.conv import Conv, depthwise

FIXED_POOLS = ("max_pool", "min_pool", "avg_pool", "lp_pool")
ADAPTIVE_POOLS = ("adaptive_max_pool", "adaptive_avg_pool")
WINDOW_OPERATORS = (*FIXED_POOLS, *ADAPTIVE_POOLS, "max_unpool", "depthwise_conv")

_OPTIONS = {
    "max_pool": ("dilation", "ceil_mode", "return_indices"),
    "min_pool": ("dilation", "ceil_mode", "return_indices"),
    "avg_pool": ("dilation", "ceil_mode", "count_include_pad"),
    "lp_pool": ("dilation", "ceil_mode", "p"),
    "depthwise_conv": ("dilation", "activation"),
}
_OPERAND_OPTIONS = {"depthwise_conv": ("multiplier", "bias", "channels")}


@dataclass(frozen=True)
class WindowCase(Case):
    """`kernel` is the output size of an adaptive pool or an unpool."""

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    ceil_mode: bool = False
    return_indices: bool = False
    count_include_pad: bool = True
    p: float = 2.0
    multiplier: int = 1
    bias: bool = False
    channels: tuple[int, int] | None = None
    """The call reads only this range of the channels of `shape`."""

    @property
    def family(self) -> str:
        return "convolution" if self.is_conv else "pooling"

    @property
    def is_conv(self) -> bool:
        return self.op == "depthwise_conv"

    @property
    def slides(self) -> bool:
        """Whether stride and padding mean anything."""
        return self.op in _OPTIONS

    @property
    def is_global(self) -> bool:
        return self.op in ADAPTIVE_POOLS and max(self.kernel) == 1

    @property
    def reduction(self) -> str:
        """A pool's "max", "min", "avg" or "lp". An unpool counts as "max"."""
        return self.op.removeprefix("adaptive_").partition("_")[0]

    @property
    def in_shape(self) -> Shape:
        start, stop = self.channels or (0, self.shape[1])
        return (self.shape[0], stop - start, *self.shape[2:])

    @property
    def weight_shape(self) -> Shape:
        return (self.in_shape[1] * self.multiplier, 1, *self.kernel)

    @cached_property
    def operation(self) -> pool.Pool | Conv:
        """The checked geometry. An unpool has that of the adaptive pool with the same result shape."""
        x, window = contiguous("float32", self.in_shape).layout(), (self.stride, self.padding, self.dilation)
        if self.is_conv:
            return depthwise([x, contiguous("float32", self.weight_shape).layout()], *window, self.activation)
        if not self.slides:
            return pool.adaptive_pool([x], self.reduction, self.kernel)
        if self.reduction == "lp":
            return pool.lp_pool([x], self.p, self.kernel, *window, self.ceil_mode)
        return pool.fixed_pool([x], self.reduction, self.kernel, *window, self.ceil_mode)

    @property
    def out_shape(self) -> Shape:
        return self.operation.out_shape

    @property
    def keywords(self) -> dict[str, object]:
        """The arguments of slidewin's function, apart from the arrays."""
        if not self.slides:
            return {"output_size": self.kernel}
        size: dict[str, object] = {} if self.is_conv else {"kernel_size": self.kernel}
        return size | {name: getattr(self, name) for name in ("stride", "padding", *_OPTIONS[self.op])}

    def least_bytes(self, itemsize: int) -> tuple[int, int]:
        inputs, outputs = math.prod(self.in_shape), math.prod(self.out_shape)
        weights = math.prod(self.weight_shape) if self.is_conv else 0
        indices = 8 * (inputs if self.op == "max_unpool" else outputs * self.return_indices)
        forward = (inputs + weights + outputs) * itemsize + indices
        rereads = inputs + weights if self.op in ("depthwise_conv", "lp_pool") else 0
        return forward, forward + rereads * itemsize

    def flops(self, direction: str) -> int:
        """Two per multiply-add of a convolution, taps over padding included; none for the other operators."""
        forward = 2 * math.prod(self.out_shape) * math.prod(self.kernel) * self.is_conv
        return forward * {"forward": 1, "backward": 2, "both": 3}[direction]

    def as_2d(self) -> Self:
        return replace(
            super().as_2d(),
            kernel=(1, *self.kernel),
            stride=(1, *self.stride),
            padding=(0, *self.padding),
            dilation=(1, *self.dilation),
        )

    def __str__(self) -> str:
        words = [self.op, joined(self.shape), f"{'k' if self.slides else 'to '}{joined(self.kernel)}"]
        if self.slides:
            words += [f"s{_brief(self.stride)}", f"p{_brief(self.padding)}"]
            words += [f"d{_brief(self.dilation)}"] * (max(self.dilation) > 1)
        changed = {field.name for field in fields(self) if getattr(self, field.name) != field.default}
        return " ".join(words + [f"{name}={getattr(self, name)}" for name in _options(self.op)[1:] if name in changed])


def parse_window(name: str, op: str, shape: str, kernel: str, stride: str, padding: str, options: str) -> WindowCase:
    if not kernel:
        raise ValueError(f"a case of {op} needs --shape and --kernel")
    sizes, given = parse_shape(shape, least_rank=1), Options(op, options, _options(op))
    rank = len(sizes) - 2
    if (stride or padding) and op not in _OPTIONS:
        raise ValueError(f"{op} takes no stride or padding")

    def per_axis(what: str, text: str) -> Shape:
        values = integers(what, text)
        if len(values) not in (1, rank):
            raise ValueError(f"{what} {text!r} has {len(values)} entries, but shape {shape} has {rank} window axes")
        return values * (rank // len(values))

    case = WindowCase(
        name,
        op,
        sizes,
        per_axis("kernel", kernel),
        per_axis("stride", stride or (kernel if op in FIXED_POOLS else "1")),
        per_axis("padding", padding or "0"),
        per_axis("dilation", given.get("dilation", str, "1")),
        ceil_mode=given.flag("ceil_mode"),
        return_indices=given.flag("return_indices"),
        count_include_pad=given.flag("count_include_pad", default=True),
        p=given.get("p", float, 2.0),
        activation=given.get("activation", str, None),
        multiplier=given.get("multiplier", int, 1),
        bias=given.flag("bias"),
        channels=given.get("channels", _range, None),
    )
    if case.channels and not 0 <= case.channels[0] < case.channels[1] <= sizes[1]:
        start, stop = case.channels
        raise ValueError(f"channels={start}:{stop} is not a range within the {sizes[1]} channels of {shape}")
    if op == "max_unpool" and any(size < length for size, length in zip(case.kernel, sizes[2:], strict=True)):
        raise ValueError(f"max_unpool's output size {kernel} is smaller than its input {shape}")
    _ = case.operation  # raises if the window does not fit
    return case


def _options(op: str) -> tuple[str, ...]:
    return _OPTIONS.get(op, ()) + _OPERAND_OPTIONS.get(op, ())


def _range(text: str) -> tuple[int, int]:
    start, stop = text.split(":")
    return int(start), int(stop)


def _brief(sizes: Shape) -> str:
    return joined(sizes if len(set(sizes)) > 1 else sizes[:1])
