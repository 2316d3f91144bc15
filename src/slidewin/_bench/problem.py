"""A case made concrete: its operands in one layout and dtype, as NumPy arrays or as tensors on a device."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Generic, TypeVar

import numpy as np

from slidewin._bench.cases import Case, ConvCase, NormCase, PoolCase
from slidewin._core import FLOATS, Shape

# Operands repeat a block of random numbers, which is far quicker than drawing them all. Prime lengths,
# one for each role, keep the repeats out of step with rows, planes and one another.
_PERIODS = {"input": 1_000_003, "gradient": 999_983, "weight": 100_003, "bias": 10_007, "mean": 10_009, "var": 10_037}

CaseT = TypeVar("CaseT", bound=Case, covariant=True)


@dataclass(frozen=True)
class Storage:
    """Makes arrays, always indexed (N, C, *spatial); with the layout "last" the channels are innermost in memory."""

    device: str
    """Where arrays live: "numpy", or a PyTorch device."""
    layout: str

    def adopt(self, values: Any, dtype: str) -> Any:
        if self.device == "numpy":
            if dtype == "bfloat16":
                import ml_dtypes  # noqa: F401  (teaches NumPy the name)
            return values.astype(dtype)
        import torch

        return torch.from_numpy(values).to(self.device, getattr(torch, dtype))

    def empty(self, shape: Shape, dtype: str) -> Any:
        return self._shaped(self._flat(math.prod(shape), dtype), shape)

    def random(self, shape: Shape, dtype: str, role: str, scale: float = 1, mean: float = 0) -> Any:
        flat = self._flat(math.prod(shape), dtype)
        values = _normal(role)[: len(flat)] * scale + mean
        if dtype not in FLOATS:
            values = np.floor(values * 1000) % (256 if dtype == "uint8" else 128)
        block = self.adopt(values, dtype)
        for start in range(0, len(flat), len(block)):
            flat[start : start + len(block)] = block[: len(flat) - start]
        return self._shaped(flat, shape)

    def in_memory_order(self, array: Any) -> Any:
        """A view with the axes in the order in which this layout stores them."""
        return self._move(array, 1, -1)

    def with_one_row(self, array: Any) -> Any:
        """(N, C, L) as (N, C, 1, L), with the strides by which PyTorch recognises the layout."""
        return array[:, :, None] if self.layout == "first" else self._move(self.in_memory_order(array)[:, None], -1, 1)

    def _flat(self, size: int, dtype: str) -> Any:
        like = self.adopt(np.zeros(0), dtype)
        if self.device != "numpy":
            return like.new_empty(size)
        raw = np.empty(size * like.itemsize + 64, np.uint8)  # aligned as PyTorch's are
        return np.ndarray(size, like.dtype, raw, -raw.ctypes.data % 64)

    def _shaped(self, flat: Any, shape: Shape) -> Any:
        stored = shape if self.layout == "first" else (shape[0], *shape[2:], shape[1])
        return self._move(flat.reshape(stored), -1, 1)

    def _move(self, array: Any, source: int, target: int) -> Any:
        if self.layout == "first":
            return array
        return np.moveaxis(array, source, target) if isinstance(array, np.ndarray) else array.movedim(source, target)


@dataclass(frozen=True)
class Problem(Generic[CaseT]):
    case: CaseT
    storage: Storage
    dtype: str
    direction: str
    """The pass that is timed: "forward", "backward" or "both"."""
    threads: int
    operands: tuple[Any, ...]
    """The input, then the weight and any bias, or the indices."""
    gradient: Any
    statistics: dict[str, Any] = field(default_factory=dict)
    """A batch norm's `running_mean` and `running_var`. They have no gradients, and are passed by keyword."""

    def copy_statistics(self) -> dict[str, Any]:
        """Training updates them in place, so each contender gets its own."""
        on_arrays = self.storage.device == "numpy"
        return {name: array.copy() if on_arrays else array.clone() for name, array in self.statistics.items()}

    def result_buffer(self) -> Any:
        return self.storage.empty(self.case.out_shape, self.dtype)

    def as_2d(self) -> Problem[CaseT]:
        """A 1-D problem as planes of one row, on the same memory."""

        def lift(array: Any) -> Any:
            return self.storage.with_one_row(array) if array is not None and array.ndim == 3 else array

        operands = tuple(map(lift, self.operands))
        return replace(self, case=self.case.as_2d(), operands=operands, gradient=lift(self.gradient))

    def timed_call(self, forward: Callable[..., Any]) -> Callable[[], Any]:
        """`forward` on the operands, or its gradients with or without it, as a call that returns what it computed."""
        operands = self.operands
        if self.statistics:
            forward = partial(forward, **self.copy_statistics())
        if self.direction == "forward":
            return lambda: forward(*operands)
        import torch

        operands = tuple(operand.detach().requires_grad_(operand.is_floating_point()) for operand in operands)
        leaves = [operand for operand in operands if operand.requires_grad]
        gradient, has_indices = self.gradient, isinstance(self.case, PoolCase) and self.case.return_indices

        def values() -> Any:
            return forward(*operands)[0] if has_indices else forward(*operands)

        def both() -> Any:
            y = values()
            return y.detach(), *torch.autograd.grad(y, leaves, gradient)

        if self.direction == "both":
            return both
        kept = values()
        return lambda: torch.autograd.grad(kept, leaves, gradient, retain_graph=True)


