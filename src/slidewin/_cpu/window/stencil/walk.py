"""Walking a thread's tiles, and each tile in blocks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from slidewin._cpu.jit import Frame, Operand, Pointer, Value
from slidewin._cpu.loops.grid import COLUMNS, DEPTH, INNER, PLANES, ROWS, Tile, each_tile
from slidewin._cpu.window.stencil.blocks import OutputBlock, TapSource, lane_step
from slidewin._cpu.window.stencil.padding import source_offset
from slidewin._cpu.window.stencil.prefetch import Prefetcher
from slidewin._cpu.window.stencil.write_back import WriteBack


class Walk:
    """Between them, a tile's blocks prefetch the next and write back the last, so memory is busy while they compute."""

    def __init__(self, frame: Frame, source: TapSource) -> None:
        self._frame, self._source = frame, source
        self._k, self._schedule, self._args = source.k, source.schedule, source.args
        self._write_backs = {
            output: WriteBack(frame, copies) for output, copies in enumerate(source.args.copies) if copies is not None
        }

    @contextmanager
    def each_tile(self) -> Iterator[Tile]:
        with each_tile(self._k, self._frame, self._args.grid, self._schedule.order) as tile:
            yield tile
        for write_back in self._write_backs.values():
            write_back.write_all()

    @contextmanager
    def each_block(self, tile: Tile) -> Iterator[OutputBlock]:
        frame = self._frame
        outputs = [frame.pointer(each.array, each.dtype) + tile.offset(each.array) for each in self._schedule.outputs]
        with ExitStack() as stack:
            for output, write_back in self._write_backs.items():
                outputs[output] = stack.enter_context(write_back.tile_in_scratch(outputs[output], tile))
            yield stack.enter_context(self._block_loops(tile, outputs, self._prefetcher(tile)))
            for write_back in self._write_backs.values():
                write_back.write_share()

    def _prefetcher(self, tile: Tile) -> Prefetcher:
        schedule, args = self._schedule, self._args
        offsets = {each.array: source_offset(schedule, args, tile.upcoming, each.array) for each in schedule.inputs}
        offsets |= {each.array: tile.upcoming.offset(each.array) for each in schedule.outputs}
        upcoming = [self._frame.pointer(array, "uint8") + offset for array, offset in offsets.items()]
        return Prefetcher(self._k, upcoming, schedule.requests, args.prefetches)

    @contextmanager
    def _block_loops(self, tile: Tile, outputs: list[Pointer], prefetcher: Prefetcher) -> Iterator[OutputBlock]:
        """Loops over planes, slices, rows of blocks, pixels and vectors, with a cursor for the taps and each output."""
        k, schedule, args, staged = self._k, self._schedule, self._args, self._source.start(tile)

        def strides(dim: int, scale: int = 1) -> list[Operand]:
            return [
                args.pitches[dim - PLANES],
                *(args.dims[dim].strides[each.array] * scale for each in schedule.outputs),
            ]

        high, lanes = (1, schedule.height * schedule.lanes) if schedule.wide else (schedule.height, schedule.lanes)
        rows = tile.size(ROWS)
        run = tile.size(COLUMNS) * args.dims[INNER].extent if schedule.flat else tile.size(INNER)
        each_plane = tile.size(PLANES), strides(PLANES)
        each_slice = tile.size(DEPTH), strides(DEPTH)
        each_row = (rows + (high - 1)) // high, strides(ROWS, high)
        each_pixel = 1 if schedule.flat else tile.size(COLUMNS), strides(COLUMNS)
        lane_steps = [staged.itemsize, *(lane_step(schedule, args, output) for output in range(len(outputs)))]
        with k.nest([staged, *outputs], each_plane, each_slice, each_row) as ((plane, d, h), starts):
            h, repeated = h * high, None
            if schedule.borders is not None:
                repeated, h, starts = self._moved_up(h, rows, starts)
            with k.nest(starts, each_pixel) as ((w,), starts):
                column = k.variable(0)
                cursors = [(start, step * lanes) for start, step in zip(starts, lane_steps, strict=True)]
                with k.loop(run, *cursors, step=lanes) as (element, *places):
                    if schedule.tail == "steps_back":
                        element = k.minimum(element, run - lanes)
                        places = [start + element * step for start, step in zip(starts, lane_steps, strict=True)]
                    yield OutputBlock(
                        k,
                        schedule,
                        args,
                        self._source,
                        prefetcher,
                        tile,
                        staged=places[0],
                        outputs=places[1:],
                        indices=(plane, d, h, w, element),
                        rows_left=rows - h,
                        lanes_left=run - element,
                        column=column.value,
                        row_pitch=args.row_pitch.held(),
                        repeated=repeated,
                    )
                    column.value = k.select((column.value + 1).equals(args.period), 0, column.value + 1)

    def _moved_up(self, h: Value, rows: Value, starts: list[Pointer]) -> tuple[Value, Value, list[Pointer]]:
        """In place, a block must not pass the last row. Returns how many rows it repeats, its top and its cursors."""
        schedule, band, strides = self._schedule, self._schedule.bands[0], self._args.dims[ROWS].strides
        repeated = self._k.maximum(h + schedule.height - rows, 0) // band.upsampling * band.upsampling
        back = [repeated // band.upsampling * band.stride * strides[schedule.inputs[0].array]]
        back += [repeated * strides[output.array] for output in schedule.outputs]
        return repeated, h - repeated, [start + -distance for start, distance in zip(starts, back, strict=True)]
