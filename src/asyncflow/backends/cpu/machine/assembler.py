"""Builds a program for the register machine.

A program is an array of int64: a header, the registers' starting values, then instructions.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from asyncflow.backends.cpu.machine.memory import ALIGNMENT
from asyncflow.ir import Array, Dim, DType, Size, Value, dims
from asyncflow.ir.dtypes import as_dtype
from asyncflow.loops.conditions import Conditions, Declined, Given

MAX_REGISTERS = 8192
MAX_ARGUMENTS = 512


class Instruction(enum.IntEnum):
    """Operands are register numbers, except those in capitals."""

    ADD = enum.auto()  # result, a, b. All arithmetic gives up on overflow or a zero divisor.
    MUL = enum.auto()
    FLOOR_DIVIDE = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    REQUIRE_EQUAL = enum.auto()  # a, b
    REQUIRE_AT_MOST = enum.auto()  # a, b
    INPUT = enum.auto()  # address (the sizes go in the registers after it), INDEX, DTYPE, RANK
    READ = enum.auto()  # result, address, INDEX, BYTES: an integer from an input
    ARENA = enum.auto()  # address, bytes
    OUTPUT = enum.auto()  # address, INDEX, DTYPE, RANK, *sizes
    LAUNCH = enum.auto()  # kernel, tasks, work, scratch, scratch bytes, COUNT, *(register, ADDEND)
    COPY = enum.auto()  # to, from, bytes
    REPEAT = enum.auto()  # WORDS BACK, address of a flag, address of a count, limit
    STOP = enum.auto()


class Header(NamedTuple):
    registers: int
    outputs: int
    threads: int
    cores: int


@dataclass(frozen=True, slots=True)
class Register:
    """An integer that is known at run time. Arithmetic on it appends instructions."""

    assembler: Assembler
    number: int
    # An address, or derived from one, and so not known until the sizes have been checked.
    is_late: bool = False

    def __add__(self, other: Amount) -> Amount:
        return self if other == 0 else self.assembler.calculate(Instruction.ADD, self, other)

    def __mul__(self, other: Amount) -> Amount:
        return self if other == 1 else self.assembler.calculate(Instruction.MUL, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, other: Amount) -> Amount:
        return self if other == 1 else self.assembler.calculate(Instruction.FLOOR_DIVIDE, self, other)

    def __rfloordiv__(self, other: Amount) -> Amount:
        return self.assembler.calculate(Instruction.FLOOR_DIVIDE, other, self)


Amount: TypeAlias = int | Register


def _extreme(instruction: Instruction, choose: Callable[[int, int], int], a: Amount, b: Amount) -> Amount:
    if isinstance(a, Register):
        return a if a == b else a.assembler.calculate(instruction, a, b)
    return choose(a, b) if isinstance(b, int) else b.assembler.calculate(instruction, a, b)


def larger(a: Amount, b: Amount) -> Amount:
    return _extreme(Instruction.MAX, max, a, b)


def smaller(a: Amount, b: Amount) -> Amount:
    return _extreme(Instruction.MIN, min, a, b)


def ceil_divide(a: Amount, b: Amount) -> Amount:
    return (a + (b + -1)) // b


def aligned(size: Amount) -> Amount:
    return ceil_divide(size, ALIGNMENT) * ALIGNMENT


class Address(NamedTuple):
    """A sum that costs no instruction: a launch adds the two."""

    base: Amount
    offset: int = 0

    def moved(self, distance: Amount) -> Address:
        if isinstance(distance, int):
            return Address(self.base, self.offset + distance)
        return Address(self.base + distance, self.offset)


class Assembler:
    """Instructions go in three parts: sizes and checks, then allocation, then the work itself."""

    def __init__(self) -> None:
        self._registers: list[int] = []
        self._checks: list[int] = []
        self._allocation: list[int] = []
        self._work: list[int] = []
        self._constants: dict[int, int] = {}
        self._results: dict[tuple[Instruction, int, int], Register] = {}
        self._sizes: dict[Size, Amount] = {}
        self._inputs = 0
        self._outputs = 0

    def register(self, is_late: bool = False, initial: int = 0) -> Register:
        if len(self._registers) == MAX_REGISTERS:
            raise Declined("too many distinct sizes")
        self._registers.append(initial)
        return Register(self, len(self._registers) - 1, is_late)

    def preset(self, register: Register, initial: int) -> None:
        self._registers[register.number] = initial

    def _number(self, amount: Amount) -> int:
        if isinstance(amount, Register):
            return amount.number
        if amount not in self._constants:
            self._constants[amount] = self.register(initial=amount).number
        return self._constants[amount]

    def calculate(self, instruction: Instruction, a: Amount, b: Amount) -> Register:
        key = instruction, self._number(a), self._number(b)
        if key not in self._results:
            is_late = any(isinstance(operand, Register) and operand.is_late for operand in (a, b))
            result = self._results[key] = self.register(is_late)
            (self._work if is_late else self._checks).extend([instruction, result.number, *key[1:]])
        return self._results[key]

    def size(self, size: Size) -> Amount:
        if not isinstance(size, Dim):
            return int(size)
        if size not in self._sizes:
            total: Amount = 0
            for atoms, count in size.terms:
                term: Amount = count
                for atom in atoms:
                    term = term * self._atom(atom)
                total = total + term
            self._sizes[size] = total
        return self._sizes[size]

    def _atom(self, atom: dims.Atom) -> Amount:
        alone = Dim((((atom,), 1),))
        if alone not in self._sizes:
            parts = [self.size(part) for part in atom.args]
            if atom.kind == "relu":
                self._sizes[alone] = larger(parts[0], 0)
            elif atom.kind in ("floordiv", "product"):
                self._sizes[alone] = (operator.floordiv if atom.kind == "floordiv" else operator.mul)(*parts)
            else:
                raise Declined("a size depends on data")
        return self._sizes[alone]

    def check(self, inputs: Sequence[Value], conditions: Conditions) -> list[Register]:
        """Takes the inputs, and their sizes, unless those break a condition. Returns their addresses."""
        places = [self.input(value.dtype, value.ndim) for value in inputs]
        for step in conditions.steps:
            if isinstance(step, Given):
                (address, sizes), at, dtype = places[step.input], step.position, inputs[step.input].dtype
                self._sizes[step.symbol] = self.read(address, at, dtype) if step.is_element else sizes[at]
            else:
                instruction = Instruction.REQUIRE_EQUAL if step.is_equal else Instruction.REQUIRE_AT_MOST
                self.require(instruction, self.size(step.smaller), self.size(step.larger))
        return [address for address, _ in places]

    def require(self, instruction: Instruction, a: Amount, b: Amount) -> None:
        self._checks += [instruction, self._number(a), self._number(b)]

    def input(self, dtype: DType, rank: int) -> tuple[Register, list[Register]]:
        """The next input's address and sizes."""
        address, sizes = self.register(is_late=True), [self.register() for _ in range(rank)]
        self._checks += [Instruction.INPUT, address.number, self._inputs, id(as_dtype(dtype)), rank]
        self._inputs += 1
        return address, sizes

    def read(self, address: Register, index: int, dtype: DType) -> Register:
        """An integer from an input whose shape has been checked."""
        result = self.register()
        self._checks += [Instruction.READ, result.number, address.number, index, dtype.itemsize]
        return result

    def output(self, dtype: DType, shape: Sequence[Amount]) -> Register:
        address = self.register(is_late=True)
        self._allocation += [Instruction.OUTPUT, address.number, self._outputs, id(as_dtype(dtype))]
        self._allocation += [len(shape), *map(self._number, shape)]
        self._outputs += 1
        return address

    def arena(self, address: Register, size: Amount) -> None:
        self._checks += [Instruction.ARENA, address.number, self._number(size)]

    def launch(
        self,
        kernel: Register,
        tasks: Amount,
        work: Amount,
        scratch: tuple[Amount, Amount],
        arguments: Sequence[Address],
    ) -> None:
        if len(arguments) > MAX_ARGUMENTS:
            raise Declined("a kernel has too many arguments")
        amounts = map(self._number, (tasks, work, *scratch))
        self._work += [Instruction.LAUNCH, kernel.number, *amounts, len(arguments)]
        for base, offset in arguments:
            self._work += [self._number(0), base + offset] if isinstance(base, int) else [base.number, offset]

    def copy(self, target: Register, source: Register, size: Amount) -> None:
        self._work += [Instruction.COPY, target.number, source.number, self._number(size)]

    def advance(self, address: Register, distance: Amount) -> None:
        self._work += [Instruction.ADD, address.number, address.number, self._number(distance)]

    def repeat(self, flag: Register, count: Register, limit: Amount) -> None:
        """Does all the work again while the flag is set, up to `limit` times in all."""
        operands = flag.number, count.number, self._number(limit)
        self._work += [Instruction.REPEAT, len(self._work) + 5, *operands]

    def finish(self, threads: int, cores: int) -> Array:
        header = Header(len(self._registers), self._outputs, threads, cores)
        words = [*header, *self._registers, *self._checks, *self._allocation, *self._work, Instruction.STOP]
        try:
            return np.array(words, np.int64)
        except OverflowError:
            raise Declined("a size is too large") from None
