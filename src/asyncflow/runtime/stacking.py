"""A loop's outputs, stacked over its iterations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncflow.ir import Op
from asyncflow.ops.flow.sequences import stack_items
from asyncflow.runtime.failures import first_failure, op_failure


def stacked(loop: Op, output: int, rows: Sequence[Any]) -> Any:
    """The array of these rows, or the error of the first that failed."""
    row = loop.attributes["body"].results[1 + loop.attributes["carried"] + output]
    try:
        return first_failure(rows) or stack_items(rows, row.tensor)
    except (ValueError, MemoryError) as cause:
        return op_failure(loop, cause)


def detached(row: Any) -> Any:
    """A row to keep. As a view it would keep all of a larger array, and prevent updates of that in place."""
    is_part = type(row) is np.ndarray and isinstance(row.base, np.ndarray) and row.base.size > row.size
    return row.copy() if is_part else row
