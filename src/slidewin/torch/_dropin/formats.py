"""The order in which PyTorch lays out a result's axes."""

from __future__ import annotations

import torch
from torch import Tensor

from slidewin._core import Shape


def order(ndim: int, channels_last: bool) -> Shape:
    return (0, *range(2, ndim), 1) if channels_last else tuple(range(ndim))


def looks_channels_last(x: Tensor) -> bool:
    """Returns PyTorch's guess from strides alone, which settles the cases that axes of size 1 leave open."""
    if x.ndim not in (4, 5) or x.stride(1) == 0:
        return False
    covered = 0
    for dim in reversed(order(x.ndim, True)):
        if x.stride(dim) < covered or (dim == 0 and covered == x.stride(1)):
            return False
        covered = x.stride(dim) * x.shape[dim]
    return True


def is_dense(x: Tensor, channels_last: bool | None = None) -> bool:
    """Whether it is contiguous in that format, or else in either. Axes of size 1 do not count."""
    if channels_last is None:
        return is_dense(x, False) or is_dense(x, True)
    if not channels_last:
        return x.is_contiguous()
    return x.is_contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d)


def is_only_channels_last(x: Tensor) -> bool:
    """Whether batch norm reads a dense tensor as channels-last. One that fits both formats is channels-first."""
    return is_dense(x, channels_last=True) and not x.is_contiguous()


def convolution_settings() -> tuple[bool, ...]:
    """Returns what PyTorch's choice of implementation, and so a result's format, depends on besides the arguments."""
    return (
        torch._C._get_mkldnn_enabled(),
        torch._C._get_nnpack_enabled(),
        torch._C._get_cudnn_enabled(),
        torch.get_num_threads() > 1,
    )
