"""NumPy's views and in-place updates, on a graph whose values never change.

Each tracer is a *root*, which owns memory, or a view, which has a parent and a pair of functions: one reads
the view out of the parent, and one gives the parent with the view replaced. A write goes up through the
parents to the root, points that at a new value, and counts in its `version`. The invariant is that a root
always holds its memory's contents now, so a view whose version is older just reads its parent again.

Where only strides decide whether NumPy would share memory, both sides are roots and *rivals*: after a write
to one, using another is an error.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from asyncflow import ops
from asyncflow.frontend.trace.locations import current_location, trace_error
from asyncflow.frontend.trace.recording import current_tracing
from asyncflow.frontend.trace.tracer import Alias, Layout, Tracer, snapshot
from asyncflow.ir import Array

CLOSED_OVER = (
    "this writes to an array from outside the function, but Python runs only while tracing. "
    "Write to a .copy() of it, or keep state in an af.Variable"
)


def is_scalar(x: Tracer) -> bool:
    """Whether `x` stands for a number, which `+=` replaces instead of changing."""
    return x.array is None and not x.is_array and getattr(x.type, "shape", ()) == ()


def layout_of(x: Any) -> Layout:
    array = x.array if isinstance(x, Tracer) else x
    if isinstance(array, np.ndarray):
        return Layout.CONTIGUOUS if array.flags.c_contiguous else Layout.UNKNOWN
    return x.layout if isinstance(x, Tracer) else Layout.CONTIGUOUS


def view_of(
    parent: Any, read: Callable[[Any], Any], write: Callable[[Any, Any], Any] | str, layout: Layout
) -> Any:
    """`read(parent)`, sharing the parent's memory."""
    result = read(snapshot(parent))
    if not isinstance(parent, Tracer) or not isinstance(result, Tracer):
        return result
    view = Tracer(result.tracing, result.value)
    view.layout, view.is_array = layout, not is_scalar(parent)
    if view.is_array:
        view.alias, view.version = Alias(parent, parent.root, read, write), parent.root.version
    return view


def view_or_copy(parent: Any, result: Any) -> Any:
    """`result`, where strides that the graph doesn't have decide whether NumPy shares the parent's memory.

    After a write to one of them, using the other is an error.
    """
    if not isinstance(parent, Tracer) or not isinstance(result, Tracer):
        return result
    result, root = Tracer(result.tracing, result.value), parent.root
    result.layout, result.refusal = Layout.UNKNOWN, root.refusal
    if root.refusal is None:
        result.rivals = root.rivals = root.rivals or [root]
        result.rivals.append(result)
    return result


def known(array: Array, refusal: str | None = None) -> Any:
    """A tracer that owns `array`."""
    tracing = current_tracing()
    if tracing is None:
        return array
    tracer = Tracer(tracing, None)
    tracer.array, tracer.refusal = array, refusal
    return tracer


def known_result(array: Array, sources: Sequence[Tracer]) -> Any:
    """A tracer for what NumPy computed from known tracers: one of them, a view of one, or a new array."""
    for source in sources:
        if array is source.array:
            return source
    for source in sources if array.base is not None else ():
        if np.may_share_memory(array, source.array):
            return _known_view(array, source.root)
    return known(array)


def _known_view(array: Array, root: Tracer) -> Tracer:
    def read(whole: Any) -> Any:
        return ops.take(ops.reshape(whole, -1), _positions(array, root), axis=0)

    def write(whole: Any, part: Any) -> Any:
        flat = ops.scatter(ops.reshape(whole, -1), part, _positions(array, root), combine="set")
        return ops.reshape(flat, *root.shape)

    view = Tracer(root.home, None)
    view.array = array
    view.alias = Alias(root, root, read, write if array.flags.writeable else "this view is read-only")
    return view


def _positions(view: Array, root: Tracer) -> Array:
    """Where each of a view's elements is in the flattened root."""
    whole = root.array
    assert whole is not None
    if view.dtype != whole.dtype:
        raise trace_error("this view has another dtype than its array; build the array with arithmetic")
    low, high = np.lib.array_utils.byte_bounds(whole)
    memory = np.zeros((high - low) // whole.itemsize, np.int64)

    def laid_like(array: Array) -> Array:
        start = (array.ctypes.data - low) // whole.itemsize
        strides = [stride // whole.itemsize * memory.itemsize for stride in array.strides]
        return as_strided(memory[start:], array.shape, strides)

    laid_like(whole)[...] = np.arange(whole.size).reshape(whole.shape)
    return laid_like(view).copy()


def begin_write(target: Any) -> None:
    """Checks that `target` may be written here, and makes its views stale."""
    if not isinstance(target, Tracer):
        raise trace_error(
            "this writes a traced value into an array that the tracer can't see. "
            "Make that array with af.constant(...), or write `a = a + b` for `a += b`"
        )
    if is_scalar(target):
        raise trace_error("a scalar can't be written to; make it an array with np.array(...)")
    root, step = target.root, target
    if root.refusal is not None:
        raise trace_error(root.refusal)
    while step.alias is not None:
        if isinstance(step.alias.write, str):
            raise trace_error(f"{step.alias.write}; write to a .copy() of it")
        step = step.alias.parent
    tracing = current_tracing()
    if tracing is not None and any(owner.home is not tracing for owner in root.rivals or [root]):
        raise trace_error(
            "a branch, loop body or called function can't write to an array from outside it. "
            "Write to a .copy(), and return that"
        )
    for rival in root.rivals or ():
        if rival is not root:
            rival.spoiled = (
                f"this array may or may not share memory with the one written at {current_location()}, "
                "depending on its strides. Add .copy() where it was reshaped"
            )
    root.rivals = None
    root.version += 1


def overwrite(target: Any, contents: Any) -> None:
    """Replaces all of `target`. The contents have its dtype and shape."""
    chain = [target]
    while isinstance(chain[-1], Tracer) and chain[-1].alias is not None:
        chain.append(chain[-1].alias.parent)
    before = [snapshot(parent) for parent in chain[1:]]
    begin_write(target)
    for view, parent in zip(chain, before):
        contents = view.alias.write(parent, contents)
    chain[-1].held = chain[-1].home.value_of(contents)
