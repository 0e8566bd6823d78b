"""The types of values, and how they relate across function boundaries."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from asyncflow.ir import dims
from asyncflow.ir.dims import Dim, Size
from asyncflow.ir.dtypes import DType, dtype_name

MAX_RANK = 32

Shape: TypeAlias = tuple[Size, ...]


@dataclass(frozen=True, slots=True)
class TensorType:
    """An array. `shape` is None when even the rank is unknown."""

    shape: Shape | None
    dtype: DType

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join(map(_shown, self.shape))
        return f"{dtype_name(self.dtype)}[{sizes}]"


@dataclass(frozen=True, slots=True)
class SequenceType:
    """A tuple of items. Only the static sizes in `item` say anything: the others vary between items.

    An optional is a sequence of at most one item, which callers pass and get as the item or None.
    """

    item: Type
    optional: bool = False

    def __str__(self) -> str:
        return f"{'optional' if self.optional else 'sequence'}<{self.item}>"


@dataclass(frozen=True, slots=True)
class ChainType:
    """No payload (None at run time): it says only that something has happened, or has failed."""

    def __str__(self) -> str:
        return "chain"


Type: TypeAlias = TensorType | SequenceType | ChainType
CHAIN = ChainType()


def tensor(shape: Iterable[Size | None] | None, dtype: DType) -> TensorType:
    """A tensor type in which each None is a new, unknown size."""
    if shape is None:
        return TensorType(None, dtype)
    return TensorType(tuple(dims.symbol() if size is None else size for size in shape), dtype)


def fixed_shape(type: Type) -> tuple[int, ...] | None:
    """An array's shape, if every size is a number."""
    shape: Any = type.shape if isinstance(type, TensorType) else None
    return None if shape is None or any(isinstance(size, Dim) for size in shape) else shape


def map_dims(type: Type, change: Callable[[Dim], Size | None]) -> Type:
    """`type` with each symbolic size replaced. None stands for a new, unknown size."""
    if isinstance(type, SequenceType):
        return SequenceType(loosened(type.item), type.optional)
    if isinstance(type, TensorType) and type.shape:
        return tensor((change(size) if isinstance(size, Dim) else size for size in type.shape), type.dtype)
    return type


def loosened(type: Type) -> Type:
    """`type` with only its static sizes."""
    return map_dims(type, lambda _: None)


def substituted(type: Type, bindings: Mapping[Dim, Size]) -> Type:
    return map_dims(type, lambda size: dims.substitute(size, bindings))


def conflicts(a: Type, b: Type) -> bool:
    """Whether no value can have both types."""
    if isinstance(a, TensorType) and isinstance(b, TensorType):
        if a.dtype != b.dtype or a.shape is None or b.shape is None:
            return a.dtype != b.dtype
        return len(a.shape) != len(b.shape) or any(differ(m, n) for m, n in zip(a.shape, b.shape))
    if isinstance(a, SequenceType) and isinstance(b, SequenceType):
        # Sequences of different shapes share the empty one.
        return a.optional != b.optional or conflicts(_unranked(a.item), _unranked(b.item))
    return a != b


def differ(a: Size, b: Size) -> bool:
    """Whether two sizes are provably unequal."""
    return a != b and isinstance(a - b, int)


def join(a: Type, b: Type) -> Type:
    """The most exact type that covers both."""
    if conflicts(_unranked(a), _unranked(b)):
        raise TypeError(f"{a} and {b} are different types")
    if isinstance(a, SequenceType) and isinstance(b, SequenceType):
        return SequenceType(join(a.item, b.item), a.optional)
    if isinstance(a, TensorType) and isinstance(b, TensorType):
        if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
            return TensorType(None, a.dtype)
        return tensor((m if m == n else None for m, n in zip(a.shape, b.shape)), a.dtype)
    return a


def bind_sizes(parameters: Iterable[Type], arguments: Iterable[Type]) -> dict[Dim, Size]:
    """What a callee's symbolic sizes stand for in its caller. Raises where the types conflict."""
    parameters, arguments = list(parameters), list(arguments)
    if len(parameters) != len(arguments):
        raise TypeError(f"expected {len(parameters)} arguments, got {len(arguments)}")
    bindings: dict[Dim, Size] = {}
    for index, (parameter, argument) in enumerate(zip(parameters, arguments)):
        clash = conflicts(loosened(parameter), argument)
        if not clash and isinstance(parameter, TensorType) and isinstance(argument, TensorType):
            for own, given in zip(parameter.shape or (), argument.shape or ()):
                clash |= isinstance(own, Dim) and differ(bindings.setdefault(own, given), given)
        if clash:
            raise TypeError(f"argument {index} should be {parameter}, not {argument}")
    return bindings


def _unranked(type: Type) -> Type:
    return TensorType(None, type.dtype) if isinstance(type, TensorType) else type


def _shown(size: Size) -> str:
    """A formula of several unnamed sizes, such as `?+?+1`, tells a reader nothing."""
    return "?" if sum(symbol.name is None for symbol in dims.symbols_of(size)) > 1 else str(size)
