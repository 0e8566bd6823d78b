"""Writes a group of nodes as one CUDA kernel over its rows and columns.

A block has `blockDim.y` rows of `blockDim.x` threads. A row with no reduction is cut into pieces, a block for
each. One with reductions is swept once for each reduction that another needs, recomputing what it reads.
Sizes and strides are arguments, so a model's layers, and its batch sizes, share their kernels.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncflow.backends.cpu.machine.assembler import Declined
from asyncflow.backends.cpu.rows.arithmetic import identity
from asyncflow.backends.cuda.expressions import C_TYPES, PRELUDE, expression, literal
from asyncflow.ir import BOOL, INT64, DType
from asyncflow.loops.fusion import Group
from asyncflow.loops.nodes import Literal, Node, Source
from asyncflow.loops.views import Buffer, View, runs_of

KERNEL_NAME = "fused"
THREADS = 256
# Memory's full speed takes several loads in flight for each thread. Small arrays need the threads instead.
UNROLL = 4
MIN_UNROLLED_COUNT = 2**18
MIN_UNROLLED_COLUMNS = 128
# Below this, offsets and their sums fit an int, whose arithmetic is several times faster.
MAX_NARROW_INDEX = 2**30
# A launch takes 4 KiB of arguments.
MAX_ARGUMENTS = 512
MAX_BLOCKS = 2**31 - 1


class Pointer(NamedTuple):
    buffer: Buffer
    offset: int  # In bytes.


class Launch(NamedTuple):
    """The kernel takes the pointers, then the numbers."""

    source: str
    grid: tuple[int]
    block: tuple[int, int]
    pointers: Sequence[Pointer]
    numbers: Sequence[Any]


class _Term(NamedTuple):
    """Statements that define the value `v<position>`, or that have an effect."""

    code: str
    operands: tuple[int, ...]
    varies: bool  # Along the row.
    sweep: int  # The first in which its operands are known.


class _Reduction(NamedTuple):
    term: int
    dtype: DType
    combine: str
    operand: int


def launch_of(group: Group, flag: Buffer) -> Launch:
    """`flag` is set if an index is out of range, or a requirement isn't met."""
    return _Writer(group, flag).launch()


