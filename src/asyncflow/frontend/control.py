"""Branches, loops and error handling in traced functions. Outside one, each simply runs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.errors import Error, OpError
from asyncflow.frontend import nests
from asyncflow.frontend.kernels import running_kernel
from asyncflow.frontend.numpy.dispatch import astype, result_type
from asyncflow.frontend.trace import texts
from asyncflow.frontend.trace.recording import Tracing, current_location, current_tracing, trace_error
from asyncflow.frontend.trace.tracer import Home, Tracer, as_operand, is_weak, type_of, weakened
from asyncflow.ir import Dim, DType, Graph, Size, TensorType, Tree, Type, Value, tensor
from asyncflow.ir.dims import symbols_of
from asyncflow.ir.dtypes import frozen
from asyncflow.ir.graph import symbols_in
from asyncflow.ir.types import differ, join, loosened
from asyncflow.ops.builder import RULE_ERRORS
from asyncflow.ops.flow import emission
from asyncflow.ops.flow.control import chosen_branch, steady_part


def constant(array: Any) -> Any:
    """An array to fold into a function. Outside one it is a read-only copy, which no call has to check."""
    tracing = current_tracing()
    if tracing is None:
        array = as_operand(array)
        if array.dtype.hasobject or not array.size:
            return frozen(array)
        # Unlike a flag, this can't be undone.
        return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)
    if isinstance(array, Tracer):
        return array if array.fold is None else array.fold()
    return Tracer(tracing, tracing.value_of(array))


def check(condition: Any, message: str) -> Any:
    """Fails the call unless `condition` is true everywhere, and then holds back the effects that follow.

    Returns a chain, for `af.after`.
    """
    if (tracing := current_tracing()) is not None:
        texts.logged([message])
        tracing.messages.add(str(message))
        return ops.check(astype(condition, bool), message=str(message))
    if not np.all(condition):
        raise OpError("check", current_location(), message) from AssertionError(message)
    return None


def after(value: Any, *others: Any) -> Any:
    """`value`, once the others are ready. If one of them is an error, so is the result."""
    waited = [leaf for leaf in nests.split(others)[0] if isinstance(leaf, Tracer)]
    if not waited:
        return value
    leaves, tree = nests.split(value)
    return nests.unflatten(tree, (_like(ops.after(leaf, *waited), leaf) for leaf in leaves))


def emit(value: Any) -> Any:
    """Sends an array, or a nest of them, to a caller who reads `call.emitted`. A plain call drops it.

    Returns a chain, for `af.after`.
    """
    if current_tracing() is None:
        if (kernel := running_kernel()) is not None:
            raise Error(f"the kernel '{kernel}' can't call af.emit. Return the value, for its caller to emit")
        return None
    leaves, tree = nests.split(value)
    return emission.emit(*leaves, form=emission.form_of(nests.as_columns(tree)))


def recover(value: Any, default: Any) -> Any:
    """`value`, or `default` where `value` is an error. Cancellation is not an error."""
    leaves, tree = nests.split(value)
    defaults = _matching(tree, default, "af.recover's default")
    return nests.unflatten(tree, (_recover_leaf(leaf, other) for leaf, other in zip(leaves, defaults)))


def _recover_leaf(value: Any, default: Any) -> Any:
    if not isinstance(value, Tracer):
        return value
    if isinstance(value.type, TensorType):
        given = as_operand(default).dtype
        if not np.can_cast(
            result_type(value, default) if is_weak(default) else given, value.dtype, "same_kind"
        ):
            raise trace_error(f"af.recover's default is {type_of(default)}, but the value is {value.type}")
        default = astype(default, value.dtype)
        if value.value.ranked and default.ndim < value.ndim:
            if any(_is_chosen_by_kernel(size, value.tracing) for size in value.value.shape):
                raise trace_error(f"the size of {value.type} is lost if it fails: give a whole default")
            default = ops.broadcast_to(default, *value.shape)
    return _like(ops.recover(value, default), value)


def _is_chosen_by_kernel(size: Size, tracing: Home) -> bool:
    symbols = symbols_of(size)
    kernels = (op for op in tracing.builder.ops if op.name == ops.python.name)
    chosen = (symbols_in(*op.results) - symbols_in(*op.operands) for op in kernels)
    return bool(symbols) and any(symbols & each for each in chosen)


def cond(pred: Any, yes: Callable[..., Any], no: Callable[..., Any], *args: Any) -> Any:
    """`yes(*args)` if `pred` is true, else `no(*args)`. Only that branch runs."""
    return switch(astype(as_scalar(pred, bool), np.int64), (no, yes), *args)


def switch(index: Any, branches: Sequence[Callable[..., Any]], *args: Any) -> Any:
    """`branches[index](*args)`. An index out of range takes the last branch."""
    if not branches or as_operand(index).dtype.kind not in "biu":
        raise trace_error("af.switch takes an integer index and at least one branch")
    if not all(map(callable, branches)):
        raise trace_error("a branch is a function: write `lambda: x`, or choose between values with np.where")
    index, outer = as_scalar(index, np.int64), current_tracing()
    if outer is None or not isinstance(index, Tracer):
        return chosen_branch(branches, index)(*args)

    tracings = [Tracing(f"{outer.builder.name}_branch{at}", outer) for at in range(len(branches))]
    returned = []
    for tracing, branch in zip(tracings, branches):
        with tracing.active():
            returned.append(branch(*args))
    tree = nests.split(returned[0])[1]
    outcomes = [_matching(tree, outcome, "a branch's result") for outcome in returned]
    dtypes = [_common_dtype(column, "the branches return") for column in zip(*outcomes)]
    graphs = []
    for tracing, outcome in zip(tracings, outcomes):
        with tracing.active():
            graphs.append(tracing.finish(list(map(_converted, outcome, dtypes))))

    results = record_switch(index, tracings, graphs)
    return nests.unflatten(tree, (_like(result, *column) for result, *column in zip(results, *outcomes)))


def record_switch(index: Any, tracings: Sequence[Tracing], graphs: Sequence[Graph]) -> Sequence[Tracer]:
    """A switch between the graphs that these traces gave."""
    outer = tracings[0].parent
    assert outer is not None
    captured = list(dict.fromkeys(x for each in zip(tracings, graphs) for x in used_captures(*each)))
    shared = tuple(_taking(graph, tracing, captured) for graph, tracing in zip(graphs, tracings))
    results: Sequence[Tracer] = ops.switch(index, *(Tracer(outer, x) for x in captured), branches=shared)
    return results


def used_captures(tracing: Tracing, graph: Graph) -> dict[Value, Value]:
    """An operand that isn't used would still be waited for, and kept from being updated in place."""
    used = {*graph.results, *(value for op in graph.ops for value in op.operands)}
    return {outer: own for outer, own in tracing.captures.items() if own in used}


