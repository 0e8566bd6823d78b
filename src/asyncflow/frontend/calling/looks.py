"""What Python can see of a call's arguments beyond their types: key order, classes, strides and labels.

Each *aspect* gives a fact for some nodes of the arguments. A trace keeps the facts of the call that it was
made for, and fits another call only if they agree in the aspects that it *minds*.
"""

import enum
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from asyncflow.frontend import nests
from asyncflow.frontend.labelled import COLUMNS, INDEX, POSITIONS, Labels, labels_of
from asyncflow.frontend.outside.reads import has_attributes
from asyncflow.frontend.trace.recording import AXISLESS, FIELDS, TEXT
from asyncflow.frontend.trace.tracer import Layout, Tracer, is_weak
from asyncflow.ir import Container, Graph, Leaf, Parameter, Tree

ORDER, KIND, CLASS, LAYOUT, LABELS = "order", "kind", "class", "layout", "labels"
# Which arguments are one and the same array.
SAME = "identity"
# A call's form, by which calls are remembered, doesn't show these.
UNREMEMBERED = frozenset([LAYOUT, SAME])
# A frame that is one array has its columns by position; one that is several, by name.
PLACES = "column order"
# A dict takes 1, 1.0 and True for one key, but code that reads the key does not.
KEYS = "keys"
ALWAYS_MINDED = frozenset([CLASS, LABELS, PLACES, KEYS])
# The attribute of a trace's graph that holds (aspect, node, fact) as text, for a file.
EXPECTS = "expects"
# A loaded function can't trace again. It refuses a call that differs in these, and only prefers the others.
_REFUSED = {
    ORDER: "it goes through the keys in order",
    KIND: "it tells lists, tuples and named tuples apart",
    FIELDS: "it asks whether a field is there",
    LAYOUT: "it depends on how the elements lie in memory (np.ascontiguousarray gives C order)",
    SAME: "it tests with `is` whether two arguments are one array",
    KEYS: "it holds them as constants",
    PLACES: "it has the columns by position",
    COLUMNS: "it uses the frame as a whole",
    INDEX: "it takes a label for a position",
}

_WITH_TWINS = (int, tuple, Number, np.bool_)

# By aspect and node.
Facts = dict[tuple[str, str], Any]


class Sample(NamedTuple):
    """All that tracing needs to know of one leaf besides its type."""

    shape: tuple[Any, ...] | None
    weak: bool
    is_array: bool
    is_permuted: bool
    text: type | None
    labels: Labels | None
    # The first leaf that is this very array.
    first: int


def samples_of(leaves: Sequence[Any]) -> list[Sample]:
    indexes: list[Any] = []
    firsts: dict[int, int] = {}
    return [
        Sample(
            getattr(leaf, "shape", None),
            is_weak(leaf),
            # `x += 1` would write to a 0-d array too. A Spec without axes stands for a scalar.
            leaf.is_array if isinstance(leaf, Tracer) else isinstance(leaf, np.ndarray),
            _is_permuted(leaf),
            _text_class(leaf),
            labels_of(leaf, indexes),
            firsts.setdefault(id(leaf), at) if isinstance(leaf, np.ndarray | Tracer) else at,
        )
        for at, leaf in enumerate(leaves)
    ]


def _is_permuted(leaf: Any) -> bool:
    """Whether what NumPy computes from an array would not be in C order."""
    if isinstance(leaf, Tracer):
        return leaf.layout is Layout.UNKNOWN
    if not isinstance(leaf, np.ndarray):
        return nests.is_pandas(leaf) and leaf.ndim > 1
    steps = [abs(step) for step, size in zip(leaf.strides, leaf.shape) if size > 1 and step]
    return any(a < b for a, b in pairwise(steps))


def _text_class(leaf: Any) -> type | None:
    if isinstance(leaf, Tracer):
        return leaf.stands_for
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSUT":
        return (
            np.dtype(leaf.dtype.kind).type
            if leaf.dtype.kind in "SU"
            else type(leaf.flat[0] if leaf.size else "")
        )
    return type(leaf) if isinstance(leaf, str | bytes) or has_attributes(leaf) else None


def nodes_of(parameters: Iterable[Parameter], given: dict[str, Any]) -> Iterator[tuple[str, Tree, Any]]:
    for parameter in parameters:
        if parameter.name in given:
            yield from nests.nodes_like(parameter.tree, given[parameter.name], parameter.name)


