"""The pools and depthwise convolutions that users call, with their borders, NaNs and views.

The filter kernel does borders itself, and takes the pools of stride 1. Other kernels know neither borders nor pixels
that lie apart. For them it *gathers* cache-sized pieces of the input, and only those that need it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from slidewin._core import pieces
from slidewin._core.borders import Mode
from slidewin._core.dtypes import FLOATS, ITEMSIZE, DType
from slidewin._core.memory import Form, axis_order, contiguous
from slidewin._core.pieces import Piece
from slidewin._core.program import Buffer, Program
from slidewin._core.window import Axis, Window
from slidewin._cpu.convolution import lower_conv
from slidewin._cpu.filters.geometry import SOURCE, geometry_of
from slidewin._cpu.filters.lowering import lower_filter, lower_pool_as_filter
from slidewin._cpu.filters.schedule import SLACK, Completion
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.target import Target
from slidewin._cpu.kernels.mend import mending
from slidewin._cpu.kernels.number import lower_number
from slidewin._cpu.kernels.pointwise import lower_pointwise
from slidewin._cpu.kernels.reindex import lower_reindex
from slidewin._cpu.kernels.retry import plan_retry
from slidewin._cpu.loops.epilogue import Fusion
from slidewin._cpu.loops.replay import Replays
from slidewin._cpu.pooling import lower_unmended_pool
from slidewin._ops.arguments import MAX_AXES
from slidewin._ops.bordered import Bordered
from slidewin._ops.conv import Conv
from slidewin._ops.filter import Filter, number_in
from slidewin._ops.formulas import X, operand, substituted, where
from slidewin._ops.pool import Pool

_PIECE_BYTES = 4 << 20
_MOST_PIECES = 512
"""A vast array gets larger pieces, so that its program stays small."""
_MOST_GATHERED_BYTES = 64 << 20
"""Of a view's smallest piece. Adaptive and global windows cannot be cut."""
_LEAST_GATHERED = 1 << 14
"""Elements of a view, below which planning one more launch costs more than it gains."""
_LEAST_SHARE_READ = 1 / 16
"""Of a view's elements, for gathering them all to pay."""
_LEAST_PIXEL_BYTES = 16
"""A narrower pixel fills no vector."""
_LONG_WINDOW = 9
_LONG_ROW_BYTES = 256
"""From both of these on the filter kernel beats the tile engine, as measured on Zen 3."""
_MOST_TAPS_PER_OUTPUT = 4

_COUNT, _FEWEST, _DIVISOR, _TOTAL = map(operand, range(4))
"""The operands of a `Completion`, and the total where that is an array too."""


def lower_window(
    program: Program[KernelPlan],
    target: Target,
    op: Pool | Conv | Bordered,
    inputs: Sequence[Buffer],
    results: Sequence[Buffer],
) -> None:
    inner = op.inner if isinstance(op, Bordered) else op
    if isinstance(inner, Conv):
        _lower_window(program, target, op, inputs, results)
    elif isinstance(op, Pool) and _has_wide_sums(op):
        _lower_wide_sums(program, target, op, inputs, results)
    else:
        with mending(program, target, inner, inputs[0], results[0], border=_border_of(op)):
            _lower_window(program, target, op, inputs, results)


def _border_of(op: Pool | Conv | Bordered) -> tuple[Mode, float] | None:
    return (op.mode, number_in(op.constant)) if isinstance(op, Bordered) else None


def _lower_wide_sums(
    program: Program[KernelPlan], target: Target, op: Pool, inputs: Sequence[Buffer], results: Sequence[Buffer]
) -> None:
    _lower_window(program, target, replace(op, assumes_small_values=True), inputs, results)
    first_exact = len(program.launches)
    _lower_window(program, target, op, inputs, results)
    program.launches[first_exact:] = [
        launch._replace(kernel=plan_retry(launch.kernel)) for launch in program.launches[first_exact:]
    ]


def _has_wide_sums(op: Pool) -> bool:
    """Exact ones have 128 bits, which no vector holds. So it pays to try first whether the values are small."""
    is_rounded = op.reduction == "avg" and op.result_type not in FLOATS and not op.skips_nan
    return is_rounded and op.dtype in ("int64", "uint64")


def _lower_window(
    program: Program[KernelPlan],
    target: Target,
    op: Pool | Conv | Bordered,
    inputs: Sequence[Buffer],
    results: Sequence[Buffer],
) -> None:
    inner, x = op.inner if isinstance(op, Bordered) else op, inputs[0]
    is_bordered, is_scattered = isinstance(op, Bordered), _is_scattered(inner, x) and _can_gather(inner.window, x)
    if isinstance(inner, Pool) and _suits_filter(inner) and (is_bordered or is_scattered or _is_long(inner, x)):
        lower_pool_as_filter(program, target, inner, x, results[0], _border_of(op))
    elif is_bordered or is_scattered or _needs_counts(inner) or len(inner.window.dims) > MAX_AXES:
        _Pieces(program, target, op, inputs, results, gathers_all=is_scattered).lower()
    else:
        _lower_dense(program, target, inner, inputs, results)


