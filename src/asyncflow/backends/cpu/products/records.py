"""Rounds rows to signed bytes, a block at a time, for `NarrowTiles`.

A block becomes a record: its bytes, their scale, and a word that takes the weights' zero out of their sums. A
record of zero bits stands for zeros, so an image of records is padded like any other.
"""

import math
from functools import reduce
from typing import NamedTuple

from asyncflow.backends.cpu.launches import Launch, LaunchBuilder, launch_of
from asyncflow.backends.cpu.llvm.emit import Module
from asyncflow.backends.cpu.llvm.values import Pointer, Val
from asyncflow.backends.cpu.machine.assembler import ceil_divide
from asyncflow.backends.cpu.products.narrow_tiles import RECORD_EXTRAS
from asyncflow.backends.cpu.rows.arithmetic import across_lanes
from asyncflow.backends.cpu.rows.body import Share, kernel_entry
from asyncflow.ir.dtypes import FLOAT32, INT32, UINT8
from asyncflow.loops.lowering import Lowering
from asyncflow.loops.nodes import Map, Routine
from asyncflow.loops.rules.quantised import ROUNDER
from asyncflow.loops.terms import Access, Argument
from asyncflow.loops.views import View, count_of, new_view
from asyncflow.ops.arrays.narrow import LEAST_PEAK

LANES = 16
TASK_ELEMENTS = 16384
_ROUNDER_BITS = 0x4B400000
# A word of nibbles is multiplied as its even ones, then its odd ones.
_NIBBLE_ORDER = [start + at for start in range(0, LANES, 8) for at in (0, 2, 4, 6, 1, 3, 5, 7)]
# Products that share their rows, as attention's three do, come within this many nodes of each other.
_RECENT_NODES = 64


class RecordForm(NamedTuple):
    block: int
    bits: int  # Of the weights.
    # Whether the weights have zeros of their own. The last word is then a float, for those to multiply.
    has_zeros: bool


class Records(Routine):
    """Its arrays are the rows, and perhaps the gains by which they are multiplied first."""


def made_lately(lowering: Lowering, op: str, x: View, **attributes: object) -> View | None:
    """The result of a recent node that did the same to `x`, in the same order of axes."""
    alike = (node for node in lowering.nodes[-_RECENT_NODES:] if node.op == op and node.views == [x])
    return next((node.target for node in alike if node.attributes == attributes), None)


def as_records(lowering: Lowering, x: View, form: RecordForm) -> View:
    """`x` has whole blocks along its last axis."""
    if made := made_lately(lowering, "round_to_bytes", x, form=form):
        return made
    words = x.shape[-1] // form.block * (form.block // 4 + RECORD_EXTRAS)
    target, arrays = new_view(FLOAT32, (*x.shape[:-1], words)), _factors(lowering, x)
    return lowering.add(Records("round_to_bytes", target, (), arrays, {"form": form}))


def _factors(lowering: Lowering, x: View) -> tuple[View, ...]:
    """`x`; or if it was just made by multiplying rows by constant gains, those two, for the kernel."""
    node = lowering.nodes[-1] if lowering.nodes else None
    if isinstance(node, Map) and node.op == "multiply" and node.target == x and len(node.views) == 2:
        rows, gains = node.views
        is_one_row = not any(stride != 0 for size, stride in zip(x.shape, gains.strides[:-1]) if size != 1)
        if gains.is_fixed and is_one_row and rows.buffer and rows.strides[-1] == gains.strides[-1] == 1:
            return rows, gains
    return (lowering.with_adjacent_columns(x),)


class RecordKernel(NamedTuple):
    form: RecordForm
    source: Access
    target: Argument
    share: Share
    blocks: Argument  # In a row.
    gains: Argument | None

    def emit(self, module: Module) -> None:
        f, arguments = kernel_entry(module)
        blocks = arguments[self.blocks]
        records, words = arguments[self.target].pointer(FLOAT32), self.form.block // 4 + RECORD_EXTRAS
        with f.loop(*arguments.bounds(self.share)) as row:
            source = arguments.pointer(self.source, row)
            with f.loop(0, blocks) as block:
                starts = [block * self.form.block + at for at in range(0, self.form.block, LANES)]
                parts = [(source + at).load(LANES) for at in starts]
                if self.gains is not None:
                    gains = arguments[self.gains].pointer(FLOAT32)
                    parts = [part * (gains + at).load(LANES) for part, at in zip(parts, starts)]
                self._record(parts, records + (row * blocks + block) * words)

    def _record(self, parts: list[Val], record: Pointer) -> None:
        block, bits, has_zeros = self.form
        # As integers, magnitudes keep their order, and NaN is above them all.
        magnitudes = reduce(Val.at_least, (part.viewed(INT32) & 0x7FFFFFFF for part in parts))
        peak = across_lanes("maximum", magnitudes).viewed(FLOAT32)
        inverse = 127 / peak.at_least(LEAST_PEAK)
        codes = [(part * inverse + ROUNDER).viewed(INT32) - _ROUNDER_BITS for part in parts]
        for at, own in zip(range(0, block, LANES), codes):
            narrow = own.to(UINT8)
            (record.viewed(UINT8) + at).store(narrow.shuffle(_NIBBLE_ORDER) if bits == 4 else narrow)
        total = -across_lanes("add", reduce(Val.__add__, codes))
        record[block // 4] = (peak < math.inf).choose(peak / 127, math.nan)
        record[block // 4 + 1] = total.to(FLOAT32) if has_zeros else (total << bits - 1).viewed(FLOAT32)


@launch_of.register
def _launch(node: Records, builder: LaunchBuilder) -> Launch:
    (x, *gains), form = node.arrays, node.attributes["form"]
    rows, depth = builder.size(count_of(x.shape[:-1])), builder.size(x.shape[-1])
    source, target = builder.access(x, len(x.shape) - 1, 1), builder.start(node.target)
    share, tasks = builder.share(rows, ceil_divide(TASK_ELEMENTS, depth))
    blocks = builder.argument(depth // form.block)
    recipe = RecordKernel(form, source, target, share, blocks, builder.start(gains[0]) if gains else None)
    return builder.launching(recipe, tasks, work=rows * depth * 4)
