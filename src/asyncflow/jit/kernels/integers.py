"""Multiply-adds of narrow integers that lie side by side in 32-bit lanes."""

import numpy as np

from asyncflow.ir import DType
from asyncflow.jit.native.values import INT16, INT32, Val
from asyncflow.jit.target import Target

# A lane of this type is four bytes: unsigned ones on the left of a product, signed ones on the right.
QUADS: DType = np.dtype(np.uint32)
# Two products of bytes are added as an int16, which a larger weight could saturate.
MAX_QUAD_WEIGHT = 64


def is_plain_avx2(target: Target) -> bool:
    """Whether a multiply-add of integers takes several instructions, and registers are few."""
    return target.vector_bytes == 32 and target.has("avx2") and not target.has("avxvnni")


def multiply_add(a: Val, b: Val, total: Val) -> Val:
    """An int32 lane is a pair of int16. Only plain AVX2 takes `QUADS`."""
    f = a.function
    if a.dtype == QUADS:
        steps = "vpmaddubsw $4, $3, $1; vpmaddwd $5, $1, $1"
        return _added(total, steps, "x,x,m", a, b, f.literal(1, INT16, 16))
    if is_plain_avx2(f.target):
        return _added(total, "vpmaddwd $4, $3, $1", "x,x", a, b)
    for lanes, feature, name in [(16, "avx512bw", "avx512.pmaddw.d.512"), (8, "avx2", "avx2.pmadd.wd")]:
        if a.lanes == lanes and f.target.has(feature):
            # Where there is VNNI, LLVM merges this and the sum into one instruction.
            return total + f.call(
                f"llvm.x86.{name}", a.viewed(INT16), b.viewed(INT16), returns=INT32, lanes=lanes
            )
    return total + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)


def _added(total: Val, steps: str, constraints: str, *operands: Val) -> Val:
    """Adds what `steps` leave in `$1`. In assembly, since LLVM reorders such sums until registers run out."""
    f, results = total.function, f"{{{total.type}, {total.type}}}"
    code = f'"{steps}; vpaddd $1, $0, $0", "=x,=x,0,{constraints}"'
    both = f.assign(f"call {results} asm sideeffect {code}({', '.join(map(str, (total, *operands)))})")
    return f.value(total.dtype, total.lanes, f"extractvalue {results} {both}, 0")
