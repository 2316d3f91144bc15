"""Pooling, convolution, norms and shuffles at the speed of memory, for NumPy, PyTorch and Dask."""

from slidewin._api import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    batch_norm,
    channel_shuffle,
    conv,
    conv_transpose,
    depthwise_conv,
    group_norm,
    lp_pool,
    max_pool,
    max_unpool,
    min_pool,
    pixel_shuffle,
    pixel_unshuffle,
    sum_pool,
)
from slidewin._core.reuse import get_reuse_limit, release_memory, set_reuse_limit
from slidewin._core.version import __version__ as __version__
from slidewin._runtime.threads import get_num_threads, set_num_threads

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "batch_norm",
    "channel_shuffle",
    "conv",
    "conv_transpose",
    "depthwise_conv",
    "get_num_threads",
    "get_reuse_limit",
    "group_norm",
    "lp_pool",
    "max_pool",
    "max_unpool",
    "min_pool",
    "pixel_shuffle",
    "pixel_unshuffle",
    "release_memory",
    "set_num_threads",
    "set_reuse_limit",
    "sum_pool",
]
