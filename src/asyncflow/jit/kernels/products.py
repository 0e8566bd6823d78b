"""The kernel for matrix products and convolutions, with the ops that follow applied tile by tile.

A task is a block of rows by a group of panels, for one matrix of a stack.
"""

from contextlib import ExitStack
from typing import NamedTuple

from asyncflow.ir import INT64
from asyncflow.jit.kernels.body import Arguments, Body, Span, last_span
from asyncflow.jit.kernels.terms import Access, Argument, Number, Term
from asyncflow.jit.kernels.tiles import MAX_COLUMNS, panel_width
from asyncflow.jit.kernels.transposes import transposed
from asyncflow.jit.native.emit import ENTRY, Module
from asyncflow.jit.native.values import Pointer, Val

MAX_SEGMENTS = 4096


class ProductKernel(NamedTuple):
    arguments: int
    terms: tuple[Term, ...]
    columns: Number
    tiles: Argument  # The address of the code for `Tiles`.
    # Its rows run through the whole stack. Its window has the strides between a row's segments.
    left: Access
    segments: tuple[int, ...]
    depth: Number  # Of a segment.
    # Its rows are the matrices of the stack. Its window is the stride down a column, or empty for panels.
    right: Access
    height: Argument  # The rows of one matrix.
    blocks: Argument
    groups: Argument

    def emit(self, module: Module) -> None:
        f = module.function(ENTRY, 3)
        arguments, task = Arguments(f, self.arguments), f.parameters[1]
        dtype, width = self.left.dtype, panel_width(f.target, self.left.dtype)
        body = Body(arguments, self.terms, self.columns, cut_every=width)
        height, blocks, groups = arguments[self.height], arguments[self.blocks], arguments[self.groups]
        group, block, matrix = task % groups, task // groups % blocks, task // groups // blocks

        offsets, segments = self._segment_offsets(arguments)
        depth = arguments[self.depth] * segments
        panel_count = (arguments[self.columns] + (width - 1)) // width
        first_panel, last_panel = panel_count * group // groups, panel_count * (group + 1) // groups
        count = last_panel - first_panel
        first, last = first_panel * width, (last_panel * width).at_most(arguments[self.columns])

        # Rows are shared evenly among tiles, since a tile of one or two rows is slow.
        tile_count = (height + (f.target.tile_rows - 1)) // f.target.tile_rows
        low, taller = height // tile_count, height % tile_count
        first_tile, last_tile = tile_count * block // blocks, tile_count * (block + 1) // blocks

        right = arguments.pointer(self.right, matrix)
        if self.right.window:
            panels = f.parameters[2].pointer(dtype)
            self._pack(arguments, right, panels, first, last, depth)
            ahead, pace = panels.address, f.literal(0)
        else:
            # Weights often come from main memory, so the next task's are fetched during this one.
            panels = right + first * depth
            wraps = (group + 1).equals(groups) & (block + 1 < blocks)
            ahead = wraps.choose(right.address, (panels + count * width * depth).address)
            tiles_here = last_tile - first_tile
            pace = (tiles_here + (width * dtype.itemsize - 1)) // tiles_here

        rows, result = f.array(f.target.tile_rows), f.array(f.target.tile_rows * MAX_COLUMNS + 64, dtype)
        with f.loop(first_tile, last_tile) as tile:
            top = matrix * height + tile * low + tile.at_most(taller)
            tile_height = low + (tile < taller).to(INT64)
            with f.loop(0, tile_height) as row:
                rows[row] = arguments.pointer(self.left, top + row).address
            f.call(
                arguments[self.tiles],
                *(tile_height, rows.address, offsets.address, segments, arguments[self.depth]),
                *(
                    panels.address,
                    count,
                    result.address,
                    ahead + (tile - first_tile) * count * depth * pace,
                    pace,
                ),
                returns=INT64,
            )
            with f.loop(0, tile_height) as row:
                body.row(top + row, first, last, result + (row * MAX_COLUMNS - first))

    def _segment_offsets(self, arguments: Arguments) -> tuple[Pointer, int]:
        f, count = arguments.f, 1
        for size in self.segments:
            count *= size
        offsets, filled = f.array(count), f.variable(0)
        with ExitStack() as loops:
            offset = f.literal(0)
            for size, stride in zip(self.segments, self.left.window):
                offset += loops.enter_context(f.loop(0, size)) * arguments[stride]
            offsets[filled.value] = offset
            filled.value += 1
        return offsets, count

    def _pack(
        self, arguments: Arguments, source: Pointer, panels: Pointer, first: Val, last: Val, depth: Val
    ) -> None:
        """Copies columns of the right-hand matrix into panels, the last one padded with zeros."""
        f, width = arguments.f, panel_width(arguments.f.target, source.dtype)
        (down,), step = self.right.window, self.right.step
        whole = last & -width

        def copy(span: Span, k: Val) -> None:
            row = arguments.load(source + k * arguments[down], step, span).spread(width)
            (panels + ((span.column - first) * depth + k * width)).store(row)

        if down == 1 and step != 1:
            lanes = f.target.vector_bytes // source.dtype.itemsize
            square = depth & -lanes
            with f.loop(first, whole, width) as column:
                for side in range(0, width, lanes):
                    with f.loop(0, square, lanes) as k:
                        corner = source + ((column + side) * arguments[step] + k)
                        lines = [(corner + arguments[step] * lane).load(lanes) for lane in range(lanes)]
                        for at, line in enumerate(transposed(lines)):
                            (panels + ((column - first) * depth + (k + at) * width + side)).store(line)
                with f.loop(square, depth) as k:
                    copy(Span(column, width), k)
        else:
            with f.loop(0, depth) as k, f.loop(first, whole, width) as column:
                copy(Span(column, width), k)
        with f.when(whole < last), f.loop(0, depth) as k:
            copy(last_span(whole, last - whole, width), k)
