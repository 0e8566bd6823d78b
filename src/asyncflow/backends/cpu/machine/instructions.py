"""The programs of the register machine.

A program is an array of int64: a header, the registers' starting values, then instructions.
"""

import enum
from typing import NamedTuple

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
    LAUNCH = enum.auto()  # KERNEL, tasks, work, scratch, scratch bytes, COUNT, *(register, ADDEND)
    COPY = enum.auto()  # to, from, bytes
    REPEAT = enum.auto()  # WORDS BACK, address of a flag, address of a count, limit
    STOP = enum.auto()


class Header(NamedTuple):
    registers: int
    outputs: int
    threads: int
    cores: int
