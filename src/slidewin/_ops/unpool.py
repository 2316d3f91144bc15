"""Unpooling: values placed at flat indices in planes of zeros. Of duplicates the last wins, and -1 is skipped."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from slidewin._core import DType, Form, Layout, Shape, axis_order, with_sizes
from slidewin._core.dtypes import DTYPES, INTEGERS
from slidewin._ops import arguments as check
from slidewin._ops.base import Function, Linear

if TYPE_CHECKING:
    from torch import Tensor

    from slidewin._ops.base import Tensors


@dataclass(frozen=True, slots=True)
class Unpool(Linear):
    """Reads x and int64 indices, both of `shape`, and gives y, whose `dims` have `sizes`."""

    shape: Shape
    dtype: DType
    order: Shape
    dims: Shape
    sizes: Shape

    @property
    def out_shape(self) -> Shape:
        return with_sizes(self.shape, self.dims, self.sizes)

    def inputs(self) -> tuple[Form, ...]:
        return Form(self.dtype, self.shape, self.order), Form("int64", self.shape, self.order)

    def results(self) -> tuple[Form, ...]:
        return (Form(self.dtype, self.out_shape, self.order),)

    def check_values(self, *inputs: NDArray[np.generic] | Tensor) -> None:
        indices, plane = inputs[1], math.prod(self.sizes)
        if 0 in indices.shape:
            return
        if isinstance(indices, np.ndarray):
            lowest, highest = int(indices.min()), int(indices.max())
        else:  # in the order of memory, or PyTorch would copy them
            import torch

            in_order = indices.permute(axis_order(indices.shape, indices.stride()))
            lowest, highest = torch.stack(in_order.aminmax()).tolist()
        if lowest < -1 or highest >= plane:
            raise ValueError(
                f"indices holds {lowest if lowest < -1 else highest}, which is outside a plane of "
                f"output_size={self.sizes}; an index is -1 or below {plane} (input shape {self.shape})"
            )

    def adjoint(self) -> UnpoolGradient:
        return UnpoolGradient(self)

    def standard(self, *inputs: Tensor) -> Tensors:
        from slidewin._ops.standard import take

        x, indices = inputs
        return (take(x, self.dims, self.last_writers(indices), 0),)

    def last_writers(self, indices: Tensor) -> Tensor:
        """Returns, for each element of an unpooled plane, the position of the last index that names it, or -1."""
        import torch

        from slidewin._ops.standard import flat_planes, unflattened

        targets = flat_planes(indices, self.dims) + 1
        positions = torch.arange(targets.shape[-1], device=indices.device).expand_as(targets)
        nothing = targets.new_full((*targets.shape[:-1], math.prod(self.sizes) + 1), -1)
        return unflattened(nothing.scatter_reduce(-1, targets, positions, "amax")[..., 1:], self.dims, self.sizes)


@dataclass(frozen=True, slots=True)
class UnpoolGradient(Linear):
    """Reads dy and the indices, and gives dx."""

    unpool: Unpool

    has_cuda_kernels = False

    def inputs(self) -> tuple[Form, ...]:
        return *self.unpool.results(), self.unpool.inputs()[1]

    def results(self) -> tuple[Form, ...]:
        return self.unpool.inputs()[:1]

    def adjoint(self) -> Unpool:
        return self.unpool

    def standard(self, *inputs: Tensor) -> Tensors:
        from slidewin._ops.standard import flat_positions, in_order, take

        (dy, indices), dims = inputs, self.unpool.dims
        survives = take(self.unpool.last_writers(indices), dims, indices, -1) == flat_positions(indices, dims)
        return (in_order(take(dy, dims, indices.where(survives, -1), 0), self.unpool.order),)


def unpool(operands: Sequence[Layout], output_size: object, axes: object = None, channel_axis: object = None) -> Unpool:
    (x, indices), shape = operands, operands[0].shape
    check.dtype_among(DTYPES, x, "max_unpool")
    if indices.dtype not in INTEGERS:
        raise TypeError(f"indices has dtype {indices.dtype}, but must hold integers (input shape {shape})")
    if indices.shape != shape:
        raise ValueError(f"indices has shape {indices.shape}, but must match the input shape {shape}")
    dims = check.window_dims("output_size", output_size, axes, channel_axis, shape)
    sizes = check.positive_per_axis("output_size", output_size, len(dims), shape)
    ascending = tuple(sorted(dims))
    sizes_in_order = tuple(sizes[dims.index(dim)] for dim in ascending)
    op = Unpool(shape, x.dtype, axis_order(shape, x.strides), ascending, sizes_in_order)
    check.result_size(op.out_shape, shape, "output_size", output_size)
    return op


UNPOOL = Function(unpool, ("x", "indices"), symbolic=("output_size",))
