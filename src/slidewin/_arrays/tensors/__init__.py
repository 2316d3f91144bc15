"""PyTorch tensors, on the CPU or a CUDA device.

A call on plain tensors goes straight to its operation's `run`. Any other takes the `detour`, which ends there too
unless PyTorch has to see every step.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from slidewin._arrays.tensors import convolution, pooling, unpooling
from slidewin._arrays.tensors.detour import detour
from slidewin._arrays.tensors.kinds import DTYPE_NAMES, is_plain, is_unobserved
from slidewin._arrays.tensors.results import plan_for
from slidewin._core.requests import ConvRequest, PoolRequest, UnpoolRequest, by_request, resolve

_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def pool(request: PoolRequest, x: Tensor, out: Any) -> Any:
    if not (is_unobserved() and is_plain(x)):
        return detour(request, out, x)
    return pooling.run(_plan(request, x.stride(), x.shape, x.dtype), x, out, request.return_indices)


def unpool(request: UnpoolRequest, x: Tensor, indices: Any, out: Any) -> Any:
    if not (is_unobserved() and is_plain(x) and is_plain(indices) and _share_device(x, indices)):
        return detour(request, out, x, indices)
    return unpooling.run(_plan(request, x.stride(), x.shape, x.dtype, indices.shape, indices.dtype), x, indices, out)


def conv(request: ConvRequest, x: Tensor, weight: Any, bias: Any, out: Any) -> Any:
    if not (
        is_unobserved()
        and is_plain(x)
        and is_plain(weight)
        and _share_device(x, weight)
        and (bias is None or (is_plain(bias) and _share_device(x, bias)))
        and not _is_any_autocast_enabled()
    ):
        return detour(request, out, x, weight, bias)
    bias_shape, bias_dtype = (None, None) if bias is None else (bias.shape, bias.dtype)
    plan = _plan(request, x.stride(), x.shape, x.dtype, weight.shape, weight.dtype, bias_shape, bias_dtype)
    return convolution.run(plan, x, weight, bias, out)


def _share_device(a: Tensor, b: Tensor) -> bool:
    return (a.is_cpu and b.is_cpu) or a.device == b.device


@by_request
def _plan(request: Any, strides: tuple[int, ...], *shapes_and_dtypes: Any) -> Any:
    arrays = [tuple(item) if isinstance(item, torch.Size) else DTYPE_NAMES.get(item) for item in shapes_and_dtypes]
    return plan_for(resolve(request, *arrays), strides)
