"""Convolution: dense, grouped, depthwise and transposed. With f a filter and c the channels of its group,

    y[f, o] = activation(bias[f] + Σ_c Σ_t weight[f, c, t] x[c, start(o) + t dilation])

A transposed convolution is that sum run backwards: it spreads each x[f, o] over y[c, start(o) + t dilation].
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING, NamedTuple

from slidewin._core import FLOATS, Axis, DType, Form, Layout, Shape, Window, axis_order, contiguous, with_sizes
from slidewin._ops import arguments as check
from slidewin._ops.activations import ActivationName, check_activation
from slidewin._ops.base import Dependence, Differentiable, Function, Operation, ParameterGradients, Runner, are_floats
from slidewin._ops.formulas import Formula

if TYPE_CHECKING:
    from torch import Tensor

    from slidewin._ops.base import Gradients, OutputLayouts, Tensors

DENSE_FROM, CHANNELS_LAST_DENSE_FROM = 8, 9
"""From these multipliers on, each channel of a depthwise convolution fills vectors as a dense one."""
MOST_DENSE_TAPS = 1 << 16
"""For more, the dense kernels would need too much scratch, and the depthwise ones have totals in float64."""


@dataclass(frozen=True, slots=True)
class Conv(Differentiable):
    """Reads x, the weight and any bias, and gives y."""

    window: Window
    """It slides over x or, if `transposed`, over y."""
    dtype: DType
    order: Shape
    """The axes of y, and of the gradient of x, lie in this order."""
    channel_dim: int
    groups: int
    filters: int
    """Each group has so many filters. They are the channels of y or, if `transposed`, those of x."""
    channels: int = 1
    """Each filter covers so many channels."""
    has_bias: bool = False
    activation: ActivationName | None = None
    transposed: bool = False
    sizes_vary: bool = False
    """Whether it will meet other sizes, which should share its kernels rather than each have the best."""
    is_plain_sum: bool = True
    """Whether Winograd's method is ruled out, as it is outside a network."""
    gives_means: bool = False
    """Whether a second result holds the mean of each channel of each sample of y."""

    gradient_kind = "kernel"

    @property
    def runs_depthwise(self) -> bool:
        """Whether each channel is best filtered by itself. Otherwise the work is a matrix product."""
        if self.channels > 1 or self.transposed:
            return self.channels == self.filters == 1
        dense_from = CHANNELS_LAST_DENSE_FROM if self.order[-1] == self.channel_dim else DENSE_FROM
        return self.filters < dense_from or self.window.taps > MOST_DENSE_TAPS

    @property
    def filtered_shape(self) -> Shape:
        """Returns the shape of the array that has an element for each filter and window."""
        return with_sizes(self.window.out_shape, (self.channel_dim,), (self.groups * self.filters,))

    @property
    def in_shape(self) -> Shape:
        return self.filtered_shape if self.transposed else self.window.shape

    @property
    def out_shape(self) -> Shape:
        return self.window.shape if self.transposed else self.filtered_shape

    @property
    def out_channels(self) -> int:
        return self.groups * (self.channels if self.transposed else self.filters)

    @property
    def weight_shape(self) -> Shape:
        return self.groups * self.filters, self.channels, *[axis.size for axis in self.window.axes]

    @property
    def multiply_adds(self) -> int:
        """The count includes the taps over padding."""
        return math.prod(self.filtered_shape) * self.channels * self.window.taps

    def inputs(self) -> tuple[Form, ...]:
        x, weight = Form(self.dtype, self.in_shape, self.order), contiguous(self.dtype, self.weight_shape)
        return (x, weight, contiguous(self.dtype, (self.out_channels,))) if self.has_bias else (x, weight)

    def results(self) -> tuple[Form, ...]:
        y = Form(self.dtype, self.out_shape, self.order)
        return (y, y._replace(shape=(*y.shape[:2], *[1] * len(self.window.dims)))) if self.gives_means else (y,)

    def dependence(self, dim: int) -> Dependence | None:
        parameters = 1 + self.has_bias
        if dim == self.channel_dim:
            return Dependence(Axis(self.groups, self.groups), parameters=parameters, cuts_parameters=True)
        axis = self.window.axis_along(dim)
        if (self.gives_means and dim > 0) or (self.transposed and not axis.is_identity):
            return None
        return Dependence(axis, is_batch=axis.is_identity, parameters=parameters)

    def resized(self, dim: int, axis: Axis) -> Conv:
        if dim != self.channel_dim:
            return replace(self, window=self.window.resized(dim, axis))
        channels = axis.length * self.channels
        return replace(self, window=self.window.resized(dim, Axis(channels, channels)), groups=axis.length)

    @property
    def output_layouts(self) -> OutputLayouts:
        return "same_lanes" if self.runs_depthwise else "any_lanes"

    def takes_epilogue(self, formula: Formula, dtypes: Sequence[DType]) -> bool:
        return self.activation is None and are_floats(dtypes)

    def takes_input_scale(self, scale: Layout) -> bool:
        varies_with_position = any([scale.strides[dim] for dim in self.window.dims])
        return scale.dtype == self.dtype and not (self.runs_depthwise or varies_with_position)

    def with_padding(self, before: Shape, after: Shape, value: float) -> Conv | None:
        window = self.window.with_padding(before, after) if value == 0 and not self.transposed else None
        return window and replace(self, window=window)

    def with_channel_means(self) -> Conv | None:
        has_samples = self.channel_dim == 1 and self.window.dims[0] == 2
        return replace(self, gives_means=True) if has_samples and not self.gives_means else None

    def adjoint(self) -> Conv:
        """Returns the convolution that gives the gradient of x, from that of the sums and from the weight."""
        return replace(self, has_bias=False, activation=None, transposed=not self.transposed)

    def gradients(self, run: Runner, needed: Sequence[bool], dy: Tensor, *saved: Tensor) -> Gradients:
        op = ConvGradient(self, needed[0], needed[1], self.has_bias and needed[2])
        return op.arrange(run(op, dy, *saved))[: len(needed)]

    def standard(self, *inputs: Tensor) -> Tensors:
        import torch
        from torch.nn import functional

        from slidewin._ops.standard import widened

        x, weight, *bias = map(widened, inputs)
        first = x.ndim - len(self.window.axes) - 1
        convolve = self._standard_transposed if self.transposed else self._standard_sums
        if any([type(size) is int and size == 0 for size in x.shape]):  # a traced or symbolic size may be another later
            convolve = self._standard_empty
        with nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
            y = convolve(x.movedim(self.channel_dim, first), weight)
        if bias:
            y = y + bias[0].reshape(-1, *[1] * len(self.window.axes))
        if self.activation is not None:
            y = getattr(functional, self.activation)(y)
        return (y.movedim(first, self.channel_dim).to(inputs[0].dtype),)

    def _standard_empty(self, x: Tensor, weight: Tensor) -> Tensor:
        """PyTorch's convolution refuses an x without channels, and drops an empty x from its second derivative."""
        first = x.ndim - len(self.window.axes) - 1
        return (x.sum() * weight.sum()).expand(self.out_shape).movedim(self.channel_dim, first)

    def _standard_sums(self, x: Tensor, weight: Tensor) -> Tensor:
        from torch.nn import functional

        axes = self.window.axes
        padded = functional.pad(x, [side for axis in reversed(axes) for side in (axis.before, axis.overhang)])
        for dim, axis in enumerate(axes, -len(axes)):  # an axis of one output has no stride to step over the rest
            padded = padded.narrow(dim, 0, axis.span)
        return getattr(functional, f"conv{len(axes)}d")(padded, weight, **self._standard_options())

    def _standard_transposed(self, x: Tensor, weight: Tensor) -> Tensor:
        from torch.nn import functional

        axes = self.window.axes
        y = getattr(functional, f"conv_transpose{len(axes)}d")(x, weight, **self._standard_options())
        unreached = [max(0, axis.before + axis.length - axis.span) for axis in axes]
        y = functional.pad(y, [side for count in reversed(unreached) for side in (0, count)])
        for dim, axis in enumerate(axes, -len(axes)):
            y = y.narrow(dim, axis.before, axis.length)
        return y

    def _standard_options(self) -> dict[str, object]:
        axes = self.window.axes
        strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
        return {"stride": strides, "dilation": dilations, "groups": int(self.groups)}


