"""The inner loops for a few rows by a matrix that isn't packed, as in a decoder's attention over its cache.

Packing would take longer than the product, and keep the memory idle meanwhile. So these loops read the matrix
where it lies, once. Their sums are in the same order as a tile's, and so have the same bits.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from asyncflow.backends.cpu.llvm import bfloat16
from asyncflow.backends.cpu.llvm.emit import ENTRY, Function, Module, Variable
from asyncflow.backends.cpu.llvm.spans import spans
from asyncflow.backends.cpu.llvm.values import Val
from asyncflow.backends.cpu.processor import LINE_BYTES
from asyncflow.backends.cpu.products.tiles import MAX_COLUMNS, multiply_add
from asyncflow.backends.cpu.rows.transposes import transposed
from asyncflow.ir import INT64, DType

FEW_ROWS = 4
# The lines that are read across all the columns before the next, so that a wide matrix is read in order.
BAND = 8
# How many of the matrix's stored rows are asked for ahead of their use.
AHEAD = 32


class FewRows(NamedTuple):
    """`entry(height, rows, depth, matrix, stride, columns, result)`, with rows and result as for `Tiles`.

    `stride` is from one row of the matrix to the next, or if it is transposed, from one column to the next.
    """

    dtype: DType
    is_transposed: bool
    # Whether the rows are pairs of bfloat16, to which the matrix is rounded too.
    rounds: bool

    def emit(self, module: Module) -> None:
        entry = module.function(ENTRY, 7)
        for height in (1, FEW_ROWS):
            product = _Product(module.function(f"height{height}", 7), self, height)
            product.by_columns() if self.is_transposed else product.by_rows()
            with entry.when(entry.parameters[0] <= height):
                entry.give(entry.call(f"height{height}", *entry.parameters, returns=INT64))


class _Product:
    def __init__(self, f: Function, recipe: FewRows, height: int) -> None:
        real, rows, self.depth, matrix, self.stride, self.columns, result = f.parameters
        self.f, self.dtype, self.rounds = f, recipe.dtype, recipe.rounds
        self.matrix, self.result = matrix.pointer(self.dtype), result.pointer(self.dtype)
        # Rows that aren't there repeat the last.
        self.rows = [rows.pointer()[(real - 1).at_most(row)].pointer(self.dtype) for row in range(height)]
        self.lanes, self.per_line = f.cpu.vector_bytes // self.dtype.itemsize, 1 + self.rounds
        self.lines = self.depth.ceil_divide(self.per_line)

    def by_rows(self) -> None:
        f, lanes = self.f, self.lanes
        abreast = 4 if f.cpu.vector_bytes == 64 or len(self.rows) == 1 else 2
        wide = self.columns - self.columns % (abreast * lanes)
        with f.loop(0, self.lines, BAND) as top:
            with f.loop(0, wide, abreast * lanes) as column:
                self._band(top, column, abreast, None)
            for span in spans(f, wide, self.columns, lanes):
                self._band(top, span.column, 1, span.mask)

    def _band(self, top: Val, column: Val, abreast: int, mask: Val | None) -> None:
        f, lanes, offsets = self.f, self.lanes, range(0, abreast * self.lanes, self.lanes)
        places = [
            [self.result + (column + (row * MAX_COLUMNS + at)) for row in range(len(self.rows))]
            for at in offsets
        ]
        sums = [[f.variable((top > 0).choose(place.load(lanes), 0)) for place in own] for own in places]
        with f.loop(top, (top + BAND).at_most(self.lines)) as line:
            for at, totals in zip(offsets, sums):

                def row(k: Val, at: int = at) -> Val:
                    place = self.matrix + (k * self.stride + column + at)
                    (place + self.stride * AHEAD).prefetch(level=2)
                    return place.load(lanes, mask)

                self._add(totals, line, self._line(line, row))
        for own, totals in zip(places, sums):
            for place, total in zip(own, totals):
                place.store(total.value)

    def by_columns(self) -> None:
        """Turns squares of the matrix in registers. Columns that aren't there repeat the last."""
        f, lanes, per_line = self.f, self.lanes, self.per_line
        square = self.depth // per_line & -lanes
        with f.loop(0, self.columns, lanes) as column:
            totals = [f.variable(f.literal(0, self.dtype, lanes)) for _ in self.rows]
            starts = [(column + lane).at_most(self.columns - 1) * self.stride for lane in range(lanes)]
            with f.loop(0, square, lanes) as top:
                corner = self.matrix + top * per_line
                # In the order of memory, where the columns are adjacent.
                upcoming = self.matrix + ((column + AHEAD) * self.stride + top * (per_line * lanes))
                for at in range(0, lanes * lanes * per_line, LINE_BYTES // self.dtype.itemsize):
                    (upcoming + at).prefetch(level=2)
                own = [(corner + start).load(lanes * per_line) for start in starts]
                for at, line in enumerate(transposed([*map(bfloat16.paired, own)] if self.rounds else own)):
                    self._add(totals, top + at, line)
            with f.loop(square, self.lines) as line:
                offsets = (column + f.lane_numbers(lanes)).at_most(self.columns - 1) * self.stride
                self._add(totals, line, self._line(line, lambda k: (self.matrix + k).gather(offsets)))
            for row, total in enumerate(totals):
                (self.result + (column + row * MAX_COLUMNS)).store(total.value)

    def _line(self, line: Val, row: Callable[[Val], Val]) -> Val:
        return packed_line(line, self.depth, row) if self.rounds else row(line)

    def _add(self, totals: Sequence[Variable], line: Val, elements: Val) -> None:
        add = bfloat16.multiply_add if self.rounds else multiply_add
        for row, total in zip(self.rows, totals):
            total.value = add(row[line].spread(self.lanes), elements, total.value)


def packed_line(line: Val, depth: Val, row: Callable[[Val], Val]) -> Val:
    """Two rows of a matrix as pairs of bfloat16. A last row that is alone is paired with zeros."""
    second = (line * 2 + 1 < depth).choose(row((line * 2 + 1).at_most(depth - 1)), 0)
    return bfloat16.interleaved(row(line * 2), second)
