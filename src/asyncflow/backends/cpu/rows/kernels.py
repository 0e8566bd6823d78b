"""The kernels for elementwise ops, gathers, windows and reductions, and for loops of scalars."""

from collections.abc import Sequence
from typing import NamedTuple

from asyncflow.backends.cpu.launches import Launch, LaunchBuilder
from asyncflow.backends.cpu.llvm.emit import Module
from asyncflow.backends.cpu.machine.assembler import Amount, ceil_divide, larger, smaller
from asyncflow.backends.cpu.rows.body import MAX_BUNCH, ROW_SLACK, Body, Share, kernel_entry
from asyncflow.ir import BOOL, DType
from asyncflow.loops.terms import Argument, Number, Term, schedule
from asyncflow.loops.views import View

# The work of one task of a row kernel: a few microseconds.
TASK_WORK = 32768
PIECE_COLUMNS = 4096
# A bunch of rows should stay in the first-level cache from one sweep to the next.
BUNCH_ELEMENTS = 2048
# About a fifth of a millisecond of scalar arithmetic.
SCALAR_LOOP_WORK = 200_000


class Pieces(NamedTuple):
    """How a long row is cut, so that threads can share it."""

    per_row: Argument
    columns: int


class RowKernel(NamedTuple):
    terms: tuple[Term, ...]
    columns: Number
    first_row: Argument
    share: Share
    pieces: Pieces | None
    bunch: Number  # Of rows, which take each sweep in turn.

    def emit(self, module: Module) -> None:
        f, arguments = kernel_entry(module)
        task, body = f.parameters[1], Body(arguments, self.terms, self.columns)
        first = last = None
        if self.pieces is not None:
            first = task % arguments[self.pieces.per_row] * self.pieces.columns
            last = (first + self.pieces.columns).at_most(arguments[self.columns])
            task //= arguments[self.pieces.per_row]
        start = arguments[self.first_row] + task * arguments[self.share.per_task]
        stop = (start + arguments[self.share.per_task]).at_most(arguments[self.share.rows])
        if self.bunch == 1:
            with f.loop(start, stop) as row:
                body.row(row, first, last)
        else:
            body.rows(start, stop, arguments[self.bunch])


def row_launch(builder: LaunchBuilder) -> Launch:
    group = builder.group
    rows, columns = builder.size(builder.rows), builder.size(group.columns)
    pieces: Amount = 1
    cut = None
    if not group.per_row and (not isinstance(columns, int) or columns > PIECE_COLUMNS):
        pieces = ceil_divide(columns, PIECE_COLUMNS)
        cut = Pieces(builder.argument(pieces), PIECE_COLUMNS)
    row_work = (columns + 8) * larger(builder.element_work, 1)
    rows_per_task = larger(TASK_WORK // row_work, 1)
    order = schedule(builder.terms)
    row_bytes = sum(builder.terms[at].dtype.itemsize for at in order.kept)
    bunch: Amount = 1
    if max(order.sweep) > 0:
        bunch = smaller(larger(BUNCH_ELEMENTS // larger(columns, 1), 1), MAX_BUNCH)
        rows_per_task = ceil_divide(rows_per_task, bunch) * bunch
    width = builder.number(group.columns)
    first_row, (share, tasks) = builder.argument(0), builder.share(rows, rows_per_task)
    own_bunch = bunch if isinstance(bunch, int) else builder.argument(bunch)
    return builder.launching(
        RowKernel(builder.terms, width, first_row, share, cut, own_bunch),
        tasks=tasks * pieces,
        work=rows * row_work,
        scratch_bytes=(columns + ROW_SLACK) * row_bytes * bunch if row_bytes else 0,
    )


class ScalarLoopKernel(NamedTuple):
    """Runs the body until it clears the flag, or `steps` times, with its state in registers."""

    terms: tuple[Term, ...]
    flag: Argument
    # Each has a dtype, and its addresses before and after a step.
    state: tuple[tuple[DType, Argument, Argument], ...]
    steps: int

    def emit(self, module: Module) -> None:
        f, arguments = kernel_entry(module)
        written = {self.flag: BOOL, **{after: dtype for dtype, _, after in self.state}}
        places = {address: f.array(1, dtype) for address, dtype in written.items()}
        for dtype, before, _ in self.state:
            places[before] = f.array(1, dtype)
            places[before][0] = arguments[before].pointer(dtype)[0]
        arguments.redirected = places

        taken = f.variable(0)
        with f.repeat() as leave_if:
            Body(arguments, self.terms, 1).row(f.literal(0))
            for _, before, after in self.state:
                places[before][0] = places[after][0]
            taken.value += 1
            leave_if(~places[self.flag][0])
            leave_if(taken.value.equals(self.steps))
        for address, dtype in written.items():
            arguments[address].pointer(dtype)[0] = places[address][0]


def scalar_loop_launch(builder: LaunchBuilder, flag: View, state: Sequence[tuple[View, View]]) -> Launch:
    carried = tuple((before.dtype, builder.start(before), builder.start(after)) for before, after in state)
    flag_address, work = builder.start(flag), builder.element_work
    assert isinstance(work, int)
    steps = max(SCALAR_LOOP_WORK // work, 1)
    recipe = ScalarLoopKernel(builder.terms, flag_address, carried, steps)
    return Launch(recipe, builder.arguments, tasks=1, work=SCALAR_LOOP_WORK // 20)