def make_problem(case: Case, storage: Storage, dtype: str, direction: str, threads: int) -> Problem[Case]:
    statistics: dict[str, Any] = {}
    if isinstance(case, ConvCase):
        operands = _conv_operands(case, storage, dtype)
    elif isinstance(case, PoolCase):
        operands = _pool_operands(case, storage, dtype)
    elif isinstance(case, NormCase):
        operands, statistics = _norm_operands(case, storage, dtype)
    else:
        operands = [storage.random(case.shape, dtype, "input")]
    gradient = None if direction == "forward" else storage.random(case.out_shape, dtype, "gradient")
    return Problem(case, storage, dtype, direction, threads, tuple(operands), gradient, statistics)


def _norm_operands(case: NormCase, storage: Storage, dtype: str) -> tuple[list[Any], dict[str, Any]]:
    """The operands and the running statistics. The input is not already normal, or a wrong norm might pass."""
    per_channel = partial(replace(storage, layout="first").random, case.shape[1:2], dtype)
    x = storage.random(case.shape, dtype, "input", scale=2, mean=1)
    operands = [x, per_channel("weight", scale=0.25, mean=1), per_channel("bias")]
    if case.op == "group_norm":
        return operands, {}
    mean, variance = per_channel("mean", scale=0.5), per_channel("var", scale=0.25, mean=3)
    return operands, {"running_mean": mean, "running_var": variance}


def _conv_operands(case: ConvCase, storage: Storage, dtype: str) -> list[Any]:
    """The weight has the input's layout, as in a model. A depthwise weight lies the same way in both."""
    x, plain = storage.random(case.shape, dtype, "input"), replace(storage, layout="first")
    weights = plain if case.op == "depthwise_conv" else storage
    fan_in = case.inputs_per_group * math.prod(case.kernel)
    operands = [x[:, slice(*case.channels)] if case.channels else x]
    operands.append(weights.random(case.weight_shape, dtype, "weight", fan_in**-0.5))
    if case.bias:
        operands.append(plain.random((case.out_channels,), dtype, "bias"))
    return operands


def _pool_operands(case: PoolCase, storage: Storage, dtype: str) -> list[Any]:
    operands = [storage.random(case.shape, dtype, "input")]
    if case.op == "max_unpool":
        operands.append(storage.empty(case.shape, "int64"))
        operands[-1][...] = storage.adopt(_pooled_indices(case), "int64")
    return operands


def _pooled_indices(case: PoolCase) -> Any:
    """A random place in each cell of the result, as a max pool without overlap would give."""
    rng = np.random.default_rng(0)
    grid = np.indices(case.shape[2:], sparse=True)
    cells = [size // length for size, length in zip(case.kernel, case.shape[2:], strict=True)]
    places = [line * cell + rng.integers(cell, size=case.shape) for line, cell in zip(grid, cells, strict=True)]
    return np.ravel_multi_index(places, case.kernel)


@cache
def _normal(role: str) -> Any:
    return np.random.default_rng(_PERIODS[role]).standard_normal(_PERIODS[role], np.float32)
