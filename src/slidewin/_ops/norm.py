"""Batch norm and group norm.

    y = activation((x - mean) / sqrt(variance + eps) * weight[c] + bias[c])

Batch norm has a mean and a variance for each channel, and group norm for each sample and group of channels.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING, Self

from slidewin._core import FLOATS, ITEMSIZE, DType, Form, Layout, Shape, axis_order, contiguous
from slidewin._core.memory import may_overlap_itself
from slidewin._ops import arguments as check
from slidewin._ops.activations import ACTIVATION_NAMES, ActivationName, check_activation
from slidewin._ops.base import Differentiable, Operand, ParameterGradients, Runner, with_optional_operands
from slidewin._ops.formulas import Formula

if TYPE_CHECKING:
    from torch import Tensor

    from slidewin._ops.base import Gradients, Tensors


@dataclass(frozen=True, slots=True)
class Norm(Differentiable):
    """Reads x, and any of: the running mean and variance, the weight, the bias.

    Gives y, and any of: the mean and the inverse deviation that it used, the new running mean and variance.
    """

    shape: Shape
    dtype: DType
    order: Shape
    channel_dim: int
    groups: int
    per_sample: bool
    """Whether each index of axis 0 has statistics of its own."""
    parameter_dtype: DType
    has_weight: bool
    has_bias: bool
    eps: float
    activation: ActivationName | None = None
    has_running: bool = False
    training: bool = True
    """Whether the statistics are those of x, and not the running ones."""
    momentum: float = 0.0
    statistics_dtype: DType | None = None
    """If given, the mean and the inverse deviation are among the results, in this type."""

    gradient_kind = "kernel"

    @property
    def channels(self) -> int:
        return self.shape[self.channel_dim]

    @property
    def samples(self) -> int:
        return self.shape[0] if self.per_sample else 1

    @property
    def position_dims(self) -> Shape:
        """Returns the axes along which one channel shares its statistics."""
        return self._summed_dims(len(self.shape))

    def _summed_dims(self, ndim: int) -> Shape:
        return tuple([dim for dim in range(1 if self.per_sample else 0, ndim) if dim != self.channel_dim])

    @property
    def positions(self) -> int:
        return math.prod([self.shape[dim] for dim in self.position_dims])

    @property
    def updated(self) -> tuple[int, ...]:
        return (1, 2) if self.has_running and self.training and 0 not in self.shape else ()

    def parameter(self) -> Form:
        return contiguous(self.parameter_dtype, (self.channels,))

    def statistics(self) -> tuple[Form, ...]:
        if self.statistics_dtype is None:
            return ()
        shape = (self.samples, self.groups) if self.per_sample else (self.groups,)
        return (contiguous(self.statistics_dtype, shape),) * 2

    def _affine(self, per_input: Sequence[Operand]) -> Sequence[Operand]:
        """Picks the entries of the weight and the bias, as far as there are any."""
        return per_input[3:] if self.has_running else per_input[1:]

    def inputs(self) -> tuple[Form, ...]:
        parameters = 2 * self.has_running + self.has_weight + self.has_bias
        return Form(self.dtype, self.shape, self.order), *[self.parameter()] * parameters

    def results(self) -> tuple[Form, ...]:
        return Form(self.dtype, self.shape, self.order), *self.statistics(), *[self.parameter()] * len(self.updated)

    def takes_epilogue(self, formula: Formula, dtypes: Sequence[DType]) -> bool:
        return self.activation is None and formula in ACTIVATION_NAMES and list(dtypes) == [self.dtype]

    def for_training(self) -> Self:
        return replace(self, statistics_dtype="float64")

    def saved(self, inputs: Sequence[Operand], results: Sequence[Operand]) -> Sequence[Operand]:
        return inputs[0], *results[1:3], *self._affine(inputs)

    def gradients(self, run: Runner, needed: Sequence[bool], dy: Tensor, *saved: Tensor) -> Gradients:
        wants_weight = self.has_weight and self._affine(needed)[0]
        op = NormGradient(self, needed[0], wants_weight, self.has_bias and needed[-1])
        dx, *parameters = op.arrange(run(op, dy, *saved))
        return dx, *[None] * (2 * self.has_running), *compress(parameters, (self.has_weight, self.has_bias))

    def standard(self, *inputs: Tensor) -> Tensors:
        x, parameters = self._grouped(inputs[0]), self._affine(inputs)
        if not self.training:
            mean, variance = (self._along_channels(running) for running in inputs[1:3])
            return (self._normalised(x, mean, (variance + self.eps).rsqrt(), parameters),)
        mean, variance = self._moments(x)
        y = self._normalised(x, mean, (variance + self.eps).rsqrt(), parameters)
        if not self.updated:
            return (y,)
        found = mean, variance * self.positions / (self.positions - 1)
        return y, *(
            (old.double() * (1 - self.momentum) + new.detach().flatten() * self.momentum).to(old.dtype)
            for old, new in zip(inputs[1:3], found, strict=True)
        )

    def standard_gradients(self, needed: Sequence[bool], dy: Tensor, *saved: Tensor) -> Gradients:
        from slidewin._ops.standard import gradients_of

        def forward(x: Tensor, *parameters: Tensor) -> Tensor:
            if self.training:
                return replace(self, has_running=False).standard(x, *parameters)[0]
            mean, inverse_deviation = map(self._along_channels, saved[1:3])
            return self._normalised(self._grouped(x), mean, inverse_deviation, parameters)

        dx, *others = gradients_of(forward, [saved[0], *saved[3:]], [needed[0], *self._affine(needed)], dy)
        return dx, *[None] * (2 * self.has_running), *others

    def _grouped(self, x: Tensor) -> Tensor:
        """Returns x in float64, with the channels as two axes: the group, and the place in it."""
        return x.double().unflatten(self.channel_dim, (self.groups, self.channels // max(1, self.groups)))

    def _along_channels(self, parameter: Tensor) -> Tensor:
        later = len(self.shape) - 1 - self.channel_dim
        return self._grouped(parameter.reshape(*[1] * self.channel_dim, self.channels, *[1] * later))

    def _moments(self, grouped: Tensor) -> tuple[Tensor, Tensor]:
        dims = self._summed_dims(grouped.ndim)
        mean = grouped.mean(dims, keepdim=True)
        return mean, (grouped - mean).square().mean(dims, keepdim=True)

    def _normalised(self, grouped: Tensor, mean: Tensor, inverse_deviation: Tensor, parameters: Tensors) -> Tensor:
        import torch

        y = (grouped - mean) * inverse_deviation
        if self.has_weight:
            y = y * self._along_channels(parameters[0])
        if self.has_bias:
            y = y + self._along_channels(parameters[-1])
        if self.activation is not None:
            y = getattr(torch.nn.functional, self.activation)(y)
        return y.flatten(self.channel_dim, self.channel_dim + 1).to(getattr(torch, self.dtype))


@dataclass(frozen=True, slots=True)
class NormGradient(ParameterGradients):
    """Reads dy and what `norm` saves, and gives the gradients that are wanted."""

    norm: Norm
    wants_x: bool
    wants_weight: bool
    wants_bias: bool
    from_variance: bool = False
    """Whether the running variance stands in the place of the inverse deviation."""

    def inputs(self) -> tuple[Form, ...]:
        results = self.norm.results()
        return results[0], *self.norm.saved(self.norm.inputs(), results)

    def results(self) -> tuple[Form, ...]:
        forms = self.norm.inputs()[0], self.norm.parameter(), self.norm.parameter()
        return tuple(compress(forms, (self.wants_x, self.wants_weight, self.wants_bias)))


def batch_norm(
    operands: Mapping[str, Layout],
    training: object,
    momentum: object,
    eps: object,
    activation: object = None,
    channel_axis: object = None,
) -> Norm:
    op = _norm("batch_norm", operands, eps, activation, channel_axis)
    is_training, has_running = check.flag("training", training, op.shape), "running_mean" in operands
    if has_running != ("running_var" in operands):
        raise ValueError(f"running_mean and running_var must be given together (input shape {op.shape})")
    if not (has_running or is_training):
        raise ValueError(f"running_mean and running_var are needed unless training=True (input shape {op.shape})")
    if is_training and op.positions == 1:
        raise ValueError(f"training needs more than one value per channel (input shape {op.shape})")
    op = replace(op, has_running=has_running, training=is_training)
    if not op.updated:
        return op
    for name in _RUNNING:
        if may_overlap_itself(operands[name].shape, operands[name].strides, ITEMSIZE[op.parameter_dtype]):
            raise ValueError(f"{name} is to be updated, but has elements that share memory (input shape {op.shape})")
    return replace(op, momentum=check.real("momentum", momentum, op.shape))


def group_norm(
    operands: Mapping[str, Layout],
    num_groups: object,
    eps: object,
    activation: object = None,
    channel_axis: object = None,
) -> Norm:
    op = _norm("group_norm", operands, eps, activation, channel_axis)
    groups = check.group_count("num_groups", num_groups, op.channels, op.shape)
    return replace(op, groups=groups, per_sample=op.channel_dim != 0)


def _norm(function: str, operands: Mapping[str, Layout], eps: object, activation: object, channel_axis: object) -> Norm:
    """Checks what both norms share, and returns one that has the statistics of each channel."""
    x, *parameters = operands.values()
    shape = x.shape
    check.dtype_among(FLOATS, x, function)
    channel = check.channel_dimension(channel_axis, shape)
    dtype = parameters[0].dtype if parameters else x.dtype
    for name, parameter in list(operands.items())[1:]:
        if parameter.shape != (shape[channel],):
            problem = f"has shape {parameter.shape}, but x has {shape[channel]} channels along axis {channel}"
            raise ValueError(f"{name} {problem} (input shape {shape})")
        if parameter.dtype != dtype or not (dtype == x.dtype or (dtype == "float32" and ITEMSIZE[x.dtype] == 2)):
            raise TypeError(
                f"{name} has dtype {parameter.dtype} and x has {x.dtype}, but the parameters must all have the dtype "
                f"of x, or all be float32 beside a 16-bit x (input shape {shape})"
            )
    return Norm(
        shape,
        x.dtype,
        axis_order(shape, x.strides),
        channel,
        groups=shape[channel],
        per_sample=False,
        parameter_dtype=dtype,
        has_weight="weight" in operands,
        has_bias="bias" in operands,
        eps=check.real("eps", eps, shape, least=0),
        activation=check_activation(activation, shape),
    )


_RUNNING = ("running_mean", "running_var")

BATCH_NORM = with_optional_operands(batch_norm, (*_RUNNING, "weight", "bias"), constants=_RUNNING, on_cuda=False)
GROUP_NORM = with_optional_operands(group_norm, ("weight", "bias"), on_cuda=False)
