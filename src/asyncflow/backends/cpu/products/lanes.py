"""Multiply-adds of narrow integers that lie side by side in 32-bit lanes."""

from collections.abc import Callable
from functools import partial

import numpy as np

from asyncflow.backends.cpu.llvm.values import Val
from asyncflow.backends.cpu.processor import Processor
from asyncflow.ir import Array, DType
from asyncflow.ir.dtypes import INT16, INT32

# A lane of this type is two int16.
PAIRS = INT32
# And one of this is four bytes: unsigned ones on the left of a product, signed ones on the right.
QUADS: DType = np.dtype(np.uint32)


def has_vnni(cpu: Processor) -> bool:
    """Whether one instruction multiplies a vector of narrow integers and adds to the sums."""
    if cpu.vector_bytes == 64:
        return cpu.has("avx512vnni")
    return cpu.vector_bytes == 32 and cpu.has("avxvnni")


def is_plain_avx2(cpu: Processor) -> bool:
    """Whether a multiply-add of integers takes several instructions, and registers are few."""
    return cpu.vector_bytes == 32 and cpu.has("avx2") and not has_vnni(cpu)


def quad_weights(cpu: Processor) -> range:
    """The weights that `QUADS` multiply exactly."""
    if has_vnni(cpu):
        return range(-128, 128)
    # Two products are added as an int16 there, which a larger weight could saturate.
    return range(-64, 65) if is_plain_avx2(cpu) else range(0)


def _in_lanes(narrow: type, lane: DType, matrices: Array) -> Array:
    count = lane.itemsize // np.dtype(narrow).itemsize
    rows: list[Array] = [matrices[..., row::count, :].astype(narrow) for row in range(count)]
    return np.ascontiguousarray(np.stack(rows, axis=-1)).view(lane)[..., 0]


# How many rows of weights make one row of lanes, and the function that makes them.
IN_LANES: dict[DType, tuple[int, Callable[[Array], Array]]] = {
    PAIRS: (2, partial(_in_lanes, np.int16, PAIRS)),
    QUADS: (4, partial(_in_lanes, np.int8, QUADS)),
}


def multiply_add(a: Val, b: Val, total: Val) -> Val:
    f = a.function
    if has_vnni(f.cpu):
        # In assembly, since LLVM may split its intrinsic into two instructions.
        name = "vpdpbusd" if a.dtype == QUADS else "vpdpwssd"
        encoding, register = ("{vex} ", "x") if a.lanes == 8 else ("", "v")
        code = f'"{encoding}{name} $3, $2, $0", "={register},0,{register},{register}"'
        return f.value(total.dtype, total.lanes, f"call {total.type} asm {code}({total}, {a}, {b})")
    if a.dtype == QUADS:
        steps = "vpmaddubsw $4, $3, $1; vpmaddwd $5, $1, $1"
        return _added(total, steps, "x,x,m", a, b, f.literal(1, INT16, 16))
    if is_plain_avx2(f.cpu):
        return _added(total, "vpmaddwd $4, $3, $1", "x,x", a, b)
    if a.lanes == 16 and f.cpu.has("avx512bw"):
        halves = a.viewed(INT16), b.viewed(INT16)
        return total + f.call("llvm.x86.avx512.pmaddw.d.512", *halves, returns=INT32, lanes=a.lanes)
    return total + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)


def _added(total: Val, steps: str, constraints: str, *operands: Val) -> Val:
    """Adds what `steps` leave in `$1`. In assembly, since LLVM reorders such sums until registers run out."""
    f, results = total.function, f"{{{total.type}, {total.type}}}"
    code = f'"{steps}; vpaddd $1, $0, $0", "=x,=x,0,{constraints}"'
    both = f.assign(f"call {results} asm sideeffect {code}({', '.join(map(str, (total, *operands)))})")
    return f.value(total.dtype, total.lanes, f"extractvalue {results} {both}, 0")
