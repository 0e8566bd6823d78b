"""Scalars, vectors and pointers of generated code. Each operator appends an LLVM instruction."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from asyncflow.backends.cpu.processor import Processor
from asyncflow.ir import BOOL, INT64, DType
from asyncflow.ir.dtypes import UINT8

Operand: TypeAlias = "Val | int | float"


class Writer(Protocol):
    """What values need of the `emit.Function` that they belong to."""

    cpu: Processor

    def add(self, instruction: str) -> None: ...
    def assign(self, instruction: str) -> str: ...
    def value(self, dtype: DType, lanes: int, instruction: str) -> Val: ...
    def literal(self, number: float, dtype: DType = ..., lanes: int = ...) -> Val: ...
    def integer(self, number: Val | int) -> Val: ...
    def lane_numbers(self, lanes: int, dtype: DType = ...) -> Val: ...
    def call(
        self, callee: str | Val, *arguments: Any, returns: DType | None = ..., lanes: int = ...
    ) -> Val: ...
    def array(self, count: Val | int, dtype: DType = ...) -> Pointer: ...
    def variable(self, initial: Val | int) -> Any: ...
    def when(self, condition: Val) -> Any: ...
    def loop(self, start: Val | int, stop: Val | int) -> Any: ...


def type_name(dtype: DType, lanes: int = 1) -> str:
    if dtype.kind == "f":
        element = "float" if dtype.itemsize == 4 else "double"
    else:
        element = "i1" if dtype.kind == "b" else f"i{dtype.itemsize * 8}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def literal_text(number: float, dtype: DType) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    if dtype.kind == "b":
        return "true" if number else "false"
    half = 1 << (dtype.itemsize * 8 - 1)
    return str((int(number) + half) % (2 * half) - half)


class Val:
    """A scalar, or a vector of `lanes` elements. Scalars and Python numbers spread to fit vectors."""

    __slots__ = ("dtype", "function", "lanes", "text")

    def __init__(self, function: Writer, dtype: DType, lanes: int, text: str) -> None:
        self.function = function
        self.dtype = dtype
        self.lanes = lanes
        self.text = text

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth yet: use `when` or `choose`")

    def like(self, other: Operand) -> Val:
        """A Python number with this value's type."""
        return other if isinstance(other, Val) else self.function.literal(other, self.dtype, self.lanes)

    def spread(self, lanes: int) -> Val:
        if self.lanes == lanes:
            return self
        vector = type_name(self.dtype, lanes)
        first = self.function.value(self.dtype, lanes, f"insertelement {vector} poison, {self}, i32 0")
        return first.shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], second: Val | None = None) -> Val:
        """The chosen lanes of this vector followed by `second`. A single lane is a scalar."""
        if len(picks) == 1:
            return self.function.value(self.dtype, 1, f"extractelement {self}, i32 {picks[0]}")
        other = f"{self.type} poison" if second is None else second
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.function.value(self.dtype, len(picks), f"shufflevector {self}, {other}, {mask}")

    def by_register(self, step: Callable[..., Val], *others: Val) -> Val:
        """`step(self, *others)`, for an instruction that takes one register. This may fill several."""
        operands = [self, *(other.spread(self.lanes) for other in others)]
        if self.lanes * self.dtype.itemsize <= self.function.cpu.vector_bytes:
            return step(*operands)
        halves = (
            [x.shuffle(range(at, at + self.lanes // 2)) for x in operands] for at in (0, self.lanes // 2)
        )
        low, high = (first.by_register(step, *rest) for first, *rest in halves)
        return low.shuffle(range(self.lanes), high)

    def binary(self, instruction: str, other: Operand, dtype: DType | None = None) -> Val:
        second = self.like(other)
        lanes = max(self.lanes, second.lanes)
        text = f"{instruction} {self.spread(lanes)}, {second.spread(lanes).text}"
        return self.function.value(self.dtype if dtype is None else dtype, lanes, text)

    def _by_kind(self, floats: str, signed: str, unsigned: str) -> str:
        return floats if self.dtype.kind == "f" else signed if self.dtype.kind == "i" else unsigned

    def __add__(self, other: Operand) -> Val:
        return self.binary(self._by_kind("fadd", "add", "add"), other)

    def __sub__(self, other: Operand) -> Val:
        return self.binary(self._by_kind("fsub", "sub", "sub"), other)

    def __rsub__(self, other: Operand) -> Val:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Val:
        return self.binary(self._by_kind("fmul", "mul", "mul"), other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Val:
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: Operand) -> Val:
        return self.like(other) / self

    def __floordiv__(self, other: Operand) -> Val:
        """For counts and positions, which are never negative."""
        return self.binary("udiv", other)

    def ceil_divide(self, divisor: int) -> Val:
        return (self + (divisor - 1)) // divisor

    def __mod__(self, other: Operand) -> Val:
        return self.binary("urem", other)

    def __neg__(self) -> Val:
        if self.dtype.kind != "f":
            return 0 - self
        return self.function.value(self.dtype, self.lanes, f"fneg {self}")

    def __and__(self, other: Operand) -> Val:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Val:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Val:
        return self.binary("xor", other)

    def __invert__(self) -> Val:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Val:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Val:
        return self.binary("ashr" if self.dtype.kind == "i" else "lshr", other)

    def _compare(self, relation: str, other: Operand) -> Val:
        return self.binary(self._by_kind("fcmp o", "icmp s", "icmp u") + relation, other, BOOL)

    def __lt__(self, other: Operand) -> Val:
        return self._compare("lt", other)

    def __le__(self, other: Operand) -> Val:
        return self._compare("le", other)

    def __gt__(self, other: Operand) -> Val:
        return self._compare("gt", other)

    def __ge__(self, other: Operand) -> Val:
        return self._compare("ge", other)

    def equals(self, other: Operand) -> Val:
        return self.binary(self._by_kind("fcmp oeq", "icmp eq", "icmp eq"), other, BOOL)

    def differs(self, other: Operand) -> Val:
        return self.binary(self._by_kind("fcmp une", "icmp ne", "icmp ne"), other, BOOL)

    def choose(self, yes: Operand, no: Operand) -> Val:
        """`yes` where this condition holds, else `no`. Two Python numbers give an int64."""
        typed = yes if isinstance(yes, Val) else no if isinstance(no, Val) else self.function.literal(0)
        a, b = typed.like(yes), typed.like(no)
        lanes = max(self.lanes, a.lanes, b.lanes)
        return self.function.value(a.dtype, lanes, f"select {self}, {a.spread(lanes)}, {b.spread(lanes)}")

    def at_least(self, bound: Operand) -> Val:
        """One instruction. A NaN here is kept; a NaN bound is ignored."""
        return (self < bound).choose(bound, self)

    def at_most(self, bound: Operand) -> Val:
        return (self > bound).choose(bound, self)

    def intrinsic(self, name: str, *others: Operand) -> Val:
        """An LLVM intrinsic whose operands and result all have one type."""
        operands = [self, *map(self.like, others)]
        lanes = max(operand.lanes for operand in operands)
        spread = [operand.spread(lanes) for operand in operands]
        return self.function.call(f"llvm.{name}.{spread[0].suffix}", *spread, returns=self.dtype, lanes=lanes)

    @property
    def suffix(self) -> str:
        """How this type is spelt in an intrinsic's name."""
        element = f"f{self.dtype.itemsize * 8}" if self.dtype.kind == "f" else type_name(self.dtype)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def times_plus(self, factor: Operand, addend: Operand) -> Val:
        """`self * factor + addend`, rounded once where the processor can."""
        if self.dtype.kind == "f" and self.function.cpu.has_fma:
            return self.intrinsic("fma", factor, addend)
        return self * factor + addend

    def any(self) -> Val:
        if self.lanes == 1:
            return self
        return self.function.call(f"llvm.vector.reduce.or.{self.suffix}", self, returns=BOOL)

    def viewed(self, dtype: DType) -> Val:
        """The same bits as elements of another type."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.function.value(dtype, lanes, f"bitcast {self} to {type_name(dtype, lanes)}")

    def to(self, dtype: DType) -> Val:
        """C's conversion. A float must be within the integer type's range."""
        if dtype == self.dtype:
            return self
        if dtype.kind == "b":
            return self.differs(0)
        widens = dtype.itemsize > self.dtype.itemsize or self.dtype.kind == "b"
        if dtype.kind == "f":
            instruction = self._by_kind("fpext" if widens else "fptrunc", "sitofp", "uitofp")
        elif self.dtype.kind == "f":
            instruction = "fptosi" if dtype.kind == "i" else "fptoui"
        elif widens:
            instruction = "sext" if self.dtype.kind == "i" else "zext"
        else:
            instruction = "trunc" if dtype.itemsize < self.dtype.itemsize else "bitcast"
        return self.function.value(
            dtype, self.lanes, f"{instruction} {self} to {type_name(dtype, self.lanes)}"
        )

    def pointer(self, dtype: DType = INT64) -> Pointer:
        """This integer as the address of elements of `dtype`."""
        return Pointer(self.function, dtype, self.function.assign(f"inttoptr {self} to ptr"))


class Pointer:
    """An address, which steps by elements. Booleans are a byte each in memory."""

    __slots__ = ("dtype", "function", "text")

    def __init__(self, function: Writer, dtype: DType, text: str) -> None:
        self.function = function
        self.dtype = dtype
        self.text = text

    def __str__(self) -> str:
        return f"ptr {self.text}"

    @property
    def _stored(self) -> DType:
        return UINT8 if self.dtype.kind == "b" else self.dtype

    @property
    def address(self) -> Val:
        return self.function.value(INT64, 1, f"ptrtoint {self} to i64")

    def viewed(self, dtype: DType) -> Pointer:
        return Pointer(self.function, dtype, self.text)

    def _stepped(self, count: Val | int) -> str:
        step = f"getelementptr {type_name(self._stored)}, {self}, {self.function.integer(count)}"
        return self.function.assign(step)

    def __add__(self, count: Val | int) -> Pointer:
        return Pointer(self.function, self.dtype, self._stepped(count))

    def __getitem__(self, index: Val | int) -> Val:
        return (self + index).load()

    def __setitem__(self, index: Val | int, value: Operand) -> None:
        (self + index).store(value if isinstance(value, Val) else self.function.literal(value, self.dtype))

    def load(self, lanes: int = 1, mask: Val | None = None) -> Val:
        """Lanes outside `mask` are zero, and their memory is not touched."""
        if mask is not None:
            return self._read("load", "p0", f"ptr align 1 {self.text}", mask)
        text = f"load {type_name(self._stored, lanes)}, {self}, align 1"
        return self.function.value(self._stored, lanes, text).to(self.dtype)

    def store(self, value: Val, mask: Val | None = None) -> None:
        value = value.to(self._stored)
        if mask is None:
            self.function.add(f"store {value}, {self}, align 1")
        else:
            self.function.call(
                f"llvm.masked.store.{value.suffix}.p0", value, f"ptr align 1 {self.text}", mask
            )

    def gather(self, indices: Val, mask: Val | None = None) -> Val:
        mask = self.function.literal(True, BOOL, indices.lanes) if mask is None else mask
        return self._read("gather", f"v{indices.lanes}p0", self._each(indices), mask)

    def scatter(self, indices: Val, value: Val, mask: Val) -> None:
        value = value.to(self._stored)
        name = f"llvm.masked.scatter.{value.suffix}.v{value.lanes}p0"
        self.function.call(name, value, self._each(indices), mask)

    def _each(self, indices: Val) -> str:
        return f"<{indices.lanes} x ptr> align {self.dtype.itemsize} {self._stepped(indices)}"

    def _read(self, verb: str, suffix: str, place: str, mask: Val) -> Val:
        zero = self.function.literal(0, self._stored, mask.lanes)
        name = f"llvm.masked.{verb}.{zero.suffix}.{suffix}"
        return self.function.call(name, place, mask, zero, returns=zero.dtype, lanes=mask.lanes).to(
            self.dtype
        )

    def prefetch(self, level: int) -> None:
        self.function.call("llvm.prefetch.p0", self, "i32 0", f"i32 {4 - level}", "i32 1")

    # The rest are atomic, on an int64, and sequentially consistent unless they say otherwise.

    def observe(self) -> Val:
        return self.function.value(INT64, 1, f"load atomic i64, {self} seq_cst, align 8")

    def publish(self, value: Val | int) -> None:
        """A store with release order."""
        self.function.add(f"store atomic {self.function.integer(value)}, {self} release, align 8")

    def fetch_add(self, value: Val | int) -> Val:
        return self.function.value(INT64, 1, f"atomicrmw add {self}, {self.function.integer(value)} seq_cst")

    def exchange(self, value: Val | int) -> Val:
        return self.function.value(INT64, 1, f"atomicrmw xchg {self}, {self.function.integer(value)} seq_cst")

    def replace(self, old: Val | int, new: Val | int) -> Val:
        """Stores `new` if the value is `old`, and says whether it was."""
        operands = f"{self}, {self.function.integer(old)}, {self.function.integer(new)}"
        pair = self.function.assign(f"cmpxchg {operands} seq_cst seq_cst")
        return self.function.value(BOOL, 1, f"extractvalue {{i64, i1}} {pair}, 1")
