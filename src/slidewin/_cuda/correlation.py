"""A depthwise correlation is y[k, o] = activation(bias[k] + Σ_t weight[k, t] x[k // m, o s - before + t d]).

Bytes: x and y, once each. With the taps reversed, the same kernel gathers dx from dy; given dy, it rounds the
activation's recomputed input into that input's gradient.
"""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl

from slidewin._core import Buffer
from slidewin._cuda.formulas import evaluate, flattened
from slidewin._cuda.geometry import MULTIPLIER, conv_geometry
from slidewin._cuda.lanes import Lanes, lanes_over, locate, vector_at
from slidewin._cuda.launch import THREADS, CudaProgram, KernelCall, fixed
from slidewin._cuda.tiles import cursor_at, filled, load_row, source_corner, store_row, target_corner
from slidewin._cuda.tiling import RegisterTiling, backward_register_limit, choose_tiles
from slidewin._cuda.values import sum_type
from slidewin._cuda.weights import WeightLayout, correlate, load_weights, packed, weight_layout
from slidewin._graph.step import Step
from slidewin._ops.activations import ACTIVATIONS
from slidewin._ops.conv import Conv

MAX_FLOAT32_TAPS = 4096
"""A larger window is summed in float64, so that errors do not pile up."""
WEIGHT_REGISTERS = 80
"""A thread keeps so many weights. See `Schedule.narrows_vectors` for windows that have more."""


@triton.jit
def conv_kernel(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    dy: tl.tensor,
    target: tl.tensor,
    source_strides: tl.tuple,
    dy_strides: tl.tuple,
    target_strides: tl.tuple,
    lanes: Lanes,
    tiling: RegisterTiling,
    layout: WeightLayout,
    copies: tl.tensor,
    epilogue: tl.tuple,
    total_type: tl.constexpr,
) -> None:
    """`copies` is how many of a channel's filters add into one target: 1 forward, the multiplier for dx."""
    vector: tl.constexpr = tiling.target.vector
    tile, live = locate(lanes, THREADS)
    channel = tl.where(live, tile[3] * vector * layout.multiplier + tile[4], 0)  # so that no weight needs a mask
    if bias is None:
        start = tl.full((THREADS, vector), 0, total_type)
    else:
        start = tl.load(vector_at(bias, channel, vector)).to(total_type)
    sums = filled(start, len(tiling.target.rows), tiling.axes[2].tile)

    for copy in range(copies):
        plane = (tile[0], tile[1], tile[2], tile[3], tile[4] + copy, tile[5])
        for depth in range(tiling.axes[0].first_round, tiling.axes[0].end_round):
            for height in range(tiling.axes[1].first_round, tiling.axes[1].end_round):
                for width in range(tiling.axes[2].first_round, tiling.axes[2].end_round):
                    weights = load_weights(weight, channel + copy, (depth, height, width), tiling, layout)
                    around = source_corner(tile, (depth, height, width), tiling)
                    reader = cursor_at(source, source_strides, plane, around, live, tiling.source)
                    for row in tl.static_range(len(tiling.source.rows)):
                        sources = load_row(reader, tiling.source.rows[row], tiling.source, 0)
                        sums = correlate(sums, sources, weights, tiling.row_taps[row], tiling.column_sources)

    corner = target_corner(tile, tiling)
    writer = cursor_at(target, target_strides, tile, corner, live, tiling.target)
    if dy is not None:
        dy_reader = cursor_at(dy, dy_strides, tile, corner, live, tiling.target)
    for row in tl.static_range(len(sums)):
        if dy is None:
            results: tl.tuple = [evaluate(epilogue, z, None) for z in sums[row]]
        else:
            dy_row = load_row(dy_reader, tiling.target.rows[row], tiling.target, 0)
            results = ()
            for column in tl.static_range(len(dy_row)):
                results += (evaluate(epilogue, sums[row][column], dy_row[column]),)
        store_row(writer, tiling.target.rows[row], tiling.target, results)


def lower_correlation(
    program: CudaProgram,
    op: Conv,
    source: Buffer,
    parameters: Sequence[Buffer],
    target: Buffer,
    *,
    dy: Buffer | None = None,
    backward: bool = False,
) -> None:
    """Computes the convolution; with `dy`, the gradient of its activation's input; or, `backward`, that of x."""
    if backward:
        geometry = conv_geometry(op, (target,), (source,))
        strides = map(geometry.strides, (geometry.outputs[0], None, geometry.inputs[0]))
    else:
        geometry = conv_geometry(op, (source,), (target, dy))
        strides = map(geometry.strides, (geometry.inputs[0], geometry.outputs[1], geometry.outputs[0]))
    tiles = choose_tiles(geometry, 32, program.schedule, backward=backward, tap_registers=WEIGHT_REGISTERS)
    lanes, copies = tiles.lanes, fixed(1)
    if backward and op.filters > 1:
        order = [axis for axis in geometry.order if axis != MULTIPLIER]
        lanes, copies = lanes_over((*tiles.counts, *geometry.others), order), op.filters
    epilogue = None
    if op.activation is not None and not backward:
        activation = ACTIVATIONS[op.activation]
        epilogue = flattened(activation.value if dy is None else activation.gradient)
    total_type = sum_type(op.dtype, op.window.taps > MAX_FLOAT32_TAPS)
    arguments = (*strides, lanes, tiles.tiling, weight_layout(op, geometry, tiles.tiling), copies, epilogue, total_type)
    weight = packed(program, parameters[0], geometry.channels_last)
    bias = packed(program, parameters[1]) if op.has_bias and not backward else None
    reach = max(tiles.reach, op.window.taps * op.out_channels)
    operands, limit = (source, weight, bias, dy, target), backward_register_limit(geometry) if backward else None
    program.add(KernelCall(conv_kernel, operands, arguments, lanes.blocks, reach, most_registers=limit))


def lower_conv(program: CudaProgram, step: Step[Conv]) -> None:
    x, *parameters = step.inputs
    lower_correlation(program, step.op, x, parameters, step.output)
