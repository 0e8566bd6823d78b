"""Rules for the ops that read sizes, or move elements without looking at them."""

from asyncflow.ir import INT64, Dim, Op, Size, Value, dims
from asyncflow.loops.conditions import Declined
from asyncflow.loops.lowering import Lowering, is_plain, rule, scalar
from asyncflow.loops.views import View, new_view, strides_of
from asyncflow.ops.arrays.indexing import slice_bound
from asyncflow.ops.registry import definition_of
from asyncflow.ops.rules import axes_of, contents, scalar_of


def sizes_known(op: Op) -> bool:
    """Whether the operands that are sizes and bounds follow from shapes, and not from data."""
    return all(scalar_of(operand) is not None for operand in op.operands[definition_of(op).first_size :])


def _known(size: Size | None) -> Size:
    if size is None:
        raise Declined("a size depends on data")
    return size


def known_size(operand: Value) -> Size:
    return _known(scalar_of(operand))


@rule("dim", "shape", is_free=True, accepts=lambda op: op.result.sizes is not None)
def _sizes(lowering: Lowering, op: Op) -> View:
    raise Declined("a size is too long a formula")  # Otherwise the result is known, and needs no rule.


@rule("after", accepts=lambda op: is_plain(op.result), is_free=True, always=True)
def _after(lowering: Lowering, op: Op) -> View:
    return lowering.view(op.operands[0])


@rule("iota", accepts=sizes_known, is_free=True)
def _iota(lowering: Lowering, op: Op) -> View:
    return View(None, INT64, (dims.relu(known_size(op.operands[0])),), (1,))


@rule("ensure_shape", accepts=sizes_known, is_free=True, always=True)
def _ensure_shape(lowering: Lowering, op: Op) -> View:
    x = lowering.view(op.operands[0])
    for have, operand, size in zip(x.shape, op.operands[1:], op.result.shape):
        want = known_size(operand)
        if not isinstance(want, int) or want >= 0:
            lowering.conditions.require_equal(have, want)
        lowering.conditions.require_equal(have, size)
    return x.laid_out(op.result.shape, strides_of(op.result.shape) if x.is_contiguous else x.strides)


def _wanted_sizes(op: Op) -> list[Size | None]:
    if op.name == "reshape":
        return [scalar_of(operand) for operand in op.operands[1:]]
    sizes = contents(op.operands[1])
    return [None] if sizes is None else list(sizes.flat)


@rule("reshape", "reshape_to", accepts=lambda op: None not in _wanted_sizes(op), is_free=True)
def _reshape(lowering: Lowering, op: Op) -> View:
    wanted, shape = [_known(size) for size in _wanted_sizes(op)], op.result.shape
    for want, size in zip(wanted, shape):
        if want != -1:
            lowering.conditions.require_equal(want, size)
            lowering.conditions.require_at_most(int(-1 in wanted), size)
    return lowering.reshape(lowering.view(op.operands[0]), shape)


@rule("expand_dims", is_free=True)
def _expand_dims(lowering: Lowering, op: Op) -> View:
    x = lowering.view(op.operands[0])
    for axis in sorted(axes_of(op.attributes["axes"], op.result.ndim)):
        x = x.inserted(axis, 1)
    return x


@rule("squeeze", is_free=True)
def _squeeze(lowering: Lowering, op: Op) -> View:
    x = lowering.view(op.operands[0])
    gone = axes_of(op.attributes["axes"], len(x.shape))
    for axis in gone:
        lowering.conditions.require_equal(x.shape[axis], 1)
    return x.axes([axis for axis in range(len(x.shape)) if axis not in gone])


@rule("transpose", is_free=True)
def _transpose(lowering: Lowering, op: Op) -> View:
    return lowering.view(op.operands[0]).axes(op.attributes["axes"])


@rule("broadcast_to", accepts=sizes_known, is_free=True)
def _broadcast_to(lowering: Lowering, op: Op) -> View:
    for operand in op.operands[1:]:
        lowering.conditions.require_at_most(0, known_size(operand))
    return lowering.broadcast(lowering.view(op.operands[0]), op.result.shape)


@rule("zeros_like", is_free=True)
def _zeros_like(lowering: Lowering, op: Op) -> View:
    return lowering.broadcast(scalar(0, op.result.dtype), op.result.shape)


@rule("slice", accepts=sizes_known, is_free=True)
def _slice(lowering: Lowering, op: Op) -> View:
    x, step = lowering.view(op.operands[0]), op.attributes["step"]
    axis = op.attributes["axis"] % len(x.shape)
    start = _known(slice_bound(known_size(op.operands[1]), x.shape[axis], step))
    count = op.result.shape[axis]
    if isinstance(count, Dim) and dims.is_nonnegative(1 - count):
        # As in `x[-1:]`. The axis is all but sure to have an element, which is often broadcast next.
        lowering.conditions.require_equal(count, 1)
        count = 1
    return x.sliced(axis, start, count, step)


def _join(lowering: Lowering, parts: list[View], axis: int, shape: tuple[Size, ...]) -> View:
    order = parts[0].memory_order() or tuple(range(len(shape)))
    if 1 in parts[0].shape:
        order = tuple(range(len(shape)))  # An axis of size 1 says nothing about where it belongs.
    whole = new_view(parts[0].dtype, [shape[at] for at in order]).restored(order)
    start: Size = 0
    for part in parts:
        target = whole.sliced(axis, start, part.shape[axis])
        for have, want in zip(part.shape, target.shape):
            lowering.conditions.require_equal(have, want)
        if part.shape[axis] != 0:
            lowering.copy(part, target)
        start = start + part.shape[axis]
    lowering.conditions.require_equal(start, shape[axis])
    return whole


@rule("concatenate")
def _concatenate(lowering: Lowering, op: Op) -> View:
    parts = [lowering.view(operand) for operand in op.operands]
    return _join(lowering, parts, op.attributes["axis"] % op.result.ndim, op.result.shape)


def _is_window(op: Op) -> bool:
    """Whether an `update_slice` replaces one unbroken stretch, whose ends follow from shapes."""
    size = op.result.shape[op.attributes["axis"]]
    bounds = (slice_bound(scalar_of(operand), size, 1) for operand in op.operands[2:])
    return op.attributes["step"] == 1 and None not in bounds and op.operands[1].ndim <= op.result.ndim


@rule("update_slice", accepts=_is_window)
def _update_slice(lowering: Lowering, op: Op) -> View:
    x, updates = lowering.view(op.operands[0]), lowering.view(op.operands[1])
    axis = op.attributes["axis"] % len(x.shape)
    start, stop = (_known(slice_bound(known_size(operand), x.shape[axis], 1)) for operand in op.operands[2:])
    lowering.conditions.require_at_most(start, stop)
    middle = lowering.broadcast(updates, x.sliced(axis, start, stop - start).shape)
    parts = [x.sliced(axis, 0, start), middle, x.sliced(axis, stop, x.shape[axis] - stop)]
    return _join(lowering, parts, axis, x.shape)
