"""The kernel for matrix products and convolutions, with the ops that follow applied tile by tile.

A task is a block of rows by a group of panels, for one matrix of a stack. For each tile it lists its rows'
addresses and calls the code for `Tiles`, which all products share. The sums come back on the stack, and the
following ops are applied as they are read from there. So only this outer part is compiled for each layer.
"""

import itertools
import math
from contextlib import ExitStack
from typing import NamedTuple

from asyncflow.backends.cpu.llvm import bfloat16
from asyncflow.backends.cpu.llvm.emit import Function, Module
from asyncflow.backends.cpu.llvm.spans import Span, last_span, spans
from asyncflow.backends.cpu.llvm.values import Pointer, Val
from asyncflow.backends.cpu.products.few_rows import FEW_ROWS, packed_line
from asyncflow.backends.cpu.products.tiles import DEPTH_BLOCK, MAX_COLUMNS
from asyncflow.backends.cpu.rows.body import ROW_SLACK, Arguments, Body, kernel_entry
from asyncflow.backends.cpu.rows.transposes import transposed
from asyncflow.ir import BOOL, INT64
from asyncflow.loops.terms import Access, Argument, Number, Term


class ProductKernel(NamedTuple):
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
    width: int  # Of a panel.
    # For narrow weights: the lines of a panel, and each table's address with its bytes for one column.
    lines: int | None = None
    tables: tuple[tuple[Argument, int], ...] = ()
    # Whether it packs both factors as pairs of bfloat16.
    rounds: bool = False
    # The address of the code for `FewRows`, if there may be so few.
    few_rows: Argument | None = None
    # In a pipeline: where in scratch space all the matrix's panels are kept, or 0; and whether they are yet.
    kept: tuple[Argument, Argument] | None = None

    def emit(self, module: Module) -> None:
        task = _Task(self, *kernel_entry(module))
        if self.right.window:
            task.multiply_while_packing()
        else:
            task.multiply_by_panels()


def packs_in_parts(right: Access, segments: tuple[int, ...], depth: Number) -> bool:
    """Whether whole panels might outgrow the cache. Each part's sums then wait in scratch space."""
    return bool(right.window) and not segments and not (isinstance(depth, int) and depth <= DEPTH_BLOCK)


def _tile_count(height: Val) -> Val:
    return height.ceil_divide(height.function.cpu.tile_rows)


def _tile_heights(height: Val) -> tuple[Val, Val]:
    """The least, and how many tiles have one row more. They are even, as a tile of a row or two is slow."""
    return height // _tile_count(height), height % _tile_count(height)


def _tiles_of_block(height: Val, block: Val, blocks: Val) -> tuple[Val, Val]:
    return _tile_count(height) * block // blocks, _tile_count(height) * (block + 1) // blocks


def rows_of_block(height: Val, block: Val, blocks: Val) -> list[Val]:
    """Its first row, and the one after its last."""
    low, taller = _tile_heights(height)
    return [tile * low + tile.at_most(taller) for tile in _tiles_of_block(height, block, blocks)]


