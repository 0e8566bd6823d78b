"""How a nest compiles each op, and which loops are worth making nests of."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from asyncflow.backends.cpu.launches import RULES
from asyncflow.backends.cpu.nests import control, elementwise, movement, updates
from asyncflow.backends.cpu.nests.arrays import Item
from asyncflow.backends.cpu.nests.preparing import is_doomed
from asyncflow.backends.cpu.nests.scopes import Scope
from asyncflow.backends.cpu.rows.arithmetic import OPERATIONS
from asyncflow.ir import STRING, Dim, Graph, Op, TensorType, Value, dims
from asyncflow.loops.lowering import arrays, is_plain
from asyncflow.ops.registry import Form, Trait, definition_of, has_trait

Rule = Callable[..., Any]

# Past these, threads and tiles matter more than what each op costs to start.
MAX_ELEMENTS = 2**22
MAX_MULTIPLICATIONS = 2**15
MAX_WEIGHTS = 2**18
MAX_ELEMENTS_BETWEEN_LOOPS = 2**14
# LLVM's time grows faster than a function's length.
MAX_OPS = 2000
# Asking Python costs a few times what an op costs there.
MIN_OPS_FOR_EACH_REQUEST = 6


# Of the ops that a cluster compiles and a nest doesn't.
_AS_GOOD_IN_NUMPY = {
    "bitcast",
    "cumprod",
    "cumsum",
    "pad",
    "reshape_to",
    "shape",
    "sum_to",
    "take_along_axis",
    "top_indices",
    "zeros_like",
    *OPERATIONS,
}


def _plain(function: Callable[..., Item]) -> Rule:
    def rule(scope: Scope, op: Op, *operands: Item) -> Item:
        return movement.with_static_sizes(scope, op, function(scope, *operands, **op.attributes))

    return rule


_RULES: dict[str, Rule] = {
    **{name: _plain(function) for name, function in updates.VIEWS.items()},  # type: ignore[arg-type]
    **dict.fromkeys(["argmax", "argmin"], elementwise.search),
    **{x.__name__: x for x in (elementwise.cast, elementwise.check, elementwise.ensure)},
    **{x.__name__: x for x in (movement.dim, movement.iota, movement.broadcast_to, movement.ensure_shape)},
    **{x.__name__: x for x in (movement.reshape, movement.expand_dims, movement.squeeze, movement.argwhere)},
    **{x.__name__: x for x in (control.switch, control.loop, updates.write, updates.concatenate)},
    **dict.fromkeys(["scatter", "update_slice"], updates.write),
    "gather": _plain(movement.gathered),
    "after": lambda scope, op, *operands: list(operands[: len(arrays(op.results))]),
    "join": lambda scope, op, *operands: [],
}


def rule_for(op: Op) -> Rule:
    if op.name in _RULES:
        return _RULES[op.name]
    if op.name == "where" and op.result.dtype == STRING:
        return elementwise.elementwise
    dtypes = {operand.dtype for operand in op.operands[op.name == "where" :]}
    kind = dtypes.pop().kind if len(dtypes) == 1 else "?"
    if op.name in ("floor_divide", "remainder", "divmod", "power") and kind in "iuf":
        return elementwise.power if op.name == "power" else elementwise.division
    if op.name in OPERATIONS and kind in OPERATIONS[op.name].kinds:
        return elementwise.elementwise
    if has_trait(op, Trait.REDUCTION) and kind in "biuf":
        return elementwise.reduction
    return (
        elementwise.matmul
        if op.name == "matmul" and kind in "iuf" and _is_small_product(op)
        else control.in_python
    )


def _is_small_product(op: Op) -> bool:
    a, b = op.operands
    if (a.ndim, b.ndim) != (2, 2):
        return False
    work = dims.product((*a.shape, b.shape[1]))
    return 1 in (a.shape[0], b.shape[1]) or (isinstance(work, int) and work <= MAX_MULTIPLICATIONS)


def _compiled(ops: Sequence[Op]) -> Iterator[Op]:
    for op in ops:
        if op.name != "constant":
            yield op
        for graph in op.graphs if definition_of(op).form in (Form.SWITCH, Form.LOOP) else ():
            yield from () if op.name == "switch" and is_doomed(graph) else _compiled(graph.ops)


def constants_in(graph: Graph) -> list[Value]:
    """Those that aren't plain numbers, each once."""
    ops = list(_compiled(graph.ops))
    values = (
        *(x for op in ops for x in op.operands),
        *(x for op in ops for own in op.graphs for x in own.results),
    )
    found = (x for x in (*values, *graph.results) if x.constant is not None and (x.ndim or x.dtype == STRING))
    return list({id(x.constant): x for x in found}.values())


def _least_count(value: Value) -> int:
    return math.prod(size for size in value.shape if isinstance(size, int))


def _is_text(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.ranked and value.dtype == STRING


def _can_compile(op: Op) -> bool:
    values = arrays((*op.operands, *op.results))
    if op.name in ("switch", "loop"):
        values += arrays([x for graph in op.graphs for x in graph.parameters])
    if op.device is not None or not all(
        (is_plain(x) or _is_text(x)) and _least_count(x) <= MAX_ELEMENTS for x in values
    ):
        return False
    if op.name == "loop":
        return len(op.results) == op.attributes["carried"] and not is_doomed(op.graphs[0])
    if op.name in ("scatter", "update_slice"):
        picked = max(x.ndim for x in op.operands[2:]) - len(op.operands[2:]) if op.name == "scatter" else 0
        is_arithmetic_on_text = _is_text(op.result) and op.attributes.get("combine", "set") != "set"
        return op.operands[1].ndim <= op.result.ndim + picked and not is_arithmetic_on_text
    if op.name in ("cast", "argwhere", "argmax", "argmin") and any(map(_is_text, values)):
        return False
    if op.name in _RULES or op.name == "where":
        return True
    definition = definition_of(op)
    is_numpys = definition.form is Form.KERNEL and definition.is_pure and definition.in_place is None
    return is_numpys and len(values) == len(op.operands + op.results) and not _is_models(op)


def _is_models(op: Op) -> bool:
    """Whether it is the kind of op that a model spends its time in, and the JIT has a threaded kernel for."""
    if op.name == "matmul":
        return op.result.ndim > 2 or max(map(_least_count, op.operands)) > MAX_WEIGHTS
    return op.name in RULES and op.name not in _AS_GOOD_IN_NUMPY and rule_for(op) is control.in_python


def _is_worth_a_nest(ops: Sequence[Op]) -> bool:
    every = list(_compiled(ops))
    if len(every) > MAX_OPS or not all(map(_can_compile, every)):
        return False
    return sum(rule_for(op) is control.in_python for op in every) * MIN_OPS_FOR_EACH_REQUEST <= len(every)


def is_nest(op: Op) -> bool:
    return op.name == "loop" and not op.waits and _is_worth_a_nest([op])


def are_one_nest(ops: Sequence[Op]) -> bool:
    """Whether these are several loops of small arrays, with so little between them that it should go too."""
    if sum(op.name == "loop" for op in ops) < 2 or not _is_worth_a_nest(ops):
        return False
    values = (value for op in _compiled(ops) for value in arrays(op.results))
    return all(
        not any(isinstance(size, Dim) and size.name for size in x.shape)
        and _least_count(x) <= MAX_ELEMENTS_BETWEEN_LOOPS
        for x in values
    )
