"""The kernel for elementwise ops, gathers, windows and reductions: a loop over rows."""

from typing import NamedTuple

from asyncflow.backends.cpu.llvm.emit import ENTRY, Module
from asyncflow.backends.cpu.rows.body import Arguments, Body
from asyncflow.loops.terms import Argument, Number, Term


class Pieces(NamedTuple):
    """How a long row is cut, so that threads can share it."""

    per_row: Argument
    columns: int


class RowKernel(NamedTuple):
    """Like every kernel: `entry(arguments, task, scratch)`, which returns 1 if an index is out of range."""

    arguments: int
    terms: tuple[Term, ...]
    columns: Number
    first_row: Argument
    rows: Argument
    rows_per_task: Argument
    pieces: Pieces | None
    bunch: Number  # Of rows, which take each sweep in turn.

    def emit(self, module: Module) -> None:
        f = module.function(ENTRY, 3)
        arguments, task = Arguments(f, self.arguments), f.parameters[1]
        body = Body(arguments, self.terms, self.columns)
        first = last = None
        if self.pieces is not None:
            first = task % arguments[self.pieces.per_row] * self.pieces.columns
            last = (first + self.pieces.columns).at_most(arguments[self.columns])
            task //= arguments[self.pieces.per_row]
        start = arguments[self.first_row] + task * arguments[self.rows_per_task]
        stop = (start + arguments[self.rows_per_task]).at_most(arguments[self.rows])
        if self.bunch == 1:
            with f.loop(start, stop) as row:
                body.row(row, first, last)
        else:
            body.rows(start, stop, arguments[self.bunch])
