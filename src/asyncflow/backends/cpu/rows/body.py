"""Emits a kernel's terms for one row at a time, as vector loops over its columns.

A term that is the same along a row is computed once for it. The others are computed in sweeps: a reduction's
total is known only when a sweep ends, so what needs it waits for the next. Costly values that a later sweep
needs are kept in scratch space.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from asyncflow.backends.cpu.llvm.emit import ENTRY, Function, Module, Variable
from asyncflow.backends.cpu.llvm.spans import Span, lanes_to_hold, last_span
from asyncflow.backends.cpu.llvm.values import Pointer, Val
from asyncflow.backends.cpu.processor import LINE_BYTES
from asyncflow.backends.cpu.rows.arithmetic import OPERATIONS, across_lanes, cast
from asyncflow.ir import INT64
from asyncflow.ir.dtypes import FLOAT64, UINT64
from asyncflow.loops.nodes import identity
from asyncflow.loops.terms import Access, Argument, Number, Term, schedule

# A longer sum is added up in blocks of this many vectors, which bounds its rounding error.
SUM_BLOCK = 128
MAX_UNROLLED_WINDOW = 9
# A row in scratch space has room for this many more elements, so that its last vector needs no mask.
ROW_SLACK = 64
# The most rows that take a sweep in turn.
MAX_BUNCH = 8


class Share(NamedTuple):
    """How many rows a kernel has, and how many of them each task takes."""

    rows: Argument
    per_task: Argument


class Arguments:
    """A kernel's arguments, and the addresses that follow from them."""

    def __init__(self, f: Function) -> None:
        self.f = f
        # Stand-ins for the addresses that some arguments give.
        self.redirected: Mapping[Argument, Pointer] = {}

    def __getitem__(self, number: Number) -> Val:
        return self.f.word(number.slot) if isinstance(number, Argument) else self.f.literal(number)

    def offset(self, access: Access, row: Val) -> Val:
        total = self.f.literal(0)
        for size, stride in reversed(access.rows[1:]):
            total += row % self[size] * self[stride]
            row //= self[size]
        return total + row * self[access.rows[0][1]] if access.rows else total

    def pointer(self, access: Access, row: Val) -> Pointer:
        start = self.redirected.get(access.start) or self[access.start].pointer(access.dtype)
        return start + self.offset(access, row)

    def bounds(self, share: Share) -> tuple[Val, Val]:
        """This task's first row, and the one after its last."""
        first = self.f.parameters[1] * self[share.per_task]
        return first, (first + self[share.per_task]).at_most(self[share.rows])

    def load(self, row: Pointer, step: Number, span: Span) -> Val:
        return span.load(row + span.column * self[step], step if isinstance(step, int) else self[step])

    def store(self, row: Pointer, step: Number, span: Span, value: Val) -> None:
        span.store(row + span.column * self[step], value, step if isinstance(step, int) else self[step])


def kernel_entry(module: Module) -> tuple[Function, Arguments]:
    """Every kernel is `entry(arguments, task, scratch)`, which returns 1 if it meets a bad index or check."""
    f = module.function(ENTRY, 3)
    return f, Arguments(f)


def checked_index(given: Val, size: Val) -> tuple[Val, Val]:
    """The index, counted from the start, and whether it is out of range."""
    index = given.to(INT64)
    if given.dtype.kind == "i":
        index = (index < 0).choose(index + size, index)
    return index, index.to(UINT64) >= size.to(UINT64)


