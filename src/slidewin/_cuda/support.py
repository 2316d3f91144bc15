"""The kernels need Triton and a GPU of NVIDIA's. Without either, CUDA tensors take standard operators."""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec

import torch


@cache
def obstacle() -> str | None:
    """Returns why the kernels cannot run in this process, if they cannot."""
    if torch.version.hip is not None:
        return "on ROCm"  # PyTorch calls those devices CUDA too, but their warps have 64 lanes
    return None if find_spec("triton") else "on CUDA, without Triton"
