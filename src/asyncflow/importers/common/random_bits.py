"""Random bits as TensorFlow and XLA draw them from the Philox generator."""

from typing import Any, NamedTuple

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.operands import cast
from asyncflow.ir import DType
from asyncflow.ir.dtypes import UINT64
from asyncflow.ops.maths.random_bits import philox


class Stream(NamedTuple):
    key: Any
    low: Any
    high: Any

    def words(self, count: Any, dtype: DType, high_first: bool = False) -> Any:
        """`count` unsigned numbers as wide as `dtype`. A narrower one still uses up 32 bits."""
        if dtype.itemsize < 8:
            return cast(philox(*self, count), np.dtype(f"u{dtype.itemsize}"))
        pairs = ops.reshape(cast(philox(*self, 2 * count), UINT64), count, 2)
        low, high = (ops.take(pairs, at, axis=1) for at in ((1, 0) if high_first else (0, 1)))
        return low | high << np.array(32, UINT64)
