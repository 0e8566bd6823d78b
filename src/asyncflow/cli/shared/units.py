"""Quantities and types as people read them."""

from asyncflow.ir import Type
from asyncflow.ir.types import map_dims

MAX_SIZE_EXPRESSION = 16


def type_name(type: Type) -> str:
    """With `?` for a size whose expression is too long to take in."""
    return str(map_dims(type, lambda dim: dim if dim.name or len(str(dim)) <= MAX_SIZE_EXPRESSION else None))


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.2f} {unit}"


def size(count: int) -> str:
    for scale, unit in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return counted(count, "byte")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
