"""Sorts the arguments of a call that is to be traced into the graph's parameters and constants."""

import inspect
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncflow.errors import SignatureError
from asyncflow.frontend import nests
from asyncflow.frontend.calling import fitting
from asyncflow.frontend.spec import Spec, type_of_spec
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.ir import Fixed, Parameter, TensorType, Tree, Type
from asyncflow.ir.dtypes import frozen
from asyncflow.ir.types import loosened
from asyncflow.runtime.values import AsyncValue

# Stands for a default such as `np.float32` or `np.tanh`, which a file couldn't hold.
OMITTED = Fixed("<default>")

_KINDS: dict[Any, Any] = {
    inspect.Parameter.KEYWORD_ONLY: "keyword",
    inspect.Parameter.VAR_POSITIONAL: "*args",
    inspect.Parameter.VAR_KEYWORD: "**kwargs",
}


@dataclass(frozen=True)
class Arguments:
    """A call's arguments, flattened."""

    parameters: tuple[Parameter, ...]
    leaves: list[Any]

    @property
    def structure(self) -> tuple[Tree, ...]:
        return tuple(parameter.tree for parameter in self.parameters)


def flattened(
    function: str,
    signature: inspect.Signature,
    static: Collection[str],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    fix_defaults: bool = False,
) -> Arguments:
    """With `fix_defaults`, the numbers that the caller left to their defaults are constants too."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise SignatureError(f"{function}: {error}") from None
    omitted = signature.parameters.keys() - bound.arguments.keys()
    bound.apply_defaults()
    parameters, leaves = [], []
    for name, declared in signature.parameters.items():
        value, own = bound.arguments[name], list[Any]()
        fixed = name in static or _is_option(declared, value, fix_defaults and name in omitted)
        try:
            tree = Fixed(_hashable(value)) if fixed else nests.flatten(value, own)
            tree = OMITTED if fixed and name in omitted and callable(value) else tree
            for leaf in own:
                leaf_type(leaf)
        except (TypeError, ValueError, OverflowError) as error:
            raise SignatureError(
                f"{function}: argument '{name}' can't be {nests.describe(value)}: {error}. "
                "Pass arrays and numbers, or name a hashable constant in @af.function(static=...)"
            ) from None
        leaves += own
        kind = _KINDS.get(declared.kind, "positional")
        parameters.append(Parameter(name, tree, kind, _default(declared, tree, own)))
    return Arguments(tuple(parameters), leaves)


def _is_option(declared: inspect.Parameter, value: Any, numbers_too: bool) -> bool:
    """Whether an argument's default shows it to be a setting, such as a mode or a dtype, and not data."""
    if declared.default is declared.empty:
        return False
    if numbers_too and all(type(leaf) in (bool, int, float) for leaf in nests.split(value)[0]):
        return not isinstance(value, list | dict)
    return all(isinstance(x, str | np.dtype) or callable(x) for x in (declared.default, value))


def _hashable(value: Any) -> Any:
    hash(value)
    return value


def _default(declared: inspect.Parameter, tree: Tree, leaves: list[Any]) -> Any:
    """The parameter's default as arrays, if a call that leaves it out can use this trace."""
    if declared.default is declared.empty:
        return None
    if tree == OMITTED:
        return ()
    if isinstance(tree, Fixed):
        return () if type(declared.default) is type(tree.value) and Fixed(declared.default) == tree else None
    defaults: list[Any] = []
    try:
        if nests.flatten(declared.default, defaults) != tree:
            return None
        return tuple(frozen(fitting.as_argument(leaf)) for leaf in defaults)
    except (TypeError, ValueError, OverflowError):
        return None


def leaf_type(leaf: Any) -> Type:
    if isinstance(leaf, Spec):
        return type_of_spec(leaf)
    if isinstance(leaf, AsyncValue):
        return loosened(leaf.type)
    if isinstance(leaf, Tracer):
        return leaf.type
    array = fitting.as_argument(leaf)
    return TensorType(array.shape, array.dtype)
