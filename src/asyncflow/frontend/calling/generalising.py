"""Which sizes to leave symbolic when a call fits none of a function's traces."""

from collections.abc import Iterator

from asyncflow.ir import Dim, Size, TensorType, Type, dims
from asyncflow.ir.types import substituted


def generalised(types: list[Type], earlier: list[Type]) -> list[Type]:
    """`types`, with a symbol wherever `earlier` differs. Sizes that moved together share one."""
    symbols: dict[tuple[Size, Size], Dim] = {}
    result: list[Type] = []
    for new, old in zip(types, earlier):
        if not (isinstance(new, TensorType) and isinstance(old, TensorType)):
            return types
        if (
            new.dtype != old.dtype
            or new.shape is None
            or old.shape is None
            or len(new.shape) != len(old.shape)
        ):
            return types
        shape = (
            a
            if a == b and isinstance(a, int)
            else symbols.setdefault((a, b), dims.symbol(f"n{len(symbols)}"))
            for a, b in zip(new.shape, old.shape)
        )
        result.append(TensorType(tuple(shape), new.dtype))
    return result


def attempts(general: list[Type], exact: list[Type]) -> Iterator[list[Type]]:
    """Types to trace for: with every varying size symbolic, then with all but one, then with only one."""
    pairs = [
        (a.shape or (), b.shape or ())
        for a, b in zip(general, exact)
        if isinstance(a, TensorType) and isinstance(b, TensorType)
    ]
    given = {a: b for shapes in pairs for a, b in zip(*shapes) if isinstance(a, Dim) and a != b}
    everything = set(given)
    for free in (everything, *(everything - {size} for size in given), *({size} for size in given)):
        if free:
            bindings = {size: size if size in free else value for size, value in given.items()}
            yield [substituted(type, bindings) for type in general]
