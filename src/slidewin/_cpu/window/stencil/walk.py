"""Walking a thread's tiles, and each tile in blocks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from slidewin._cpu.jit import Frame, Operand, Pointer
from slidewin._cpu.jit.builder import Level
from slidewin._cpu.loops.grid import COLUMNS, DEPTH, INNER, PLANES, ROWS, Tile, each_tile
from slidewin._cpu.window.stencil.blocks import Block, TapSource, lane_step
from slidewin._cpu.window.stencil.padding import source_offset
from slidewin._cpu.window.stencil.prefetch import Prefetcher
from slidewin._cpu.window.stencil.write_back import WriteBack


class Walk:
    """Between them, a tile's blocks prefetch the next and write back the last, so memory is busy while they compute."""

    def __init__(self, frame: Frame, source: TapSource) -> None:
        self._frame, self._source = frame, source
        self._write_backs = {
            output: WriteBack(frame, copies) for output, copies in enumerate(source.args.copies) if copies is not None
        }

    @contextmanager
    def each_tile(self) -> Iterator[Tile]:
        source = self._source
        with each_tile(source.k, self._frame, source.args.grid, source.schedule.order) as tile:
            yield tile
        for write_back in self._write_backs.values():
            write_back.write_all()

    @contextmanager
    def each_block(self, tile: Tile) -> Iterator[Block]:
        frame, source = self._frame, self._source
        outputs = [frame.pointer(each.array, each.dtype) + tile.offset(each.array) for each in source.schedule.outputs]
        with ExitStack() as stack:
            for output, write_back in self._write_backs.items():
                outputs[output] = stack.enter_context(write_back.tile_in_scratch(outputs[output], tile))
            yield stack.enter_context(_each_block(source, tile, outputs, self._prefetcher(tile)))
            for write_back in self._write_backs.values():
                write_back.write_share()

    def _prefetcher(self, tile: Tile) -> Prefetcher:
        frame, k, schedule, args = self._frame, self._source.k, self._source.schedule, self._source.args
        offsets = {each.array: source_offset(schedule, args, tile.upcoming, each.array) for each in schedule.inputs}
        offsets |= {each.array: tile.upcoming.offset(each.array) for each in schedule.outputs}
        upcoming = [frame.pointer(array, "uint8") + offset for array, offset in offsets.items()]
        return Prefetcher(k, upcoming, schedule.requests, args.prefetches)


@contextmanager
def _each_block(source: TapSource, tile: Tile, outputs: list[Pointer], prefetcher: Prefetcher) -> Iterator[Block]:
    k, schedule, args, staged = source.k, source.schedule, source.args, source.start(tile)

    def level(dim: int, count: Operand, scale: int = 1) -> Level:
        return count, [
            args.pitches[dim - PLANES],
            *(args.dims[dim].strides[output.array] * scale for output in schedule.outputs),
        ]

    high, side_by_side = (1, schedule.height) if schedule.wide else (schedule.height, 1)
    rows = tile.size(ROWS)
    run = tile.size(COLUMNS) * args.dims[INNER].extent if schedule.flat else tile.size(INNER)
    levels = [
        level(PLANES, tile.size(PLANES)),
        level(DEPTH, tile.size(DEPTH)),
        level(ROWS, (rows + (high - 1)) // high, high),
        level(COLUMNS, 1 if schedule.flat else tile.size(COLUMNS)),
    ]
    lanes = schedule.lanes * side_by_side
    lane_steps = [staged.itemsize, *(lane_step(schedule, args, output) for output in range(len(outputs)))]
    with k.nest([staged, *outputs], *levels[:3]) as ((plane, d, h), starts), ExitStack() as inside:
        h, repeated = h * high, None
        if schedule.borders is not None:  # in place, a block that would pass the last row moves up
            band = schedule.bands[0]
            repeated = k.maximum(h + high - rows, 0) // band.upsampling * band.upsampling
            strides = args.dims[ROWS].strides
            back = [repeated // band.upsampling * band.stride * strides[schedule.inputs[0].array]]
            back += [repeated * strides[output.array] for output in schedule.outputs]
            h, starts = h - repeated, [start + -distance for start, distance in zip(starts, back, strict=True)]
        (w,), starts = inside.enter_context(k.nest(starts, levels[3]))
        column = k.variable(0)
        cursors = [(start, step * lanes) for start, step in zip(starts, lane_steps, strict=True)]
        with k.loop(run, *cursors, step=lanes) as (element, staged, *outputs):
            if schedule.tail == "steps_back":
                element = k.minimum(element, run - lanes)
                staged, *outputs = (start + element * step for start, step in zip(starts, lane_steps, strict=True))
            yield Block(
                k,
                schedule,
                args,
                source,
                prefetcher,
                tile,
                staged=staged,
                outputs=outputs,
                indices=(plane, d, h, w, element),
                rows_left=rows - h,
                lanes_left=run - element,
                column=column.value,
                row_pitch=args.row_pitch.held(),
                repeated=repeated,
            )
            column.value = k.select((column.value + 1).equals(args.period), 0, column.value + 1)
