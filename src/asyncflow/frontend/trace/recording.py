"""Records the ops that a Python function calls, as a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.errors import Location
from asyncflow.frontend.trace import handlers
from asyncflow.frontend.trace.locations import current_location, located, trace_error
from asyncflow.frontend.trace.tracer import Home, Tracer, as_operand
from asyncflow.ir import INT64, Array, Attributes, Dim, Graph, Op, Size, TensorType, Type, Value, dims
from asyncflow.ir.dtypes import contents_key
from asyncflow.ir.graph import symbols_in
from asyncflow.ir.types import map_dims
from asyncflow.ops.builder import RULE_ERRORS, Builder, infer_results
from asyncflow.ops.registry import RECORDER, OpDef, Trait, constant_value, plain
from asyncflow.passes.simplify import is_worth_folding, without_dead_code
from asyncflow.scopes import setting

__all__ = [
    "DEVICE",
    "Tracing",
    "active_tracing",
    "current_location",
    "current_tracing",
    "located",
    "trace_error",
]

DEVICE: ContextVar[str | None] = ContextVar("device", default=None)
# Importers set this, to bound what a file can have them compute: (record, *its arguments) -> the results.
INTERCEPTOR: ContextVar[Callable[..., Any] | None] = ContextVar("interceptor", default=None)

# A longer array of one repeated number, such as a buffer of zeros, is stored as that number.
MAX_REPEATED_ELEMENTS = 1024
TEXT = "text"
# Whether an argument without axes is an array, which `+=` writes to, or a scalar, which it replaces.
AXISLESS = "kind of scalar"
# Which names a tuple has for its items, if any.
FIELDS = "fields"

_ARGUMENT = (
    "this writes to an argument, or to a view of one, which a function given to af.grad, af.while_loop or "
    "the like can't, nor any function to text or pandas data. Write `x = x.copy()` first (or `x = x + y` for "
    "`x += y`), and return the result"
)


def current_tracing() -> Tracing | None:
    recorder = RECORDER.get()
    return recorder if isinstance(recorder, Tracing) else None


def active_tracing() -> Tracing:
    """For code that only runs inside a trace."""
    tracing = current_tracing()
    assert tracing is not None
    return tracing


class Tracing:
    """One graph under construction. Ops are recorded in it inside `with tracing.active():`.

    A branch, a loop body or a callee has a `parent`. What it uses of the parent's values becomes
    extra parameters, listed in `captures`.
    """

    def __init__(self, name: str, parent: Tracing | None = None) -> None:
        self.builder = Builder(name)
        self.parent = parent
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.finished = False
        # Of a converted branch or loop body: by id, the state of each root from outside that it has written.
        self.journal: dict[int, Any] | None = None
        # Whether it is inside a converted branch or loop, where Python runs what a call may not.
        self.is_conditional: bool = parent is not None and parent.is_conditional
        # These are told the line of each op.
        self.on_op: list[Callable[[Location | None], None]] = [] if parent is None else parent.on_op
        # The parent's values, and the parameters that stand for them here.
        self.captures: dict[Value, Value] = {}
        # The parent's sizes, and the symbols that stand for them here.
        self.local_sizes: dict[Dim, Dim] = {}
        self._size_names: set[str] = set()
        # The first array to have each size. Reading it there, not from a later array of the same
        # size, keeps `np.zeros(y.shape)` from waiting for `y`, or failing with it.
        self._size_sources: dict[Size, tuple[Value, int]] = {}
        self._size_values: dict[Dim, Value] = {}
        # The values computed from sizes and constants alone, and the op that gives each.
        self.made_from_sizes: dict[Value, Op] = {}
        self._constants: dict[int, tuple[Array, Value]] = {}
        # Ops that may be there only to see whether they raise, which must run even if nothing uses them.
        self._tried: list[Op] = []
        # Of the outermost: the classes of its string arguments; and what the code has asked about its
        # arguments beyond their types, by the aspects of `calling/looks.py`.
        self.text_classes: set[type] = set()
        self.asked: set[str] = set() if parent is None else parent.asked
        # The classes of the numbers that converted control flow has given a common dtype.
        self.mixed: set[type] = set() if parent is None else parent.mixed
        # The messages of the user's own checks.
        self.messages: set[str] = set() if parent is None else parent.messages

    @contextmanager
    def active(self) -> Iterator[Tracing]:
        with setting(RECORDER, self):
            yield self

    def parameter(self, type: Type, weak: bool = False) -> Tracer:
        """Adds a parameter. Under a parent, `type` is in terms of the parent's sizes."""
        tracer = Tracer(self, self._parameter(type), weak)
        tracer.refusal = _ARGUMENT
        return tracer

    def finish(self, results: Sequence[Any], attributes: Attributes | None = None) -> Graph:
        values = [self.value_of(result) for result in results]
        graph = without_dead_code(self.builder.finish(values, attributes))
        kept = set(graph.ops) if self._tried else ()
        if unused := [op.results[0] for op in self._tried if op not in kept]:
            passed = self.builder.add(ops.after, [self.value_of(True), *unused], {}).result
            self.builder.add(ops.check, [passed], {"message": "an op under `try` failed"})
            graph = without_dead_code(self.builder.finish(values, attributes))
        self.finished = True
        return graph

    def text_class(self, known: type | None) -> type:
        """Whether a traced string stands for a `str` or for `bytes`: as the arguments' strings are."""
        *_, outermost = self.lineage()
        self.asked.add(TEXT)
        classes = {known} if known else outermost.text_classes or {str}
        if len({issubclass(each, bytes) for each in classes}) > 1:
            raise trace_error("the arguments have both str and bytes, so this string's class isn't known")
        return min(classes, key=lambda each: len(each.__mro__))

    def record(self, definition: OpDef, operands: Sequence[Any], attributes: Attributes) -> Any:
        """Adds an op, or computes it now if its operands are known. Results are tracers or arrays."""
        if (intercept := INTERCEPTOR.get()) is not None:
            return intercept(self._record, definition, operands, attributes)
        return self._record(definition, operands, attributes)

    def _record(self, definition: OpDef, operands: Sequence[Any], attributes: Attributes) -> Any:
        try:
            if definition.is_pure and operands and not any(isinstance(x, Tracer) for x in operands):
                folded = _folded(definition, operands, attributes)
                if folded is not None:
                    return folded
            values = [self.value_of(operand) for operand in operands]
            op = self.builder.add(definition, values, attributes, current_location(), DEVICE.get())
        except RULE_ERRORS as error:
            raise trace_error(f"{definition.name}: {error}") from error
        for listener in self.on_op:
            listener(op.location)
        if handlers.is_under_except(op.location) and op.results and _may_fail(definition, values):
            self._tried.append(op)
        if definition.is_pure and all(map(self.follows_from_sizes, values)):
            self.made_from_sizes.update(dict.fromkeys(op.results, op))
        results = tuple(map(self._wrap, op.results))
        return results if definition.multiple else results[0]

    def value_of(self, operand: Any) -> Value:
        """The value in this graph of a tracer, an array, a number or a string."""
        if isinstance(operand, Tracer):
            if operand.known is not None:
                return self.known_value(operand.known)
            return self._imported(operand.tracing, operand.value)
        if operand is None:
            return self.builder.add(ops.join, (), {}).result
        array = as_operand(operand)
        if isinstance(array, Tracer):
            return self.value_of(array)
        _, value = self._constants.get(id(operand), (None, None))
        # The caller may have written to the array since it was last used.
        if value is None or not _same_elements(value.constant, array):
            value = self.builder.constant(array)
            if isinstance(operand, np.ndarray):
                self._constants[id(operand)] = operand, value
        return value

    def known_value(self, array: Array) -> Value:
        """The value of an array that the function made or closed over."""
        if array.size > MAX_REPEATED_ELEMENTS and array.dtype.kind in "biuf":
            bits = array.view(f"u{array.itemsize}")
            if bits.flat[0] == bits.flat[-1] and (bits == bits.flat[0]).all():
                operands = [self.value_of(operand) for operand in (array.flat[0], *array.shape)]
                return self.builder.add(ops.broadcast_to, operands, {}, current_location()).result
        return self.value_of(array)

    def size(self, size: Size) -> int | Tracer:
        """A size of some array in this graph, as the weakly typed number that `x.shape` holds."""
        return Tracer(self, self._size_value(size), weak=True) if isinstance(size, Dim) else size

    def has_size(self, size: Size) -> bool:
        """Whether some array in this graph has the size, so that `size` can read it."""
        return size in self._size_sources

    def follows_from_sizes(self, value: Value) -> bool:
        """Whether a scalar is computed from sizes and constants alone."""
        return value.sizes is not None or value.constant is not None or value in self.made_from_sizes

    def _parameter(self, type: Type) -> Value:
        value = self.builder.parameter(map_dims(type, self._local_size) if self.parent else type)
        self._note_sizes(value)
        return value

    def _local_size(self, size: Dim) -> Dim:
        """A file names each of a function's sizes, and holds no expressions."""
        if size not in self.local_sizes:
            lineage = list(self.lineage())
            name = size.name or f"_{len(lineage) - 1}_{len(self.local_sizes)}"
            while size.name is None and any(name in tracing._size_names for tracing in lineage):
                name += "_"
            self.local_sizes[size] = dims.symbol(name)
        return self.local_sizes[size]

    def lineage(self) -> Iterator[Tracing]:
        tracing: Tracing | None = self
        while tracing is not None:
            yield tracing
            tracing = tracing.parent

    def _note_sizes(self, value: Value) -> None:
        if isinstance(value.type, TensorType):
            for axis, size in enumerate(value.type.shape or ()):
                if isinstance(size, Dim) and size not in self._size_sources:
                    self._size_sources[size] = value, axis
                    if size.name is not None:
                        self._size_names.add(size.name)

    def _size_value(self, size: Dim) -> Value:
        if size not in self._size_values:
            source, axis = self._size_source(size)
            op = self.builder.add(ops.dim, [source], {"axis": axis}, current_location())
            self._size_values[size] = op.result
        return self._size_values[size]

    def _size_source(self, size: Size) -> tuple[Value, int]:
        """The first array here to have a size, unless it was captured: then the parent's first."""
        source, axis = self._size_sources[size]
        outer = next((outer for outer, local in self.captures.items() if local is source), None)
        if self.parent is None or outer is None or not self.parent.has_size(outer.shape[axis]):
            return source, axis
        source, axis = self.parent._size_source(outer.shape[axis])
        return self._imported(self.parent, source), axis

    def _wrap(self, value: Value) -> Any:
        """Shape arithmetic folds here: to an array if it is static, or to the size that it equals."""
        self._note_sizes(value)
        if value.sizes is not None and all(isinstance(size, int) for size in value.sizes.flat):
            return value.sizes.astype(value.dtype)
        size = _as_size(value)
        if size is not None:
            known = size in self._size_sources
            value = self._size_value(size) if known else self._size_values.setdefault(size, value)
        return Tracer(self, value)

    def _imported(self, owner: Home, value: Value) -> Value:
        if owner is self and not self.finished:
            return value
        if self.parent is None or owner.finished:
            raise trace_error(
                f"this value belongs to a trace of '{owner.builder.name}', and escaped from it. "
                "Return it from that function, or keep state in an af.Variable"
            )
        outer = self.parent._imported(owner, value)
        if outer.constant is not None:
            return self.value_of(outer.constant)
        size = _as_size(outer)
        if size is not None and size in self.parent._size_sources:
            # Take the array, not the number, so that the types here still know which size it is.
            source, axis = self.parent._size_source(size)
            local = self._imported(self.parent, source).shape[axis]
            assert isinstance(local, Dim)
            return self._size_value(local)
        if outer not in self.captures:
            self.captures[outer] = self._parameter(outer.type)
        return self.captures[outer]


def _may_fail(definition: OpDef, operands: Sequence[Value]) -> bool:
    """On its operands' elements, or on sizes that aren't known yet."""
    return Trait.INFALLIBLE not in definition.traits or (len(operands) > 1 and len(symbols_in(*operands)) > 1)


def _as_size(value: Value) -> Dim | None:
    if value.sizes is None or value.type != TensorType((), INT64):
        return None
    size = value.sizes.item()
    return size if isinstance(size, Dim) else None


def _same_elements(a: Array | None, b: Array) -> bool:
    if a is None or a is b or (a.shape, a.dtype) != (b.shape, b.dtype):
        return a is b
    return contents_key(a) == contents_key(b)


def _folded(definition: OpDef, operands: Sequence[Any], attributes: Attributes) -> Any:
    values = [constant_value(operand) for operand in operands]
    if not is_worth_folding(values, infer_results(definition, values, attributes)):
        return None
    try:
        return definition.compute([plain(operand) for operand in operands], attributes)
    except Exception:
        return None  # It may be in a branch that never runs, so it fails only if it does.
