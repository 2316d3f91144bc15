"""A case made concrete: its operands in one layout and dtype, as NumPy arrays or as tensors on a device."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from slidewin._bench.case import Case, Shape

Array: TypeAlias = Any
"""An array is NumPy's or PyTorch's, which need not be installed."""

# Operands repeat a block of random numbers, which is far quicker than drawing them all. Prime lengths,
# one for each role, keep the repeats out of step with rows, planes and one another.
_PERIODS = {"input": 1_000_003, "gradient": 999_983, "weight": 100_003, "bias": 10_007, "mean": 10_009, "var": 10_037}


@dataclass(frozen=True)
class Storage:
    """A storage makes arrays that are indexed (N, C, *spatial). In the layout "last" the channels are innermost."""

    device: str
    """The device is "numpy", or one of PyTorch's."""
    layout: str

    def adopt(self, values: NDArray[Any], dtype: str) -> Array:
        if self.device == "numpy":
            if dtype == "bfloat16":
                import ml_dtypes  # noqa: F401  (teaches NumPy the name)
            return values.astype(dtype)
        import torch

        return torch.from_numpy(values).to(self.device, getattr(torch, dtype))

    def empty(self, shape: Shape, dtype: str) -> Array:
        like, size = self.adopt(np.zeros(0), dtype), math.prod(shape)
        if self.device == "numpy":
            raw = np.empty(size * like.itemsize + 64, np.uint8)  # aligned as PyTorch's are
            flat = np.ndarray(size, like.dtype, raw, -raw.ctypes.data % 64)
        else:
            flat = like.new_empty(size)
        stored = shape if self.layout == "first" else (shape[0], *shape[2:], shape[1])
        return self._move(flat.reshape(stored), -1, 1)

    def random(self, shape: Shape, dtype: str, role: str, scale: float = 1, mean: float = 0) -> Array:
        array = self.empty(shape, dtype)
        flat = self.in_memory_order(array).reshape(-1)
        values = _normal(role)[: len(flat)] * scale + mean
        if "float" not in dtype:
            values = np.floor(values * 1000) % (256 if dtype == "uint8" else 128)
        block = self.adopt(values, dtype)
        for start in range(0, len(flat), len(block)):
            flat[start : start + len(block)] = block[: len(flat) - start]
        return array

    def in_memory_order(self, array: Array) -> Array:
        """Returns a view with the axes in the order in which this layout stores them."""
        return self._move(array, 1, -1)

    def with_one_row(self, array: Array) -> Array:
        """Returns (N, C, L) as (N, C, 1, L), with the strides by which PyTorch recognises the layout."""
        if array is None or array.ndim != 3:
            return array
        return array[:, :, None] if self.layout == "first" else self._move(self.in_memory_order(array)[:, None], -1, 1)

    def _move(self, array: Array, source: int, target: int) -> Array:
        if self.layout == "first":
            return array
        return np.moveaxis(array, source, target) if isinstance(array, np.ndarray) else array.movedim(source, target)


@dataclass(frozen=True)
class Trial:
    case: Case
    storage: Storage
    dtype: str
    direction: str
    """The pass that is timed is "forward", "backward" or "both"."""
    threads: int
    operands: tuple[Array, ...]
    """The operands are the input, and then the weight and any bias, or the indices."""
    gradient: Array
    statistics: dict[str, Array]
    """A batch norm's `running_mean` and `running_var` have no gradients, and are passed by keyword."""

    def result_buffer(self) -> Array:
        return self.storage.empty(self.case.out_shape, self.dtype)

    def as_2d(self) -> Trial:
        """Returns a 1-D trial as planes of one row, on the same memory."""
        lift = self.storage.with_one_row
        operands = tuple(map(lift, self.operands))
        return replace(self, case=self.case.as_2d(), operands=operands, gradient=lift(self.gradient))

    def timed_call(self, forward: Callable[..., Array]) -> Callable[[], Array]:
        """Returns a call that gives the result of `forward` on the operands, or its gradients, or both."""
        operands = self.operands
        if self.statistics:  # training updates them in place, so each contender gets its own
            forward = partial(forward, **copy.deepcopy(self.statistics))
        if self.direction == "forward":
            return lambda: forward(*operands)
        import torch

        operands = tuple(operand.detach().requires_grad_(operand.is_floating_point()) for operand in operands)
        leaves = [operand for operand in operands if operand.requires_grad]
        gradient, has_indices = self.gradient, self.case.return_indices

        def values() -> Array:
            return forward(*operands)[0] if has_indices else forward(*operands)

        def both() -> tuple[Array, ...]:
            y = values()
            return y.detach(), *torch.autograd.grad(y, leaves, gradient)

        if self.direction == "both":
            return both
        kept = values()
        return lambda: torch.autograd.grad(kept, leaves, gradient, retain_graph=True)


def make_trial(case: Case, storage: Storage, dtype: str, direction: str, threads: int) -> Trial:
    plain = replace(storage, layout="first")
    per_channel = partial(plain.random, case.out_shape[1:2], dtype)
    scale, mean = (2, 1) if case.family == "norm" else (1, 0)  # on an input that is normal, a wrong norm might pass
    x = storage.random(case.shape, dtype, "input", scale, mean)
    operands, statistics = [x[:, slice(*case.channels)] if case.channels else x], {}
    if case.family == "convolution":
        weights = plain if case.op == "depthwise_conv" else storage  # as in a model
        fan_in = case.in_shape[1] // case.groups * math.prod(case.kernel)
        operands.append(weights.random(case.weight_shape, dtype, "weight", fan_in**-0.5))
    if case.family == "norm":
        operands.append(per_channel("weight", scale=0.25, mean=1))
    if case.family == "norm" or case.bias:
        operands.append(per_channel("bias"))
    if case.op == "batch_norm":
        statistics["running_mean"] = per_channel("mean", scale=0.5)
        statistics["running_var"] = per_channel("var", scale=0.25, mean=3)
    if case.op == "max_unpool":
        operands.append(storage.empty(case.shape, "int64"))
        operands[-1][...] = storage.adopt(_pooled_indices(case), "int64")
    gradient = None if direction == "forward" else storage.random(case.out_shape, dtype, "gradient")
    return Trial(case, storage, dtype, direction, threads, tuple(operands), gradient, statistics)


def _pooled_indices(case: Case) -> Array:
    """Returns a random place in each cell of the result, as a max pool without overlap would give."""
    rng = np.random.default_rng(0)
    grid = np.indices(case.shape[2:], sparse=True)
    cells = [size // length for size, length in zip(case.kernel, case.shape[2:], strict=True)]
    places = [line * cell + rng.integers(cell, size=case.shape) for line, cell in zip(grid, cells, strict=True)]
    return np.ravel_multi_index(places, case.kernel)


@cache
def _normal(role: str) -> NDArray[np.float32]:
    return np.random.default_rng(_PERIODS[role]).standard_normal(_PERIODS[role], np.float32)