def _taking(graph: Graph, tracing: Tracing, captured: list[Value]) -> Graph:
    """A branch that also takes, and ignores, what only the other branches use."""
    parameters = tuple(tracing.captures.get(value) or Value(loosened(value.type)) for value in captured)
    return Graph(graph.name, parameters, graph.ops, graph.results)


def while_loop(
    cond: Callable[..., Any], body: Callable[..., Any], init: Sequence[Any], parallel_iterations: int = 10
) -> Any:
    """Repeats `state = body(*state)` while `cond(*state)`, and returns the last state as a tuple."""
    if not isinstance(init, tuple | list):
        raise trace_error("af.while_loop's init must be a tuple; write (x,) for one value")

    def step(*state: Any) -> tuple[Any, Any, Any]:
        state = body(*state)
        if len(init) == 1 and not (isinstance(state, tuple | list) and len(state) == 1):
            state = (state,)
        _matching(nests.split(init)[1], state, "the loop body's result")
        return cond(*state), state, ()

    return loop(cond(*init), step, tuple(init), parallel_iterations)[0]


def map_rows(f: Callable[..., Any], xs: Any, parallel_iterations: int = 10) -> Any:
    """`f` of each row of `xs`, concurrently, stacked in order. `xs` may be a nest of arrays."""
    leaves, tree = nests.split(xs)
    arrays = [as_operand(leaf) for leaf in leaves]
    if not arrays or not all(array.ndim for array in arrays):
        raise trace_error("af.map takes arrays with a leading axis")
    count = arrays[0].shape[0]
    arrays[1:] = [ops.ensure_shape(array, count, *[-1] * (array.ndim - 1)) for array in arrays[1:]]

    def step(row: Any) -> tuple[Any, Any, Any]:
        rows = nests.unflatten(tree, (ops.take(array, row, axis=0) for array in arrays))
        return row + 1 < count, (row + 1,), f(rows)

    return loop(count > 0, step, (0,), parallel_iterations, trips=count)[1]


def loop(
    go: Any, body: Callable[..., tuple[Any, Any, Any]], init: tuple[Any, ...], window: int, trips: Any = None
) -> tuple[Any, Any]:
    """While `go`: `go, state, outputs = body(*state)`. Returns the last state, and the outputs stacked.

    `trips` is the number of iterations, if the caller knows it: the stacked arrays get that size.
    """
    outer = current_tracing()
    if outer is None:
        return _loop_now(go, body, init)
    leaves, tree = nests.split(init)
    slots = [(type_of(leaf), is_weak(leaf)) for leaf in leaves]
    free: set[Dim] = set()
    # The state's types widen until the body keeps them: a number may become an array, a size may vary.
    while True:
        tracing = Tracing(f"{outer.builder.name}_loop", outer)
        with tracing.active():
            state = [tracing.parameter(*slot) for slot in slots]
            before = [parameter.type for parameter in state]
            again, returned, outputs = body(*nests.unflatten(tree, iter(state)))
            after = _matching(tree, returned, "the loop body's result")
            widened = [_widened(tracing, *each, free) for each in zip(slots, before, after)]
            if widened == slots:
                dtypes = [_dtype_of(type) for type, _ in slots]
                stacked, output_tree = nests.split(outputs)
                graph = tracing.finish([as_scalar(again, bool), *map(_converted, after, dtypes), *stacked])
                break
        slots, tracing.finished = widened, True

    arguments = [*map(_converted, leaves, dtypes), *(Tracer(outer, value) for value in tracing.captures)]
    results = ops.loop(as_scalar(go, bool), *arguments, body=graph, carried=len(slots), window=int(window))
    final = (weakened(result) if weak else result for result, (_, weak) in zip(results, slots))
    rows = zip(results[len(slots) :], graph.results[1 + len(slots) :])
    exact = (_with_outer_sizes(result, row, tracing, trips) for result, row in rows)
    return nests.unflatten(tree, final), nests.unflatten(output_tree, exact)


