"""What can be told of a value from the operations that made it."""

from __future__ import annotations

from typing import Any, NamedTuple

from asyncflow.importers.common.operands import symbolic_shape
from asyncflow.importers.stablehlo.values import Value, known_size
from asyncflow.ir import Size, dims

# These keep their first operand's elements.
_REARRANGING = ("reshape", "dynamic_reshape", "broadcast_in_dim", "dynamic_broadcast_in_dim")
# Exporters take a few steps from an iota to an index. Stopping keeps long chains from being walked again.
_MAX_STEPS = 12


def matches(value: Value, pattern: Any, found: dict[str, Value]) -> bool:
    """A pattern is a number, a name to bind in `found`, or `(op, *operands)`. Comparing is as "LT"."""
    if isinstance(pattern, str):
        return found.setdefault(pattern, value) is value
    if not isinstance(pattern, tuple):
        return bool(value.uniform == pattern)
    name, *operands = pattern
    if value.origin is None or name != value.origin.attributes.get("comparison_direction", value.origin.name):
        return False
    return all(matches(operand, part, found) for operand, part in zip(value.operands, operands))


class Ramp(NamedTuple):
    """Integers `offset + sign * i`, where `source`, an iota or a counter, has each `i` below `length`."""

    source: Value
    length: Size
    sign: int = 1
    offset: Size = 0

    @property
    def least(self) -> Size:
        return self.offset if self.sign > 0 else self.offset - self.length + 1

    @property
    def greatest(self) -> Size:
        return self.least + self.length - 1


def ramp_of(value: Value, steps: int = _MAX_STEPS) -> Ramp | None:
    # Narrower integers may have wrapped round.
    if value.dtype.kind != "i" or value.dtype.itemsize < 4 or not steps:
        return None
    if value.trips is not None or value.made_by("iota", "dynamic_iota"):
        count = known_size(value.compact.size if value.trips is None else value.trips)
        return None if count is None else Ramp(value, count)
    if value.made_by("convert", *_REARRANGING):
        return ramp_of(value.operands[0], steps - 1)
    if not value.made_by("add", "subtract"):
        return None
    (left, right), sign = value.operands, 1 if value.made_by("add") else -1
    if right.uniform is not None and (ramp := ramp_of(left, steps - 1)):
        return ramp._replace(offset=ramp.offset + sign * right.uniform)
    if left.uniform is not None and (ramp := ramp_of(right, steps - 1)):
        return ramp._replace(sign=sign * ramp.sign, offset=left.uniform + sign * ramp.offset)
    return None


def is_never_negative(index: Value) -> bool:
    ramp = ramp_of(index)
    return ramp is not None and dims.is_nonnegative(ramp.least)


def is_within(index: Value, last: Any) -> bool:
    """Whether every element is known to be from 0 to `last`, so that it needs no clamping."""
    ramp = ramp_of(index)
    if ramp is None or (limit := known_size(last)) is None:
        return False
    return dims.is_nonnegative(ramp.least) and dims.is_nonnegative(limit - ramp.greatest)


def counts_along(value: Value, axis: int) -> bool:
    """Whether each element is its own position along the axis."""
    ramp = ramp_of(value)
    if ramp is None or ramp.source.trips is not None or (ramp.sign, ramp.offset) != (1, 0):
        return False
    shape = symbolic_shape(value.aligned) or ()
    is_line = all(size == (ramp.length if at == axis else 1) for at, size in enumerate(shape))
    return is_line and ramp.length == known_size(value.shape[axis])
