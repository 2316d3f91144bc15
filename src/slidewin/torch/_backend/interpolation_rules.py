"""Rules for an interpolation and for its gradient. Each resamples one axis after another."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np

from slidewin._core.dtypes import FLOATS, DType, arithmetic_type
from slidewin._core.program import Buffer
from slidewin._network import views
from slidewin._ops.resample import Resample, interpolation, transposed
from slidewin.torch._backend.interpolation import INTERPOLATE, INTERPOLATE_BACKWARD, MODES
from slidewin.torch._backend.rules import LAYERS, Site, rule_for
from slidewin.torch._rules import require

_DISAGREEMENT = "PyTorch's kernels disagree on this scale"


@rule_for(INTERPOLATE, among=LAYERS)
def _interpolate(
    site: Site,
    x: Buffer,
    size: Sequence[int] | None,
    factors: Sequence[float] | None,
    mode: str,
    align: bool | None,
    recompute: bool | None,
) -> Buffer:
    lengths = x.shape[2:]
    sizes = size or [int(length * factor) for length, factor in zip(lengths, factors or (), strict=True)]
    require(min(sizes) > 0, "a tensor is empty")
    return _resampled(site, x, _tables(x.dtype, lengths, sizes, mode, bool(align), None if recompute else factors))


@rule_for(INTERPOLATE_BACKWARD, among=LAYERS)
def _interpolate_backward(
    site: Site, dy: Buffer, shape: Sequence[int], mode: str, align: bool, scales: Sequence[float] | None
) -> Buffer:
    ops = [transposed(op, shape[op.dim]) for op in _tables(dy.dtype, shape[2:], dy.shape[2:], mode, align, scales)]
    require(all(ops), "it skips elements, or enlarges very much")
    return _resampled(site, dy, cast(list[Resample], ops))


def _tables(
    dtype: DType,
    lengths: Sequence[int],
    sizes: Sequence[int],
    mode: str,
    align: bool,
    scales: Sequence[float] | None,
) -> list[Resample]:
    """One for each axis that changes."""
    require(dtype in FLOATS, "it resamples a mask")
    ops = []
    for dim, (length, outputs) in enumerate(zip(lengths, sizes, strict=True), 2):
        scale = scales[dim - 2] if scales else None
        # With 10 outputs of 10 at a factor of 1.05, some of them copy, and others step by 1 / 1.05.
        require(scale is None or 1 / scale == length / outputs or outputs not in (length, 2 * length), _DISAGREEMENT)
        if outputs == length:
            continue
        step = 1 / scale if scale else length / outputs
        table = partial(interpolation, dim, length, outputs, MODES[mode], step, align)
        ops.append(table(arithmetic_type(dtype)))
        if dtype == "float64" and mode.startswith("nearest"):  # for which some of them compute in float32
            require(np.array_equal(ops[-1].indices, table("float32").indices), _DISAGREEMENT)
    return ops


def _resampled(site: Site, x: Buffer, ops: list[Resample]) -> Buffer:
    """The axes that shrink come first, and then the innermost, whose lanes may have to be gathered."""
    shape, dtype, order = x.shape, x.dtype, views.order_of(x)
    ops = sorted(ops, key=lambda op: (op.indices.shape[1] > shape[op.dim], -order.index(op.dim)))
    for op in ops:
        x = site.builder.resample(op, x, dtype if op is ops[-1] else arithmetic_type(dtype))
    return x