@dataclass(frozen=True, slots=True)
class ConvGradient(ParameterGradients):
    """Reads dy and the inputs of `conv`, and gives the gradients that are wanted."""

    conv: Conv
    wants_x: bool
    wants_weight: bool
    wants_bias: bool
    weight_order: Shape | None = None
    """The axes of the weight's gradient lie in this order. Without one it is contiguous."""

    def inputs(self) -> tuple[Form, ...]:
        return *self.conv.results(), *self.conv.inputs()

    def results(self) -> tuple[Form, ...]:
        x, weight = self.conv.inputs()[:2]
        bias = contiguous(x.dtype, (self.conv.out_channels,))
        forms = x, weight._replace(order=self.weight_order or weight.order), bias
        return tuple(compress(forms, (self.wants_x, self.wants_weight, self.wants_bias)))

    def dependence(self, dim: int) -> Dependence | None:
        return _summing_samples(self.conv, dim, 1 + self.conv.has_bias, self.wants_weight + self.wants_bias)

    def resized(self, dim: int, axis: Axis) -> ConvGradient:
        return replace(self, conv=self.conv.resized(dim, axis))

    def standard(self, *inputs: Tensor) -> Tensors:
        dy, x, weight, *bias = inputs
        conv = self.conv
        if self.wants_bias and not bias:  # the drop-in asks for this gradient without giving the bias
            conv, bias = replace(conv, has_bias=True), [weight.new_zeros(conv.out_channels)]
        needed = (self.wants_x, self.wants_weight, self.wants_bias)[: 2 + len(bias)]
        gradients = conv.standard_gradients(needed, dy, x, weight, *bias)
        return [gradient for gradient in gradients if gradient is not None]


