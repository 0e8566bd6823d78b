"""A function's writes to its arguments: to arrays, and to the items of lists and dicts.

The graph changes nothing. What was written is among its results, under a "writes" node that says where each
part goes, and is copied to the caller's objects once the call has succeeded.

Meanwhile other threads and calls may write to the same objects. So a call runs on a copy of each array that
it writes, and gives back only the elements that differ from that copy. If somebody else has changed one of
those too, one of the two writes would be lost, and the call fails with nothing written.
"""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncflow.backends.driver import to_host
from asyncflow.errors import SignatureError, TraceError
from asyncflow.frontend import nests
from asyncflow.frontend.calling import fitting, looks
from asyncflow.frontend.holders import are_same, contents_of, refilled
from asyncflow.frontend.trace.forwarding import METHODS
from asyncflow.frontend.trace.locations import NeedsLooks, trace_error
from asyncflow.frontend.trace.recording import AXISLESS
from asyncflow.frontend.trace.tracer import Tracer, python_class, rank_of, weakened
from asyncflow.frontend.varying.columns import is_data
from asyncflow.ir import Array, Container, Fixed, Leaf, Trace, Tree
from asyncflow.ir.program import count_leaves

# How hard NumPy may try to show that two interleaved arrays have no element in common.
MAX_OVERLAP_WORK = 100_000

# A call's arguments and all their parts, by path.
Nodes = dict[str, Any]

# Held from the search for lost writes until the last write is made.
_APPLYING = threading.Lock()


class Unwritable(SignatureError, TraceError, ValueError):
    """An argument can't take the writes as it would from NumPy."""


class WriteWatch:
    """Finds the writes of one run."""

    def __init__(self, nodes: Iterable[tuple[str, Tree, Any]]) -> None:
        """`nodes` are those of the arguments that the function is about to get."""
        self.nodes = {path: value for path, _, value in nodes}
        self._before = {path: contents_of(x) for path, x in self.nodes.items() if isinstance(x, list | dict)}
        self._paths = {
            id(value): path
            for path, value in self.nodes.items()
            # A number that a later call may leave to its default is better computed.
            if "[" in path or type(value) is not Tracer or python_class(value) is np.ndarray
        }

    def finish(self, results: Tree, leaves: list[Any]) -> tuple[Tree, list[str]]:
        """The whole tree of results, and the paths written. Adds what was written to `leaves`."""
        writes: dict[str, Tree] = {}
        for path, value in self.nodes.items():
            contents: Tree
            if path in self._before:
                if are_same(contents_of(value), self._before[path]):
                    continue
                contents = self._contents(value, leaves)
            elif type(value) is Tracer and value.spoiled:
                raise trace_error(f"the caller needs '{path}', but {value.spoiled}", NeedsLooks)
            elif type(value) is Tracer and value.version:
                value.home.asked.update([AXISLESS] * (rank_of(value) == 0))
                contents = nests.flatten(value, leaves)
            else:
                continue
            needs_c_order = type(value) is Tracer and value.is_taken_as_contiguous
            writes[path] = Container("tuple", (Fixed(path), Fixed(needs_c_order), contents))
        return Container("writes", (results, *writes.values())) if writes else results, list(writes)

    def _contents(self, container: Any, leaves: list[Any]) -> Tree:
        if nests.has_rows(container):
            return nests.flatten(container, leaves)
        items = container.values() if isinstance(container, dict) else container
        return nests.container_of(container, tuple(self._item(item, leaves) for item in items))

    def _item(self, item: Any, leaves: list[Any]) -> Tree:
        if item is None or type(item) in (bool, int, float, str, bytes):
            return Fixed(item)
        if id(item) in self._paths:
            return Container("argument", (Fixed(self._paths[id(item)]),))
        if type(item) in (list, dict) or isinstance(item, tuple):
            return self._contents(item, leaves)
        if not is_data(item) and type(item) not in (METHODS["<list>"], METHODS["<choice>"]):
            raise trace_error(
                f"this puts a {type(item).__name__} in an argument; only arrays and numbers can go there"
            )
        tree, kind = nests.flatten(item, leaves), python_class(item) if type(item) is Tracer else type(item)
        if tree != Leaf() or kind is np.ndarray:
            return tree
        return Container("text" if issubclass(kind, str) else "scalar", (tree,))


def own_results(results: Tree) -> Tree:
    """What the function returns."""
    return results.children[0] if isinstance(results, Container) and results.kind == "writes" else results


class _Write(NamedTuple):
    path: str
    needs_c_order: bool
    contents: Tree


