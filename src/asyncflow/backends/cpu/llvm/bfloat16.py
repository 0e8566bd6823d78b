"""Rounding to bfloat16, and the instruction that multiplies pairs of them. A pair travels as one float32."""

from asyncflow.backends.cpu.llvm.values import Val, type_name
from asyncflow.backends.cpu.processor import Processor
from asyncflow.ir.dtypes import FLOAT32, INT16, UINT32


def is_native(cpu: Processor) -> bool:
    return cpu.vector_bytes == 64 and cpu.has("avx512bf16")


def rounded(x: Val) -> Val:
    """The nearest bfloat16, ties to even, as a float32."""
    bits = x.viewed(UINT32)
    nearest = (bits + ((bits >> 16 & 1) + 0x7FFF)) & 0xFFFF0000
    return x.differs(x).choose(float("nan"), nearest.viewed(FLOAT32))


def bits_of(x: Val) -> Val:
    """The nearest bfloat16, as an int16. Like the product, AVX-512 takes subnormal numbers as zero."""
    f = x.function
    if x.lanes < 4 or not is_native(f.cpu):
        return (rounded(x).viewed(UINT32) >> 16).to(INT16)
    narrow = f"<{x.lanes} x bfloat>"
    halves = f.assign(f"fptrunc {x} to {narrow}")
    return f.value(INT16, x.lanes, f"bitcast {narrow} {halves} to {type_name(INT16, x.lanes)}")


def paired(x: Val) -> Val:
    """Neighbouring lanes as pairs."""
    return bits_of(x).viewed(FLOAT32)


def interleaved(first: Val, second: Val) -> Val:
    """Each lane of one, paired with that of the other."""
    picks = [lane + half * first.lanes for lane in range(first.lanes) for half in (0, 1)]
    return bits_of(first).shuffle(picks, bits_of(second)).viewed(FLOAT32)


def multiply_add(a: Val, b: Val, total: Val) -> Val:
    """Adds both products of each lane's pairs to its float32."""
    code = '"vdpbf16ps $3, $2, $0", "=v,0,v,v"'
    return a.function.value(FLOAT32, total.lanes, f"call {total.type} asm {code}({total}, {a}, {b})")
