"""Weights that a model stores in a few bits each, for products that keep them so."""

from contextlib import suppress
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.estimates import bytes_for
from asyncflow.importers.common.limits import spend_bytes
from asyncflow.ir import Array, Op, Value
from asyncflow.ir.dtypes import (
    BFLOAT16,
    DTYPES,
    FLOAT32,
    UINT8,
    UINT32,
    dtype_name,
    is_float,
    is_integer,
    portable,
)
from asyncflow.ops.arrays.narrow import BLOCKS, STRIP, Weights, in_strips, narrow_matmul
from asyncflow.passes.rewrite.rewriter import Rewrite, Rewriter


def fields(packed: Array, bits: int) -> Array:
    """Those of the bytes in each row, low bits first."""
    parts: Array = packed[..., None] >> np.arange(0, 8, bits, dtype=UINT8) & np.uint8(2**bits - 1)
    return parts.reshape(len(packed), -1)


def two_to_a_byte(nibbles: Array) -> Array:
    packed: Array = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    return packed


def in_blocks(
    packed: Array, scales: Array, zeros: Array | None, shape: tuple[int, int], bits: int, span: int
) -> Weights | None:
    """`from_codes`, for arrays of any shape, and zeros that are floats or are packed like the codes."""
    (depth, columns), count = shape, -(-shape[0] // span)
    if packed.dtype != UINT8 or packed.size * 8 != columns * count * span * bits or span % BLOCKS.step:
        return None
    codes, scales = np.asarray(packed).reshape(columns, -1), np.asarray(scales).reshape(columns, count)
    if zeros is not None:
        zeros = np.asarray(zeros).reshape(columns, -1)
        zeros = (zeros if is_float(zeros.dtype) else fields(zeros, bits))[:, :count]
    if bits == 2:
        codes, bits = two_to_a_byte(fields(codes, bits)), 4
        zeros = np.full(scales.shape, 2, UINT8) if zeros is None else zeros
    return from_codes(codes, scales, zeros, (depth, columns), bits, span)


def from_codes(
    codes: Array, scales: Array, zeros: Array | None, shape: tuple[int, ...], bits: int, span: int
) -> Weights:
    """Each has a row for each column. Codes are packed low bits first, and `span` of them share a scale."""
    block = max(each for each in BLOCKS if span % each == 0)
    blocks = -(-shape[0] // block)
    spend_bytes(2 * codes.shape[1] * (len(codes) + STRIP), "narrow weights")
    words = np.ascontiguousarray(codes[:, : blocks * block * bits // 8]).view(UINT32)
    tables = (
        table if table.shape[1] == 1 else table.repeat(span // block, 1)[:, :blocks]
        for table in ([scales] if zeros is None else [scales, zeros])
    )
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
    form = {**weights.attributes, "rounds": rounds}
    rows = ops.expand_dims(x, axes=(0,)) if x.ndim == 1 else x
    result = narrow_matmul(rows, weights.words, *weights.tables, **form)
    return ops.squeeze(result, axes=(0,)) if x.ndim == 1 else result


def in_bytes(x: Any) -> Any:
    """Constants of 2 or 4 bits, as the bytes that the quantised ops take."""
    is_short = isinstance(x, np.ndarray) and is_integer(x.dtype) and portable(x.dtype) != x.dtype
    return x.astype(np.uint8 if dtype_name(x.dtype).startswith("u") else np.int8) if is_short else x


def _evaluated(rewriter: Rewriter, value: Value, steps: int = 4) -> Array | None:
    """A constant; or the scales or zeros of blocks, which are spread over their elements by ops."""
    op = rewriter.maker(value, "take", "transpose", "expand_dims") if steps else None
    if op is None or value.constant is not None:
        return value.constant
    operands = [_evaluated(rewriter, operand, steps - 1) for operand in op.operands]
    if any(operand is None for operand in operands):
        return None
    spend_bytes(bytes_for(op), "the scales of narrow weights")
    with suppress(IndexError):
        return np.asarray(ops.definition_of(op).compute(operands, op.attributes))
    return None


def _keep_narrow(rewriter: Rewriter, op: Op) -> Any:
    x, source = op.operands[0], rewriter.maker(op.operands[1], "dequantise")
    if (
        source is None
        or (stored := source.operands[0].constant) is None
        or not x.ranked
        or x.dtype != FLOAT32
    ):
        return None
    if (
        stored.itemsize > 1
        or stored.ndim != 2
        or min(stored.shape) < STRIP
        or source.result.shape != stored.shape
    ):
        return None
    known = [_evaluated(rewriter, operand) for operand in source.operands[1:]]
    (depth, columns), spread = (
        stored.shape,
        [np.broadcast_to(x, stored.shape) for x in known if x is not None],
    )
    spans = (span for span in (depth, *reversed(BLOCKS)) if all(_is_blocked(each, span) for each in spread))
    if len(spread) < 2 or (span := next(spans, None)) is None:
        return None
    lowest = min(int(stored.min()), int(spread[1].min()))
    bits = 4 if max(int(stored.max()), int(spread[1].max())) - lowest < 16 else 8
    # Where the zeros can all be the middle code, they needn't be stored.
    middle, first = 2 ** (bits - 1), int(spread[1][0, 0])
    is_centred = (
        (spread[1][::span] == first).all() and first - middle <= lowest and stored.max() < first + middle
    )
    lowest = first - middle if is_centred else lowest
    scales, zeros = (each[::span].T for each in spread)
    span = span if span < depth else depth + -depth % BLOCKS.step
    codes = np.zeros((columns, scales.shape[1] * span), UINT8)
    codes[:, :depth] = stored.T.view(UINT8) - np.uint8(lowest % 256)
    own_zeros = None if is_centred else zeros.view(UINT8) - np.uint8(lowest % 256)
    weights = from_codes(
        two_to_a_byte(codes) if bits == 4 else codes, scales, own_zeros, stored.shape, bits, span
    )
    return multiplied(x, weights)


def _is_blocked(table: Array, span: int) -> bool:
    """Whether it is the same down each `span` of rows."""
    return not table.strides[0] or all(
        (table[at : at + span] == table[at]).all() for at in range(0, len(table), span)
    )


# Products of floats by weights that the model dequantises. They come after the rewrites to integers.
WEIGHT_ONLY = [Rewrite(("matmul",), _keep_narrow)]