class _Writer:
    def __init__(self, group: Group, flag: Buffer) -> None:
        sizes: Any = group.count, group.columns
        self.group, self.flag = group, flag
        self.columns: int = sizes[1]
        self.rows: int = sizes[0] // self.columns
        self.pointers: dict[tuple[Pointer, DType, bool], str] = {}
        self.numbers: list[int] = []
        self.row_offsets: dict[tuple[Any, ...], str] = {}
        self.heading: list[str] = []
        self.terms: list[_Term] = []
        self.effects: list[int] = []
        self.reductions: list[_Reduction] = []
        self.known: dict[object, int] = {}
        self.reach = sizes[0]
        for node in group.nodes:
            self._add(node)

    def launch(self) -> Launch:
        columns, is_swept = self.columns, bool(self.reductions)
        is_large = columns >= MIN_UNROLLED_COLUMNS and self.rows * columns >= MIN_UNROLLED_COUNT
        unroll = UNROLL if is_large or is_swept else 1
        lanes = min(THREADS, 1 << (-(-columns // unroll) - 1).bit_length())
        pieces = 1 if is_swept else -(-columns // (lanes * unroll))
        blocks = -(-self.rows // (THREADS // lanes)) * pieces
        geometry = ", ".join(
            f"{name} = {self._number(size)}"
            for name, size in {"rows": self.rows, "columns": columns, "pieces": pieces}.items()
        )
        if len(self.pointers) + len(self.numbers) > MAX_ARGUMENTS or blocks > MAX_BLOCKS:
            raise Declined("a kernel is too large to launch")
        index = np.dtype(
            np.int32 if max(self.reach, *map(abs, self.numbers)) < MAX_NARROW_INDEX else np.int64
        )
        parameters = [
            *(
                f"{'' if writes else 'const '}{C_TYPES[dtype]}* __restrict__ {name}"
                for (_, dtype, writes), name in self.pointers.items()
            ),
            *(f"I n{at}" for at in range(len(self.numbers))),
        ]
        body = [
            f"const I {geometry};",
            "const I first = (I)blockIdx.x / pieces * (I)blockDim.y + (I)threadIdx.y;",
            "// Spare threads repeat the last row or column, to reach each barrier, but store nothing.",
            "const bool live = first < rows;",
            "const I row = live ? first : rows - 1;",
            *self.heading,
            *(self._sweeps() if is_swept else self._piece(unroll)),
        ]
        source = (
            f"typedef {C_TYPES[index]} I;\n\n{PRELUDE}\n"
            f'extern "C" __global__ void __launch_bounds__({THREADS})\n'
            f"  {KERNEL_NAME}({', '.join(parameters)}) {{\n" + "".join(f"  {line}\n" for line in body) + "}\n"
        )
        pointers, numbers = [key[0] for key in self.pointers], [index.type(n) for n in self.numbers]
        return Launch(source, (blocks,), (lanes, THREADS // lanes), pointers, numbers)

    def _piece(self, unroll: int) -> list[str]:
        varying = [at for at, term in enumerate(self.terms) if term.varies]
        return [
            *(term.code for term in self.terms if not term.varies),
            "#pragma unroll",
            f"for (I step = 0; step < {unroll}; ++step) {{",
            f"  const I stretch = (I)blockIdx.x % pieces * {unroll} + step;",
            "  const I wanted = stretch * (I)blockDim.x + (I)threadIdx.x;",
            "  const bool inside = live && wanted < columns;",
            "  const I column = wanted < columns ? wanted : columns - 1;",
            *(f"  {self.terms[at].code}" for at in varying),
            "}",
        ]

    def _sweeps(self) -> list[str]:
        lines: list[str] = []
        for sweep in range(max(term.sweep for term in self.terms) + 1):
            lines += [term.code for term in self.terms if term.sweep == sweep and not term.varies]
            totals = [each for each in self.reductions if self.terms[each.term].sweep == sweep + 1]
            effects = [at for at in self.effects if self.terms[at].varies and self.terms[at].sweep == sweep]
            if totals or effects:
                lines += [
                    *(
                        f"{C_TYPES[each.dtype]} a{each.term} = {_start(each.combine, each.dtype)};"
                        for each in totals
                    ),
                    f"#pragma unroll {UNROLL}",
                    "for (I column = threadIdx.x; column < columns; column += blockDim.x) {",
                    "  const bool inside = live;",
                    *(
                        f"  {self.terms[at].code}"
                        for at in self._needed([*effects, *(t.operand for t in totals)])
                    ),
                    *(
                        f"  a{t.term} = {_both(t.combine, t.dtype, f'a{t.term}', f'v{t.operand}')};"
                        for t in totals
                    ),
                    "}",
                ]
        return lines

    def _needed(self, roots: Iterable[int]) -> list[int]:
        """The terms that a sweep computes for each column."""
        needed = set(roots)
        for at in reversed(range(len(self.terms))):
            if at in needed and self.terms[at].varies:
                needed.update(self.terms[at].operands)
        return [at for at in sorted(needed) if self.terms[at].varies]

    def _add(self, node: Node) -> None:
        per_row, dtype = node in self.group.per_row, node.target.dtype
        columns = 1 if per_row and node.op != "reduce" else self.columns
        operands = tuple(self._source(source, columns) for source in node.sources)
        if node.op == "copy":
            (result,) = operands
        elif node.op == "require":
            self._effect(f"if (!v{operands[0]}) {self._failure()};", operands)
            return
        elif node.op == "reduce":
            result = self._reduce(node, operands[0])
        elif node.op == "pick":
            result = self._pick(node, operands, columns)
        elif node.op == "fold":
            result = self._fold(node, columns)
        else:
            named = [(f"v{at}", source.dtype) for at, source in zip(operands, node.sources)]
            result = self._value(dtype, expression(node.op, dtype, named), operands)
        if node.target.is_whole:
            self.known[node.written] = result
        if node.written in self.group.stored:
            offset, _ = self._offset(node.target, len(node.target.shape), 1 if per_row else columns)
            guard, target = (
                "live && threadIdx.x == 0" if per_row else "inside",
                self._pointer(node.target, True),
            )
            self._effect(f"if ({guard}) {target}[{offset}] = v{result};", (result,), varies=not per_row)

    def _source(self, source: Source, columns: int) -> int:
        if isinstance(source, Literal):
            return self._value(source.dtype, literal(*source))
        if source.buffer in self.known:
            return self.known[source.buffer]
        if (source, columns) not in self.known:
            offset, varies = self._offset(source, len(source.shape), columns)
            if source.buffer is None:
                code = f"{self._number(source.offset)} + {offset}"
            else:
                code = f"{self._pointer(source)}[{offset}]"
            self.known[source, columns] = self._value(source.dtype, code, varies=varies)
        return self.known[source, columns]

    def _reduce(self, node: Node, operand: int) -> int:
        at, type = len(self.terms), C_TYPES[node.target.dtype]
        combine = f"[]({type} x, {type} y) {{ return {_both(node.combine, node.target.dtype, 'x', 'y')}; }}"
        code = f"const {type} v{at} = across_row(a{at}, {combine});"
        self.terms.append(_Term(code, (operand,), False, self.terms[operand].sweep + 1))
        self.reductions.append(_Reduction(at, node.target.dtype, node.combine, operand))
        return at

    def _pick(self, node: Node, indices: Sequence[int], columns: int) -> int:
        table, rank = node.arrays[0], len(node.shape)
        offset, varies = self._offset(table, rank, columns)
        places = []
        for index, source, *axis in zip(indices, node.sources, table.shape[rank:], table.strides[rank:]):
            size, stride = map(self._number, axis)
            wrapped = (
                f"v{index} < 0 ? (long long)v{index} + {size} : " * (source.dtype.kind == "i") + f"v{index}"
            )
            place = self._value(INT64, wrapped, (index,))
            fits = self._value(BOOL, f"v{place} >= 0 && v{place} < {size}", (place,))
            self._effect(f"if (!v{fits}) {self._failure()};", (fits,))
            places.append(self._value(INT64, f"v{fits} ? v{place} * {stride} : 0", (place, fits)))
        moved = " + ".join([offset, *(f"v{place}" for place in places)])
        return self._value(table.dtype, f"{self._pointer(table)}[{moved}]", tuple(places), varies)

    def _fold(self, node: Node, columns: int) -> int:
        total, dtype, rank = f"v{len(self.terms)}", node.target.dtype, len(node.shape)
        window = [(at, size) for at, size in enumerate(node.arrays[0].shape) if at >= rank and size != 1]
        loops = "".join(f"for (I k{at} = 0; k{at} < {self._number(size)}; ++k{at}) " for at, size in window)
        reads, varies = [], False
        for array in node.arrays:
            offset, moves = self._offset(array, rank, columns)
            taps = "".join(f" + k{at} * {self._number(array.strides[at])}" for at, _ in window)
            reads.append(f"{self._pointer(array)}[{offset}{taps}]")
            varies |= moves
        element = reads[0] if len(reads) == 1 else _both("multiply", dtype, *reads)
        step = (
            f"{{ const {C_TYPES[dtype]} x = {element}; {total} = {_both(node.combine, dtype, total, 'x')}; }}"
        )
        return self._term(
            f"{C_TYPES[dtype]} {total} = {_start(node.combine, dtype)}; {loops}{step}", (), varies
        )

    def _offset(self, view: View, rank: int, columns: int) -> tuple[str, bool]:
        """Where the first `rank` axes put this row's and column's element, and whether the column matters."""
        shape: Any = view.shape
        strides: Any = view.strides
        self.reach = max(self.reach, sum(size * abs(stride) for size, stride in zip(shape, strides)))
        runs: list[Any] = list(runs_of(shape[:rank], strides[:rank]))
        step = 0
        if columns != 1:
            size, step = runs.pop()
            if size % columns:
                raise Declined("a row is not evenly spaced")
            runs += [(size // columns, step * columns)] * (size != columns)
        parts = [self._row_offset(tuple(runs))] if any(stride for _, stride in runs) else []
        parts += ["column" if step == 1 else f"column * {self._number(step)}"] if step else []
        return " + ".join(parts) or "0", step != 0

    def _row_offset(self, runs: tuple[Any, ...]) -> str:
        if runs not in self.row_offsets:
            rest, parts = "row", []
            for at, (size, stride) in reversed(list(enumerate(runs))):
                length = self._number(size) if at else ""
                if stride:
                    parts.append(f"{rest}{f' % {length}' if at else ''} * {self._number(stride)}")
                rest += f" / {length}"
            self.row_offsets[runs] = f"r{len(self.row_offsets)}"
            self.heading.append(f"const I {self.row_offsets[runs]} = {' + '.join(parts)};")
        return self.row_offsets[runs]

    def _pointer(self, view: Any, writes: bool = False) -> str:
        key = Pointer(view.buffer, view.offset * view.dtype.itemsize), view.dtype, writes
        return self.pointers.setdefault(key, f"p{len(self.pointers)}")

    def _failure(self) -> str:
        return f"*{self._pointer(View(self.flag, BOOL, (), ()), writes=True)} = true"

    def _number(self, number: Any) -> str:
        self.numbers.append(number)
        return f"n{len(self.numbers) - 1}"

    def _value(self, dtype: DType, code: str, operands: tuple[int, ...] = (), varies: bool = False) -> int:
        return self._term(f"const {C_TYPES[dtype]} v{len(self.terms)} = {code};", operands, varies)

    def _effect(self, code: str, operands: tuple[int, ...], varies: bool = False) -> None:
        self.effects.append(self._term(code, operands, varies))

    def _term(self, code: str, operands: tuple[int, ...], varies: bool) -> int:
        sources = [self.terms[at] for at in operands]
        sweep = max((source.sweep for source in sources), default=0)
        self.terms.append(_Term(code, operands, varies or any(source.varies for source in sources), sweep))
        return len(self.terms) - 1


def _both(op: str, dtype: DType, a: str, b: str) -> str:
    return expression(op, dtype, [(a, dtype), (b, dtype)])


def _start(combine: str, dtype: DType) -> str:
    return literal(dtype, np.array(identity(combine, dtype), dtype).tobytes())