class Writes:
    """Carries out a trace's writes."""

    def __init__(self, trace: Trace) -> None:
        assert isinstance(trace.results, Container)
        own, *entries = trace.results.children
        self._name, self._parameters, self._count = trace.graph.name, trace.parameters, count_leaves(own)
        parts: list[Any] = [entry.children for entry in entries if isinstance(entry, Container)]
        self._writes = [_Write(path.value, order.value, contents) for path, order, contents in parts]
        moved: Any = (x.children for x in nests.containers_in(trace.results) if x.kind == "argument")
        self._needed = [*(write.path for write in self._writes), *(path.value for (path,) in moved)]
        values = iter(trace.graph.results[self._count :])
        # Of the arrays that are written in place.
        self._dtypes = {}
        for write in self._writes:
            for value in [next(values) for _ in range(count_leaves(write.contents))]:
                if type(write.contents) is Leaf:
                    self._dtypes[write.path] = getattr(value.type, "dtype", None)

    def targets(self, args: Sequence[Any], kwargs: dict[str, Any], others: Iterable[Any] = ()) -> Nodes:
        """Checks before the call that they can be done. `others` are the outside arrays that it reads."""
        given = fitting.bind_names(self._parameters, args, kwargs)
        nodes = {path: value for path, _, value in looks.nodes_of(self._parameters, given)}
        for path in self._needed:
            if path not in nodes:
                raise self._refusal(path, "it can't be left to its default")
        for write in self._writes:
            target = nodes[write.path]
            if type(write.contents) is not Leaf:
                if not isinstance(target, list | dict) or Counter(map(id, nodes.values()))[id(target)] > 1:
                    raise self._refusal(write.path, "it must be a list or a dict that is passed only once")
            elif (
                problem := _why_unwritable(target, self._dtypes[write.path], write.needs_c_order)
            ) is not None:
                raise self._refusal(write.path, problem)
            else:
                rest = [(f"'{path}'", x) for path, x in nodes.items() if path != write.path]
                for name, other in (*rest, *(("an array that it reads from outside", x) for x in others)):
                    if _overlap(target, other):
                        raise self._refusal(write.path, f"it can't share memory with {name}. Pass a copy")
        return nodes

    def originals(self, nodes: Nodes, arguments: list[Any]) -> Nodes:
        """What each target holds before the call. The arrays among `arguments` give way to those copies."""
        found: Nodes = {
            write.path: contents_of(nodes[write.path])
            for write in self._writes
            if type(write.contents) is not Leaf
        }
        start = 0
        for each in self._parameters:
            parts = nests.nodes_like(each.tree, nodes[each.name], each.name) if each.name in nodes else ()
            for at, path in enumerate((path for path, tree, _ in parts if type(tree) is Leaf), start):
                if path in self._dtypes:
                    arguments[at] = found[path] = np.array(arguments[at])
            start += count_leaves(each.tree)
        return found

    def _refusal(self, path: str, problem: str) -> Unwritable:
        return Unwritable(f"'{self._name}' changes its argument '{path}', or moves it, so {problem}")

    def apply(self, nodes: Nodes, originals: Nodes, results: Sequence[Any]) -> Sequence[Any]:
        """Returns the function's own results. A call that is being traced has no `originals`."""
        rest = (x if isinstance(x, Tracer | list) else to_host(x) for x in results[self._count :])
        made = {write.path: _made(write.contents, rest, nodes) for write in self._writes}
        changed = {path: _differing(made[path], x) for path, x in originals.items() if path in self._dtypes}
        with _APPLYING:
            for path, original in originals.items():
                if _is_overtaken(nodes[path], original, changed.get(path)):
                    raise self._refusal(
                        path,
                        "another thread or call can't change the same part meanwhile, as one has. Nothing "
                        "was written. Make these calls one at a time, or give each its own part",
                    )
            for path, contents in made.items():
                target = nodes[path]
                if path in changed:
                    np.copyto(target, contents, where=changed[path])
                elif path in self._dtypes:
                    target[...] = contents
                elif isinstance(target, dict):
                    refilled(target, contents_of(contents))
                else:
                    target[:] = contents
        return results[: self._count]


def _differing(a: Any, b: Array) -> Any:
    """By their bits, so that a NaN equals itself and zeros have signs."""
    a = np.asarray(a, b.dtype)
    if b.dtype.kind == "c":
        return _differing(a.real, b.real) | _differing(a.imag, b.imag)
    return a.view(f"u{b.itemsize}") != b.view(f"u{b.itemsize}")


def _is_overtaken(target: Any, original: Any, changed: Array | None) -> bool:
    """Whether writing to `target` would undo another's write. A list or a dict is written whole."""
    if changed is not None:
        return bool((_differing(target, original) & changed).any())
    return not are_same(contents_of(target), original)


def _made(tree: Tree, leaves: Iterator[Any], nodes: Nodes) -> Any:
    if isinstance(tree, Leaf):
        return weakened(next(leaves)) if tree.weak else next(leaves)
    if isinstance(tree, Fixed) or tree.kind in ("rows", "choice"):
        return nests.unflatten(tree, leaves)
    items = [_made(child, leaves, nodes) for child in tree.children]
    if tree.kind == "argument":
        return nodes[items[0]]
    if tree.kind in ("scalar", "text"):
        (item,) = items
        return (
            item if isinstance(item, Tracer) else item[()] if tree.kind == "scalar" else item.item().decode()
        )
    return nests.assembled(tree, items)


def _why_unwritable(target: Any, dtype: Any, needs_c_order: bool) -> str | None:
    if not isinstance(target, np.ndarray | Tracer) or target.dtype.newbyteorder("=") != dtype:
        return f"it must be a NumPy array of {dtype}"
    if isinstance(target, Tracer):
        return None
    if not target.flags.writeable:
        return "it can't be read-only"
    if target.flags.c_contiguous or (target.flags.f_contiguous and not needs_c_order):
        return None
    if needs_c_order:
        return "it must be contiguous, in C order: the function reshapes it, which may copy it otherwise"
    reach = target.itemsize
    for step, size in sorted(
        (abs(step), size) for step, size in zip(target.strides, target.shape) if size > 1
    ):
        if step < reach:
            return "its own elements can't overlap. Pass a copy"
        reach += step * (size - 1)
    return None


def _overlap(target: Any, other: Any) -> bool:
    if isinstance(target, Tracer):
        return isinstance(other, Tracer) and target.root is other.root
    other = np.asarray(other) if type(other) is not np.ndarray and nests.is_pandas(other) else other
    if not isinstance(other, np.ndarray) or not np.may_share_memory(target, other):
        return False
    try:
        return bool(np.shares_memory(target, other, max_work=MAX_OVERLAP_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
