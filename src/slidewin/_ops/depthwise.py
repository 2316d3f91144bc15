"""Depthwise convolution.

y[c, o] = activation(bias[c] + Σ_t weight[c, t] x[c // multiplier, start(o) + t dilation])
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING

from slidewin._core.dtypes import FLOATS, DType
from slidewin._core.memory import Form, Layout, axis_order, contiguous
from slidewin._core.window import Shape, Window, with_sizes
from slidewin._ops import arguments as check
from slidewin._ops.activations import ActivationName, check_activation
from slidewin._ops.base import Differentiable, Function, ParameterGradients, Runner

if TYPE_CHECKING:
    from torch import Tensor

    from slidewin._ops.base import Gradients, Tensors


@dataclass(frozen=True, slots=True)
class Depthwise(Differentiable):
    """Reads x, the weight and any bias, and gives y."""

    window: Window
    dtype: DType
    order: Shape
    """Of the axes of y, and of the gradient of x."""
    channel_dim: int
    multiplier: int = 1
    has_bias: bool = False
    activation: ActivationName | None = None

    @property
    def out_channels(self) -> int:
        return self.window.shape[self.channel_dim] * self.multiplier

    @property
    def out_shape(self) -> Shape:
        shape = self.window.out_shape
        return shape if self.multiplier == 1 else with_sizes(shape, (self.channel_dim,), (self.out_channels,))

    @property
    def weight_shape(self) -> Shape:
        return self.out_channels, 1, *[axis.size for axis in self.window.axes]

    def inputs(self) -> tuple[Form, ...]:
        x, weight = Form(self.dtype, self.window.shape, self.order), contiguous(self.dtype, self.weight_shape)
        return (x, weight, contiguous(self.dtype, (self.out_channels,))) if self.has_bias else (x, weight)

    def results(self) -> tuple[Form, ...]:
        return (Form(self.dtype, self.out_shape, self.order),)

    @property
    def has_gradient_kernel(self) -> bool:
        return True

    def gradients(self, run: Runner, needed: Sequence[bool], dy: Tensor, *saved: Tensor) -> Gradients:
        op = DepthwiseGradient(self, needed[0], needed[1], self.has_bias and needed[2])
        return op.arrange(run(op, dy, *saved))[: len(needed)]

    def standard(self, *inputs: Tensor) -> Tensors:
        import torch
        from torch.nn import functional

        from slidewin._ops.standard import widened

        x, axes = inputs[0], self.window.axes
        first = x.ndim - len(axes) - 1
        padding = [side for axis in reversed(axes) for side in (axis.before, axis.overhang)]
        padded = functional.pad(widened(x).movedim(self.channel_dim, first), padding)
        for dim, axis in enumerate(axes, first + 1):  # an axis of one output has no stride to step over the rest
            padded = padded.narrow(dim, 0, (axis.outputs - 1) * axis.stride + axis.extent)
        with nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
            y = getattr(functional, f"conv{len(axes)}d")(
                padded,
                *map(widened, inputs[1:]),
                stride=[axis.stride for axis in axes],
                dilation=[axis.dilation for axis in axes],
                groups=int(x.shape[self.channel_dim]),
            )
        if self.activation is not None:
            y = getattr(functional, self.activation)(y)
        return (y.movedim(first, self.channel_dim).to(x.dtype),)


@dataclass(frozen=True, slots=True)
class DepthwiseGradient(ParameterGradients):
    """Reads dy and the inputs of `conv`, and gives the gradients that are wanted. The weight's is contiguous."""

    conv: Depthwise
    wants_x: bool
    wants_weight: bool
    wants_bias: bool
    weight_order: Shape | None = None
    """Moves only the stride of the weight's axis of size 1, as PyTorch's channels-last gradients do."""

    def inputs(self) -> tuple[Form, ...]:
        return *self.conv.results(), *self.conv.inputs()

    def results(self) -> tuple[Form, ...]:
        x, weight = self.conv.inputs()[:2]
        forms = x, weight._replace(order=self.weight_order or weight.order), contiguous(x.dtype, weight.shape[:1])
        return tuple(compress(forms, (self.wants_x, self.wants_weight, self.wants_bias)))


def depthwise(
    operands: Sequence[Layout],
    stride: object = 1,
    padding: object = 0,
    dilation: object = 1,
    activation: object = None,
    channel_axis: object = None,
) -> Depthwise:
    (x, weight, *bias), shape = operands, operands[0].shape
    check.dtype_among(FLOATS, x, "depthwise_conv")

    def both() -> str:
        return f"weight of shape {weight.shape} and dtype {weight.dtype}, input of shape {shape} and dtype {x.dtype}"

    rank = len(weight.shape) - 2
    if not 1 <= rank <= 3 or weight.shape[1] != 1 or 0 in weight.shape[2:]:
        raise ValueError(f"weight must be (channels * multiplier, 1, *kernel), with 1 to 3 kernel axes: {both()}")
    if len(shape) - rank not in (1, 2):
        raise ValueError(f"a {rank}-D weight needs an input of {rank + 1} or {rank + 2} dimensions: {both()}")
    if weight.dtype != x.dtype:
        raise TypeError(f"weight must have the input's dtype: {both()}")
    first, last = len(shape) - rank - 1, len(shape) - 1
    channel = first if channel_axis is None else check.dimension("channel_axis", channel_axis, shape)
    if channel not in (first, last):
        raise ValueError(check.complaint("channel_axis", channel_axis, shape, f"must be {first} or -1"))
    multiplier = max(1, weight.shape[0] // max(1, shape[channel]))
    if weight.shape[0] != shape[channel] * multiplier:
        raise ValueError(f"weight's channels must be a multiple of the input's {shape[channel]}: {both()}")
    if bias and bias[0].shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {bias[0].shape}, but must be {weight.shape[:1]}: {both()}")
    if bias and bias[0].dtype != x.dtype:
        raise TypeError(f"bias has dtype {bias[0].dtype}, but must have the input's: {both()}")
    fused = check_activation(activation, shape)
    dims = tuple([dim for dim in range(first, len(shape)) if dim != channel])
    check.not_empty(shape, dims)
    label = "weight of shape ", weight.shape
    window = check.fixed_window(shape, dims, weight.shape[2:], stride, padding, dilation, False, label)
    op = Depthwise(window, x.dtype, axis_order(shape, x.strides), channel, multiplier, bool(bias), fused)
    check.result_size(op.out_shape, shape, "padding", padding)
    return op


DEPTHWISE = Function(depthwise, ("x", "weight", "bias"), follows_autocast=True)