def facts_of(parameters: Iterable[Parameter], given: dict[str, Any]) -> Facts:
    facts: Facts = {}
    indexes: list[Any] = []
    firsts: dict[int, str] = {}
    for path, tree, value in nodes_of(parameters, given):
        is_frame = nests.is_pandas(value) and value.ndim == 2
        facts[PLACES if isinstance(tree, Leaf) else COLUMNS, path] = (
            tuple(value.columns) if is_frame else None
        )
        if isinstance(tree, Leaf):
            labels = labels_of(value, indexes)
            facts[LABELS, path] = labels and labels[:2]
            facts[INDEX, path] = labels and ("0, 1, 2..." if labels.rows == POSITIONS else "other labels")
            facts[CLASS, path] = (
                type(value) if isinstance(value, enum.Enum) or has_attributes(value) else None
            )
            facts[LAYOUT, path] = "another order" if _is_permuted(value) else "C order"
            facts[SAME, path] = firsts.setdefault(id(value), path) if isinstance(value, np.ndarray) else path
            facts[TEXT, path] = _text_class(value)
            if getattr(value, "shape", None) == () and not isinstance(value, Tracer):
                facts[AXISLESS, path] = "array" if isinstance(value, np.ndarray) else "scalar"
        elif isinstance(tree, Container) and not nests.is_loaded_record(value):
            kind = type(value)
            facts[CLASS, path] = None if kind in (list, tuple, dict) else kind
            if getattr(value, "default_factory", None) is not None:
                facts[CLASS, path] = kind, value.default_factory
            if tree.kind != "dict":
                facts[KIND, path], facts[FIELDS, path] = kind, getattr(kind, "_fields", ())
            elif isinstance(value, dict) and len(value) > 1:
                facts[ORDER, path] = tuple(value)
            if isinstance(value, dict) and (keys := keys_with_twins(value)):
                facts[KEYS, path] = tuple(sorted(map(str, keys)))
                facts[CLASS, f"{path}.keys()"] = tuple(sorted(map(repr, keys)))
    return facts


def keys_with_twins(keys: Iterable[Any]) -> list[Any]:
    """Those that may equal a key of another class or sign."""
    return [key for key in keys if type(key) is not str and isinstance(key, _WITH_TWINS)]


def differences(expected: Facts, found: Facts) -> set[str]:
    """The aspects in which they disagree."""
    return {place[0] for place, fact in expected.items() if found.get(place, fact) != fact}


def stored(facts: Facts, minded: Collection[str]) -> tuple[tuple[str, str, str], ...]:
    return tuple(
        (aspect, path, _spelled(fact))
        for (aspect, path), fact in facts.items()
        if aspect in minded and fact is not None
    )


def _spelled(fact: Any) -> str:
    return (
        f"[{', '.join(map(_spelled, fact))}]"
        if type(fact) is tuple
        else getattr(fact, "__name__", None) or str(fact)
    )


def expectations(graph: Graph) -> list[tuple[str, str, str]]:
    found = graph.attributes.get(EXPECTS)
    # A file's attributes may hold anything.
    return [
        each
        for each in (found if type(found) is tuple else ())
        if type(each) is tuple and [*map(type, each)] == [str] * 3
    ]


def agreement(expected: Iterable[tuple[str, str, str]], found: Facts) -> int:
    """How well a call suits a stored trace. Raises ValueError if the trace would give it a wrong answer."""
    score = 0
    # For each token of row labels in the trace: the first argument that had it, and its token now.
    rows: dict[str, tuple[str, Any]] = {}
    for aspect, path, fact in expected:
        given = found.get((aspect, path))
        score += 1 if _spelled(given) == fact else -1
        if aspect in _REFUSED and given is not None and _spelled(given) != fact:
            raise ValueError(
                f"{path} should have the {aspect} {fact}, not {_spelled(given)}, as {_REFUSED[aspect]}"
            )
        if aspect == LABELS and given is not None:
            first, token = rows.setdefault(fact.rpartition(" ")[2], (path, given[1]))
            if token != given[1]:
                raise ValueError(
                    f"{path} should have the index of {first}, as it has their rows by position. "
                    "Align them, or use .to_numpy()"
                )
    return score
