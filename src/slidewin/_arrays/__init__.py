"""The kinds of array. Each is a module with `pool`, `unpool` and `conv`, imported when first met."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from slidewin._arrays import ndarrays


def kind_of(x: Any) -> Any:
    """The module that serves `x`. A framework is touched only if the user has imported it."""
    if type(x) is np.ndarray:
        return ndarrays
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        import slidewin._arrays.tensors as tensors

        return tensors
    dask = sys.modules.get("dask.array")
    if dask is not None and isinstance(x, dask.Array):
        import slidewin._arrays.chunked as chunked

        return chunked
    return ndarrays