class _Task:
    def __init__(self, kernel: ProductKernel, f: Function, arguments: Arguments) -> None:
        self.kernel, self.f, self.arguments = kernel, f, arguments
        self.dtype = kernel.left.dtype
        self.width = width = kernel.width
        self.body = Body(arguments, kernel.terms, kernel.columns, cut_every=width)
        self.height, columns = arguments[kernel.height], arguments[kernel.columns]
        task, blocks, groups = f.parameters[1], arguments[kernel.blocks], arguments[kernel.groups]
        group, block, self.matrix = task % groups, task // groups % blocks, task // groups // blocks
        self.wraps = (group + 1).equals(groups) & (block + 1 < blocks)
        self.right = arguments.pointer(kernel.right, self.matrix)
        self.offsets, self.segments = self._segment_offsets()
        self.depth = arguments[kernel.depth] * self.segments

        panel_count = columns.ceil_divide(width)
        first_panel, last_panel = panel_count * group // groups, panel_count * (group + 1) // groups
        self.count = last_panel - first_panel
        self.first, self.last = first_panel * width, (last_panel * width).at_most(columns)

        self.first_tile, self.last_tile = _tiles_of_block(self.height, block, blocks)
        self.low, self.taller = _tile_heights(self.height)
        self.rows = f.array(f.cpu.tile_rows)
        self.result = f.array(f.cpu.tile_rows * MAX_COLUMNS + ROW_SLACK, self.dtype)

    def multiply_by_panels(self) -> None:
        # Weights often come from main memory, so the next task's are fetched during this one.
        lines = self.kernel.lines or self.depth
        panels, steps = self.right + self.first * lines, self.count * lines
        ahead = self.wraps.choose(self.right.address, (panels + steps * self.width).address)
        tiles = self.last_tile - self.first_tile
        pace = (tiles + (self.width * self.dtype.itemsize - 1)) // tiles
        with self.f.loop(self.first_tile, self.last_tile) as tile:
            top, height = self._extent(tile)
            with self.f.loop(0, height) as row:
                self.body.prefetch(top + row, self.first, self.last)
            upcoming = ahead + (tile - self.first_tile) * steps * pace
            self._tile(tile, panels, 0, self.arguments[self.kernel.depth], upcoming, pace)
            self._finish(tile)

    def multiply_while_packing(self) -> None:
        f, kernel = self.f, self.kernel
        in_parts = packs_in_parts(kernel.right, kernel.segments, kernel.depth)
        scratch, run = f.parameters[2].pointer(self.dtype), self.arguments[kernel.depth]
        streams = f.literal(False, BOOL) if kernel.few_rows is None else self.height <= FEW_ROWS
        with f.loop(0, run, DEPTH_BLOCK if in_parts else run) as start:
            length = (run - start).at_most(DEPTH_BLOCK) if in_parts else run
            source = self.right + start * self.arguments[kernel.right.window[0]]
            panels, packs = self._place_of_panels(start, length * self.segments)
            with f.when(~streams & packs):
                self._pack(source, panels, length * self.segments)
            with f.loop(self.first_tile, self.last_tile) as tile:
                with f.when(~streams):
                    self._tile(tile, panels, start, length, panels.address, 0)
                if kernel.few_rows is not None:
                    with f.when(streams):
                        self._few_rows(tile, source, start, length, kernel.few_rows)
                if in_parts:
                    with f.when(run > DEPTH_BLOCK):
                        self._add_up(tile, scratch + self.count * (self.width * DEPTH_BLOCK), start > 0)
                with f.when((start + length).equals(run)):
                    self._finish(tile)

    def _place_of_panels(self, start: Val, length: Val) -> tuple[Pointer, Val]:
        """For that part of the depth; and whether they are still to be packed."""
        scratch = self.f.parameters[2]
        if self.kernel.kept is None:
            return scratch.pointer(self.dtype), self.f.literal(True, BOOL)
        offset, is_filled = (self.arguments[each] for each in self.kernel.kept)
        columns = self.arguments[self.kernel.columns].ceil_divide(self.width) * self.width
        elements = self._lines(start) * columns + self._lines(length) * self.first
        place = scratch + (offset > 0).choose(offset + elements * self.dtype.itemsize, 0)
        return place.pointer(self.dtype), is_filled.equals(0)

    def _extent(self, tile: Val) -> tuple[Val, Val]:
        """A tile's first row and its height."""
        top = self.matrix * self.height + tile * self.low + tile.at_most(self.taller)
        return top, self.low + (tile < self.taller).to(INT64)

    def _tile(
        self, tile: Val, panels: Pointer, start: Val | int, length: Val, ahead: Val, pace: Val | int
    ) -> None:
        height = self._point_at_rows(tile, start, length)
        left = height, self.rows.address, self.offsets.address, self.segments, self._lines(length)
        right = panels.address, self.count, self.result.address, ahead, pace
        tables = (self.arguments[table] + self.first * size for table, size in self.kernel.tables)
        self.f.call(self.arguments[self.kernel.tiles], *left, *right, *tables, returns=INT64)

    def _point_at_rows(self, tile: Val, start: Val | int, length: Val) -> Val:
        """Fills `rows`, and returns the tile's height."""
        top, height = self._extent(tile)
        with self.f.loop(0, height) as row:
            own = self.arguments.pointer(self.kernel.left, top + row) + start
            self.rows[row] = (self._rounded_row(own, row, length) if self.kernel.rounds else own).address
        return height

    def _lines(self, depth: Val) -> Val:
        return (depth + 1) >> 1 if self.kernel.rounds else depth

    def _rounded_row(self, source: Pointer, row: Val, length: Val) -> Pointer:
        """A copy of a row as pairs, the last of them filled with a zero."""
        f = self.f
        lanes = 2 * f.cpu.vector_bytes // self.dtype.itemsize
        pitch = (DEPTH_BLOCK + lanes) // 2
        pairs = f.array(f.cpu.tile_rows * pitch, self.dtype) + row * pitch
        for span in spans(f, f.literal(0), length, lanes):
            (pairs + (span.column >> 1)).store(bfloat16.paired(self.arguments.load(source, 1, span)))
        return pairs

    def _finish(self, tile: Val) -> None:
        top, height = self._extent(tile)
        with self.f.loop(0, height) as row:
            self.body.row(top + row, self.first, self.last, self.result + (row * MAX_COLUMNS - self.first))

    def _add_up(self, tile: Val, waiting: Pointer, has_earlier: Val) -> None:
        """Adds the earlier parts' sums to a tile's, and keeps the totals for the next part."""
        f, columns = self.f, self.count * self.width
        top, height = self._extent(tile)
        waiting += (top - self._extent(self.first_tile)[0]) * columns
        with f.loop(0, height) as row, f.loop(0, columns, self.width) as column:
            own, kept = self.result + (row * MAX_COLUMNS + column), waiting + (row * columns + column)
            with f.when(has_earlier):
                own.store(own.load(self.width) + kept.load(self.width))
            kept.store(own.load(self.width))

    def _few_rows(self, tile: Val, source: Pointer, start: Val, length: Val, code: Argument) -> None:
        (down,), step = self.kernel.right.window, self.kernel.right.step
        source += self.first * self.arguments[step]
        matrix = source.address, self.arguments[down if step == 1 else step], self.last - self.first
        left = self._point_at_rows(tile, start, length), self.rows.address, length
        self.f.call(self.arguments[code], *left, *matrix, self.result.address, returns=INT64)

    def _segment_offsets(self) -> tuple[Pointer, int]:
        f, kernel, count = self.f, self.kernel, math.prod(self.kernel.segments)
        offsets, filled = f.array(count), f.variable(0)
        with ExitStack() as loops:
            offset = f.literal(0)
            for size, stride in zip(kernel.segments, kernel.left.window):
                offset += loops.enter_context(f.loop(0, size)) * self.arguments[stride]
            offsets[filled.value] = offset
            filled.value += 1
        return offsets, count

    def _pack(self, source: Pointer, panels: Pointer, depth: Val) -> None:
        """Copies the task's columns of the right-hand matrix into panels, the last one padded with zeros."""
        f, arguments, width, first, last = self.f, self.arguments, self.width, self.first, self.last
        (down,), step = self.kernel.right.window, self.kernel.right.step
        whole, rounds, lines = last & -width, self.kernel.rounds, self._lines(depth)
        per_line = 1 + rounds

        def copy(span: Span, line: Val) -> None:
            def row(k: Val) -> Val:
                return arguments.load(source + k * arguments[down], step, span).spread(width)

            own = packed_line(line, depth, row) if rounds else row(line)
            (panels + ((span.column - first) * lines + line * width)).store(own)

        if down == 1 and step != 1:  # It is transposed, and is turned in registers a square at a time.
            lanes = f.cpu.vector_bytes // source.dtype.itemsize
            square = depth // per_line & -lanes
            with f.loop(first, whole, width) as column:
                for side in range(0, width, lanes):
                    with f.loop(0, square, lanes) as k:
                        corner = source + ((column + side) * arguments[step] + k * per_line)
                        own = [(corner + arguments[step] * at).load(lanes * per_line) for at in range(lanes)]
                        for lane, part in itertools.product(range(lanes, 2 * lanes), range(per_line)):
                            (corner + (arguments[step] * lane + part * lanes)).prefetch(level=1)
                        own = [*map(bfloat16.paired, own)] if rounds else own
                        for at, line in enumerate(transposed(own)):
                            (panels + ((column - first) * lines + (k + at) * width + side)).store(line)
                with f.loop(square, lines) as k:
                    copy(Span(column, width), k)
        else:
            with f.loop(0, lines) as k, f.loop(first, whole, width) as column:
                copy(Span(column, width), k)
        with f.when(whole < last), f.loop(0, lines) as k:
            copy(last_span(whole, last - whole, width), k)
