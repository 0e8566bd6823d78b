"""Products and convolutions whose weights take 4, 8 or 16 bits each.

The weights stand for an array of `shape`: `[*window, depth, columns]`. They are stored as the kernels read
them, so they are never copied. The columns are cut into strips of 32, and the depth at each place in the
window into blocks of `block`; the last strip and the last block are padded. `words` is `uint32[strip, line,
32]`: a word holds the next `32 / bits` codes of one column, low bits first.

A code of 16 bits is a bfloat16, and `x` is rounded to bfloat16 too. A shorter one stands for `(code - zero) *
scale`. `scales`, and `zeros` if there are any, are `[strip, block, 32]`, or `[strip, 1, 32]` for whole
columns. Without `zeros`, the zero is `2 ** (bits - 1)`. With `rounds`, each block of `x` is rounded to a
whole number of steps, of which its largest magnitude is 127. No row of `x` affects another's result.

A product's nibbles may instead stand for `levels[code] * scale`. It then has no zeros, and doesn't round.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from asyncflow.ir import Array, Attributes, Op, Size, TensorType, Value, dims
from asyncflow.ir.dtypes import BFLOAT16, DTYPES, FLOAT32, UINT8, UINT32
from asyncflow.ops.arrays.elementwise import define_elementwise
from asyncflow.ops.arrays.products import MULTIPLY_ADDS_PER_STEP, matmul
from asyncflow.ops.arrays.windows import Padding, Steps, conv
from asyncflow.ops.registry import Trait, define
from asyncflow.ops.rules import leading_rows, require, same_gradient

STRIP = 32
BLOCKS = range(16, 257, 16)
# A smaller block of `x` is rounded as if it were this large, since its inverse would overflow.
LEAST_PEAK = 2.0**-119

Bits = Literal[4, 8, 16]
_TABLE_DTYPES = FLOAT32, DTYPES["float16"], BFLOAT16


class Weights(NamedTuple):
    """The operands after `x`, and the attributes that say how to read them."""

    words: Array
    tables: tuple[Array, ...]
    shape: tuple[int, ...]
    bits: int
    block: int
    levels: tuple[float, ...] = ()

    @classmethod
    def of(cls, operands: Sequence[Array], attributes: Attributes) -> "Weights":
        form = {name: attributes[name] for name in cls._fields if name in attributes}
        return cls(operands[0], tuple(operands[1:]), **form)

    @property
    def attributes(self) -> dict[str, Any]:
        form = {"shape": self.shape, "bits": self.bits, "block": self.block}
        return {**form, "levels": self.levels} if self.levels else form

    def widened(self) -> Array:
        """The float32 array that they stand for."""
        *window, depth, columns = self.shape
        codes = np.ascontiguousarray(self.words.swapaxes(1, 2)).view(BFLOAT16 if self.bits == 16 else UINT8)
        if self.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], -1)
        values = np.array(self.levels, FLOAT32)[codes] if self.levels else codes.astype(FLOAT32)
        values = values.reshape(len(codes), STRIP, -1, self.block)
        if self.tables:
            scales, *zeros = (table.swapaxes(1, 2)[..., None].astype(FLOAT32) for table in self.tables)
            values -= zeros[0] if zeros else 0 if self.levels else 2 ** (self.bits - 1)
            values *= scales
        return np.moveaxis(values.reshape(len(codes) * STRIP, *window, -1)[:columns, ..., :depth], 0, -1)


def in_strips(columns: Array) -> Array:
    """`[column, line]` as `[strip, line, STRIP]`, which nothing may write to."""
    whole, rest = divmod(len(columns), STRIP)
    strips = np.zeros((whole + bool(rest), columns.shape[1], STRIP), columns.dtype)
    strips[:whole] = columns[: whole * STRIP].reshape(whole, STRIP, columns.shape[1]).swapaxes(1, 2)
    strips[whole:, :, :rest] = columns[whole * STRIP :].T
    strips.flags.writeable = False
    return strips


def _rounded_type(x: Value) -> TensorType:
    require(x.dtype == FLOAT32, f"expected float32, not {x.type}")
    return x.tensor


# To the nearest bfloat16, ties to even, as a float32.
round_to_bfloat16 = define_elementwise(
    "round_to_bfloat16", _rounded_type, lambda x: x.astype(BFLOAT16).astype(FLOAT32), gradient=same_gradient
)


def rounded_in_blocks(x: Array, block: int) -> Array:
    """A block with a NaN or an infinity becomes all NaN."""
    *rows, depth = x.shape
    count = -(-depth // block)
    blocks = np.pad(x, [*[(0, 0)] * len(rows), (0, count * block - depth)]).reshape(*rows, count, block)
    peak = np.abs(blocks).max(-1, keepdims=True)
    steps = np.rint(blocks * (127 / np.maximum(peak, LEAST_PEAK)))
    rounded: Array = (steps * (peak / 127)).reshape(*rows, count * block)[..., :depth]
    return rounded


def _stand_in(
    x: Value, words: Value, tables: tuple[Value, ...], shape: Steps, bits: int, block: int
) -> Value:
    """Checks the weights' operands, which the kernels trust, and gives the type that they stand for."""
    require(x.dtype == FLOAT32, f"narrow weights multiply float32, not {x.type}")
    require(len(shape) >= 2 and min(shape) > 0, f"weights can't have the shape {shape}")
    require(block in BLOCKS, f"block must be a multiple of {BLOCKS.step} up to {BLOCKS[-1]}, not {block}")
    strips, blocks = -(-shape[-1] // STRIP), math.prod(shape[:-2]) * -(-shape[-2] // block)
    wanted = TensorType((strips, blocks * block * bits // 32, STRIP), UINT32)
    require(words.type == wanted, f"the weights must be {wanted}, not {words.type}")
    require(
        len(tables) in ((0,) if bits == 16 else (1, 2)),
        "codes of 4 or 8 bits take scales and perhaps zeros, and those of 16 take neither",
    )
    for table, dtypes in zip(tables, (_TABLE_DTYPES, (*_TABLE_DTYPES, UINT8))):
        fits = table.shape == tables[0].shape and table.shape in ((strips, 1, STRIP), (strips, blocks, STRIP))
        require(fits and table.dtype in dtypes, f"{table.type} can't be the scales or zeros of {words.type}")
    return Value(TensorType(shape, FLOAT32))


def _factors(x: Array, *operands: Array, rounds: bool = False, **form: Any) -> tuple[Array, Array]:
    weights = Weights.of(operands, form)
    if weights.bits == 16:
        x = round_to_bfloat16.kernel(x)
    elif rounds and x.ndim:
        x = rounded_in_blocks(x, weights.block)
    return x, weights.widened()


def _matmul_type(
    x: Value,
    words: Value,
    *tables: Value,
    shape: tuple[int, int],
    bits: Bits,
    block: int,
    rounds: bool = False,
    levels: tuple[float, ...] = (),
) -> Any:
    fits = (len(levels), bits, len(tables), bool(rounds)) == (16, 4, 1, False)
    require(not levels or fits, "levels are 16 numbers, for nibbles with no zeros and no rounding")
    return matmul.infer(x, _stand_in(x, words, tables, shape, bits, block))


def narrow_cost(op: Op) -> Size:
    depth = math.prod(op.attributes["shape"][:-1])
    return dims.product(op.result.tensor.shape or (dims.symbol(),)) * (depth // MULTIPLY_ADDS_PER_STEP + 1)


def _widened(operands: Sequence[Any], form: Attributes) -> Array:
    arrays = [each if isinstance(each, np.ndarray) else each.value.constant for each in operands]
    require(all(each is not None for each in arrays), "only constant narrow weights have a gradient")
    return Weights.of(arrays, form).widened()


def geometry_of(attributes: Attributes) -> dict[str, Any]:
    """The attributes of the plain convolution that a narrow one stands for."""
    return {"groups": 1, **{name: attributes[name] for name in ("strides", "dilations", "padding")}}


narrow_matmul = define(
    "narrow_matmul",
    _matmul_type,
    lambda *operands, **form: matmul.kernel(*_factors(*operands, **form)),
    cost=narrow_cost,
    rows=lambda op, index, axis: axis if index == 0 and axis < op.result.ndim - 1 else None,
    gradient=lambda g, result, x, *operands, **form: matmul(g, _widened(operands, form).T),
    traits=Trait.SIMPLE,
)


def _conv_type(
    x: Value,
    words: Value,
    *tables: Value,
    shape: Steps,
    bits: Bits,
    block: int,
    rounds: bool = False,
    strides: Steps,
    dilations: Steps,
    padding: Padding,
) -> Any:
    filters = _stand_in(x, words, tables, shape, bits, block)
    return conv.infer(x, filters, strides=strides, dilations=dilations, padding=padding, groups=1)


def _conv_gradient(g: Any, result: Any, x: Any, *operands: Any, **form: Any) -> Any:
    assert conv.gradient is not None
    return conv.gradient(g, result, x, _widened(operands, form), **geometry_of(form))[0]


narrow_conv = define(
    "narrow_conv",
    _conv_type,
    lambda *operands, **form: conv.kernel(*_factors(*operands, **form), **geometry_of(form)),
    cost=narrow_cost,
    rows=leading_rows,
    gradient=_conv_gradient,
    traits=Trait.INFALLIBLE,
)