def _loop_now(go: Any, body: Callable[..., tuple[Any, Any, Any]], state: Any) -> tuple[Any, Any]:
    rows = []
    while go:
        go, state, outputs = body(*state)
        rows.append(nests.split(outputs))
    stacked = (np.stack(column) for column in zip(*(leaves for leaves, _ in rows)))
    return tuple(state), nests.unflatten(rows[0][1], stacked) if rows else np.empty(0)


def _widened(
    tracing: Tracing, slot: tuple[Type, bool], before: Type, result: Any, free: set[Dim]
) -> tuple[Type, bool]:
    """The type of a piece of state that covers what the body returned. `free` has the varying sizes."""
    (type, weak), after = slot, tracing.value_of(result).type
    try:
        if not isinstance(type, TensorType):
            return (type if _covers(type, after) else join(type, loosened(after))), False
        placeholder = np.array(b"", object) if type.dtype.hasobject else np.zeros((), type.dtype)
        dtype = _common_dtype([placeholder.item() if weak else placeholder, result], "the loop's state is")
        assert dtype is not None
        shape = Value(
            steady_part(type, before, TensorType(Value(after).tensor.shape, type.dtype))
        ).tensor.shape
    except RULE_ERRORS as error:
        raise trace_error(f"the loop's state changes type: {error}") from error
    if shape is not None and type.shape is not None:
        shape = tuple(old if old in free else new for old, new in zip(type.shape, shape))
        free.update(new for old, new in zip(type.shape, shape) if new != old and isinstance(new, Dim))
    return tensor(shape, dtype), weak and is_weak(result)


def _covers(type: Type, other: Type) -> bool:
    """Whether a chain or sequence type says nothing that `other` doesn't."""
    return str(join(type, loosened(other))) == str(loosened(type))


def _with_outer_sizes(stacked: Any, row: Value, body: Tracing, trips: Any) -> Any:
    """Gives a stacked output the sizes that its rows are known to have, even if there are no rows."""
    if not row.ranked or body.parent is None:
        return stacked
    outer: dict[Size, Dim] = {
        local: size for size, local in body.local_sizes.items() if body.parent.has_size(size)
    }
    known = [body.parent.size(outer[size]) if size in outer else None for size in row.shape]
    if trips is None and all(size is None for size in known):
        return stacked
    return ops.reshape(
        stacked, *(own if size is None else size for size, own in zip([trips, *known], stacked.shape))
    )


def as_scalar(value: Any, dtype: Any) -> Any:
    value = astype(value, dtype)
    shape = Value(type_of(value)).tensor.shape
    if any(differ(size, 1) for size in shape or ()):
        raise trace_error(
            f"a condition must be one value, not {type_of(value)}; use .all(), .any() or np.where"
        )
    return value if shape == () else ops.reshape(value)


def _matching(tree: Tree, value: Any, what: str) -> list[Any]:
    try:
        found = nests.leaves_like(tree, value, what)
    except ValueError as error:
        raise trace_error(str(error)) from None
    for path, _, leaf in found:
        if leaf is None or isinstance(leaf, tuple | list | dict):
            raise trace_error(f"{path} should be an array, not {nests.describe(leaf)}")
    return [leaf for _, _, leaf in found]


def _dtype_of(type: Type) -> DType | None:
    return type.dtype if isinstance(type, TensorType) else None


def _common_dtype(values: Sequence[Any], subject: str) -> DType | None:
    """The one dtype of the arrays among `values`. Python numbers adapt to it."""
    if any(_dtype_of(type_of(value)) is None for value in values):
        return None
    strong = list(dict.fromkeys(as_operand(value).dtype for value in values if not is_weak(value)))
    dtype = result_type(*values)
    if any(other != dtype for other in strong):
        shown = " and ".join(dict.fromkeys(str(type_of(value)) for value in values))
        raise trace_error(f"{subject} both {shown}; convert one with .astype()")
    return dtype


def _converted(value: Any, dtype: DType | None) -> Any:
    return value if dtype is None else astype(value, dtype)


def _like(result: Any, *originals: Any) -> Any:
    return weakened(result) if all(map(is_weak, originals)) else result