def _lower_dense(
    program: Program[KernelPlan], target: Target, op: Pool | Conv, inputs: Sequence[Buffer], results: Sequence[Buffer]
) -> None:
    if isinstance(op, Conv):
        lower_conv(program, target, op, inputs, results)
    elif _suits_filter(op) and _is_long(op, inputs[0]):
        lower_pool_as_filter(program, target, op, inputs[0], results[0])
    else:
        lower_unmended_pool(program, target, op, inputs, results)


def _needs_counts(op: Pool | Conv) -> bool:
    """Two pools that skip NaNs need none: a plain extreme, which of no values is NaN, and a sum that may be of none."""
    if not isinstance(op, Pool) or op.min_count is None:
        return False
    if op.definition.selects:
        return op.min_count > 1 or op.argmax is not None
    return op.min_count > 0 or op.reduction != "sum" or op.dtype not in FLOATS


def _suits_filter(op: Pool) -> bool:
    """A window that is much longer than its result is better read as a box."""
    return not (op.argmax or _needs_counts(op)) and all(
        [
            axis.stride == axis.dilation == 1
            and not axis.adaptive
            and not axis.passes_padding
            and axis.size <= _MOST_TAPS_PER_OUTPUT * axis.outputs
            for axis in op.window.axes
        ]
    )


def _is_long(op: Pool, x: Buffer) -> bool:
    """Whether the filter kernel beats the tile engine even without a border."""
    return max([axis.size for axis in op.window.axes]) >= _LONG_WINDOW and _has_long_rows(op, x)


def _has_long_rows(op: Pool, x: Buffer) -> bool:
    geometry = geometry_of(op.window, {}, [x], axis_order(x.shape, x.strides))
    return geometry.dimensions[-1].axis.outputs * geometry.channels.extent * ITEMSIZE[x.dtype] >= _LONG_ROW_BYTES


def _is_scattered(op: Pool | Conv, x: Buffer) -> bool:
    """Whether no vector can be loaded from x as it lies, as in `image[..., ::-1]` and `rgba[..., :3]`."""
    if math.prod(x.shape) < _LEAST_GATHERED or 0 in x.strides or (isinstance(op, Conv) and not _is_depthwise(op)):
        return False
    itemsize, order = ITEMSIZE[x.dtype], [dim for dim in axis_order(x.shape, x.strides) if x.shape[dim] > 1]
    if x.strides[order[-1]] != itemsize:
        return True
    geometry = geometry_of(op.window, {}, [x], tuple(order))
    return geometry.channels.extent * itemsize < _LEAST_PIXEL_BYTES and not geometry.is_dense(SOURCE, itemsize)


def _can_gather(window: Window, x: Buffer) -> bool:
    """Whether the pieces would be small, and the windows read enough of them."""
    least = [axis.length if axis.adaptive else min(axis.length, axis.extent) for axis in window.axes]
    channels = geometry_of(window, {}, [x], axis_order(x.shape, x.strides)).channels.extent
    share = math.prod([min(1, axis.size * axis.outputs / axis.length) for axis in window.axes])
    return math.prod(least) * channels * ITEMSIZE[x.dtype] <= _MOST_GATHERED_BYTES and share >= _LEAST_SHARE_READ


def _is_depthwise(op: Conv) -> bool:
    return op.channels == 1 and not op.transposed


