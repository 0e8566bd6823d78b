"""Weights that a model stores in a few bits each, for products that keep them so."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.limits import spend_bytes
from asyncflow.ir import Array
from asyncflow.ir.dtypes import BFLOAT16, DTYPES, FLOAT32, UINT8, UINT32, is_float
from asyncflow.ops.arrays.narrow import BLOCKS, STRIP, Weights, in_strips, narrow_matmul


def fields(packed: Array, bits: int) -> Array:
    """Those of the bytes in each row, low bits first."""
    parts = packed[..., None] >> np.arange(0, 8, bits, dtype=UINT8) & np.uint8(2**bits - 1)
    return parts.reshape(len(packed), -1)


def in_blocks(
    packed: Array, scales: Array, zeros: Array | None, shape: tuple[int, int], bits: int, span: int
) -> Weights | None:
    """`packed` has each column's codes, low bits first, with a scale and a zero for every `span` of them.

    Zeros are floats, or packed like the codes. None if the sizes don't suit the narrow product.
    """
    (depth, columns), count = shape, -(-shape[0] // span)
    block = max((each for each in BLOCKS if span % each == 0), default=None)
    if block is None or packed.dtype != UINT8 or packed.size * 8 != columns * count * span * bits:
        return None
    spend_bytes(4 * packed.nbytes * (columns + STRIP) // columns, "narrow weights")
    codes, tables = np.asarray(packed).reshape(columns, -1), [np.asarray(scales).reshape(columns, count)]
    if zeros is not None:
        zeros = np.asarray(zeros).reshape(columns, -1)
        tables.append((zeros if is_float(zeros.dtype) else fields(zeros, bits))[:, :count])
    if bits == 2:
        codes, bits = fields(codes, bits), 4
        codes = codes[:, ::2] | codes[:, 1::2] << 4
        tables += [np.full((columns, count), 2, UINT8)] * (zeros is None)
    blocks = -(-depth // block)
    words = np.ascontiguousarray(codes[:, : blocks * block * bits // 8]).view(UINT32)
    tables = [table if count == 1 else table.repeat(span // block, 1)[:, :blocks] for table in tables]
    return Weights(
        in_strips(words), tuple(in_strips(_shortest(table)) for table in tables), shape, bits, block
    )


def _shortest(table: Array) -> Array:
    """A model in half precision has its scales widened on the way here."""
    if table.dtype == UINT8:
        return table
    table = table.astype(FLOAT32, copy=False)
    for dtype in (BFLOAT16, DTYPES["float16"]):
        if all(np.array_equal(part.astype(dtype).astype(FLOAT32), part) for part in (table[0], table)):
            return table.astype(dtype)
    return table


def multiplied(x: Any, weights: Weights, rounds: bool = False) -> Any:
    form = {"shape": weights.shape, "bits": weights.bits, "block": weights.block, "rounds": rounds}
    rows = ops.expand_dims(x, axes=(0,)) if x.ndim == 1 else x
    result = narrow_matmul(rows, weights.words, *weights.tables, **form)
    return ops.squeeze(result, axes=(0,)) if x.ndim == 1 else result
