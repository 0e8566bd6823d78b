"""NumPy's views and in-place updates, on a graph whose values never change.

Each tracer is a *root*, which owns memory, or a view, which has a parent and a pair of functions: one reads
the view out of the parent, and one gives the parent with the view replaced. A write goes up through the
parents to the root, points that at a new value, and counts in its `version`. The invariant is that a root
always holds its memory's contents now, so a view whose version is older just reads its parent again.

Where only strides decide whether NumPy would share memory, both sides are roots and *rivals*: after a write
to one, using another is an error. So are a value that a branch or loop chose and the arrays that it may be;
unless that is an argument, which the caller will use. Then the value carries the argument's number, and after
a write the other is only *behind*: when next read, it takes the new contents if the numbers are equal.

A converted branch or loop body may write to a root from outside it. It first *claims* the root: that keeps
the root's state in its journal, so that the other branch can start from there, and makes it the root's home.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from asyncflow import ops
from asyncflow.frontend.trace import loans
from asyncflow.frontend.trace.forwarding import METHODS
from asyncflow.frontend.trace.locations import current_location, trace_error
from asyncflow.frontend.trace.recording import Tracing, current_tracing
from asyncflow.frontend.trace.tracer import Alias, Home, Layout, Tracer, snapshot
from asyncflow.ir import Array, Value

CLOSED_OVER = (
    "this writes to an array from outside the function, but Python runs only while tracing. "
    "Write to a .copy() of it, or keep state in an af.Variable"
)
_VERSIONS = itertools.count(1)


class RootState(NamedTuple):
    root: Tracer
    home: Home
    held: Value | None
    contents: Array | None
    version: int
    spoiled: str | None
    behind: tuple[Tracer, ...]

    @classmethod
    def of(cls, root: Tracer) -> "RootState":
        contents = root.array.copy() if root.array is not None and root.held is None else None
        return cls(root, root.home, root.held, contents, root.version, root.spoiled, root.behind)

    def restore(self) -> None:
        root = self.root
        root.home, root.held, root.version, root.spoiled = self.home, self.held, self.version, self.spoiled
        root.behind = self.behind
        if root.array is not None and self.contents is not None and root.array.flags.writeable:
            root.array[...] = self.contents


def is_scalar(x: Tracer) -> bool:
    """Whether `x` stands for a number, which `+=` replaces instead of changing."""
    return x.array is None and not x.is_array and getattr(x.type, "shape", ()) == ()


def layout_of(x: Any) -> Layout:
    array = x.array if isinstance(x, Tracer) else x
    if isinstance(array, np.ndarray):
        return Layout.CONTIGUOUS if array.flags.c_contiguous else Layout.UNKNOWN
    return x.layout if isinstance(x, Tracer) else Layout.CONTIGUOUS


def is_contiguous(x: Any) -> bool:
    """For a function that gives a view if so, and else a copy."""
    if isinstance(x, Tracer) and layout_of(x) is Layout.CONTIGUOUS:
        x.root.is_taken_as_contiguous = True
    return layout_of(x) is Layout.CONTIGUOUS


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
        origin = current_tracing() or view.home
        view.alias, view.version = Alias(parent, parent.root, read, write, origin), parent.root.version
    return view


def copy_of(x: Tracer, weak: bool = False) -> Tracer:
    """A root with the same contents. It takes no op, but is the trace in progress's own to write."""
    tracing = current_tracing()
    if tracing is None or tracing is x.tracing or is_scalar(x):
        return Tracer(x.tracing, x.value, weak)
    return Tracer(tracing, tracing.value_of(x), weak)


def view_or_copy(parent: Any, result: Any) -> Any:
    """`result`, where strides that the graph doesn't have decide whether NumPy shares the parent's memory.

    After a write to one of them, using the other is an error.
    """
    if not isinstance(parent, Tracer) or not isinstance(result, Tracer):
        return result
    result, root = Tracer(result.tracing, result.value), parent.root
    result.layout, result.refusal = Layout.UNKNOWN, root.refusal
    make_rivals(result, sharing(root))
    return result


