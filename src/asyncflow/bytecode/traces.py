"""Checks that a trace's argument and result trees are well formed, and fit its function."""

from collections.abc import Iterator

import numpy as np

from asyncflow.ir import (
    Container,
    Fixed,
    Graph,
    Leaf,
    Parameter,
    SequenceType,
    TensorType,
    Trace,
    Tree,
    Value,
)
from asyncflow.ir.program import RESULT_KINDS, count_leaves
from asyncflow.ir.stored import INTEGERS, MAX_NESTING, stored_attribute, stored_fixed
from asyncflow.ir.types import conflicts, loosened
from asyncflow.ops.rules import require

# In the order that they must come in.
PARAMETER_KINDS = ("positional", "*args", "keyword", "**kwargs")


def checked_trace(trace: Trace, graph: Graph) -> Trace:
    """`trace`, over the verified form of its function. Raises ValueError."""
    _check_order(trace.parameters)
    for parameter in trace.parameters:
        _check_tree(parameter.tree, f"the argument {parameter.name!r}")
    _check_results(trace.results, graph)
    counts = [count_leaves(parameter.tree) for parameter in trace.parameters]
    for what, leaves, values in (
        ("arguments", sum(counts), graph.parameters),
        ("results", count_leaves(trace.results), graph.results),
    ):
        require(
            leaves == len(values), f"it has {leaves} {what}, but function {graph.name!r} has {len(values)}"
        )
    parameters, start = [], 0
    for parameter, count in zip(trace.parameters, counts):
        parameters.append(_with_checked_default(parameter, graph.parameters[start : start + count]))
        start += count
    return Trace(graph, tuple(parameters), trace.results)


def _check_order(parameters: tuple[Parameter, ...]) -> None:
    kinds = [parameter.kind for parameter in parameters]
    require(
        all(type(kind) is str and kind in PARAMETER_KINDS for kind in kinds), "an argument's kind is unknown"
    )
    ordered = kinds == sorted(kinds, key=PARAMETER_KINDS.index)
    require(
        ordered and max(kinds.count("*args"), kinds.count("**kwargs")) < 2, "its arguments are out of order"
    )
    require(len({parameter.name for parameter in parameters}) == len(kinds), "two arguments have one name")
    for parameter in parameters:
        needed = {"*args": "tuple", "**kwargs": "dict"}.get(parameter.kind)
        fits = needed is None or (isinstance(parameter.tree, Container) and parameter.tree.kind == needed)
        require(fits, f"the argument {parameter.name!r} must be a {needed}")


def _with_checked_default(parameter: Parameter, values: tuple[Value, ...]) -> Parameter:
    if parameter.default is None:
        return parameter
    what = f"the default of {parameter.name!r}"
    require(len(parameter.default) == len(values), f"{what} must have {len(values)} tensors")
    default = tuple(stored_attribute(np.asarray(array)) for array in parameter.default)
    for array, value in zip(default, values):
        given = TensorType(array.shape, array.dtype)
        require(not conflicts(loosened(value.type), given), f"{what} is {given}, not {value.type}")
    return Parameter(parameter.name, parameter.tree, parameter.kind, default)


def _check_results(tree: Tree, graph: Graph) -> None:
    own, *writes = (
        tree.children if isinstance(tree, Container) and tree.kind == "writes" and tree.children else [tree]
    )
    _check_tree(own, "the result", ("rows", "choice"))
    for write in writes:
        match write:
            case Container(
                "tuple", (Fixed(str()), Fixed(bool()), Leaf(False) | Container("list" | "dict" | "rows"))
            ):
                _check_tree(write, "a write", ("rows", "choice", "argument", "scalar", "text"))
            case _:
                raise ValueError("a write to an argument is malformed")
    if count_leaves(tree) == len(graph.results):
        _check_types(tree, iter(graph.results))
        is_array = (isinstance(x.type, TensorType) for x in graph.results[count_leaves(own) :])
        require(all(is_array) or _has_rows(tree), "only arrays and numbers can be written to arguments")


def _has_rows(tree: Tree) -> bool:
    return isinstance(tree, Container) and (tree.kind == "rows" or any(map(_has_rows, tree.children)))


def _check_types(tree: Tree, values: Iterator[Value], rows: int = 0) -> None:
    """`rows` is the number of lists that the leaves are columns of."""
    if isinstance(tree, Leaf):
        type = next(values).type
        while isinstance(type, SequenceType) and not type.optional and rows:
            type, rows = type.item, rows - 1
        rank = len(type.shape or ()) if isinstance(type, TensorType) else 0
        require(rank >= rows, "a list's column has no axis for its items")
    elif isinstance(tree, Container):
        children = tree.children
        if tree.kind in ("choice", "scalar", "text"):
            type, children = next(values).type, children[1:]
            kinds = {"choice": "i", "text": "O"}.get(tree.kind, "biufcOV")
            fits = isinstance(type, TensorType) and type.dtype.kind in kinds and len(type.shape or ()) == rows
            require(fits, f"a {tree.kind} among the results can't be {type}")
        for child in children:
            _check_types(child, values, rows + (tree.kind == "rows"))


def _is_well_formed(tree: Container) -> bool:
    match tree.kind, tree.children:
        case "rows", (item,):
            return count_leaves(item) > 0
        case (
            ("choice", (Leaf(), _, *_)) | ("argument", (Fixed(str()),)) | ("scalar" | "text", (Leaf(False),))
        ):
            return True
    return tree.kind not in RESULT_KINDS


def _check_tree(tree: Tree, what: str, special: tuple[str, ...] = (), depth: int = 0) -> None:
    if isinstance(tree, Fixed):
        stored_fixed(tree.value, what)
    elif isinstance(tree, Container):
        require(depth < MAX_NESTING, f"{what} nests over {MAX_NESTING} deep")
        is_known = tree.kind in ("tuple", "list", "dict", "namedtuple", *special)
        require(is_known and _is_well_formed(tree), f"{what} has an unknown container")
        keys = tree.keys
        if tree.kind == "namedtuple":
            valid = all(type(key) is str and key.isidentifier() for key in keys)
        else:
            valid = all(isinstance(key, str) or (type(key) is int and key in INTEGERS) for key in keys)
        expected = len(tree.children) if tree.kind in ("dict", "namedtuple") else 0
        require(
            valid and len(set(keys)) == len(keys) == expected, f"{what} has a {tree.kind} with wrong keys"
        )
        for child in tree.children:
            _check_tree(child, what, special, depth + 1)
