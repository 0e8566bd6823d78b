"""The state of a lowering, and the table of rules.

Each op's rule takes its operands as views, and gives its results as views: other strides where it only moves
elements, and otherwise a new buffer that the nodes it adds will fill. Sizes stay symbols. Where a rule needs
more of them than the types prove, it supposes so and adds a condition, which each call checks first.

Types are inferred afresh from the inputs' sizes, which are checked at run time. A rule requires whatever
its op's NumPy kernel would, so every view stays inside its buffer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncflow.ir import (
    BOOL,
    INT64,
    Array,
    ChainType,
    Dim,
    DType,
    Graph,
    Op,
    Shape,
    Size,
    TensorType,
    Value,
    dims,
)
from asyncflow.loops.conditions import Assumed, Conditions, Declined
from asyncflow.loops.nodes import Fold, Map, Node, Product, Reduce, Source
from asyncflow.loops.views import Buffer, View, new_view
from asyncflow.ops.builder import RULE_ERRORS, infer_results
from asyncflow.ops.registry import definition_of
from asyncflow.ops.rules import is_tracked

_DTYPES = frozenset(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"]))


Lower = Callable[["Lowering", Op], View | Sequence[View]]


class Rule(NamedTuple):
    lower: Lower
    accepts: Callable[[Op], bool] = lambda op: True
    # It does no arithmetic, so NumPy does it as well.
    is_free: bool = False
    # It may fail, or has further use, even when its result's elements are known as sizes.
    always: bool = False
    # Its operands after the first are constants that it reads by itself, whatever their dtypes.
    reads_weights: bool = False


class RuleTable(dict[str, Rule]):
    """Rules by the op's name. A back end's table starts as a copy of `SHARED_RULES`."""

    def rule(self, *names: str, **how: Any) -> Callable[[Lower], None]:
        return lambda lower: self.update(dict.fromkeys(names, Rule(lower, **how)))

    def viewed(self, op: Op) -> tuple[Value, ...]:
        """The operands and results that become views."""
        reads_weights = op.name in self and self[op.name].reads_weights
        return (op.operands[:1] if reads_weights else op.operands) + op.results

    def supports(self, op: Op) -> bool:
        found = self.get(op.name)
        if found is None or not all(is_plain(value) or is_chain(value) for value in self.viewed(op)):
            return False
        # Shapes that are sure to be empty would break the arithmetic on strides.
        sized = op.results if op.name == "concatenate" else op.operands + op.results
        if not found.accepts(op) or any(0 in value.shape for value in arrays(sized)):
            return False
        # Every size must follow from the operands' sizes, since all are worked out before any kernel runs.
        known = {size for operand in arrays(op.operands) for size in _sizes_in(operand)}
        new = [size for result in arrays(op.results) for size in result.shape if size not in known]
        follow = not new or dims.symbols_of(*new) <= dims.symbols_of(*known)
        return follow and all(map(self.supports_all, op.graphs))

    def supports_all(self, graph: Graph) -> bool:
        return all(op.name == "constant" or self.supports(op) for op in graph.ops)


SHARED_RULES = RuleTable()
rule = SHARED_RULES.rule


def is_plain(value: Value) -> bool:
    """Whether a value is an array that a kernel can hold."""
    type = value.type
    return isinstance(type, TensorType) and type.dtype in _DTYPES and type.shape is not None


def is_chain(value: Value) -> bool:
    """Kernels need no chains: they run only if no input is an error, and give up if a check fails."""
    return isinstance(value.type, ChainType)


def arrays(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if not is_chain(value)]


def _sizes_in(value: Value) -> Iterable[Size]:
    return value.shape if value.sizes is None else (size for size in value.sizes.flat if size is not None)


def is_known(value: Value) -> bool:
    return value.sizes is not None and all(size is not None for size in value.sizes.flat)


def _simplest(sizes: Iterable[Size]) -> Size:
    return min(sizes, key=lambda size: (len(size.key), size.key) if isinstance(size, Dim) else (0, ""))


class Lowering:
    """A back end may override `product`, `left_factor` and `reduce`, to suit its kernels."""

    def __init__(self, rules: RuleTable, inputs: Sequence[Value], assumed: Assumed) -> None:
        self.rules, self.conditions = rules, Conditions()
        self.nodes: list[Node] = []
        # Conditions under which the ops being lowered wouldn't really have run.
        self.excuses: list[View] = []
        # Arrays that one rule has made from others, by name and by those others, for later rules to reuse.
        self.forms: dict[tuple[str | View, ...], View] = {}
        self._views: dict[Value, View] = {}
        renamed: dict[Dim, Size] = dict(assumed)
        self._settle([value.shape for value in inputs], renamed, are_elements=False)
        self._settle([() if x.sizes is None else x.sizes.flat for x in inputs], renamed, are_elements=True)
        # The inputs, with types in this lowering's own symbols.
        self.inputs: list[Value] = []
        for value in inputs:
            shape = [renamed[size] if isinstance(size, Dim) else size for size in value.shape]
            self.inputs.append(self.value_of(new_view(value.dtype, shape)))
            if value.sizes is not None:
                sizes = [renamed.get(size, size) for size in value.sizes.flat]
                self.inputs[-1].sizes = np.array(sizes, object).reshape(value.sizes.shape)
        self.input_buffers = [self.view(value).memory for value in self.inputs]
        self.output_buffers: dict[Buffer, None] = {}

    def _settle(self, sizes: list[Iterable[Any]], renamed: dict[Dim, Size], are_elements: bool) -> None:
        """Requires each input to have the sizes that it declares, or lets it define those that are new."""
        claims = [
            (n, index, at) for index, own in enumerate(sizes) for at, n in enumerate(own) if n is not None
        ]
        # Lone symbols go first, so that a formula of them is checked, and not taken on trust.
        for size, index, at in sorted(claims, key=lambda claim: len(dims.symbols_of(claim[0]) - {claim[0]})):
            actual = self.conditions.symbol_for(index, at, are_elements)
            if isinstance(size, Dim) and size not in renamed:
                derived = None if "broadcast(" in size.key else dims.substitute(size, renamed)
                renamed[size] = actual if derived is None else derived
                if derived is None and are_elements:
                    self.conditions.require_at_most(0, actual)
            self.conditions.require_equal(renamed.get(size, size), actual)

    def output(self, view: View) -> View:
        """A result, as the whole of a buffer that nothing else has."""
        is_taken = view.buffer in self.output_buffers or view.buffer in self.input_buffers
        if is_taken or not view.is_whole or view.memory.constant is not None:
            view = self.copied(view)
        self.output_buffers[view.memory] = None
        return view

    def needed_nodes(self) -> list[Node]:
        """Those that an output needs, or that can fail."""
        wanted: set[Buffer | None] = set(self.output_buffers)
        kept = []
        for node in reversed(self.nodes):
            if (node.can_fail or node.written in wanted) and 0 not in node.target.shape:
                wanted.update(view.buffer for view in node.views)
                kept.append(node)
        return kept[::-1]

    def run(self, ops: Iterable[Op], values: dict[Value, Value]) -> None:
        """Lowers the ops. `values` maps their operands to this lowering's own, and gains their results."""
        for op in ops:
            if op.results and op.results[0].constant is not None:
                continue
            operands = tuple(
                value if value.constant is not None or is_chain(value) else values[value]
                for value in op.operands
            )
            values.update(zip(arrays(op.results), self._lower(op, operands)))

    def _lower(self, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        found, results = self.rules[op.name], op.results
        pairs = zip(operands, op.operands)
        if any(own.type != old.type or own.sizes is not None or old.sizes is not None for own, old in pairs):
            try:
                results = infer_results(definition_of(op), operands, op.attributes)
            except RULE_ERRORS as error:
                raise Declined(str(error)) from error
        if any(0 in result.shape for result in arrays(results)):  # As `x[1:]` is, once a size is taken as 1.
            raise Declined("an array is sure to be empty")
        if not found.always and is_known(results[0]):
            return [Value(results[0].type, sizes=results[0].sizes)]
        views = found.lower(self, Op(op.name, operands, op.attributes, results))
        own = [self.value_of(view) for view in ([views] if isinstance(views, View) else views)]
        for value, result in zip(own, arrays(results)):
            value.sizes = result.sizes if is_tracked(value.type) else None
        return own

    def value_of(self, view: View) -> Value:
        value = Value(TensorType(view.shape, view.dtype))
        self._views[value] = view
        return value

    def view(self, value: Value) -> View:
        if value not in self._views:
            self._views[value] = (
                constant(value.constant) if value.constant is not None else self._sizes(value)
            )
        return self._views[value]

    def _sizes(self, value: Value) -> View:
        assert value.sizes is not None
        if not any(isinstance(size, Dim) for size in value.sizes.flat):
            return constant(value.sizes.astype(np.int64).astype(value.dtype))
        if value.sizes.size == 1:
            numbers = View(None, INT64, value.shape, (0,) * value.ndim, value.sizes.item())
        else:
            flat = new_view(INT64, [value.sizes.size])
            for at, size in enumerate(value.sizes.flat):
                self.copy(View(None, INT64, (1,), (0,), size), flat.sliced(0, at, 1))
            numbers = self.reshape(flat, value.shape)
        return self.cast(numbers, value.dtype)

    def common_shape(self, *shapes: Shape) -> Shape:
        """The shape that these broadcast to, supposing that no size known only at run time is stretched."""
        if all(shape == shapes[0] for shape in shapes):
            return shapes[0]
        rank = max(map(len, shapes))
        columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes))
        return tuple(_simplest([size for size in column if size != 1] or [1]) for column in columns)

    def broadcast(self, view: View, shape: Shape) -> View:
        if view.shape == shape:
            return view
        view = view.inserted(0, *[1] * (len(shape) - len(view.shape)))
        for have, want in zip(view.shape, shape):
            if have != 1:
                self.conditions.require_equal(have, want)
        return view.laid_out(
            shape, [0 if have == 1 else step for have, step in zip(view.shape, view.strides)]
        )

    def apply(self, name: str, dtype: DType, *operands: Source) -> View:
        """An elementwise op. Its result is laid out as its operands are, so transposes pass through it."""
        shape = self.common_shape(*(each.shape for each in operands if isinstance(each, View)))
        sources = [self.broadcast(each, shape) if isinstance(each, View) else each for each in operands]
        orders = (each.memory_order() for each in sources if isinstance(each, View))
        order = next((order for order in orders if order is not None), None)
        if order is None or list(order) == sorted(order):
            return self.add(Map(name, new_view(dtype, shape), tuple(sources)))
        ordered = (each.axes(order) if isinstance(each, View) else each for each in sources)
        return self.apply(name, dtype, *ordered).restored(order)

    def require(self, condition: View) -> None:
        """Makes the kernels give up unless the condition is true everywhere."""
        for excuse in self.excuses:
            condition = self.apply("logical_or", BOOL, condition, excuse)
        self.apply("require", BOOL, condition)

    def cast(self, view: View, dtype: DType) -> View:
        return view if view.dtype == dtype else self.apply("cast", dtype, view)

    def copy(self, source: View, target: View) -> None:
        source = self.broadcast(source, target.shape)
        # In the source's order, a copy fuses with what made the source. But it must write whole vectors.
        order = source.memory_order()
        if not order or target.strides[order[-1]] != 1:
            order = target.memory_order() or tuple(range(len(target.shape)))
        target = target.axes(order)
        self.nodes.append(Map("copy", target, (source.axes(order),)))

    def copied(self, view: View) -> View:
        target = new_view(view.dtype, view.shape)
        self.copy(view, target)
        return target

    def in_memory(self, view: View) -> View:
        return self.copied(view) if view.buffer is None else view

    def with_adjacent_columns(self, view: View) -> View:
        """The view, or a copy of it, in memory with a stride of 1 along its last axis."""
        return self.in_memory(view) if view.strides[-1] == 1 or view.shape[-1] == 1 else self.copied(view)

    def reshape(self, view: View, shape: Shape) -> View:
        self.conditions.require_equal(view.count, dims.product(shape))
        return view.reshaped(shape) or self.reshape(self.copied(view), shape)

    def padded(self, view: View, fill: View, widths: Sequence[tuple[Size, Size]]) -> View:
        if all(pair == (0, 0) for pair in widths):
            return view
        whole = new_view(view.dtype, [size + sum(pair) for size, pair in zip(view.shape, widths)])
        inside = whole
        for axis, (size, (before, after)) in enumerate(zip(view.shape, widths)):
            for start, width in ((0, before), (before + size, after)):
                if width != 0:
                    self.copy(fill, inside.sliced(axis, start, width))
            inside = inside.sliced(axis, before, size)
        self.copy(view, inside)
        return whole

    def fold(self, combine: str, rank: int, *arrays: View) -> View:
        """Combines an array, or the product of two, over all axes after the first `rank`."""
        return self.add(Fold(combine, new_view(arrays[0].dtype, arrays[0].shape[:rank]), arrays=arrays))

    def reduce(self, combine: str, rows: View) -> View:
        return self.add(Reduce(combine, new_view(rows.dtype, rows.shape[:-1]), (rows,)))

    def left_factor(self, view: View) -> View:
        """An array in the form that `product` wants its rows to be cut from."""
        return self.with_adjacent_columns(view)

    def product(self, left: View, right: View, rows: int) -> View:
        """`[*stack, *rows, *depth]` by `[*stack, depth, columns]`, where there are that many axes of rows."""
        stack = len(right.shape) - 2
        self.conditions.require_at_most(1, right.shape[-2])
        target = new_view(left.dtype, (*left.shape[: stack + rows], right.shape[-1]))
        if all(stride == 0 for _, stride in right.axes(range(stack)).runs):
            right = right.axes([stack, stack + 1])
        return self.add(Product("", target, arrays=(left, right)))

    def add(self, node: Node) -> View:
        self.nodes.append(node)
        return node.target


def constant(array: Array) -> View:
    return new_view(array.dtype, array.shape, np.require(array, requirements=("C", "A")))


def scalar(number: float, dtype: DType) -> View:
    return constant(np.array(number, dtype))