class _Pieces:
    """Runs an operation piece by piece: gathered if need be, counted if it skips NaNs, and with its indices mended."""

    def __init__(
        self,
        program: Program[KernelPlan],
        target: Target,
        op: Pool | Conv | Bordered,
        inputs: Sequence[Buffer],
        results: Sequence[Buffer],
        gathers_all: bool,
    ) -> None:
        self._program, self._target, self._inputs, self._results = program, target, inputs, results
        self._is_bordered, self._op = isinstance(op, Bordered), op.inner if isinstance(op, Bordered) else op
        self._mode: Mode = op.mode if isinstance(op, Bordered) else "edge"  # with none, no piece reaches beyond x
        self._constant = op.constant if isinstance(op, Bordered) else "0"
        self._x = x = inputs[0]
        self._order = axis_order(x.shape, x.strides)
        self._is_counted = _needs_counts(self._op)
        self._dtype: DType = "float64" if self._is_counted and x.dtype not in FLOATS else x.dtype
        """Of a gathered piece. Only floats are counted."""
        self._gathers_all = gathers_all or self._dtype != x.dtype
        self._replays = Replays(program)

    def lower(self) -> None:
        whole, shape = pieces.whole(self._op.window, self._is_bordered), self._x.shape
        room = max(_PIECE_BYTES // ITEMSIZE[self._dtype], pieces.elements_of(whole) // _MOST_PIECES)
        cuts_all = self._gathers_all or self._is_counted
        is_small = pieces.elements_of(whole) <= room
        for box in [whole] if cuts_all or is_small else pieces.framed(whole, shape, self._order):
            stays_whole = not cuts_all and pieces.is_inside(box, shape)
            for piece in [box] if stays_whole else pieces.bounded(box, self._order, room):
                self._lower_piece(piece)

    def _lower_piece(self, piece: Piece) -> None:
        op, (x, *parameters), results = self._op, self._inputs, self._results
        dims = op.window.dims if len(op.window.dims) <= MAX_AXES else op.window.without_identities().dims
        window = Window(tuple([part.axis.length for part in piece]), dims, tuple([piece[dim].axis for dim in dims]))
        crossing = {}
        for dim, part in enumerate(piece):
            if part.is_within(x.shape[dim]):
                x = x.narrowed(dim, part.start, part.axis.length)
            else:
                crossing[dim] = Axis(x.shape[dim], part.axis.length, before=-part.start)
            first, count = part.first, part.axis.outputs
            if isinstance(op, Conv) and dim == op.channel_dim:
                op, first, count = replace(op, groups=count), first * op.filters, count * op.filters
                parameters = [each.samples(first, count) for each in parameters]
            results = [each.narrowed(dim, first, count) for each in results]

        key, slices = (window, *crossing.items()), [x, *parameters, *results]
        if not self._replays.replay(key, slices):
            with self._replays.recording(key, slices):
                if crossing or self._gathers_all:
                    x = self._gathered(x, crossing)
                op = replace(op, window=window, dtype=x.dtype)
                if isinstance(op, Pool) and self._is_counted:
                    self._lower_counted(op, x, results)
                else:
                    _lower_dense(self._program, self._target, op, [x, *parameters], results)
        if len(results) > 1 and results[1].dtype == "int64":  # the number of a tap is the same in any piece
            starts = {dim: part.start for dim, part in enumerate(piece)}
            arguments = self._op.window, self._mode, window, starts, results
            lower_reindex(self._program, self._target, *arguments, skips_nan=self._is_counted)

    def _gathered(self, x: Buffer, crossing: dict[int, Axis]) -> Buffer:
        window = Window(x.shape, tuple(crossing), tuple(crossing.values()))
        op = Filter(window, x.dtype, self._order, self._dtype, (self._mode,) * len(crossing), self._constant)
        gathered = self._program.temporary(op.results()[0])
        lower_filter(self._program, self._target, op, [x], [gathered])
        return gathered

    def _lower_counted(self, op: Pool, x: Buffer, results: Sequence[Buffer]) -> None:
        """Counts the values, reduces them, and completes y from both."""
        program, target, y, compute = self._program, self._target, results[0], op.float_arithmetic
        form = Form("uint16" if op.window.taps < 2**16 else "float64", y.shape, self._order)
        counts = Buffer(program.temporary(contiguous(form.dtype, (math.prod(y.shape) + SLACK,))).number, *form.layout())
        _lower_dense(program, target, op.counting(counts.dtype), [x], [counts])

        reducing = replace(op, min_count=0, divisor=None, reduction=op.reduction if op.definition.selects else "sum")
        value = X / (_DIVISOR if op.divisor else _COUNT) if op.definition.divides else X
        formula, numbers = where(_COUNT < _FEWEST, math.nan, value), (op.fewest_values, op.divisor or 1)
        if _suits_filter(reducing) and _has_long_rows(reducing, x):
            completion = Completion(formula, counts.dtype, numbers)
            lower_pool_as_filter(program, target, reducing, x, y, completion=completion, counts=(counts,))
            return
        totals = y
        if not op.definition.selects:
            totals, reducing = program.temporary(form._replace(dtype=compute)), replace(reducing, result=compute)
        _lower_dense(program, target, reducing, [x], [totals, *results[1:]])
        operands = counts, *[self._number(number, compute, y) for number in numbers], totals
        lower_pointwise(program, target, compute, y, Fusion(substituted(formula, {X: _TOTAL}), operands))

    def _number(self, value: int, dtype: DType, like: Buffer) -> Buffer:
        number = self._program.temporary(contiguous(dtype, (1,)))
        lower_number(self._program, self._target, value, number)
        return number._replace(shape=like.shape, strides=(0,) * len(like.shape))