@dataclass(frozen=True, slots=True)
class WeightGradient(Operation):
    """Reads dy and x, and gives the gradient of the weight of a convolution that has no activation."""

    conv: Conv

    def inputs(self) -> tuple[Form, ...]:
        return self.conv.results()[0], self.conv.inputs()[0]

    def results(self) -> tuple[Form, ...]:
        return self.conv.inputs()[1:2]

    @property
    def multiply_adds(self) -> int:
        return self.conv.multiply_adds

    def dependence(self, dim: int) -> Dependence | None:
        return _summing_samples(self.conv, dim, parameters=0, sums=1)

    def resized(self, dim: int, axis: Axis) -> WeightGradient:
        return WeightGradient(self.conv.resized(dim, axis))

    @property
    def output_layouts(self) -> OutputLayouts:
        return "as_planned" if self.conv.runs_depthwise else "any_dense"


def _summing_samples(conv: Conv, dim: int, parameters: int, sums: int) -> Dependence | None:
    """A convolution's gradients can be cut only along a batch."""
    forward = conv.dependence(dim)
    return forward._replace(parameters=parameters, sums=sums) if forward and forward.is_batch else None


class _Operands(NamedTuple):
    """This holds what the checks of all three functions share."""

    x: Layout
    weight: Layout
    bias: Layout | None
    channel_dim: int
    dims: Shape
    """The window slides along these dimensions."""

    @property
    def channels(self) -> int:
        return self.x.shape[self.channel_dim]

    def window(self, stride: object, padding: object, dilation: object) -> Window:
        sizes, source = self.weight.shape[2:], ("weight of shape ", self.weight.shape)
        return check.fixed_window(
            self.x.shape, self.dims, sizes, stride=stride, padding=padding, dilation=dilation, source=source
        )

    def operation(
        self, window: Window, groups: int, filters: int, padding: object, activation: object, transposed: bool = False
    ) -> Conv:
        x, weight, bias = self.x, self.weight, self.bias
        order, fused = axis_order(x.shape, x.strides), check_activation(activation, x.shape)
        op = Conv(
            window,
            x.dtype,
            order,
            self.channel_dim,
            groups=groups,
            filters=filters,
            channels=weight.shape[1],
            has_bias=bias is not None,
            activation=fused,
            transposed=transposed,
        )
        if bias is not None and bias.shape != (op.out_channels,):
            raise ValueError(f"bias has shape {bias.shape}, but must be {(op.out_channels,)}: {_both(x, weight)}")
        if bias is not None and bias.dtype != x.dtype:
            raise TypeError(f"bias has dtype {bias.dtype}, but must have the input's: {_both(x, weight)}")
        check.result_size(op.out_shape, x.shape, "padding", padding)
        return op


def _both(x: Layout, weight: Layout) -> str:
    return f"weight of shape {weight.shape} and dtype {weight.dtype}, input of shape {x.shape} and dtype {x.dtype}"


_WEIGHT_SHAPES = {
    "conv": "(out_channels, in_channels / groups, *kernel)",
    "conv_transpose": "(in_channels, out_channels / groups, *kernel)",
    "depthwise_conv": "(channels * multiplier, 1, *kernel)",
}


