"""A graph reduced to what it computes, so that two runs of a function can be compared.

Each value gets a hash of its op, its attributes and its operands' hashes. The order in which pure ops were
recorded then doesn't show, and that of effects does.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncflow.ir import Container, Fixed, Graph, Resource, Tree, Value
from asyncflow.ir.dtypes import contents_key
from asyncflow.ir.encoded import Encoded
from asyncflow.ops.registry import NO_EFFECTS, effects_of


class Outline(NamedTuple):
    # Whatever the order of independent ops, of a dict's keys, and whether a result is in a list or a tuple.
    computation: Hashable
    results: Tree


def outline_of(graph: Graph, names: Sequence[Hashable], results: Tree) -> Outline:
    """`names` tell the parameters apart."""
    values, effects = _hashes(graph, names, {})
    rest = iter(values)
    return Outline((_nested(results, rest), tuple(rest), effects), results)


def _nested(tree: Tree, values: Iterator[int]) -> Hashable:
    if not isinstance(tree, Container):
        return tree if isinstance(tree, Fixed) else next(values)
    children = tuple(_nested(child, values) for child in tree.children)
    return frozenset(zip(tree.keys, children)) if tree.kind == "dict" else children


def _hashes(
    graph: Graph, names: Sequence[Hashable], known: dict[Graph, Any]
) -> tuple[tuple[int, ...], Hashable]:
    """One for each result, and one for each op with effects."""
    hashes: dict[Value, int] = {
        value: hash(("parameter", name)) for value, name in zip(graph.parameters, names)
    }
    effects = []
    for op in graph.ops:
        attributes = tuple(_attribute(value, known) for value in op.attributes.values())
        own = hash((op.name, op.device, attributes, *map(hashes.__getitem__, op.operands)))
        hashes.update({result: hash((own, at)) for at, result in enumerate(op.results)})
        if effects_of(op) != NO_EFFECTS:
            effects.append(own)
    return tuple(map(hashes.__getitem__, graph.results)), tuple(effects)


def _attribute(value: Any, known: dict[Graph, Any]) -> Hashable:
    if isinstance(value, tuple):
        return tuple(_attribute(item, known) for item in value)
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, hash(contents_key(value))
    if isinstance(value, Encoded):
        return id(value)
    if isinstance(value, Graph):
        if value not in known:
            known[value] = hash(_hashes(value, range(len(value.parameters)), known))
        return known[value]  # type: ignore[no-any-return]
    if isinstance(value, Resource):  # The function may make a table of its own on each run.
        return _attribute(value.state, known) if value.kind == "table" else value.types
    # Types are left out: they follow from the rest, and their sizes are numbered anew on each run.
    return repr(value) if isinstance(value, int | float | str | bytes | np.dtype) else None
