"""The activations that a convolution fuses, and their derivatives. At a kink, the derivative is PyTorch's."""

from __future__ import annotations

from slidewin._cpu.jit.numerics import exp
from slidewin._cpu.jit.values import Value


def activate(name: str | None, z: Value) -> Value:
    k = z.k
    if name == "relu":
        return k.maximum(0, z)
    if name == "relu6":
        return k.clamp(z, 0, 6)
    if name == "hardswish":
        return z * k.clamp(z + 3, 0, 6) * (1 / 6)
    if name == "silu":
        return z / (exp(-z) + 1)
    return z


def pull_back(name: str | None, z: Value, gradient: Value) -> Value:
    """The gradient of the activation's input `z`, from that of its output."""
    k = z.k
    if name == "relu":
        return k.select(z <= 0, 0, gradient)
    if name == "relu6":
        return k.select((z <= 0) | (z >= 6), 0, gradient)
    if name == "hardswish":
        return k.select(z <= -3, 0, k.select(z >= 3, gradient, gradient * k.multiply_add(z, 1 / 3, 0.5)))
    if name == "silu":
        sigmoid = 1 / (exp(-z) + 1)
        return gradient * sigmoid * k.multiply_add(z, 1 - sigmoid, 1)
    return gradient
