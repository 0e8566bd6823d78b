"""Turns a group of nodes into a kernel's recipe, its arguments, and its division into tasks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from asyncflow.backends.cpu.llvm import compiler
from asyncflow.backends.cpu.machine.assembler import (
    Address,
    Amount,
    Assembler,
    Declined,
    ceil_divide,
    larger,
    smaller,
)
from asyncflow.backends.cpu.machine.memory import Packer
from asyncflow.backends.cpu.processor import Target
from asyncflow.backends.cpu.products.tasks import product_launch
from asyncflow.backends.cpu.rows.arithmetic import OPERATIONS
from asyncflow.backends.cpu.rows.body import MAX_BUNCH, ROW_SLACK
from asyncflow.backends.cpu.rows.kernels import Pieces, RowKernel
from asyncflow.backends.cpu.rows.scalar_loops import Carried, ScalarLoopKernel
from asyncflow.backends.cpu.rows.transpose_tasks import transpose_launch
from asyncflow.ir import INT64, Dim, Size
from asyncflow.loops.buffers import aligned
from asyncflow.loops.fusion import Group
from asyncflow.loops.nodes import Literal, Node, Source
from asyncflow.loops.terms import Access, Argument, Number, Term, schedule
from asyncflow.loops.views import Buffer, View, count_of, exact_quotient, runs_of

# The work of one task of a row kernel: a few microseconds.
TASK_WORK = 32768
PIECE_COLUMNS = 4096
# A bunch of rows should stay in the first-level cache from one sweep to the next.
BUNCH_ELEMENTS = 2048
# About a fifth of a millisecond of scalar arithmetic.
SCALAR_LOOP_WORK = 200_000


class Launch(NamedTuple):
    recipe: compiler.Recipe
    arguments: list[Address]
    tasks: Amount
    work: Amount
    scratch_bytes: Amount = 0


class Site(NamedTuple):
    """What the launches of one program share."""

    assembler: Assembler
    address_of: Callable[[Buffer], Address]
    target: Target
    threads: int
    packer: Packer
    # Objects whose addresses the program holds.
    owned: list[object]


class LaunchBuilder:
    def __init__(self, site: Site, group: Group) -> None:
        self.site, self.group, self.size = site, group, site.assembler.size
        self.arguments: list[Address] = []
        self._slots: dict[object, Argument] = {}
        self._terms: dict[Term, int] = {}
        self._computed: dict[Buffer | None, int] = {}
        self.element_work: Amount = 0
        for node in group.nodes:
            if node.op != "routine":
                self._add(node)
        self.terms = tuple(self._terms)

    def argument(self, value: Address | Amount) -> Argument:
        self.arguments.append(value if isinstance(value, Address) else Address(value))
        return Argument(len(self.arguments) - 1)

    def number(self, size: Size) -> Number:
        if not isinstance(size, Dim):
            if abs(size) >= 2**62:
                raise Declined("a size is too large")
            return int(size)
        if size not in self._slots:
            self._slots[size] = self.argument(self.size(size))
        return self._slots[size]

    def start(self, view: View) -> Argument:
        key = view.buffer, view.offset, view.dtype
        if key not in self._slots:
            offset = self.size(view.offset)
            self._slots[key] = self.argument(
                offset
                if view.buffer is None
                else self.site.address_of(view.buffer).moved(offset * view.dtype.itemsize)
            )
        return self._slots[key]

    def access(self, view: View, rank: int, columns: Size) -> Access:
        """Splits the first `rank` axes of a view into rows and columns."""
        runs = list(runs_of(view.shape[:rank], view.strides[:rank]))
        step: Size = 0
        if columns != 1:
            size, step = runs.pop()
            rest = exact_quotient(size, columns)
            if rest is None:
                raise Declined("a row is not evenly spaced")
            if rest != 1:
                runs.append((rest, step * columns))
        if all(stride == 0 for _, stride in runs):
            runs = []
        rows = tuple(
            (self.number(size) if at else 0, self.number(stride)) for at, (size, stride) in enumerate(runs)
        )
        window = tuple(map(self.number, view.strides[rank:]))
        return Access(self.start(view), view.dtype, rows, self.number(step), window)

    def _term(self, term: Term) -> int:
        return self._terms.setdefault(term, len(self._terms))

    def _source(self, source: Source, columns: Size) -> int:
        if isinstance(source, Literal):
            return self._term(Term("literal", source.dtype, detail=source.data))
        if source.buffer in self._computed:
            return self._computed[source.buffer]
        access = self.access(source, len(source.shape), columns)
        self.element_work += 1 if access.step in (0, 1) else 8
        return self._term(
            Term("position" if source.buffer is None else "load", source.dtype, accesses=(access,))
        )

    def _add(self, node: Node) -> None:
        per_row, dtype, rank = node in self.group.per_row, node.target.dtype, len(node.shape)
        columns = 1 if per_row and node.op != "reduce" else self.group.columns
        operands = tuple(self._source(source, columns) for source in node.sources)
        if node.op == "copy":
            (result,) = operands
        elif node.op == "pick":
            result = self._pick(node.arrays[0], rank, operands, columns)
        elif node.op == "fold":
            window = node.arrays[0].shape[rank:]
            accesses = tuple(self.access(array, rank, columns) for array in node.arrays)
            result = self._term(
                Term("fold", dtype, (), accesses, tuple(map(self.number, window)), node.combine)
            )
            self.element_work += self.size(count_of(window))
        else:
            result = self._term(Term(node.op, dtype, operands, detail=node.combine))
            self.element_work += OPERATIONS[node.op].work if node.op in OPERATIONS and not per_row else 1
        if node.target.is_whole:
            self._computed[node.written] = result
        if node.written in self.group.stored:
            access = self.access(node.target, len(node.target.shape), 1 if per_row else columns)
            self._term(Term("store_row" if per_row else "store", dtype, (result,), (access,)))
            self.element_work += 1

    def _pick(self, table: View, rank: int, indices: Sequence[int], columns: Size) -> int:
        offset = None
        for index, size, stride in zip(indices, table.shape[rank:], table.strides[rank:]):
            part = self._term(Term("index", INT64, (index,), sizes=(self.number(size), self.number(stride))))
            offset = part if offset is None else self._term(Term("add", INT64, (offset, part)))
        assert offset is not None
        self.element_work += 4
        return self._term(
            Term("pick", table.dtype, (offset,), (self.access(table.axes(range(rank)), rank, columns),))
        )

    def start_of(self, buffer: Buffer) -> Argument | None:
        """The argument that holds the address of a whole buffer, if the kernel uses it."""
        return self._slots.get((buffer, 0, buffer.dtype))

    def launch(self, blocks: Amount | None = None) -> Launch:
        """A pipeline chooses its products' blocks of rows."""
        for node in self.group.nodes:
            if node.method is not None:
                return node.method(self)
        product = next((node for node in self.group.nodes if node.op == "product"), None)
        return (
            (transpose_launch(self) or self._rows())
            if product is None
            else product_launch(self, product, blocks)
        )

    def code(self, recipe: compiler.Recipe) -> Argument:
        """The address of a routine that the kernel calls."""
        code = compiler.load(recipe, self.site.target)
        self.site.owned.append(code)
        return self.argument(code.address)

    def launching(
        self, recipe: compiler.Recipe, tasks: Amount, work: Amount, scratch_bytes: Amount
    ) -> Launch:
        return Launch(recipe, self.arguments, tasks, work, aligned(scratch_bytes))

    def _rows(self) -> Launch:
        group = self.group
        count = exact_quotient(group.count, group.columns) if group.rows is None else group.rows
        if count is None:
            raise Declined("a row is not evenly spaced")
        rows, columns = self.size(count), self.size(group.columns)
        pieces: Amount = 1
        cut = None
        if not group.per_row and (not isinstance(columns, int) or columns > PIECE_COLUMNS):
            pieces = ceil_divide(columns, PIECE_COLUMNS)
            cut = Pieces(self.argument(pieces), PIECE_COLUMNS)
        row_work = (columns + 8) * larger(self.element_work, 1)
        rows_per_task = larger(TASK_WORK // row_work, 1)
        order = schedule(self.terms)
        row_bytes = sum(self.terms[at].dtype.itemsize for at in order.kept)
        bunch: Amount = 1
        if max(order.sweep) > 0:
            bunch = smaller(larger(BUNCH_ELEMENTS // larger(columns, 1), 1), MAX_BUNCH)
            rows_per_task = ceil_divide(rows_per_task, bunch) * bunch
        shape = (
            self.number(group.columns),
            self.argument(0),
            self.argument(rows),
            self.argument(rows_per_task),
        )
        own_bunch = bunch if isinstance(bunch, int) else self.argument(bunch)
        return Launch(
            RowKernel(len(self.arguments), self.terms, *shape, cut, own_bunch),
            self.arguments,
            tasks=ceil_divide(rows, rows_per_task) * pieces,
            work=rows * row_work,
            scratch_bytes=aligned((columns + ROW_SLACK) * row_bytes * bunch) if row_bytes else 0,
        )

    def scalar_loop(self, flag: View, state: Sequence[tuple[View, View]]) -> Launch:
        carried = tuple(
            Carried(before.dtype, self.start(before), self.start(after)) for before, after in state
        )
        flag_address = self.start(flag)
        assert isinstance(self.element_work, int)
        steps = max(SCALAR_LOOP_WORK // self.element_work, 1)
        recipe = ScalarLoopKernel(len(self.arguments), self.terms, flag_address, carried, steps)
        return Launch(recipe, self.arguments, tasks=1, work=SCALAR_LOOP_WORK // 20)
