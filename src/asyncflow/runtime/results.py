"""Values as the caller receives them: arrays that are the caller's own, and lists for sequences."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncflow.ir import SequenceType, TensorType, Type


def exported(value: Any, type: Type) -> Any:
    """A copy of a value. An optional gives its item or None."""
    if isinstance(type, TensorType):
        return np.array(value, type.dtype, order="C")
    if isinstance(type, SequenceType):
        items = [exported(item, type.item) for item in value]
        return (items[0] if items else None) if type.optional else items
    return None


def exported_all(values: Sequence[Any], types: Sequence[Type], arguments: Sequence[Any]) -> list[Any]:
    """The results of a call that has ended, copied only where something else could reach their memory."""
    taken = {id(_owner(array)) for array in _arrays(arguments)}
    results = []
    for value, type in zip(values, types):
        # Constants and variables are read-only, so neither they nor views of them are `carray`.
        if isinstance(value, np.ndarray) and value.flags.carray:
            owner = value if value.base is None else _owner(value)
            whole = owner is value or owner.nbytes == value.nbytes
            if whole and owner.base is None and id(owner) not in taken:
                taken.add(id(owner))
                results.append(value)
                continue
        results.append(exported(value, type))
    return results


def _arrays(values: Sequence[Any]) -> list[Any]:
    arrays = []
    for value in values:
        if isinstance(value, np.ndarray):
            arrays.append(value)
        elif isinstance(value, tuple):
            arrays += _arrays(value)
    return arrays


def _owner(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
