"""Random bits. JAX's usual generator is plain arithmetic, and only its "rbg" keys need an op."""

from typing import Any

from asyncflow import ops
from asyncflow.importers.common.operands import cast, product, vector
from asyncflow.importers.common.random_bits import Stream
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.stablehlo.module import Operation
from asyncflow.importers.stablehlo.registry import converts, dtype_of
from asyncflow.importers.stablehlo.values import Value, sizes_in
from asyncflow.ir.dtypes import UINT64


@converts("rng_bit_generator", "@stablehlo.dynamic_rng_bit_generator", takes="values")
def random_bits(
    state: Value, sizes: Value | None = None, *, rng_algorithm: str, operation: Operation
) -> list[Any]:
    """The specification leaves the bits open. These are XLA's on a CPU, whose default is Philox."""
    if rng_algorithm == "THREE_FRY" or state.dtype != UINT64:
        raise Unsupported("only Philox, with a state of 64-bit words, is supported; use JAX's usual keys")
    result = operation.result_types[1]
    shape, dtype = result.shape or () if sizes is None else sizes_in(sizes), dtype_of(result)
    key, low, *rest = (ops.take(state.array, at, axis=0) for at in range(state.shape[0]))
    # A state of two words lends its key to the counter.
    high, count = rest[0] if rest else key, product(shape)
    words = ops.reshape(Stream(key, low, high).words(count, dtype), *shape)
    per_step = 2 if dtype.itemsize == 8 else 4
    later = low + cast((count + per_step - 1) // per_step, UINT64)
    following = [key, later, high + cast(later < low, UINT64)][: state.shape[0]]
    return [vector(following, UINT64), words if words.dtype == dtype else ops.bitcast(words, dtype=dtype)]
