"""Calls, branches, loops, recoveries and chains."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NoReturn, TypeVar

from asyncflow.ir import BOOL, CHAIN, Graph, TensorType, Type, Value, tensor
from asyncflow.ir.types import bind_sizes, conflicts, loosened, substituted
from asyncflow.ir.types import join as join_types
from asyncflow.ops.flow.sequences import stacked_type, zeros_like
from asyncflow.ops.registry import Effects, Form, Trait, define
from asyncflow.ops.rules import require, rows_of_first, scalar_of

T = TypeVar("T")


def _no_kernel(*operands: Any, **attributes: Any) -> NoReturn:
    raise TypeError("this op runs only inside a function")


def _types(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


def _call_types(*arguments: Value, function: Graph) -> list[Type]:
    bindings = bind_sizes(_types(function.parameters), _types(arguments))
    return [substituted(result.type, bindings) for result in function.results]


call = define("call", _call_types, _no_kernel, multiple=True, form=Form.CALL)


def _switch_types(index: Value, *arguments: Value, branches: tuple[Graph, ...]) -> list[Type]:
    scalar_of(index)
    require(branches, "a switch needs a branch")
    outcomes = [_call_types(*arguments, function=branch) for branch in branches]
    require(len({len(types) for types in outcomes}) == 1, "the branches return different numbers of results")
    return [reduce(join_types, types) for types in zip(*outcomes)]


# Calls `branches[index]`, or the last one if `index` is out of range.
switch = define("switch", _switch_types, _no_kernel, multiple=True, form=Form.SWITCH)


def chosen_branch(branches: Sequence[T], index: Any) -> T:
    return branches[int(index) if 0 <= index < len(branches) else -1]


def steady_part(actual: Type, parameter: Type, result: Type) -> Type:
    """What holds of a loop's state in every iteration: the sizes that the body hands on unchanged."""
    if not isinstance(actual, TensorType):
        return join_types(actual, loosened(result))
    before, after = Value(parameter).tensor.shape, Value(result).tensor.shape
    if actual.shape is None or before is None or after is None or len(before) != len(after):
        return join_types(actual, loosened(result))
    return tensor((size if a == b else None for size, a, b in zip(actual.shape, before, after)), actual.dtype)


def _loop_types(go: Value, *arguments: Value, body: Graph, carried: int, window: int) -> list[Type]:
    require(window > 0, "parallel_iterations must be at least 1")
    require(0 <= carried <= len(arguments) and carried < len(body.results), "the state doesn't fit the body")
    for flag in (go, body.results[0]):
        require(flag.type == TensorType((), BOOL), f"the condition must be a bool scalar, not {flag.type}")
    bind_sizes(_types(body.parameters), _types(arguments))
    state = []
    for argument, parameter, result in zip(arguments[:carried], body.parameters, body.results[1:]):
        clash = conflicts(loosened(parameter.type), result.type)
        require(not clash, f"the body takes {parameter.type} as state, but returns {result.type}")
        state.append(steady_part(argument.type, parameter.type, result.type))
    return state + [stacked_type(result.type) for result in body.results[1 + carried :]]


# While `go`: `go, *state, *outputs = body(*state, *rest)`, where the first `carried` arguments are the
# state. Returns the last state, then each output stacked over the iterations. At most `window`
# iterations are in flight.
loop = define("loop", _loop_types, _no_kernel, multiple=True, form=Form.LOOP)


def _recover_gradient(g: Any, result: Any, value: Any, default: Any) -> tuple[Any, Any]:
    # Where `value` is an error, so is its cotangent. `default` may then have another shape.
    return after(g, value), lambda: recover(after(zeros_like(default), value), g)


# The first operand, or the second if the first is an error.
recover = define(
    "recover",
    lambda value, default: join_types(value.type, default.type),
    lambda value, default: value,
    gradient=_recover_gradient,
    form=Form.RECOVER,
)

_define_wait = partial(define, cost=lambda op: 0)
# A chain that is ready once every operand is.
join = _define_wait("join", lambda *operands: CHAIN, lambda *operands: None, traits=Trait.ONLY_WAITS)

# The first operand, once the others are ready.
after = _define_wait(
    "after",
    lambda value, *others: value.type,
    lambda value, *others: value,
    rows=rows_of_first,
    traits=Trait.ONLY_WAITS | Trait.ALIAS,
    gradient=lambda g, result, value, *others: (g, *[None] * len(others)),
)


def _python_types(
    *arguments: Value,
    kernel: str,
    parameters: tuple[Type, ...],
    results: tuple[Type, ...],
    effects: tuple[str, ...],
    per_row: bool,
) -> list[Type]:
    require(results, "a kernel needs a result, if only a chain")
    bindings = bind_sizes(parameters, _types(arguments))
    return [substituted(type, bindings) for type in results]


# Calls the kernel that the user registered under that name. Sizes in `results` refer to `parameters`.
python = define(
    "python",
    _python_types,
    _no_kernel,
    multiple=True,
    form=Form.PYTHON,
    effects=lambda *, effects, **others: Effects(writes=effects),
    rows=lambda op, index, axis: 0 if axis == 0 and op.attributes["per_row"] else None,
)
