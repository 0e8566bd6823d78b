"""Ops that cut, join and pad arrays along axes."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.limits import bounded
from asyncflow.importers.common.operands import (
    astype,
    integer,
    is_constant,
    is_nonnegative,
    is_unranked,
    length_is_known,
    product,
    same,
    scalar,
    vector,
    zero,
)
from asyncflow.importers.onnx.registry import NodeUse, chosen, converts
from asyncflow.importers.onnx.values import integers, is_empty, part
from asyncflow.ops.arrays.indexing import END
from asyncflow.ops.rules import axis_of, require

_PAD_MODES = {mode: mode for mode in ("constant", "reflect", "edge", "wrap", "symmetric")}


def _for_every_axis(values: list[Any], axes: list[Any], rank: int, default: int) -> list[Any]:
    """One value per axis of an array, from those for the `axes`, which may be traced."""
    require(len(values) == len(axes), f"{len(values)} values don't fit {len(axes)} axes")
    if not is_constant(*axes):
        spread = ops.scatter(np.full(rank, default), vector(values), vector(axes), combine="set")
        return integers(spread, "the axes")
    given = {axis_of(axis, rank): value for axis, value in zip(axes, values)}
    return [given.get(axis, default) for axis in range(rank)]


@converts("Slice")
def slice_by_attributes(x: Any, *, starts: Any, ends: Any, axes: Any = None) -> Any:
    return slice_axes(x, starts, ends, axes)


@converts("Slice", since=10)
def slice_axes(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    starts, ends, axes, steps = _of_known_length(x, starts, ends, axes, steps)
    starts, ends = integers(starts, "the starts"), integers(ends, "the ends")
    axes = list(range(len(starts))) if axes is None else integers(axes, "the axes")
    steps = [1] * len(starts) if steps is None else integers(steps, "the steps")
    require(
        len(starts) == len(ends) == len(axes) == len(steps), "starts, ends, axes and steps differ in length"
    )
    if not is_constant(*axes):
        starts, ends = _for_every_axis(starts, axes, x.ndim, 0), _for_every_axis(ends, axes, x.ndim, END)
        steps, axes = _for_every_axis(steps, axes, x.ndim, 1), list(range(x.ndim))
    for start, end, axis, step in zip(starts, ends, axes, steps):
        if not is_constant(step):
            x = ops.take(x, _stepped(ops.dim(x, axis=axis), start, end, step), axis=axis)
        elif step < 0 and not (same(start, -1) or is_nonnegative(start)):
            # Going backwards from before the first element starts at it, where Python gives nothing.
            x = ops.slice_axis(x, np.maximum(start, -ops.dim(x, axis=axis)), end, axis=axis, step=step)
        elif not (same(start, 0) and same(end, END) and step == 1):
            x = ops.slice_axis(x, start, end, axis=axis, step=step)
    return x


def _of_known_length(x: Any, *vectors: Any) -> list[Any]:
    """A slice's starts, ends, axes and steps. They are equally long, so any one may tell the length."""
    unknown = [not is_constant(each) and not length_is_known(each) for each in vectors]
    if not any(unknown):
        return list(vectors)
    for known in (each for each, is_unknown in zip(vectors, unknown) if each is not None and not is_unknown):
        count = product(np.shape(known))
        return [ops.reshape(each, count) if flag else each for each, flag in zip(vectors, unknown)]
    starts, ends, axes, steps = (None if each is None else ops.reshape(each, -1) for each in vectors)
    axes = ops.iota(ops.dim(starts, axis=0)) if axes is None else axes

    def spread(values: Any, default: int) -> Any:
        return ops.scatter(np.full(x.ndim, default), astype(values, np.int64), axes, combine="set")

    return [spread(starts, 0), spread(ends, END), None, None if steps is None else spread(steps, 1)]


def _stepped(size: Any, start: Any, end: Any, step: Any) -> Any:
    """The indices that a slice picks."""
    size = ops.after(size, ops.check(step != 0, message="a slice's step can't be zero"))
    backwards = astype(step < 0, np.int64)
    start, end = (np.where(bound < 0, np.minimum(bound, 0) + size, bound) for bound in (start, end))
    start = np.minimum(np.maximum(start, 0), size - backwards)
    end = np.minimum(np.maximum(end, -backwards), size - backwards)
    return start + ops.iota(-((start - end) // step)) * step


@converts("Concat")
def concatenate(*parts: Any, axis: int) -> Any:
    # Exporters join a cache that is still an empty vector onto arrays of any rank.
    kept = [x for x in parts if is_unranked(x) or x.ndim != 1 or not same(x.shape[0], 0)] or parts[:1]
    return kept[0] if len(kept) == 1 else ops.concatenate(*kept, axis=axis)


@converts("Split")
def split(
    node: NodeUse,
    x: Any,
    given: Any = None,
    *,
    axis: int = 0,
    split: Any = None,
    num_outputs: int | None = None,
) -> Any:
    total, count = integer(ops.dim(x, axis=axis)), num_outputs or len(node.outputs)
    lengths = split if given is None else given
    if lengths is None or is_empty(lengths):
        length = (total + count - 1) // count
        return [part(x, at * length, (at + 1) * length, axis) for at in range(bounded(count, "num_outputs"))]
    lengths = integers(lengths if is_constant(lengths) else ops.ensure_shape(lengths, count), "the split")
    if is_constant(total, *lengths):
        require(sum(lengths) == total, f"the parts {lengths} don't add up to the size {total}")
    elif not same(total == sum(lengths), 1):
        x = ops.after(x, ops.check(total == sum(lengths), message="the parts don't add up to the size"))
    parts, start = [], 0
    for length in lengths:
        parts.append(part(x, start, start + length, axis))
        start = start + length
    return parts


@converts("Pad", since=2)
def pad_by_attributes(x: Any, *, pads: Any, mode: str = "constant", value: float = 0.0) -> Any:
    return pad(x, pads, np.array(value), mode=mode)


@converts("Pad", since=11)
def pad(x: Any, pads: Any, fill: Any = None, axes: Any = None, *, mode: str = "constant") -> Any:
    axes = list(range(x.ndim)) if axes is None else integers(axes, "the axes")
    widths = integers(pads if is_constant(pads) else ops.ensure_shape(pads, 2 * len(axes)), "the pads")
    befores = _for_every_axis(widths[: len(axes)], axes, x.ndim, 0)
    afters = _for_every_axis(widths[len(axes) :], axes, x.ndim, 0)
    if fill is None or is_empty(fill):
        fill = zero(x.dtype)
    return padded(x, befores, afters, scalar(astype(fill, x.dtype)), chosen(_PAD_MODES, mode, "mode"))


def padded(x: Any, befores: list[Any], afters: list[Any], fill: Any, mode: str = "constant") -> Any:
    """`x` with these widths around each axis. A negative one crops."""
    widths = [integer(np.maximum(width, 0)) for pair in zip(befores, afters) for width in pair]

    def grown(x: Any) -> Any:
        return x if all(same(width, 0) for width in widths) else ops.pad(x, fill, *widths, mode=mode)

    # A crop may reach into the other side's constant padding; but only what is left gets mirrored.
    x = grown(x) if mode == "constant" else x
    for axis, (before, after) in enumerate(zip(befores, afters)):
        start, cut = integer(np.maximum(-before, 0)), integer(np.maximum(-after, 0))
        if not (same(start, 0) and same(cut, 0)):
            x = part(x, start, np.maximum(x.shape[axis] - cut, 0), axis)
    return x if mode == "constant" else grown(x)
