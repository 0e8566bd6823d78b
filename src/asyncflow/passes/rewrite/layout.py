"""Keeps images channels-last between convolutions, for models that have their channels first.

Such a model has each convolution between two transposes. The second is moved past every op that can work in
either layout, and so usually meets the next convolution's first, and cancels it.
"""

from typing import Any

from asyncflow import ops
from asyncflow.ir import Graph, Op, Value
from asyncflow.ir.graph import op_names
from asyncflow.ops import Trait
from asyncflow.passes.rewrite.rewriter import Rewrite, Rewriter


def has_windows(graph: Graph) -> bool:
    return not op_names(graph).isdisjoint(("conv", "integer_conv", "conv_transpose", "pool"))


def _to_first(rank: int) -> tuple[int, ...]:
    """Also, for each channels-first axis, where it lies with channels last."""
    return 0, rank - 1, *range(1, rank - 1)


def _to_last(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


def _image(rewriter: Rewriter, value: Value) -> Value | None:
    """The channels-last array that a value is the transpose of."""
    op = rewriter.maker(value, "transpose")
    is_image = op and value.ndim > 2 and op.attributes["axes"] == _to_first(value.ndim)
    return op.operands[0] if op and is_image and op.operands[0].ranked else None


def _channels_first(image: Value) -> Any:
    return ops.transpose(image, axes=_to_first(image.ndim))


def _in_other_layout(op: Op, rank: int, *operands: Value) -> Any:
    attributes = dict(op.attributes)
    if "axis" in attributes:
        attributes["axis"] = _to_first(rank)[attributes["axis"]]
    if attributes.get("axes") is not None:
        attributes["axes"] = tuple(sorted(_to_first(rank)[axis] for axis in attributes["axes"]))
    return ops.definition_of(op)(*operands, **attributes)


def _merge_transposes(rewriter: Rewriter, outer: Op, inner: Op) -> Any:
    x, axes = inner.operands[0], tuple(inner.attributes["axes"][at] for at in outer.attributes["axes"])
    if _image(rewriter, inner.result) is None:
        return None
    return x if axes == tuple(range(x.ndim)) else ops.transpose(x, axes=axes)


def _move_all_operands(rewriter: Rewriter, op: Op) -> Any:
    if len(op.results) > 1 or not op.result.ranked or not all(x.ranked for x in op.operands):
        return None
    rank = op.result.ndim
    images = [_image(rewriter, x) if x.ndim == rank else None for x in op.operands]
    if not any(images):
        return None

    def turned(x: Value) -> Any:
        if 0 < x.ndim < rank:
            x = ops.expand_dims(x, axes=tuple(range(rank - x.ndim)))
        return ops.transpose(x, axes=_to_last(rank)) if x.ndim else x

    operands = [image or turned(x) for image, x in zip(images, op.operands)]
    return _channels_first(_in_other_layout(op, rank, *operands))


def _move_first_operand(rewriter: Rewriter, op: Op, transpose: Op) -> Any:
    x, others = _image(rewriter, transpose.result), op.operands[1:]
    if x is None or not op.result.ranked:
        return None
    if op.name == "pad":
        others = others[0], *(others[1 + 2 * axis + side] for axis in _to_last(x.ndim) for side in (0, 1))
    if op.result.ndim == x.ndim:
        return _channels_first(_in_other_layout(op, x.ndim, x, *others))
    if ops.has_trait(op, Trait.REDUCTION):
        axes = op.attributes["axes"]
        gone = {axis % x.ndim for axis in (range(x.ndim) if axes is None else axes)}
        # The axes that are left must be in the same order in both layouts.
        return _in_other_layout(op, x.ndim, x) if 1 in gone or gone >= set(range(2, x.ndim)) else None
    return _in_other_layout(op, x.ndim, x) if op.name == "dim" else None


_ALONG_AXES: tuple[str | Trait, ...] = Trait.REDUCTION, "dim", "pad", "slice", "take"
LAYOUT = [
    Rewrite(("transpose", "transpose"), _merge_transposes),
    Rewrite((Trait.ELEMENTWISE,), _move_all_operands),
    Rewrite(("concatenate",), _move_all_operands),
    *(Rewrite((kind, "transpose"), _move_first_operand) for kind in _ALONG_AXES),
]
