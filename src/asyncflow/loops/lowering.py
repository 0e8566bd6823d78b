"""The state of a lowering, and the table of rules.

Types are inferred afresh from the inputs' sizes, which are checked at run time. A rule requires whatever
its op's NumPy kernel would, so every view stays inside its buffer.
"""

from collections.abc import Callable, Iterable, Sequence, Set
from typing import NamedTuple

import numpy as np

from asyncflow.backends.cpu.machine.assembler import Assembler, Declined, Register
from asyncflow.backends.cpu.machine.instructions import Instruction
from asyncflow.ir import BOOL, INT64, Array, ChainType, Dim, DType, Op, Shape, Size, TensorType, Value, dims
from asyncflow.loops.nodes import Node, Source
from asyncflow.loops.views import Buffer, View, new_view
from asyncflow.ops.builder import RULE_ERRORS, infer_results
from asyncflow.ops.registry import definition_of
from asyncflow.ops.rules import is_tracked

_DTYPES = frozenset(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"]))


class Rule(NamedTuple):
    lower: Callable[["Lowering", Op], View | Sequence[View]]
    accepts: Callable[[Op], bool]
    # It does no arithmetic, so NumPy does it as well.
    is_free: bool
    # It may fail, or has further use, even when its result's elements are known as sizes.
    always: bool


RULES: dict[str, Rule] = {}


def rule(
    *names: str, accepts: Callable[[Op], bool] = lambda op: True, is_free: bool = False, always: bool = False
) -> Callable[[Callable[["Lowering", Op], View | Sequence[View]]], None]:
    def register(lower: Callable[["Lowering", Op], View | Sequence[View]]) -> None:
        RULES.update(dict.fromkeys(names, Rule(lower, accepts, is_free, always)))

    return register


def is_plain(value: Value) -> bool:
    """Whether a value is an array that native code can hold."""
    type = value.type
    return isinstance(type, TensorType) and type.dtype in _DTYPES and type.shape is not None


def is_chain(value: Value) -> bool:
    """Native code needs no chains: it runs only if no input is an error, and gives up if a check fails."""
    return isinstance(value.type, ChainType)


def arrays(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if not is_chain(value)]


def is_supported(op: Op) -> bool:
    found = RULES.get(op.name)
    if found is None or not all(is_plain(value) or is_chain(value) for value in op.inputs + op.results):
        return False
    # Shapes that are sure to be empty would break the arithmetic on strides.
    sized = op.results if op.name == "concatenate" else op.operands + op.results
    if not found.accepts(op) or any(0 in value.shape for value in arrays(sized)):
        return False
    # Every size must follow from the operands' sizes, since all are worked out before any kernel runs.
    known = {size for operand in arrays(op.operands) for size in _sizes_in(operand)}
    new = [size for result in arrays(op.results) for size in result.shape if size not in known]
    return not new or _symbols(new) <= _symbols(known)


def _sizes_in(value: Value) -> Iterable[Size]:
    return value.shape if value.sizes is None else (size for size in value.sizes.flat if size is not None)


def _symbols(sizes: Iterable[Size]) -> set[Dim]:
    return {symbol for size in sizes if isinstance(size, Dim) for symbol in dims.symbols_of(size)}


def _is_known(value: Value) -> bool:
    return value.sizes is not None and all(size is not None for size in value.sizes.flat)


def _simplest(sizes: Iterable[Size]) -> Size:
    return min(sizes, key=lambda size: (len(size.key), size.key) if isinstance(size, Dim) else (0, ""))


class Lowering:
    def __init__(self) -> None:
        self.assembler = Assembler()
        self.nodes: list[Node] = []
        self.input_addresses: dict[Buffer, Register] = {}
        # Conditions under which the ops being lowered wouldn't really have run.
        self.excuses: list[View] = []
        self._views: dict[Value, View] = {}

    def add_inputs(self, inputs: Sequence[Value], ones: Set[tuple[int, int]] = frozenset()) -> list[Value]:
        """The inputs, with types of their own. The (input, axis) pairs in `ones` are taken to have size 1."""
        assembler = self.assembler
        places = [assembler.input(value.dtype, value.ndim) for value in inputs]
        claims = [
            (size, places[index][1][axis])
            for index, value in enumerate(inputs)
            for axis, size in enumerate(value.shape)
        ]
        renamed: dict[Dim, Size] = {
            size: 1 for at, axis in ones if isinstance(size := inputs[at].shape[axis], Dim)
        }
        self._settle(claims, renamed)
        # Only now is it safe to look inside the inputs that hold sizes.
        self._settle(
            [
                (size, assembler.read(address, index, value.dtype))
                for value, (address, _) in zip(inputs, places)
                if value.sizes is not None
                for index, size in enumerate(value.sizes.flat)
                if size is not None
            ],
            renamed,
        )
        own = []
        for value, (address, _) in zip(inputs, places):
            view = new_view(
                value.dtype, [renamed[size] if isinstance(size, Dim) else size for size in value.shape]
            )
            assert view.buffer is not None
            self.input_addresses[view.buffer] = address
            own.append(self.value_of(view))
            if value.sizes is not None:
                sizes = [renamed.get(size, size) for size in value.sizes.flat]
                own[-1].sizes = np.array(sizes, object).reshape(value.sizes.shape)
        return own

    def _settle(self, claims: list[tuple[Size, Register]], renamed: dict[Dim, Size]) -> None:
        """Checks that each register holds its size, or lets it define a size that is new."""
        for size, register in sorted(claims, key=lambda claim: len(_symbols(claim[:1]) - {claim[0]})):
            if isinstance(size, Dim) and size not in renamed:
                derived = None if "broadcast(" in size.key else dims.substitute(size, renamed)
                if derived is None:
                    # Named by number, so that the same ops give the same kernels every time.
                    renamed[size] = dims.symbol(f"n{len(renamed):04}")
                    self.assembler.bind(renamed[size], register)
                    self.assembler.require(Instruction.REQUIRE_AT_MOST, 0, register)
                    continue
                renamed[size] = derived
            own = renamed[size] if isinstance(size, Dim) else size
            self.assembler.require(Instruction.REQUIRE_EQUAL, self.assembler.size(own), register)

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
        found, results = RULES[op.name], op.results
        if any(
            own is not given and own.type != given.type for own, given in zip(operands, op.operands)
        ) or any(
            own.sizes is not None or given.sizes is not None for own, given in zip(operands, op.operands)
        ):
            try:
                results = infer_results(definition_of(op), operands, op.attributes)
            except RULE_ERRORS as error:
                raise Declined(str(error)) from error
        if any(0 in result.shape for result in arrays(results)):  # As `x[1:]` is, once a size is taken as 1.
            raise Declined("an array is sure to be empty")
        if not found.always and _is_known(results[0]):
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
                self.assembler.require_equal(have, want)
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
            target = new_view(dtype, shape)
            self.nodes.append(Node(name, shape, target, tuple(sources)))
            return target
        ordered = (each.axes(order) if isinstance(each, View) else each for each in sources)
        return self.apply(name, dtype, *ordered).restored(order)

    def require(self, condition: View) -> None:
        """Makes the cluster give up unless the condition is true everywhere."""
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
        self.nodes.append(Node("copy", target.shape, target, (source.axes(order),)))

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
        self.assembler.require_equal(view.count, dims.product(shape))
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
        target = new_view(arrays[0].dtype, arrays[0].shape[:rank])
        self.nodes.append(Node("fold", target.shape, target, arrays=arrays, combine=combine))
        return target


def constant(array: Array) -> View:
    return new_view(array.dtype, array.shape, np.require(array, requirements=("C", "A")))


def scalar(number: float, dtype: DType) -> View:
    return constant(np.array(number, dtype))
