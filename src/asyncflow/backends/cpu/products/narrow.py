"""Lowers products and convolutions with narrow weights, and products of two arrays rounded to bfloat16."""

from dataclasses import replace
from typing import Any

from asyncflow import ops
from asyncflow.backends.cpu.launches import RULES
from asyncflow.backends.cpu.llvm import bfloat16
from asyncflow.backends.cpu.llvm.emit import Recipe
from asyncflow.backends.cpu.processor import current_processor
from asyncflow.backends.cpu.products.narrow_tiles import NarrowTiles
from asyncflow.backends.cpu.products.records import RecordForm, as_records, made_lately
from asyncflow.backends.cpu.products.tasks import packed_view
from asyncflow.backends.cpu.products.tiles import Tiles
from asyncflow.ir import Array, Op
from asyncflow.ir.dtypes import FLOAT32, INT16
from asyncflow.loops.lowering import Lowering, scalar
from asyncflow.loops.rules.products import by_groups, multiplied, stacked
from asyncflow.loops.rules.windows import MAX_TAPS, windows_of
from asyncflow.loops.views import View, count_of, strides_of
from asyncflow.ops.arrays.narrow import STRIP, round_to_bfloat16
from asyncflow.ops.registry import define_internal
from asyncflow.passes.rewrite.rewriter import Rewrite, Rewriter


def _constants(op: Op) -> list[Array]:
    return [operand.constant for operand in op.operands[1:] if operand.constant is not None]


def _is_native(op: Op) -> bool:
    taps: Any = count_of(op.attributes["shape"][:-2])
    return len(_constants(op)) == len(op.operands) - 1 and bool(taps <= MAX_TAPS)


@RULES.rule("narrow_matmul", "narrow_conv", accepts=_is_native, reads_weights=True)
def _narrow_product(lowering: Lowering, op: Op) -> View:
    (*window, depth, columns), (words, *tables) = op.attributes["shape"], _constants(op)
    x, bits, block = lowering.view(op.operands[0]), op.attributes["bits"], op.attributes["block"]
    lowering.conditions.require_equal(x.shape[-1], depth)
    x, rows = x.laid_out((*x.shape[:-1], depth), x.strides), len(x.shape) - 1
    x = lowering.padded(x, scalar(0, FLOAT32), [*[(0, 0)] * rows, (0, -depth % block)])

    takes_records = bits < 16 and bool(op.attributes.get("rounds"))
    scales, zeros = [*(table.dtype for table in tables), None, None][:2]
    per_block = bool(tables) and tables[0].shape[1] > 1
    levels = op.attributes.get("levels", ())
    tiles: Recipe = NarrowTiles(bits, block, takes_records, scales, zeros, per_block, levels)
    if takes_records:
        x = as_records(lowering, x, RecordForm(block, bits, zeros is not None))
    elif bits == 16 and bfloat16.is_native(current_processor()):
        x, tiles = _as_pairs(lowering, x), Tiles(FLOAT32, STRIP, in_bfloat16=True)
    elif bits == 16:
        x = lowering.apply(round_to_bfloat16.name, FLOAT32, x)
    if window:
        x = lowering.padded(x, scalar(0, FLOAT32), [(0, 0), *op.attributes["padding"], (0, 0)])
    x = lowering.with_adjacent_columns(x)
    weights = packed_view(words, (count_of((*window, depth)), columns), tiles, tuple(tables))
    return lowering.product(windows_of(op, x, tuple(window)) if window else x, weights, rows)


def _as_pairs(lowering: Lowering, x: View) -> View:
    halves = made_lately(lowering, "to_bfloat16", x) or lowering.apply("to_bfloat16", INT16, x)
    whole, shape = halves if halves.is_whole else lowering.copied(halves), (*x.shape[:-1], x.shape[-1] // 2)
    return View(whole.buffer, FLOAT32, shape, strides_of(shape))


_rounded_matmul = define_internal(
    "rounded_matmul", ops.matmul.infer, lambda *both: ops.matmul.kernel(*map(round_to_bfloat16.kernel, both))
)


def _rounding_in_product(rewriter: Rewriter, op: Op) -> Any:
    roundings = [rewriter.maker(operand, round_to_bfloat16.name) for operand in op.operands]
    if None in roundings or not bfloat16.is_native(current_processor()):
        return None
    return _rounded_matmul(*(rounding.operands[0] for rounding in roundings if rounding))


ROUNDED_PRODUCTS = [Rewrite(("matmul",), _rounding_in_product)]


@RULES.rule(_rounded_matmul.name)
def _rounded_product(lowering: Lowering, op: Op) -> View:
    """The kernel rounds both factors as it packs them, so attention is a pipeline as in float32."""
    a, b = map(lowering.view, op.operands)
    return by_groups(lowering, a, b, _multiplied_rounding) or _multiplied_rounding(lowering, a, b)


def _multiplied_rounding(lowering: Lowering, a: View, b: View) -> View:
    if 1 in (*a.shape[-2:], b.shape[-1]) or b.is_fixed:
        return multiplied(lowering, *(lowering.apply(round_to_bfloat16.name, FLOAT32, x) for x in (a, b)))
    a, b = stacked(lowering, lowering.left_factor(a), b)
    result = lowering.product(lowering.broadcast(a, (*b.shape[:-2], *a.shape[-2:])), b, 1)
    lowering.nodes[-1] = replace(lowering.nodes[-1], attributes={"rounds": True})
    return result
