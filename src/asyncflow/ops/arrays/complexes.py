"""Complex numbers from their parts. `a + 1j * b` won't do: it turns an infinite `b` into NaN."""

import numpy as np

from asyncflow.ir import Array, TensorType, Value
from asyncflow.ops.arrays.elementwise import define_elementwise
from asyncflow.ops.rules import broadcast_shapes, require, same_dtype


def _from_parts_type(real: Value, imag: Value) -> TensorType:
    dtype = same_dtype(real, imag)
    require(dtype in (np.float32, np.float64), f"the parts must be float32 or float64, not {real.type}")
    return TensorType(broadcast_shapes(real.tensor.shape, imag.tensor.shape), np.result_type(dtype, 1j))


def _from_parts(real: Array, imag: Array) -> Array:
    result = np.empty(np.broadcast_shapes(real.shape, imag.shape), np.result_type(real.dtype, 1j))
    result.real, result.imag = real, imag
    return result


from_parts = define_elementwise(
    "complex", _from_parts_type, _from_parts, gradient=lambda g, result, real, imag: (g.real, -g.imag)
)