def sharing(x: Tracer) -> list[Tracer]:
    """The roots whose memory may be that of `x`."""
    return [x.root, *filter(_is_in_reach, x.root.rivals)]


def _is_in_reach(root: Tracer) -> bool:
    """Not if it belongs to another branch, or to one that is over."""
    tracing: Any = current_tracing()
    return tracing is not None and root.home in tracing.lineage()


def make_rivals(root: Tracer, others: Iterable[Tracer]) -> None:
    met = {id(root), *map(id, root.rivals)}
    for other in others:
        if id(other) not in met and (root.refusal is None or other.refusal is None):
            met.add(id(other))
            vars(root).setdefault("rivals", []).append(other)
            vars(other).setdefault("rivals", []).append(root)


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


def begin_write(target: Any, is_on_loan: bool = False) -> None:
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
    if root.home is not current_tracing() and not is_on_loan:
        loans.check_not_kept(root)
    catch_up(root)
    for rival in root.rivals:
        if rival.spoiled is not None or not _is_in_reach(rival):
            continue
        if _can_follow(rival, root):
            fall_behind(rival, [root])
        else:
            spoil(
                rival,
                f"this may or may not share memory with the array written at {current_location()}, depending "
                "on its strides or on which way a branch or loop went. Add .copy() where it was reshaped, "
                "assigned or put in a list",
            )
    claim(root)


def _can_follow(a: Tracer, b: Tracer) -> bool:
    if {type(a.which_argument), type(b.which_argument)} != {int, Tracer}:
        return False
    tracing = current_tracing()
    assert tracing is not None and a.held is not None and b.held is not None
    return tracing.value_of(Tracer(a.home, a.held)).type == tracing.value_of(Tracer(b.home, b.held)).type


def fall_behind(root: Tracer, written: Iterable[Tracer]) -> None:
    _journal(root)
    root.behind = tuple({id(each): each for each in (*root.behind, *written)}.values())
    root.version = next(_VERSIONS)


def catch_up(root: Tracer) -> None:
    if written := root.behind:
        claim(root)
        root.behind = ()
        for other in written:
            contents = ops.where(root.which_argument == other.which_argument, snapshot(other), snapshot(root))
            root.held = root.home.value_of(contents)


METHODS["<catch up>"] = catch_up


def spoil(root: Tracer, why: str) -> None:
    loans.check_not_kept(root)
    _journal(root)
    root.spoiled = why


def claim(root: Tracer) -> None:
    """Makes a root ready for new contents from the trace in progress."""
    if (tracing := _journal(root)) is not None:
        root.held = None if root.held is None else tracing.value_of(Tracer(root.home, root.held))
        root.home = tracing
    root.version = next(_VERSIONS)


def _journal(root: Tracer) -> Tracing | None:
    """Keeps the state of a root that is from outside the trace in progress, and then returns that trace."""
    tracing = step = current_tracing()
    if tracing is None or root.home is tracing:
        return None
    while step is not root.home:
        if step is None or step.journal is None:
            raise trace_error(
                "a function given to af.cond, af.while_loop or the like can't write to an array from "
                "outside it. Write to a .copy(), and return that"
            )
        step = step.parent
    assert tracing.journal is not None
    if id(root) not in tracing.journal:
        tracing.journal[id(root)] = RootState.of(root)
    return tracing


def overwrite(target: Any, contents: Any) -> None:
    """Replaces all of `target`. The contents have its dtype and shape."""
    chain = [target]
    while isinstance(chain[-1], Tracer) and chain[-1].alias is not None:
        chain.append(chain[-1].alias.parent)
    before = [snapshot(parent) for parent in chain[1:]]
    begin_write(target)
    loans.check_not_kept(chain[-1])
    for view, parent in zip(chain, before):
        contents = view.alias.write(parent, contents)
    chain[-1].held = chain[-1].home.value_of(contents)
