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
from slidewin._core.requests import ConvRequest, PoolRequest, UnpoolRequest, resolve

_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def pool(request: PoolRequest, x: Tensor, out: Any) -> Any:
    if not (is_unobserved() and is_plain(x)):
        return detour(request, out, x)
    op = resolve(request, tuple(x.shape), DTYPE_NAMES[x.dtype])
    return pooling.run(plan_for(op, x.stride()), x, out, request.return_indices)


def unpool(request: UnpoolRequest, x: Tensor, indices: Any, out: Any) -> Any:
    if not (is_unobserved() and is_plain(x) and is_plain(indices) and indices.device == x.device):
        return detour(request, out, x, indices)
    op = resolve(request, tuple(x.shape), DTYPE_NAMES[x.dtype], tuple(indices.shape), DTYPE_NAMES[indices.dtype])
    return unpooling.run(plan_for(op, x.stride()), x, indices, out)


def conv(request: ConvRequest, x: Tensor, weight: Any, bias: Any, out: Any) -> Any:
    if not (
        is_unobserved()
        and is_plain(x)
        and is_plain(weight)
        and weight.device == (device := x.device)
        and (bias is None or (is_plain(bias) and bias.device == device))
        and not _is_any_autocast_enabled()
    ):
        return detour(request, out, x, weight, bias)
    bias_shape, bias_dtype = (None, None) if bias is None else (tuple(bias.shape), DTYPE_NAMES[bias.dtype])
    weight_shape, weight_dtype = tuple(weight.shape), DTYPE_NAMES[weight.dtype]
    op = resolve(request, tuple(x.shape), DTYPE_NAMES[x.dtype], weight_shape, weight_dtype, bias_shape, bias_dtype)
    return convolution.run(plan_for(op, x.stride()), x, weight, bias, out)
