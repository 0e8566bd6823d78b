"""Updates that reuse their first operand's memory where they may. `passes/in_place.py` makes these ops."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncflow.ir import Array, Attributes, Resource, TensorType, Value
from asyncflow.ops.arrays.indexing import concatenate, scatter, scatter_into, update_slice_into
from asyncflow.ops.flow import ownership
from asyncflow.ops.registry import Effects, OpDef, Trait, define_internal


class PathOp(NamedTuple):
    """An op, without its first operand. It has `count` others."""

    definition: OpDef
    attributes: Attributes
    count: int  # type: ignore[assignment]


def _write_into(target: Array, operands: Sequence[Any], path: tuple[PathOp, ...]) -> None:
    """Checks every operand before it writes anything."""
    *views, last = path
    for definition, attributes, count in views:
        target, operands = definition.kernel(target, *operands[:count], **attributes), operands[count:]
    (scatter_into if last.definition is scatter else update_slice_into)(target, *operands, **last.attributes)


def _write(operands: list[Any], *, path: tuple[PathOp, ...], op: str) -> Array:
    # A row of the array itself, as in `x[i] = x[0]`, would count as another reader.
    operands[1:] = [x.copy() if x.base is operands[0] else x for x in operands[1:]]
    is_own = ownership.is_unshared(operands) and operands[0].flags.writeable
    target: Array = operands[0] if is_own else np.array(operands[0], order="C")
    _write_into(target, operands[1:], path)
    return target


# Its first operand, after a `scatter` or an `update_slice` (the `op`) into a view of it. The path has the
# view's transposes and slices, and then that op.
write = define_internal(
    "write",
    lambda x, *others, path, op: x.tensor,
    lambda *operands, **attributes: _write([*operands], **attributes),
    in_place=_write,
    traits=Trait.PREDICTABLE,
)


def _append(x: Array, *parts: Array, axis: int, op: str) -> Array:
    if len({part.shape[:axis] + part.shape[axis + 1 :] for part in (x, *parts)}) > 1:
        return np.concatenate((x, *parts), axis)  # For its error.
    end = x.shape[axis]
    store = ownership.claimed_store(x, axis, end + sum(part.shape[axis] for part in parts))
    for part in parts:
        store[(slice(None),) * axis + (slice(end, end := end + part.shape[axis]),)] = part
    return ownership.new_tip(store, axis, end)


# `concatenate`, whose result has room to grow further.
append = define_internal(
    "append", lambda *parts, axis, op: concatenate.infer(*parts, axis=axis), _append, traits=Trait.SIMPLE
)


def write_variable(*operands: Array, resource: Resource, path: tuple[PathOp, ...], op: str = "") -> Array:
    """Writes where the variable lies, unless somebody still has its old value."""
    with resource.lock:
        # From here on readers wait for the lock, so the references that are counted are all that there are.
        taken, resource.held = [resource.held], None
        try:
            assert taken[0] is not None
            is_own = ownership.is_alone(taken) and ownership.is_unshared(taken[0])
            (old,) = taken[0]
            owner = old if old.base is None else old.base
            if not (is_own and owner.flags.owndata and _layout(owner) == _layout(old)):
                owner = np.array(old, order="C")
            owner.flags.writeable = True
            try:
                _write_into(owner, operands, path)
            finally:
                owner.flags.writeable = False
            # A new object, since a device knows its copy of a variable by the array's identity.
            taken[0] = (owner.view(),)
            return taken[0][0]
        finally:
            resource.held = taken[0]


def _layout(array: Array) -> tuple[Any, ...]:
    return array.shape, array.strides, array.dtype


def _variable_type(*operands: Value, resource: Resource, **others: Any) -> TensorType:
    return resource.types[0]


# `write`, to a variable. Returns the new value.
variable_write = define_internal(
    "variable_write",
    _variable_type,
    write_variable,
    effects=lambda *, resource, **_: Effects(writes=(resource,)),
)
