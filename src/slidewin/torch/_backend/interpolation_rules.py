"""Rules for an interpolation and for its gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from slidewin._core import FLOATS, Buffer, DType, arithmetic_type, opaque
from slidewin._graph import shapes
from slidewin._ops.resample import Taps, interpolation
from slidewin.torch._aten import require
from slidewin.torch._backend.interpolation import INTERPOLATE, INTERPOLATE_BACKWARD, MODES
from slidewin.torch._backend.rules import LAYERS, Site, rule_for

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
    sizes = size or [math.trunc(length * factor) for length, factor in zip(lengths, factors or (), strict=True)]
    require(all([size > 0 for size in sizes]), "a tensor is empty")
    tables = _tables(x.dtype, lengths, sizes, mode, bool(align), None if recompute else factors)
    return shapes.resample(site.builder, x, tables)


@rule_for(INTERPOLATE_BACKWARD, among=LAYERS)
def _interpolate_backward(
    site: Site, dy: Buffer, shape: Sequence[int], mode: str, align: bool, scales: Sequence[float] | None
) -> Buffer:
    tables = _tables(dy.dtype, shape[2:], dy.shape[2:], mode, align, scales)
    return shapes.resample_gradient(site.builder, dy, tuple(shape), tables)


def _tables(
    dtype: DType, lengths: Sequence[int], sizes: Sequence[int], mode: str, align: bool, scales: Sequence[float] | None
) -> list[Taps]:
    """Returns a table for each axis that changes."""
    require(dtype in FLOATS, "it resamples a mask")
    tables = []
    for dim, (length, outputs) in enumerate(zip(lengths, sizes, strict=True), 2):
        scale = scales[dim - 2] if scales else None
        # With 10 outputs of 10 at a factor of 1.05, some of them copy, and others step by 1 / 1.05.
        require(scale is None or 1 / scale == length / outputs or outputs not in (length, 2 * length), _DISAGREEMENT)
        if outputs == length:
            continue
        step = 1 / scale if scale else length / outputs
        table = partial(interpolation, dim, length, outputs, MODES[mode], step, align)
        tables.append(table(arithmetic_type(dtype)))
        if dtype == "float64" and mode.startswith("nearest"):  # for which some of them compute in float32
            require(opaque(np.array_equal)(tables[-1].indices, table("float32").indices), _DISAGREEMENT)
    return tables
