"""Values as the caller receives them."""

from typing import Any

import numpy as np

from asyncflow.ir import SequenceType, TensorType, Type


def exported(value: Any, type: Type, shared: bool) -> Any:
    """An array that is the caller's own; a list for a sequence; the item or None for an optional.

    `shared` says that the value may be, or be a view of, an argument, another result or a kernel's own
    array. Constants and variables are read-only, and so are views of them.
    """
    if isinstance(type, TensorType):
        if shared or not isinstance(value, np.ndarray) or not value.flags.writeable:
            return np.array(value, type.dtype, order="C")
        return value
    if isinstance(type, SequenceType):
        items = [exported(item, type.item, shared=True) for item in value]
        return (items[0] if items else None) if type.optional else items
    return None
