"""What no kernel can beat: a copy of the same bytes, and multiply-adds at the rate of a large matrix product."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

from slidewin._bench import probes
from slidewin._bench.results import COPY
from slidewin._bench.timing import Contender
from slidewin._bench.trial import Array, Storage

_SMALL = 1 << 20  # bytes to write, below which one thread may be the quickest
_LARGE = 1 << 22  # and from which memcpy's streaming stores may repay the waking of Python's threads


def copies(total_bytes: int, device: str, threads: int) -> Iterator[Contender]:
    """Yields ways to copy into an existing buffer that read and write `total_bytes` between them."""
    size = max(1, total_bytes // 8)  # each float32 is read and written
    source, target = (buffer[:size] for buffer in _buffers(device, 1 << (size - 1).bit_length()))
    source[:], target[:] = 1, 0  # untouched pages would all be one page of zeros
    if device != "numpy":
        import torch

        yield Contender(COPY, lambda: target.copy_(source), "pytorch")
        if device == "cuda":  # copy_ is a memcpy node there, which a kernel can beat
            yield Contender(COPY, lambda: torch.neg(source, out=target), "pytorch")
            return
    arrays = np.asarray(target), np.asarray(source)
    # On tensors, PyTorch's own threads serve the sizes between the two limits.
    serial_below, threaded_from = (_LARGE, _SMALL) if device == "numpy" else (_SMALL, _LARGE)
    if threads == 1 or target.nbytes < serial_below:
        yield Contender(COPY, lambda: np.copyto(*arrays))
    if threads > 1 and target.nbytes >= threaded_from:
        yield Contender(COPY, _threaded_copy(*arrays, threads), "copy")


@cache
def multiply_rate(dtype: str, threads: int) -> float:
    """Returns the FLOP/s of NumPy's matrix product, from a new process: a BLAS reads its thread count as it loads."""
    return probes.run(probes.matrix_product, "float64" if dtype == "float64" else "float32", threads=threads)


def _threaded_copy(target: NDArray[np.float32], source: NDArray[np.float32], threads: int) -> Callable[[], None]:
    mine, *others = zip(np.array_split(target, threads), np.array_split(source, threads), strict=True)
    pool = _pool(threads - 1)

    def copy() -> None:
        futures = [pool.submit(np.copyto, *share) for share in others]
        np.copyto(*mine)
        for future in futures:
            future.result()

    return copy


@lru_cache(maxsize=2)
def _buffers(device: str, size: int) -> tuple[Array, Array]:
    storage = Storage(device, "first")
    return storage.empty((size,), "float32"), storage.empty((size,), "float32")


@cache
def _pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers)
