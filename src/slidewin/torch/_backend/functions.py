"""Functions that we put into a training graph. Each has a rule, and runs as written here only if that declines."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def scale_and_shift(inverse_deviation: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns a batch norm's scale and shift as new tensors, so that the backward pass does not need the bias."""
    zeros = torch.zeros_like(inverse_deviation)
    return inverse_deviation * (1 if weight is None else weight), zeros if bias is None else zeros + bias


def folded_scale_and_shift(
    weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Returns the scale and the shift for which `x * scale + shift` is a batch norm in eval mode."""
    wide = torch.promote_types(mean.dtype, torch.float32)
    scale, shift = scale_and_shift(torch.rsqrt(variance.to(wide) + eps), weight, bias)
    return scale, shift - mean * scale


def normalised(x: Tensor, mean: Tensor | None, scale: Tensor, shift: Tensor) -> Tensor:
    """Returns a batch norm's result."""
    shape = -1, *[1] * (x.ndim - 2)
    centred = x if mean is None else x - mean.view(shape)
    return torch.addcmul(shift.view(shape), centred, scale.view(shape), out=torch.empty_like(x))


def max_pool_backward(pool: str, dy: Tensor, x: Tensor, *options: object) -> Tensor:
    """Returns the gradient of the operator of this name, without being given its indices."""
    _, indices = getattr(torch.ops.aten, pool)(x, *options)
    own_options = () if pool.startswith("adaptive") else options
    return getattr(torch.ops.aten, f"{pool}_backward")(dy, x, *own_options, indices)


def in_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Returns a dense copy, whose axes lie in this order from the outermost on."""
    return torch.empty_permuted(tensor.shape, tuple(order), dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def batched_product(a: Tensor, b: Tensor) -> Tensor:
    """The two have the same batch, along any number of axes."""
    return torch.matmul(a, b).contiguous()
