"""What a kernel computes for each element of a grid of rows and columns.

These descriptions name no buffer and no run-time size, so a model's repeated layers share their kernels.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from asyncflow.ir import INT64, DType, Size
from asyncflow.loops.conditions import Declined
from asyncflow.loops.fusion import Group
from asyncflow.loops.nodes import Fold, Literal, Map, Node, Pick, Reduce, Routine, Source
from asyncflow.loops.views import Buffer, View, exact_quotient, runs_of


class Argument(NamedTuple):
    """An address or a size that the kernel is given at launch."""

    slot: int


Number: TypeAlias = int | Argument


class Access(NamedTuple):
    """Where an array's element is, for a row and a column. Strides count elements."""

    start: Argument
    dtype: DType
    # The row's number splits into these (size, stride) axes, outermost first. The first size is unused.
    rows: tuple[tuple[Number, Number], ...]
    step: Number  # From one column to the next.
    window: tuple[Number, ...] = ()  # Strides along the axes that a fold or a product runs over.


class Term(NamedTuple):
    """One value. `op` is an elementwise op's name, or one of these:

    - `literal`: the element whose bytes are `detail`.
    - `load`: the element of the access.
    - `position`: the access's own offset, as a number.
    - `index`: its operand as an offset along an axis of (size, stride) `sizes`. Fails if out of range.
    - `pick`: the element of the access, moved on by its operand.
    - `require`: fails unless its operand is true.
    - `fold`: the access, or the product of two, combined by `detail` over a window of `sizes`.
    - `reduce`: its operand combined by `detail` along the row.
    - `product`: the element of the matrix product that the kernel computes.
    - `store`, `store_row`: writes its operand to the access, for each element or once for the row.
    """

    op: str
    dtype: DType
    operands: tuple[int, ...] = ()  # Earlier terms.
    accesses: tuple[Access, ...] = ()
    sizes: tuple[Number, ...] = ()
    detail: str | bytes = ""


class Schedule(NamedTuple):
    """When each term is computed. A row is swept once for each reduction that another one needs."""

    varies: list[bool]  # Along the row. Other terms are computed once for it.
    sweep: list[int]  # The first sweep in which its operands are known.
    kept: list[int]  # The terms that later sweeps read back from scratch space.


def schedule(terms: tuple[Term, ...]) -> Schedule:
    varies: list[bool] = []
    sweep: list[int] = []
    kept: dict[int, None] = {}
    for term in terms:
        own = term.op in ("product", "store") or any(access.step != 0 for access in term.accesses)
        varies.append(term.op != "reduce" and (own or any(varies[at] for at in term.operands)))
        first = max((sweep[at] for at in term.operands), default=0)
        sweep.append(first + (term.op == "reduce"))
        for at in term.operands:
            if varies[at] and sweep[at] < first and terms[at].op not in ("load", "position"):
                kept[at] = None
    return Schedule(varies, sweep, list(kept))


class TermBuilder(ABC):
    """Spells out a group. Its renderer says which sizes are built into the kernel, and which are given."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._terms: dict[Term, int] = {}
        self._computed: dict[Buffer | None, int] = {}
        for node in group.nodes:
            if not isinstance(node, Routine):
                self._add(node)
        self.terms = tuple(self._terms)

    @abstractmethod
    def number(self, size: Size) -> Number: ...

    @abstractmethod
    def start(self, view: View) -> Argument:
        """The address of a view's first element, or without a buffer, its offset."""

    @property
    def rows(self) -> Size:
        group = self.group
        return _evenly(group.count, group.columns) if group.rows is None else group.rows

    def access(self, view: View, rank: int, columns: Size) -> Access:
        """Splits the first `rank` axes of a view into rows and columns."""
        runs = list(runs_of(view.shape[:rank], view.strides[:rank]))
        step: Size = 0
        if columns != 1:
            size, step = runs.pop()
            if (rest := _evenly(size, columns)) != 1:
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
        return self._term(Term("load" if source.buffer else "position", source.dtype, accesses=(access,)))

    def _add(self, node: Node) -> None:
        per_row, dtype, rank = node in self.group.per_row, node.target.dtype, len(node.shape)
        columns = 1 if per_row and not isinstance(node, Reduce) else self.group.columns
        operands = tuple(self._source(source, columns) for source in node.sources)
        match node:
            case Map(op="copy"):
                (result,) = operands
            case Map():
                result = self._term(Term(node.op, dtype, operands))
            case Pick():
                result = self._pick(node.arrays[0], rank, operands, columns)
            case _:
                folded = node.arrays if isinstance(node, Fold) else ()
                accesses = tuple(self.access(array, rank, columns) for array in folded)
                window = tuple(self.number(size) for array in folded[:1] for size in array.shape[rank:])
                result = self._term(Term(node.kind, dtype, operands, accesses, window, node.op))
        if node.target.is_whole:
            self._computed[node.written] = result
        if node.written in self.group.stored:
            access = self.access(node.target, len(node.target.shape), 1 if per_row else columns)
            self._term(Term("store_row" if per_row else "store", dtype, (result,), (access,)))

    def _pick(self, table: View, rank: int, indices: Sequence[int], columns: Size) -> int:
        offset = None
        for index, size, stride in zip(indices, table.shape[rank:], table.strides[rank:]):
            part = self._term(Term("index", INT64, (index,), sizes=(self.number(size), self.number(stride))))
            offset = part if offset is None else self._term(Term("add", INT64, (offset, part)))
        assert offset is not None
        access = self.access(table.axes(range(rank)), rank, columns)
        return self._term(Term("pick", table.dtype, (offset,), (access,)))


def _evenly(count: Size, columns: Size) -> Size:
    if (rows := exact_quotient(count, columns)) is None:
        raise Declined("a row is not evenly spaced")
    return rows