def _misshapen(function: str, x: Layout, weight: Layout) -> ValueError:
    return ValueError(f"weight must be {_WEIGHT_SHAPES[function]}, with 1 to 3 kernel axes: {_both(x, weight)}")


def _operands(function: str, operands: Sequence[Layout], channel_axis: object) -> _Operands:
    (x, weight, *bias), shape = operands, operands[0].shape
    check.dtype_among(FLOATS, x, function)
    rank = len(weight.shape) - 2
    if not 1 <= rank <= 3 or 0 in weight.shape[1:]:
        raise _misshapen(function, x, weight)
    if len(shape) - rank not in (1, 2):
        raise ValueError(f"a {rank}-D weight needs an input of {rank + 1} or {rank + 2} dimensions: {_both(x, weight)}")
    if weight.dtype != x.dtype:
        raise TypeError(f"weight must have the input's dtype: {_both(x, weight)}")
    first, last = len(shape) - rank - 1, len(shape) - 1
    channel = first if channel_axis is None else check.dimension("channel_axis", channel_axis, shape)
    if channel not in (first, last):
        raise ValueError(check.complaint("channel_axis", channel_axis, shape, f"must be {first} or -1"))
    dims = tuple([dim for dim in range(first, len(shape)) if dim != channel])
    check.not_empty(shape, dims)
    return _Operands(x, weight, bias[0] if bias else None, channel, dims)


def depthwise(
    operands: Sequence[Layout],
    stride: object = 1,
    padding: object = 0,
    dilation: object = 1,
    activation: object = None,
    channel_axis: object = None,
) -> Conv:
    given = _operands("depthwise_conv", operands, channel_axis)
    x, weight, channels = given.x, given.weight, given.channels
    if weight.shape[1] != 1:
        raise _misshapen("depthwise_conv", x, weight)
    multiplier = max(1, weight.shape[0] // max(1, channels))
    if weight.shape[0] != channels * multiplier:
        raise ValueError(f"weight's channels must be a multiple of the input's {channels}: {_both(x, weight)}")
    return given.operation(given.window(stride, padding, dilation), channels, multiplier, padding, activation)


def conv(
    operands: Sequence[Layout],
    stride: object = 1,
    padding: object = 0,
    dilation: object = 1,
    groups: object = 1,
    activation: object = None,
    channel_axis: object = None,
) -> Conv:
    given = _operands("conv", operands, channel_axis)
    count, filters = _groups(given, groups)
    if given.weight.shape[1] * count != given.channels:
        raise ValueError(
            f"with groups={count}, axis 1 of weight must have {given.channels // count} of the input's "
            f"{given.channels} channels: {_both(given.x, given.weight)}"
        )
    strides = check.positive_per_axis("stride", stride, len(given.dims), given.x.shape)  # which refuses None
    window = given.window(strides, padding, dilation)
    return given.operation(window, count, filters, padding, activation)


def conv_transpose(
    operands: Sequence[Layout],
    stride: object = 1,
    padding: object = 0,
    output_padding: object = 0,
    groups: object = 1,
    dilation: object = 1,
    activation: object = None,
    channel_axis: object = None,
) -> Conv:
    given = _operands("conv_transpose", operands, channel_axis)
    x, weight = given.x, given.weight
    if weight.shape[0] != given.channels:
        raise ValueError(f"axis 0 of weight must have the input's {given.channels} channels: {_both(x, weight)}")
    count, filters = _groups(given, groups)
    axes = check.transposed_axes(x.shape, given.dims, weight.shape, stride, padding, output_padding, dilation)
    sizes = count * weight.shape[1], *[axis.length for axis in axes]
    window = Window(with_sizes(x.shape, (given.channel_dim, *given.dims), sizes), given.dims, axes)
    check.result_size(window.shape, x.shape, "stride", stride)
    return given.operation(window, count, filters, padding, activation, transposed=True)


def _groups(given: _Operands, groups: object) -> tuple[int, int]:
    """Returns the number of groups, and the filters in each."""
    count, filters = check.group_count("groups", groups, given.channels, given.x.shape), given.weight.shape[0]
    if filters == 0 or filters % count:
        problem = f"must be a positive multiple of groups={count}"
        raise ValueError(f"axis 0 of weight {problem}: {_both(given.x, given.weight)}")
    return count, filters // count


_OPERANDS = ("x", "weight", "bias")
CONV = Function(conv, _OPERANDS, follows_autocast=True, on_cuda=False)
CONV_TRANSPOSE = Function(conv_transpose, _OPERANDS, follows_autocast=True, on_cuda=False)
