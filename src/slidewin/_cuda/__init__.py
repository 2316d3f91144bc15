"""The CUDA back end, in Triton: the functions of `slidewin._core.backend.Backend`. docs/cuda.md has the design."""

from slidewin._cuda.correlation import conv
from slidewin._cuda.correlation_backward import conv_backward
from slidewin._cuda.pooling import pool, pool_backward
from slidewin._cuda.unpooling import unpool

__all__ = ["conv", "conv_backward", "pool", "pool_backward", "unpool"]