class Body:
    def __init__(
        self, arguments: Arguments, terms: tuple[Term, ...], columns: Number, cut_every: int = ROW_SLACK
    ) -> None:
        """Parts of a row may start at any multiple of `cut_every`, a power of two."""
        self.f = f = arguments.f
        self.arguments = arguments
        self.terms = terms
        self.columns = columns
        self.varies, self.sweep, self.kept = schedule(terms)
        # Two registers of float32 at a time: one chain of dependent steps can't keep a core busy.
        self.lanes = min(f.cpu.vector_bytes // 2, cut_every)
        if isinstance(columns, int):
            self.lanes = min(self.lanes, lanes_to_hold(columns))
        self.values: dict[int, Val] = {}
        self.starts: dict[Access, Pointer] = {}
        self.row_number = self.place_in_bunch = f.literal(0)
        self.products: Pointer | None = None
        self.same_for_all_rows = {
            at
            for at, term in enumerate(terms)
            if term.op == "load" and not term.accesses[0].rows and not self.varies[at]
        }
        for at in sorted(self.same_for_all_rows):
            self.values[at] = arguments.pointer(terms[at].accesses[0], f.literal(0)).load()

    def row(
        self, row: Val, first: Val | None = None, last: Val | None = None, products: Pointer | None = None
    ) -> None:
        """Computes a row, or its columns from `first` up to `last`, which must lie between whole vectors.

        `products` is where column 0 of the matrix product's row is, or would be.
        """
        self.products = products
        self._enter(row)
        for sweep in range(max(self.sweep) + 1):
            self._phase(sweep, first, last)

    def rows(self, start: Val, stop: Val, bunch: Val) -> None:
        """Computes whole rows, each sweep for a bunch of them before the next.

        A sweep waits for the last one's total, and so one row's wait overlaps another's work.
        """
        f = self.f
        per_row = [
            at
            for at, term in enumerate(self.terms)
            if not self.varies[at] and at not in self.same_for_all_rows and term.op != "literal"
        ]
        saved = {at: f.array(MAX_BUNCH, self.terms[at].dtype) for at in per_row}
        with f.loop(start, stop, bunch) as top:
            for sweep in range(max(self.sweep) + 1):
                with f.loop(0, (stop - top).at_most(bunch)) as self.place_in_bunch:
                    self._enter(top + self.place_in_bunch)
                    earlier = [at for at in per_row if at in self.values]
                    self.values.update({at: saved[at][self.place_in_bunch] for at in earlier})
                    self._phase(sweep, None, None)
                    for at in per_row:
                        if at in self.values and at not in earlier:
                            saved[at][self.place_in_bunch] = self.values[at]

    def prefetch(self, row: Val, first: Val, last: Val) -> None:
        """Starts to fetch what `row` will read and write in those columns."""
        for term in self.terms:
            if term.op in ("load", "store") and (access := term.accesses[0]).rows and access.step == 1:
                start = self.arguments.pointer(access, row)
                with self.f.loop(first, last, LINE_BYTES // access.dtype.itemsize) as column:
                    (start + column).prefetch(level=1)

    def _enter(self, row: Val) -> None:
        self.row_number = row
        self.starts = {
            access: self.arguments.pointer(access, row)
            for term in self.terms
            for access in term.accesses
            if term.op != "position"
        }

    def _phase(self, sweep: int, first: Val | None, last: Val | None) -> None:
        """The terms that have one value a row and can be known by now, and then a sweep along it."""
        due = [at for at, own in enumerate(self.sweep) if own == sweep and self.terms[at].op != "reduce"]
        for at in due:
            if not self.varies[at] and at not in self.same_for_all_rows:
                self.values[at] = self._compute(at, self.values, Span(self.f.literal(0), 1))
        along = [at for at in due if self.varies[at]]
        totals = [
            at for at, term in enumerate(self.terms) if term.op == "reduce" and self.sweep[at] == sweep + 1
        ]
        if along or totals:
            self._sweep(along, totals, first, last)

    def _sweep(self, along: list[int], totals: list[int], first: Val | None, last: Val | None) -> None:
        f, lanes, columns = self.f, self.lanes, self.arguments[self.columns]
        running = {at: f.variable(self._identity(self.terms[at], lanes)) for at in totals}
        begin, end = f.literal(0) if first is None else first, columns if last is None else last
        whole = end & -lanes
        sums = [
            running[at]
            for at in totals
            if self.terms[at].detail == "add" and self.terms[at].dtype.kind == "f"
        ]
        if not isinstance(self.columns, int) or self.columns >= lanes:
            for start, stop in self._blocks(begin, whole, sums):
                with f.loop(start, stop, lanes) as column:
                    self._pass(Span(column, lanes), along, running)
        if not isinstance(self.columns, int) or self.columns % lanes:
            with f.when(whole < end):
                inside = self.columns % lanes if isinstance(self.columns, int) else end - whole
                self._pass(last_span(whole, inside, lanes), along, running)
        for at, variable in running.items():
            self.values[at] = across_lanes(str(self.terms[at].detail), variable.value)

    def _blocks(self, begin: Val, end: Val, sums: list[Variable]) -> Iterator[tuple[Val, Val]]:
        """Yields once: the bounds of the loop over whole vectors, inside a loop over blocks if need be."""
        length = SUM_BLOCK * self.lanes
        if not sums or (isinstance(self.columns, int) and self.columns <= length):
            yield begin, end
            return
        wide = [self.f.variable(self.f.literal(0, FLOAT64, self.lanes)) for _ in sums]
        is_long = end - begin > length
        with self.f.loop(begin, end, length) as start:
            yield start, (start + length).at_most(end)
            with self.f.when(is_long):
                for total, block in zip(wide, sums):
                    total.value += block.value.to(FLOAT64)
                    block.value = 0
        with self.f.when(is_long):
            for total, block in zip(wide, sums):
                block.value = total.value.to(block.value.dtype)

    def _pass(self, span: Span, along: list[int], running: Mapping[int, Variable]) -> None:
        values = dict(self.values)

        def need(at: int) -> None:
            if at not in values:
                kept = at in self.kept
                values[at] = (
                    self._scratch(at, span).load(span.lanes) if kept else self._compute(at, values, span)
                )

        for at in along:
            if self.terms[at].op not in ("load", "position"):
                for operand in self.terms[at].operands:
                    need(operand)
                values[at] = self._compute(at, values, span)
                if at in self.kept:
                    self._scratch(at, span).store(values[at].spread(span.lanes))
        for at, total in running.items():
            term = self.terms[at]
            need(term.operands[0])
            value, neutral = values[term.operands[0]].spread(span.lanes), self._identity(term, span.lanes)
            if span.mask is not None:
                value = span.mask.choose(value, neutral)
            if span.lanes == 1 < self.lanes:
                value = self.f.lane_numbers(self.lanes).equals(0).choose(value, neutral)
            elif span.lanes < self.lanes:
                value = value.shuffle([min(lane, span.lanes) for lane in range(self.lanes)], neutral)
            total.value = self._combine(term, total.value, value)

    def _scratch(self, at: int, span: Span) -> Pointer:
        sizes = [self.terms[other].dtype.itemsize for other in self.kept]
        before = self.place_in_bunch * sum(sizes) + sum(sizes[: self.kept.index(at)])
        length = (self.arguments[self.columns] + ROW_SLACK) & -ROW_SLACK
        return (self.f.parameters[2] + length * before).pointer(self.terms[at].dtype) + span.column

    def _identity(self, term: Term, lanes: int) -> Val:
        return self.f.literal(identity(str(term.detail), term.dtype), term.dtype, lanes)

    def _combine(self, term: Term, total: Val, value: Val) -> Val:
        return OPERATIONS[str(term.detail)].emit(total, value)

    def _compute(self, at: int, values: Mapping[int, Val], span: Span) -> Val:
        term, arguments = self.terms[at], self.arguments
        operands = [values[operand] for operand in term.operands]
        match term.op, term.accesses:
            case "literal", _:
                assert isinstance(term.detail, bytes)
                return self.f.literal(np.frombuffer(term.detail, term.dtype)[0].item(), term.dtype)
            case "cast", _:
                return cast(operands[0], term.dtype)
            case "bitcast", _:
                return operands[0].viewed(term.dtype)
            case "load", (access,):
                return arguments.load(self.starts[access], access.step, span)
            case "store" | "store_row", (access,):
                arguments.store(self.starts[access], access.step, span, operands[0])
                return operands[0]
            case "position", (access,):
                start = arguments[access.start] + arguments.offset(access, self.row_number)
                return start + span.column * arguments[access.step] + span.offsets(arguments[access.step])
            case "product", _:
                assert self.products is not None
                return (self.products + span.column).load(span.lanes)
            case "index", _:
                size, stride = (arguments[each] for each in term.sizes)
                index, is_outside = checked_index(operands[0], size)
                self.f.fail_if(span.any(is_outside))
                return index * stride
            case "pick", (access,):
                if operands[0].lanes == 1:
                    return arguments.load(self.starts[access] + operands[0], access.step, span)
                place = self.starts[access] + span.column * arguments[access.step]
                return place.gather(operands[0] + span.offsets(arguments[access.step]), span.active)
            case "require", _:
                self.f.fail_if(span.any(~operands[0]))
                return operands[0]
            case "fold", _:
                return self._fold(term, span)
        return OPERATIONS[term.op].emit(*operands)

    def _fold(self, term: Term, span: Span) -> Val:
        arguments = self.arguments
        total = self.f.variable(self._identity(term, span.lanes))

        def take_in(tap: Sequence[Val | int]) -> None:
            factors = []
            for access in term.accesses:
                start = self.starts[access]
                for index, stride in zip(tap, access.window):
                    start += arguments[stride] * index
                factors.append(arguments.load(start, access.step, span))
            if len(factors) == 2:
                total.value = factors[0].times_plus(factors[1], total.value)
            else:
                total.value = self._combine(term, total.value, factors[0])

        unrolled: list[int] = []
        for size in reversed(term.sizes):
            if not isinstance(size, int) or size * math.prod(unrolled) > MAX_UNROLLED_WINDOW:
                break
            unrolled.insert(0, size)
        with ExitStack() as loops:
            looped = term.sizes[: len(term.sizes) - len(unrolled)]
            outer = [loops.enter_context(self.f.loop(0, arguments[size])) for size in looped]
            for inner in itertools.product(*map(range, unrolled)):
                take_in([*outer, *inner])
        return total.value
