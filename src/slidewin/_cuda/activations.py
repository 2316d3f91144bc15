"""The fused activations and their slopes, which at a corner are PyTorch's."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _clip(z: tl.tensor, highest: tl.constexpr) -> tl.tensor:
    return tl.where(z < 0, 0, tl.where(z > highest, highest, z))


@triton.jit
def activate(z: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    if activation == "relu":
        z = tl.where(z < 0, 0, z)
    elif activation == "relu6":
        z = _clip(z, 6)
    elif activation == "hardswish":
        z = z * _clip(z + 3, 6) / 6
    elif activation == "silu":
        z = z / (1 + tl.exp(-z))
    return z


@triton.jit
def through_activation(dy: tl.tensor, z: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """The gradient of `z`, given that of its activation."""
    if activation == "relu":
        dz = tl.where(z <= 0, 0, dy)
    elif activation == "relu6":
        dz = tl.where((z <= 0) | (z >= 6), 0, dy)
    elif activation == "hardswish":
        dz = tl.where(z <= -3, 0, tl.where(z < 3, dy * (z / 3 + 0.5), dy))
    else:
        sigmoid = 1 / (1 + tl.exp(-z))
        dz = dy * sigmoid * (1 + z * (1 - sigmoid))
    return dz
