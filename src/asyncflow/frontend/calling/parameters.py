"""Sorts the arguments of a call that is to be traced into the graph's parameters and constants."""

import enum
import functools
import inspect
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from asyncflow.errors import SignatureError
from asyncflow.frontend import nests
from asyncflow.frontend.calling import fitting, looks
from asyncflow.frontend.labelled import frame_of_columns
from asyncflow.frontend.outside.reads import has_attributes
from asyncflow.frontend.spec import Spec, type_of_spec
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.ir import Fixed, Parameter, TensorType, Tree, Type
from asyncflow.ir.dtypes import frozen
from asyncflow.ir.types import loosened
from asyncflow.runtime.values import AsyncValue

# Stands for a default that is read as a global would be, such as `np.tanh`, which a file couldn't hold.
OMITTED = Fixed("<default>")

_MUTABLE = (list, dict, np.ndarray)
_KINDS: dict[Any, Any] = {
    inspect.Parameter.KEYWORD_ONLY: "keyword",
    inspect.Parameter.VAR_POSITIONAL: "*args",
    inspect.Parameter.VAR_KEYWORD: "**kwargs",
}


class Fixing(enum.IntEnum):
    """Which arguments are constants, besides the static ones and members of enums."""

    # Those whose defaults show them to be settings.
    OPTIONS = 0
    # Also the numbers, lists, dicts and arrays that the caller left to their defaults.
    DEFAULTS = 1
    # Also every Python number.
    NUMBERS = 2


@dataclass(frozen=True)
class Arguments:
    """A call's arguments, as far as tracing needs them."""

    parameters: tuple[Parameter, ...]
    samples: list[looks.Sample]
    facts: looks.Facts
    # The static arguments that have insides to read.
    statics: dict[str, Any]
    omitted: frozenset[str]
    # Defaults that the trace holds a copy of.
    mutable_defaults: list[Any]
    has_flags: bool

    @property
    def structure(self) -> tuple[Tree, ...]:
        return tuple(parameter.tree for parameter in self.parameters)

    @property
    def varying(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if type(parameter.tree) is not Fixed]


def flattened(
    function: str,
    signature: inspect.Signature,
    static: Collection[str],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    fixing: Fixing,
) -> tuple[Arguments, list[Any]]:
    """Also gives the leaves, which are the graph's arguments."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise SignatureError(f"{function}: {error}") from None
    omitted = frozenset(signature.parameters.keys() - bound.arguments.keys())
    bound.apply_defaults()
    parameters, leaves, statics, mutable = [], [], {}, []
    for name, declared in signature.parameters.items():
        value, own = bound.arguments[name], list[Any]()
        is_default = name in omitted and declared.default is not declared.empty
        fixed = name in static or _is_option(declared, value, fixing > Fixing.OPTIONS and is_default)
        try:
            if is_default and (callable(value) if fixed else _is_from_outside(value, fixing)):
                tree: Tree = OMITTED
            else:
                tree = Fixed(_hashable(value)) if fixed else _tree(value, own, fixing)
            for leaf in own:
                leaf_type(leaf)
        except (TypeError, ValueError, OverflowError) as error:
            raise SignatureError(
                f"{function}: argument '{name}' can't be {nests.describe(value)}: {error}. "
                "Pass arrays and numbers, or name a hashable constant in @af.function(static=...)"
            ) from None
        leaves += own
        is_plain = isinstance(value, int | float | complex | str | bytes | None) and not has_attributes(value)
        if fixed and tree != OMITTED and not is_plain:
            statics[name] = value
        default = _default(declared, tree)
        if default is not None and type(tree) is not Fixed and isinstance(declared.default, _MUTABLE):
            mutable.append(declared.default)
        parameters.append(Parameter(name, tree, _KINDS.get(declared.kind, "positional"), default))
    facts = looks.facts_of([each for each in parameters if type(each.tree) is not Fixed], bound.arguments)
    has_flags = any(type(leaf) is bool for leaf in leaves)
    return Arguments(
        tuple(parameters), looks.samples_of(leaves), facts, statics, omitted, mutable, has_flags
    ), leaves


def with_current_defaults(
    parameters: Sequence[Parameter], signature: inspect.Signature
) -> tuple[Parameter, ...]:
    return tuple(
        replace(each, default=_default(signature.parameters[each.name], each.tree)) for each in parameters
    )


def _tree(value: Any, leaves: list[Any], fixing: Fixing) -> Tree:
    if isinstance(value, enum.Enum) or (fixing is Fixing.NUMBERS and type(value) in (bool, int, float)):
        return Fixed(value)
    factory: Any = None
    if nests.is_pandas(value) and value.ndim == 2 and (columns := _mixed_columns(value)):
        value, factory = columns, functools.partial(frame_of_columns, type(value), tuple(value.columns), True)
    elif isinstance(value, OrderedDict | Counter):
        factory = type(value)
    elif isinstance(value, defaultdict):
        factory = functools.partial(defaultdict, value.default_factory)
    elif not isinstance(value, dict | list | tuple):
        return nests.flatten(value, leaves)
    children = tuple(
        _tree(item, leaves, fixing) for item in (value.values() if isinstance(value, dict) else value)
    )
    return nests.container_of(value, children, factory)


def _mixed_columns(frame: Any) -> dict[Any, Any]:
    """The columns that arrays can hold, if the frame isn't simply one array."""
    if len(set(frame.dtypes)) < 2 or not frame.columns.is_unique:
        return {}
    columns = {}
    for name, column in frame.items():
        with suppress(TypeError, ValueError):
            leaf_type(column)
            columns[name] = column
    return columns


def _is_from_outside(default: Any, fixing: Fixing) -> bool:
    """Whether a default is read as a global would be."""
    if fixing > Fixing.OPTIONS and isinstance(default, _MUTABLE):
        return True
    try:
        for leaf in nests.split(default)[0]:
            if not isinstance(leaf, enum.Enum):
                leaf_type(leaf)
    except (TypeError, ValueError, OverflowError):
        return True
    return False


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


def _default(declared: inspect.Parameter, tree: Tree) -> Any:
    """The parameter's default as arrays, if a call that leaves it out can use this trace."""
    if declared.default is declared.empty:
        return None
    if tree == OMITTED:
        return ()
    if isinstance(tree, Fixed):
        return () if type(declared.default) is type(tree.value) and Fixed(declared.default) == tree else None
    defaults: list[Any] = []
    try:
        if _tree(declared.default, defaults, Fixing.OPTIONS) != tree:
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
