"""Convolutions: depthwise, dense, grouped and transposed."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from slidewin._bench.cases.text import Options, brief, parse_shape, per_axis
from slidewin._bench.cases.window import WindowCase
from slidewin._core import Shape, contiguous
from slidewin._ops.conv import Conv, conv, conv_transpose

_OPTIONS = {
    "depthwise_conv": ("dilation", "activation", "multiplier", "bias", "channels"),
    "conv": ("out", "groups", "dilation", "activation", "bias", "channels"),
    "conv_transpose": ("out", "groups", "dilation", "output_padding", "activation", "bias", "channels"),
}
CONVOLUTIONS = tuple(_OPTIONS)


@dataclass(frozen=True)
class ConvCase(WindowCase):
    """A depthwise one has a group for each input channel."""

    out_channels: int
    groups: int
    output_padding: Shape
    """Zeros, unless it is transposed."""
    bias: bool = False
    channels: tuple[int, int] | None = None
    """The call reads only this range of the channels of `shape`."""

    @property
    def family(self) -> str:
        return "convolution"

    @property
    def transposed(self) -> bool:
        return self.op == "conv_transpose"

    @property
    def in_shape(self) -> Shape:
        start, stop = self.channels or (0, self.shape[1])
        return (self.shape[0], stop - start, *self.shape[2:])

    @property
    def inputs_per_group(self) -> int:
        return self.in_shape[1] // self.groups

    @property
    def outputs_per_group(self) -> int:
        return self.out_channels // self.groups

    @property
    def weight_shape(self) -> Shape:
        if self.transposed:
            return (self.in_shape[1], self.outputs_per_group, *self.kernel)
        return (self.out_channels, self.inputs_per_group, *self.kernel)

    @cached_property
    def operation(self) -> Conv:
        operands = [contiguous("float32", shape).layout() for shape in (self.in_shape, self.weight_shape)]
        describe = conv_transpose if self.transposed else conv
        return describe(operands, **self.keywords | {"groups": self.groups})

    @property
    def keywords(self) -> dict[str, object]:
        names = ["stride", "padding", "dilation", "activation"]
        names += [name for name in ("groups", "output_padding") if name in _OPTIONS[self.op]]
        return {name: getattr(self, name) for name in names}

    def least_bytes(self, itemsize: int) -> tuple[int, int]:
        """Forward reads x and the weight and writes y; backward reads those two and dy, and writes their gradients."""
        operands, outputs = math.prod(self.in_shape) + math.prod(self.weight_shape), math.prod(self.out_shape)
        return (operands + outputs) * itemsize, (2 * operands + outputs) * itemsize

    def flops(self, direction: str) -> int:
        """Two per multiply-add, taps over padding included. Each of the two gradients has as many as the result."""
        return 2 * self.operation.multiply_adds * {"forward": 1, "backward": 2, "both": 3}[direction]

    def as_2d(self) -> Self:
        return replace(super().as_2d(), output_padding=(0, *self.output_padding))

    def __str__(self) -> str:
        unusual = {
            "out": self.out_channels,
            "groups": self.groups > 1 and self.groups,
            "multiplier": self.outputs_per_group > 1 and self.outputs_per_group,
            "output_padding": any(self.output_padding) and brief(self.output_padding),
            "activation": self.activation,
            "bias": self.bias,
            "channels": self.channels,
        }
        options = [f"{name}={unusual[name]}" for name in _OPTIONS[self.op] if unusual.get(name)]
        return " ".join([super().__str__(), *options])


def parse_conv(name: str, op: str, shape: str, kernel: str, stride: str, padding: str, options: str) -> ConvCase:
    sizes, given = parse_shape(shape, least_rank=1), Options(op, options, _OPTIONS[op])
    channels = given.get("channels", _range, None)
    start, stop = channels or (0, sizes[1])
    if not 0 <= start < stop <= sizes[1]:
        raise ValueError(f"channels={start}:{stop} is not a range within the {sizes[1]} channels of {shape}")
    inputs = stop - start
    if op == "depthwise_conv":
        groups, outputs = inputs, inputs * given.count("multiplier", default=1)
    else:
        groups, outputs = given.count("groups", default=1), given.count("out", default=inputs)
    if inputs % groups or outputs % groups:
        raise ValueError(f"groups={groups} does not divide both the {inputs} input channels and out={outputs}")
    return ConvCase(
        name,
        op,
        sizes,
        per_axis("kernel", kernel, sizes),
        per_axis("stride", stride or "1", sizes),
        per_axis("padding", padding or "0", sizes),
        per_axis("dilation", given.get("dilation", str, "1"), sizes),
        out_channels=outputs,
        groups=groups,
        output_padding=per_axis("output_padding", given.get("output_padding", str, "0"), sizes),
        activation=given.get("activation", str, None),
        bias=given.flag("bias"),
        channels=channels,
    )


def _range(text: str) -> tuple[int, int]:
    start, stop = text.split(":")
    return int(start), int(stop)
