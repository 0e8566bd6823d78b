"""Writes a group of nodes as one CUDA kernel over its rows and columns.

A block has `blockDim.y` rows of `blockDim.x` threads. A row with no reduction is cut into pieces, a block for
each. One with reductions is swept once for each reduction that another needs, recomputing what it reads.
Sizes and strides are arguments, so a model's layers, and its batch sizes, share their kernels.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncflow.backends.cuda.expressions import C_TYPES, PRELUDE, expression, literal
from asyncflow.ir import BOOL, DType, Size
from asyncflow.loops.conditions import Declined, Measure
from asyncflow.loops.fusion import Group
from asyncflow.loops.nodes import identity
from asyncflow.loops.terms import Access, Argument, Number, Term, TermBuilder, schedule
from asyncflow.loops.views import Buffer, View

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
    source: str
    grid: tuple[int]
    block: tuple[int, int]
    # Pointers and NumPy integers.
    arguments: Sequence[Any]
    is_empty: bool


class KernelSource(TermBuilder):
    """`flag` is set if an index is out of range, or a requirement isn't met."""

    def __init__(self, group: Group, flag: Buffer) -> None:
        # Each argument is a place in a buffer, or with no buffer and no dtype, a size.
        self._slots: dict[tuple[Buffer | None, Size, DType | None], Argument] = {}
        super().__init__(group)
        self._varies, self._sweep, _ = schedule(self.terms)
        self._is_swept = any(term.op == "reduce" for term in self.terms)
        self._written = {term.accesses[0].start for term in self.terms if term.op.startswith("store")}
        self._failure = ""
        if any(node.can_fail for node in group.nodes):
            self._written.add(place := self.start(View(flag, BOOL, (), ())))
            self._failure = f"*{_text(place)} = true"
        self._geometry = (
            f"rows = {_text(self.number(self.rows))}, columns = {_text(self.number(group.columns))}"
        )
        if len(self._slots) >= MAX_ARGUMENTS:
            raise Declined("a kernel has too many arguments")
        self._texts: dict[tuple[int, DType], str] = {}

    def number(self, size: Size) -> Number:
        if isinstance(size, int) and size in (0, 1):
            return size
        return self._slots.setdefault((None, size, None), Argument(len(self._slots)))

    def start(self, view: View) -> Argument:
        key = view.buffer, view.offset, view.dtype if view.buffer else None
        return self._slots.setdefault(key, Argument(len(self._slots)))

    def launch(self, measure: Measure) -> Launch:
        rows, columns = measure(self.rows), measure(self.group.columns)
        is_large = columns >= MIN_UNROLLED_COLUMNS and rows * columns >= MIN_UNROLLED_COUNT
        unroll = UNROLL if is_large or self._is_swept else 1
        lanes = min(THREADS, 1 << max(-(-columns // unroll) - 1, 0).bit_length())
        pieces = 1 if self._is_swept else -(-columns // (lanes * unroll))
        if (blocks := -(-rows // (THREADS // lanes)) * pieces) > MAX_BLOCKS:
            raise Declined("a kernel is too large to launch")
        sizes = [buffer.count if buffer else size for buffer, size, _ in self._slots]
        reach = max(rows * columns, *(abs(measure(size)) for size in sizes))
        index = np.dtype(np.int32 if reach < MAX_NARROW_INDEX else np.int64)
        arguments: list[Any] = [
            Pointer(buffer, measure(size) * dtype.itemsize)
            if buffer and dtype is not None
            else index.type(measure(size))
            for buffer, size, dtype in self._slots
        ]
        if (unroll, index) not in self._texts:
            self._texts[unroll, index] = self._written_out(unroll, index)
        block, source = (lanes, THREADS // lanes), self._texts[unroll, index]
        return Launch(source, (blocks,), block, [*arguments, index.type(pieces)], is_empty=not blocks)

    def _written_out(self, unroll: int, index: DType) -> str:
        parameters = [
            f"{'const ' * (slot not in self._written)}{C_TYPES[dtype]}* __restrict__ {_text(slot)}"
            if dtype is not None
            else f"I {_text(slot)}"
            for (_, _, dtype), slot in self._slots.items()
        ]
        body = [
            f"const I {self._geometry};",
            "const I first = (I)blockIdx.x / pieces * (I)blockDim.y + (I)threadIdx.y;",
            "// Spare threads repeat the last row or column, to reach each barrier, but store nothing.",
            "const bool live = first < rows;",
            "const I row = live ? first : rows - 1;",
            *(self._sweeps() if self._is_swept else self._piece(unroll)),
        ]
        return (
            f"typedef {C_TYPES[index]} I;\n\n{PRELUDE}\n"
            f'extern "C" __global__ void __launch_bounds__({THREADS})\n'
            f"  {KERNEL_NAME}({', '.join([*parameters, 'I pieces'])}) {{\n"
            + "".join(f"  {line}\n" for line in body)
            + "}\n"
        )

    def _piece(self, unroll: int) -> list[str]:
        return [
            *(self._statement(at) for at, varies in enumerate(self._varies) if not varies),
            "#pragma unroll",
            f"for (I step = 0; step < {unroll}; ++step) {{",
            f"  const I stretch = (I)blockIdx.x % pieces * {unroll} + step;",
            "  const I wanted = stretch * (I)blockDim.x + (I)threadIdx.x;",
            "  const bool inside = live && wanted < columns;",
            "  const I column = wanted < columns ? wanted : columns - 1;",
            *(f"  {self._statement(at)}" for at, varies in enumerate(self._varies) if varies),
            "}",
        ]

    def _sweeps(self) -> list[str]:
        lines: list[str] = []
        for sweep in range(max(self._sweep) + 1):
            due = [at for at, own in enumerate(self._sweep) if own == sweep]
            lines += [self._statement(at) for at in due if not self._varies[at]]
            totals = {
                at: term
                for at, term in enumerate(self.terms)
                if term.op == "reduce" and self._sweep[at] == sweep + 1
            }
            needed = {at for at in due if self.terms[at].op in ("store", "require", "index")}
            needed.update(term.operands[0] for term in totals.values())
            for at in reversed(range(len(self.terms))):
                if at in needed and self._varies[at]:
                    needed.update(self.terms[at].operands)
            along = [f"  {self._statement(at)}" for at in sorted(needed) if self._varies[at]]
            if along or totals:
                lines += [
                    *(f"{C_TYPES[term.dtype]} t{at} = {_neutral(term)};" for at, term in totals.items()),
                    f"#pragma unroll {UNROLL}",
                    "for (I column = threadIdx.x; column < columns; column += blockDim.x) {",
                    "  const bool inside = live;",
                    *along,
                    *(
                        f"  t{at} = {_combined(t, f't{at}', f'v{t.operands[0]}')};"
                        for at, t in totals.items()
                    ),
                    "}",
                ]
        return lines

    def _statement(self, at: int) -> str:
        """Defines `v<at>`, or has an effect."""
        term = self.terms[at]
        type, names = C_TYPES[term.dtype], [f"v{operand}" for operand in term.operands]
        match term.op, term.accesses:
            case "literal", _:
                assert isinstance(term.detail, bytes)
                value = literal(term.dtype, term.detail)
            case "load" | "pick", (access,):
                value = _element(access, *names)
            case "position", (access,):
                value = " + ".join([_text(access.start), *_offsets(access, "(long long)")])
            case "store" | "store_row", (access,):
                guard = "inside" if term.op == "store" else "live && threadIdx.x == 0"
                return f"if ({guard}) {_element(access)} = {names[0]};"
            case "require", _:
                return f"if (!{names[0]}) {self._failure};"
            case "index", _:
                (size, stride), (given,) = map(_text, term.sizes), names
                is_signed = self.terms[term.operands[0]].dtype.kind == "i"
                wrapped = f"{given} < 0 ? (long long){given} + {size} : " * is_signed + given
                return (
                    f"long long v{at} = {wrapped}; "
                    f"if (v{at} < 0 || v{at} >= {size}) {self._failure}, v{at} = 0; v{at} *= {stride};"
                )
            case "reduce", _:
                value = f"across_row(t{at}, []({type} x, {type} y) {{ return {_combined(term, 'x', 'y')}; }})"
            case "fold", _:
                return _fold(term, f"v{at}")
            case _:
                dtypes = (self.terms[operand].dtype for operand in term.operands)
                value = expression(term.op, term.dtype, [*zip(names, dtypes)])
        return f"const {type} v{at} = {value};"


def _text(number: Number) -> str:
    return f"a{number.slot}" if isinstance(number, Argument) else str(number)


def _offsets(access: Access, widening: str = "") -> list[str]:
    """The row's share of an offset, and the column's. The compiler takes the first out of the loops."""
    parts, rest = [], f"{widening}row"
    for size, stride in reversed(access.rows):
        if stride != 0:
            parts.append(f"{rest}{f' % {_text(size)}' if size != 0 else ''} * {_text(stride)}")
        rest += f" / {_text(size)}"
    return parts + [f"{widening}column * {_text(access.step)}"] * (access.step != 0)


def _element(access: Access, *moved_by: str) -> str:
    return f"{_text(access.start)}[{' + '.join([*_offsets(access), *moved_by]) or 0}]"


def _fold(term: Term, total: str) -> str:
    axes = [at for at, size in enumerate(term.sizes) if size != 1]
    loops = "".join(f"for (I k{at} = 0; k{at} < {_text(term.sizes[at])}; ++k{at}) " for at in axes)
    reads = [_element(each, *(f"k{at} * {_text(each.window[at])}" for at in axes)) for each in term.accesses]
    element = reads[0] if len(reads) == 1 else _combined(term._replace(detail="multiply"), *reads)
    type, step = C_TYPES[term.dtype], f"{total} = {_combined(term, total, 'x')};"
    return f"{type} {total} = {_neutral(term)}; {loops}{{ const {type} x = {element}; {step} }}"


def _combined(term: Term, a: str, b: str) -> str:
    return expression(str(term.detail), term.dtype, [(a, term.dtype), (b, term.dtype)])


def _neutral(term: Term) -> str:
    return literal(term.dtype, np.array(identity(str(term.detail), term.dtype), term.dtype).tobytes())
